"""Exporting the ops that slide a window."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from kancil._engine.ir import Shape
from kancil._graph.graph import Node
from kancil._ops.conv import Col2im, Conv, ConvBackwardData, Im2col
from kancil._ops.pool import AveragePool, MaxPool, Upsample
from kancil.sonnx._node import Array
from kancil.sonnx._writer import Writer


def _overhang(op: Any, size: Shape, window: Shape, positions: Shape) -> list[int]:
    """For each axis, how far the last window reaches past the input. It may fall short."""
    axes = zip(size, window, positions, op.stride, op.dilation, op.pad_begin, strict=True)
    return [(out - 1) * s + (k - 1) * d + 1 - begin - n for n, k, out, s, d, begin in axes]


def _geometry(op: Any, overhang: list[int]) -> dict[str, Any]:
    # Padding that no window reaches changes nothing, and runtimes prefer it equal on both sides.
    ends = [
        begin if 0 <= begin - over < stride else max(over, 0)
        for begin, over, stride in zip(op.pad_begin, overhang, op.stride, strict=True)
    ]
    return {"strides": op.stride, "dilations": op.dilation, "pads": (*op.pad_begin, *ends)}


def _padded(w: Writer, x: str, pads: Shape, value: float) -> str:
    rank = len(pads) // 2
    return w("Pad", x, w.ints([0, 0, *pads[:rank], 0, 0, *pads[rank:]]), w.floats(value))


def _cells(op: Any, axis: int, positions: int) -> Array:
    """The cells of each window along one axis, as (taps, positions), counting the padding."""
    taps = np.arange(op.window[axis])[:, None] * op.dilation[axis]
    return taps + np.arange(positions) * op.stride[axis]  # type: ignore[no-any-return]


def conv(w: Writer, op: Conv, node: Node, *xs: str) -> str:
    size, window = (x.shape[2:] for x in node.inputs[:2])
    geometry = _geometry(op, _overhang(op, size, window, op.shape[2:]))
    return w("Conv", *xs, kernel_shape=window, group=op.groups, **geometry)


def conv_transpose(w: Writer, op: ConvBackwardData, node: Node, *xs: str) -> str:
    size, window = (x.shape[2:] for x in node.inputs)
    overhang = _overhang(op, op.shape[2:], window, size)
    return w(
        "ConvTranspose",
        *xs,
        kernel_shape=window,
        group=op.groups,
        strides=op.stride,
        dilations=op.dilation,
        pads=(*op.pad_begin, *(max(over, 0) for over in overhang)),
        output_padding=[max(-over, 0) for over in overhang],
    )


def im2col(w: Writer, op: Im2col, node: Node, x: str) -> str:
    (batch, channels, *size), rank = node.inputs[0].shape, len(op.window)
    pads = _geometry(op, _overhang(op, tuple(size), op.window, op.positions))["pads"]
    x = _padded(w, x, pads, 0)
    for axis in reversed(range(rank)):
        x = w("Gather", x, w.store(_cells(op, axis, op.positions[axis])), axis=2 + axis)
    order = (0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))
    shape = (batch, channels * math.prod(op.window), math.prod(op.positions))
    return w.reshape(w("Transpose", x, perm=order), shape)


def col2im(w: Writer, op: Col2im, node: Node, x: str) -> str:
    geometry = _geometry(op, _overhang(op, op.shape[2:], op.window, op.positions))
    return w("Col2Im", x, w.ints(op.shape[2:]), w.ints(op.window), **geometry)


def pool(w: Writer, op: AveragePool, node: Node, x: str) -> str:
    """Padding stands in for `ceil_mode`, on whose last window runtimes disagree."""
    size, positions = node.inputs[0].shape[2:], op.shape[2:]
    overhang = _overhang(op, size, op.window, positions)
    settings = {"kernel_shape": op.window, **_geometry(op, overhang)}
    # ONNX Runtime refuses padding as wide as the window.
    narrow = all(pad < k for pad, k in zip(settings["pads"], op.window * 2, strict=True))
    if isinstance(op, MaxPool):
        x = x if narrow else _padded(w, x, settings.pop("pads"), -math.inf)
        return w("MaxPool", x, **settings)
    within = all(over <= end for over, end in zip(overhang, op.pad_end, strict=True))
    if narrow and (within or not op.count_padding):
        return w("AveragePool", x, count_include_pad=int(op.count_padding), **settings)
    gains = []
    for axis, (n, begin, end) in enumerate(zip(size, op.pad_begin, op.pad_end, strict=True)):
        low, high = (0, begin + n + end) if op.count_padding else (begin, begin + n)
        cells = _cells(op, axis, positions[axis])
        gains.append(len(cells) / np.maximum(((cells >= low) & (cells < high)).sum(0), 1))
    means = w("AveragePool", _padded(w, x, settings.pop("pads"), 0), **settings)
    return w("Div", means, w.floats(1 / functools.reduce(np.multiply.outer, gains)))


def _interpolated(w: Writer, x: str, op: Upsample, axis: int, old: int) -> str:
    out, step = np.arange(op.shape[axis]), op.step[axis - 2]
    if op.mode == "area":
        first, end = out * old // len(out), -(-(out + 1) * old // len(out))
        cells = first[:, None] + np.arange((end - first).max())
        shares = ((cells < end[:, None]) / (end - first)[:, None])[
            (..., *[None] * len(op.shape[axis + 1 :]))
        ]
        taps = w("Gather", x, w.store(np.minimum(cells, end[:, None] - 1)), axis=axis)
        return w("ReduceSum", w("Mul", taps, w.floats(shares)), w.ints([axis + 1]), keepdims=0)
    if op.mode == "nearest":
        places = np.floor(out * step * (1 + 1e-15)).clip(0, old - 1)
        return w("Gather", x, w.store(places.astype(np.int64)), axis=axis)
    at = ((out + 0.5) * step - 0.5).clip(0, old - 1)
    share = (at % 1).reshape(-1, *[1] * len(op.shape[axis + 1 :]))
    terms = (
        w("Mul", w("Gather", x, w.store(places.astype(np.int64)), axis=axis), w.floats(weights))
        for places, weights in ((np.floor(at), 1 - share), (np.ceil(at), share))
    )
    return w("Add", *terms)


def upsample(w: Writer, op: Upsample, node: Node, x: str) -> str:
    axes = list(zip(node.inputs[0].shape[2:], op.shape[2:], op.step, strict=True))
    if op.mode == "area" and all(old % new == 0 for old, new, _ in axes):
        window = [old // new for old, new, _ in axes]
        return w("AveragePool", x, kernel_shape=window, strides=window)
    by_size = all(step == old / new for old, new, step in axes)
    if op.mode == "nearest" and by_size and all(new % old == 0 for old, new, _ in axes):
        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif op.mode == "linear" and (op.align_corners or by_size):
        transform = "align_corners" if op.align_corners else "half_pixel"
        settings = {"coordinate_transformation_mode": transform}
    else:
        # Indices leave nothing to another runtime's rounding: in float32, 90 * 0.7 is not below 63.
        for axis, (old, _, _) in enumerate(axes, 2):
            x = _interpolated(w, x, op, axis, old)
        return x
    return w("Resize", x, "", "", w.ints(op.shape), mode=op.mode, **settings)
