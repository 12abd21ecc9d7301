"""Convolution and im2col. Shapes are (N, C, spatial...).

`stride`, `dilation`, `kernel` and `output_padding` are an int or one per axis. `padding` may also
have a (begin, end) pair per axis, or be "same_upper" or "same_lower".
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from kancil._engine import checks
from kancil._engine.ir import Op, Shape
from kancil._ops.conv import Col2im, Conv, Im2col, convolution, pack_weight
from kancil._ops.pointwise import ADD, Expand
from kancil._ops.window import slide
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]


def conv(
    x: Tensor,
    W: Tensor,
    b: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    group: int = 1,
) -> Tensor:
    """Cross-correlation with W of shape (out, in / group, kernel...), plus a bias (out,)."""
    inputs = [x, W] if b is None else [x, W, b]
    check_tensors("conv", *inputs)
    op = convolution("conv", tuple(t._value.spec for t in inputs), stride, padding, dilation, group)
    multiplier = W.shape[0] // op.groups
    if op.groups == x.shape[1] > 1 and 1 < multiplier < 16 and x.device.kernels == "auto":
        # Repeating each channel makes it a plain depthwise convolution, which fills the vectors.
        batch, channels, *size = x.shape
        single = x.reshape(batch, channels, 1, *size)
        x = call(Expand((batch, channels, multiplier, *size)), single, single)
        x = x.reshape(batch, W.shape[0], *size)
        op = Conv(op.shape, op.stride, op.dilation, op.pad_begin, W.shape[0])
    if W.stores_grad:
        pack_weight(op, x._value, W._value)
    return as_one_op(call(op, x, *inputs[1:]), *inputs)


def conv_transpose(
    x: Tensor,
    W: Tensor,
    b: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    group: int = 1,
) -> Tensor:
    """The adjoint of `conv`, with W of shape (in, out / group, kernel...), plus a bias (out,)."""
    inputs = [x, W] if b is None else [x, W, b]
    check_tensors("conv_transpose", *inputs)
    specs = tuple(t._value.spec for t in inputs)
    extra = 0 if output_padding is None else output_padding
    op = convolution("conv_transpose", specs, stride, padding, dilation, group, extra)
    if W.stores_grad:
        pack_weight(op, x._value, W._value)
    y = call(op, x, W)
    if b is not None:
        y = call(ADD, y, b.reshape(b.size(), *[1] * (x.ndim() - 2)))
    return as_one_op(y, *inputs)


def _columns(
    name: str, image: Shape, kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
) -> tuple[Op, Op, Shape]:
    checks.spatial_rank(name, image, checks.MOST_AXES - 2)
    w = slide(name, image[2:], kernel, stride, padding, dilation)
    shape = (image[0], image[1] * math.prod(w.kernel), math.prod(w.out))
    window = (w.kernel, w.stride, w.dilation, w.pad_begin, w.out)
    return Im2col(shape, *window), Col2im(image, *window), shape


def im2col(
    x: Tensor, kernel: Sizes, *, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
) -> Tensor:
    """Each window as a column: (N, C * prod(kernel), positions)."""
    check_tensors("im2col", x)
    return call(_columns("im2col", x.shape, kernel, stride, padding, dilation)[0], x)


def col2im(
    cols: Tensor,
    spatial_shape: Sizes,
    kernel: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
) -> Tensor:
    """The adjoint of `im2col`: the columns go back to their windows, and overlaps add up."""
    check_tensors("col2im", cols)
    size = checks.integers("col2im", "spatial_shape", spatial_shape, 1)
    if cols.ndim() != 3:
        raise ValueError(f"col2im: needs (N, C * prod(kernel), positions), not {cols.shape}")
    taps = math.prod(checks.per_axis("col2im", "kernel", kernel, len(size)))
    image = (cols.shape[0], cols.shape[1] // taps, *size)
    _, op, expected = _columns("col2im", image, kernel, stride, padding, dilation)
    if cols.shape != expected:
        raise ValueError(
            f"col2im: kernel {kernel} on size {size} needs a multiple of {taps} rows and "
            f"{expected[2]} positions, not shape {cols.shape}"
        )
    return call(op, cols)
