"""Batch, instance, group and layer normalization."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kancil._engine.dispatch import apply
from kancil._engine.ir import Backward, Gradients, Kept, Op, Spec, Specs, int32


@dataclass(frozen=True)
class Norm(Op):
    """Takes (x, scale, bias) to (y, mean, biased variance). `groups` is 0 for batch statistics.

    When `frozen`, the statistics are inputs instead. Fusion can make it add a last input, clip
    the result to [low, high], and give a mask of where the gradient passes the clip.

    Or it can give it an `epilogue`, an expression of the further inputs and, last, the normalized
    value. `keeps_affine` adds an output from which the gradient's kernel gets that value again.
    """

    kernel = "norm"
    groups: int
    eps: float
    frozen: bool = False
    onednn: bool = False
    adds: bool = False
    masks: bool = False
    low: float = -math.inf
    high: float = math.inf
    gate: tuple[float, float] = (-math.inf, math.inf)  # the open interval that the mask marks
    epilogue: str = ""
    keeps_affine: bool = False
    momentum: float = 0.1  # of a frozen one's statistics, which only export reads

    def infer(self, xs: Specs) -> Specs:
        batch, channels = xs[0].shape[:2]
        statistics = Spec((batch, self.groups) if self.groups else (channels,))
        # The kernel decides the mask's real size.
        extras = [Spec((1,), int32)] * self.masks
        extras += [Spec((batch if self.groups else 1, 2, channels))] * self.keeps_affine
        return xs[0], *[statistics] * (0 if self.frozen else 2), *extras

    def keeps(self) -> Kept:
        return ((0, 1, 3, 4), ()) if self.frozen else ((0, 1), (1, 2))

    def gradient(self, c: Backward) -> Gradients:
        op = NormBackward(self.groups, self.eps, self.frozen, self.onednn)
        return apply(op, c.x[0], c.dy, c.x[1], *(c.x[3:] if self.frozen else c.y[1:]))


@dataclass(frozen=True)
class NormBackward(Op):
    """Takes (x, dy, scale, mean, variance) to (dx, dscale, dbias).

    Fusion can add two inputs, a mask and a second dy, and an output: mask * (dy + second dy).
    It can also add a last input, on which dx `accumulates`.

    With a `prologue`, dy is that expression of the further inputs and, last, the normalized value.
    The forward kernel's affine output then takes dy's place among the inputs.
    """

    kernel = "norm_backward"
    groups: int
    eps: float
    frozen: bool = False
    onednn: bool = False
    masks: bool = False
    adds: bool = False
    keeps_gradient: bool = False
    accumulates: bool = False
    prologue: str = ""

    def infer(self, xs: Specs) -> Specs:
        return xs[0], xs[2], xs[2], *[xs[0]] * self.keeps_gradient


@dataclass(frozen=True)
class LayerNorm(Op):
    """Takes (x, scale, bias) to (y, mean, biased variance), over the axes that scale has."""

    kernel = "layer_norm"
    eps: float

    def infer(self, xs: Specs) -> Specs:
        statistics = Spec(xs[0].shape[: -len(xs[1].shape)])
        return xs[0], statistics, statistics

    def keeps(self) -> Kept:
        return (0, 1), (1, 2)

    def gradient(self, c: Backward) -> Gradients:
        return apply(LayerNormBackward(self.eps), c.x[0], c.dy, c.x[1], *c.y[1:])


@dataclass(frozen=True)
class LayerNormBackward(Op):
    kernel = "layer_norm_backward"
    eps: float

    def infer(self, xs: Specs) -> Specs:
        return xs[0], xs[2], xs[2]


@dataclass(frozen=True)
class RunningStatistics(Op):
    """Takes (running mean, running variance, mean, biased variance) to the first two, updated."""

    kernel = "running_statistics"
    momentum: float
    samples: int

    def infer(self, xs: Specs) -> Specs:
        return xs[:2]
