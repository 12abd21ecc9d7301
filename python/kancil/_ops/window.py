"""The geometry of a sliding window, from the forms in which users give it."""

from __future__ import annotations

from typing import Any, NamedTuple

from kancil._engine import checks
from kancil._engine.ir import Shape

_SAME = ("same_upper", "same_lower")


class Window(NamedTuple):
    kernel: Shape
    stride: Shape
    dilation: Shape
    pad_begin: Shape
    pad_end: Shape
    out: Shape  # the spatial shape of the result


def explicit_padding(op: str, padding: Any, rank: int) -> list[Shape]:
    sides = list(padding) if checks.is_sequence(padding) else [padding] * rank
    pairs = [checks.integers(op, "padding", side, 0, checks.LARGEST) for side in sides]
    if len(pairs) != rank or any(len(pair) not in (1, 2) for pair in pairs):
        raise ValueError(
            f"{op}: padding {padding} must have an int or a (begin, end) pair for each of "
            f"{rank} spatial axes"
        )
    return [(pair[0], pair[-1]) for pair in pairs]


def _same_padding(op: str, padding: str, total: int) -> Shape:
    upper = checks.choice(op, "padding", padding, _SAME) == "same_upper"
    begin = (max(total, 0) + (not upper)) // 2
    return begin, total - begin


def slide(
    op: str,
    size: Shape,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    *,
    ceil_mode: bool = False,
    output_padding: Any = None,
) -> Window:
    """Checks a window over `size`. With an `output_padding` it is a transposed convolution's."""
    rank = len(size)
    try:
        kernel = checks.per_axis(op, "kernel", kernel, rank)
        stride = checks.per_axis(op, "stride", stride, rank)
        dilation = checks.per_axis(op, "dilation", dilation, rank)
    except ValueError as error:
        raise ValueError(f"{error} (kernel {kernel} on an input of size {size})") from None
    extra = checks.per_axis(
        op, "output_padding", 0 if output_padding is None else output_padding, rank, 0
    )
    pads = [] if isinstance(padding, str) else explicit_padding(op, padding, rank)
    out = []
    for i, (n, k, s, d) in enumerate(zip(size, kernel, stride, dilation, strict=True)):
        reach = (k - 1) * d + 1
        if extra[i] >= max(s, d):
            raise ValueError(
                f"{op}: output_padding {extra} must be less than stride {stride} "
                f"or dilation {dilation}"
            )
        if isinstance(padding, str):
            total = max(reach - 1 - (n - 1) % s, 0)
            total = total if output_padding is None else reach + extra[i] - s
            pads.append(_same_padding(op, padding, total))
        if output_padding is not None:
            count = (n - 1) * s + reach + extra[i] - sum(pads[i])
        else:
            count = (n + sum(pads[i]) - reach + (s - 1) * ceil_mode) // s + 1
            # Rounding up never adds a window that starts past the input.
            count -= ceil_mode and (count - 1) * s >= max(
                n + pads[i][0], n + sum(pads[i]) - reach + 1
            )
        if count < 1 or n < 1:
            raise ValueError(
                f"{op}: kernel {kernel} with dilation {dilation}, stride {stride} and padding "
                f"{padding} leaves no output for an input of size {size}"
            )
        out.append(count)
    begin, end = zip(*pads, strict=True)
    return Window(kernel, stride, dilation, begin, end, tuple(out))
