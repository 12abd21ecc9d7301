"""Convolution in its three directions, and im2col. A transposed one is the data gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from kancil import _core
from kancil._engine import checks
from kancil._engine.dispatch import describe, plain_layout, run
from kancil._engine.ir import Backward, Gradients, Kept, Op, Shape, Spec, Specs, Value
from kancil._ops.pointwise import channel_sums
from kancil._ops.window import slide

MOST_AXES = 8


@dataclass(frozen=True)
class _Convolution(Op):
    shape: Shape  # of the result
    stride: Shape
    dilation: Shape
    pad_begin: Shape
    groups: int
    onednn: bool = False  # use oneDNN's primitive even where another kernel is faster
    own: bool = False  # never use it

    def infer(self, xs: Specs) -> Specs:
        return (Spec(self.shape),)

    def keeps(self) -> Kept:
        return (0, 1), ()

    def turned(self, direction: type[Direction], shape: Shape) -> Direction:
        """The same convolution in another direction, whose result has this shape."""
        return direction(
            shape, self.stride, self.dilation, self.pad_begin, self.groups, self.onednn
        )


Direction = TypeVar("Direction", bound=_Convolution)


@dataclass(frozen=True)
class Conv(_Convolution):
    """Of (x, W, optional bias)."""

    kernel = "conv"
    takes_epilogue = True
    inference: bool = False
    sliced: bool = False  # prefer a kernel that can be a link of a chain

    def gradient(self, c: Backward) -> Gradients:
        x, w = c.x[:2]
        # dx comes last, so that it is still in cache for the op before this one.
        db = channel_sums(c.dy) if any(c.needs[2:]) else None
        dw = run(self.turned(ConvBackwardWeights, w.shape), x, c.dy) if c.needs[1] else None
        dx = run(self.turned(ConvBackwardData, x.shape), c.dy, w) if c.needs[0] else None
        return dx, dw, db


@dataclass(frozen=True)
class ConvBackwardData(_Convolution):
    """Of (dy, W)."""

    kernel = "conv_backward_data"
    takes_epilogue = True

    def gradient(self, c: Backward) -> Gradients:
        x, w = c.x
        dw = run(self.turned(ConvBackwardWeights, w.shape), c.dy, x) if c.needs[1] else None
        return run(self.turned(Conv, x.shape), c.dy, w) if c.needs[0] else None, dw


@dataclass(frozen=True)
class ConvBackwardWeights(_Convolution):
    """Of (x, dy)."""

    kernel = "conv_backward_weights"

    def gradient(self, c: Backward) -> Gradients:
        x, dy = c.x
        return [
            run(self.turned(ConvBackwardData, x.shape), dy, c.dy) if c.needs[0] else None,
            run(self.turned(Conv, dy.shape), x, c.dy) if c.needs[1] else None,
        ]


@dataclass(frozen=True)
class PointwiseBackwardParameters(_Convolution):
    """Takes (x, dy) of a dense 1x1 convolution to (dW, dbias)."""

    kernel = "pointwise_backward_parameters"

    def infer(self, xs: Specs) -> Specs:
        return Spec(self.shape), Spec(self.shape[:1])


@dataclass(frozen=True)
class ConvBackward(_Convolution):
    """Takes (dy, W, x) to (dx, dW). Its family declines where the two alone are faster."""

    kernel = "conv_backward"
    takes_epilogue = True
    sliced: bool = False

    def infer(self, xs: Specs) -> Specs:
        return xs[2], xs[1]


def convolution(
    op: str,
    xs: Specs,
    stride: Any,
    padding: Any,
    dilation: Any,
    group: Any,
    output_padding: Any = None,
    *,
    onednn: bool = False,
) -> Conv | ConvBackwardData:
    """Checks (x, W, optional bias). With an `output_padding` the convolution is transposed."""
    checks.floats(op, xs)
    x, w = xs[0].shape, xs[1].shape
    checks.spatial_rank(op, x, MOST_AXES)
    if len(w) != len(x) or 0 in w:
        raise ValueError(f"{op}: input {x} needs a non-empty weight with {len(x)} axes, not {w}")
    groups = checks.integer(op, "group", group, -math.inf)
    if groups < 1 or x[1] % groups or w[0] % groups:
        raise ValueError(
            f"{op}: group={groups} must be positive and divide both the {x[1]} channels of input "
            f"{x} and the first axis of weight {w}"
        )
    transposed = output_padding is not None
    expected, channels = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    if x[1] != expected:
        raise ValueError(
            f"{op}: input has {x[1]} channels, but weight {w} with group={groups} "
            f"expects {expected}"
        )
    if xs[2:] and xs[2].shape != (channels,):
        raise ValueError(f"{op}: the bias must have shape ({channels},), not {xs[2].shape}")
    window = slide(op, x[2:], w[2:], stride, padding, dilation, output_padding=output_padding)
    return (ConvBackwardData if transposed else Conv)(
        (x[0], channels, *window.out),
        window.stride,
        window.dilation,
        window.pad_begin,
        groups,
        onednn,
    )


def pack_weight(op: Conv | ConvBackwardData, x: Value, w: Value) -> None:
    """Moves a parameter, once, to the layout of its gradient, which the update then keeps."""
    if w.packed or w.array is None or not x.spec.size:
        return
    specs = (x.spec, Spec(op.shape))[:: 1 if isinstance(op, Conv) else -1]
    describe(op, (x.spec, w.spec))
    _, request = describe(op.turned(ConvBackwardWeights, w.shape), specs)
    kernel = _core.prepare(x.device._native, request, [plain_layout(spec) for spec in specs])
    # Padding tiny channel counts to whole blocks would multiply the work of the update.
    if kernel.outputs[0].bytes <= max(16 * w.spec.size, 1 << 16):
        w.array.arrange(w.device._native, kernel.outputs[0])
    w.packed = True


@dataclass(frozen=True)
class Im2col(Op):
    kernel = "im2col"
    shape: Shape  # of the result
    window: Shape
    stride: Shape
    dilation: Shape
    pad_begin: Shape
    positions: Shape

    def infer(self, xs: Specs) -> Specs:
        checks.floats(self.kernel, xs)
        return (Spec(self.shape),)

    def gradient(self, c: Backward) -> Gradients:
        adjoint = Im2col if isinstance(self, Col2im) else Col2im
        return [run(adjoint(**{**vars(self), "shape": c.x[0].shape}), c.dy)]


@dataclass(frozen=True)
class Col2im(Im2col):
    kernel = "col2im"
