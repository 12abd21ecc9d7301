"""Pooling and upsampling."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from kancil._engine import checks
from kancil._engine.dispatch import run
from kancil._engine.ir import Backward, Gradients, Kept, Op, Shape, Spec, Specs, int32
from kancil._ops.create import scalar
from kancil._ops.index import Gather
from kancil._ops.pointwise import MASK, Binary, Sum
from kancil._ops.shape import reshape
from kancil._ops.window import slide


@dataclass(frozen=True)
class _Resampling(Op):
    """A linear map whose `backward` form is its transpose."""

    takes_epilogue = True
    shape: Shape  # of the result

    def infer(self, xs: Specs) -> Specs:
        checks.floats(self.kernel, xs[:1])
        return (Spec(self.shape),)

    def gradient(self, c: Backward) -> Gradients:
        turned: dict[str, Any] = {"shape": c.x[0].shape, "backward": not vars(self)["backward"]}
        return [run(type(self)(**vars(self) | turned), c.dy)]


@dataclass(frozen=True)
class AveragePool(_Resampling):
    kernel = "avg_pool"
    window: Shape
    stride: Shape
    dilation: Shape
    pad_begin: Shape
    pad_end: Shape
    count_padding: bool = False
    backward: bool = False


@dataclass(frozen=True)
class MaxPool(AveragePool):
    """Gives the maxima, and their positions in the input."""

    kernel = "max_pool"

    def infer(self, xs: Specs) -> Specs:
        return *super().infer(xs), Spec(self.shape, int32)

    def keeps(self) -> Kept:
        return (), (1,)

    def gradient(self, c: Backward) -> Gradients:
        return [run(MaxPoolBackward(**vars(replace(self, shape=c.x[0].shape))), c.dy, c.y[1])]


@dataclass(frozen=True)
class MaxPoolBackward(AveragePool):
    kernel = "max_pool_backward"

    def keeps(self) -> Kept:
        return (1,), ()

    def gradient(self, c: Backward) -> Gradients:
        """A window that lies wholly in the padding has the position -1."""
        dy, places = (reshape(v, (*v.shape[:2], math.prod(v.shape[2:]))) for v in (c.dy, c.x[1]))
        inside = run(Binary("less_equal"), scalar(0, dy.device), places)
        return [reshape(run(MASK, run(Gather(2, True), dy, places), inside), c.x[0].shape)]


@dataclass(frozen=True)
class Upsample(_Resampling):
    kernel = "upsample"
    mode: str  # "nearest", "linear", or "area": the mean of the cells that an output touches
    step: tuple[float, ...]  # in the input, between neighbouring outputs
    align_corners: bool
    backward: bool = False


@dataclass(frozen=True)
class GlobalAverage(Sum):
    """A sum whose gradient is a pooling's, and so arrives in the convolutions' layout."""

    @classmethod
    def of(cls, shape: Shape) -> GlobalAverage:
        return cls(tuple(range(2, len(shape))), 1 / max(math.prod(shape[2:]), 1))

    def gradient(self, c: Backward) -> Gradients:
        size = c.x[0].shape[2:]
        if len(size) > 3:
            return super().gradient(c)
        ones, zeros = (1,) * len(size), (0,) * len(size)
        return [run(AveragePool(c.x[0].shape, size, ones, ones, zeros, zeros, backward=True), c.dy)]


def pooling(
    kind: type[AveragePool],
    x: Shape,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> AveragePool:
    checks.spatial_rank(kind.kernel, x)
    stride = kernel if stride is None else stride
    w = slide(kind.kernel, x[2:], kernel, stride, padding, dilation, ceil_mode=bool(ceil_mode))
    return kind((*x[:2], *w.out), *w[:5], bool(count_padding))
