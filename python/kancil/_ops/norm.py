"""Batch, instance, group and layer normalization."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kancil._engine.dispatch import apply
from kancil._engine.ir import Backward, Gradients, Kept, Op, Shape, Spec, Specs
from kancil._ops.formula import Formula
from kancil._ops.pointwise import sum_to
from kancil._ops.shape import reshape
from kancil.device import Device


def _spelled_out(c: Backward, shape: Shape, vector: Shape, axes: Shape, eps: float) -> Gradients:
    """A norm's gradients by ops that have gradients of their own. Its statistics are over `axes`
    of x as `shape`, or else are its last two inputs.
    """

    def mean(v: Formula) -> Formula:
        return v.sum(axes, 1 / max(math.prod(shape[i] for i in axes), 1))

    x, dy = (Formula(v).reshape(shape) for v in (c.x[0], c.dy))
    scale, *frozen = (Formula(v).reshape(vector) for v in (c.x[1], *c.x[3:]))
    centred = x - (frozen[0] if frozen else mean(x))
    gain = ((frozen[1] if frozen else mean(centred**2)) + eps) ** -0.5
    normal, dx = centred * gain, dy * scale
    if not frozen:
        dx = dx - mean(dx) - normal * mean(dx * normal)
    terms = zip((dx * gain, dy * normal, dy), (shape, vector, vector), c.x, strict=False)
    return [reshape(sum_to(term.value, to), given.shape) for term, to, given in terms]


@dataclass(frozen=True)
class Norm(Op):
    """Takes (x, scale, bias) to (y, mean, biased variance). `groups` is 0 for batch statistics.

    When `frozen`, the statistics are inputs instead. `keeps_affine` adds an output, from which a
    prologue of the gradient's kernel gets y again.
    """

    kernel = "norm"
    takes_epilogue = True
    groups: int
    eps: float
    frozen: bool = False
    onednn: bool = False
    keeps_affine: bool = False
    momentum: float = 0.1  # of a frozen one's statistics, which only export reads

    def is_ours(self, device: Device) -> bool:
        """Whether it runs on Kancil's own kernels, which take every expression."""
        return bool(self.groups) or not (self.onednn or device.kernels == "onednn")

    def infer(self, xs: Specs) -> Specs:
        batch, channels = xs[0].shape[:2]
        statistics = Spec((batch, self.groups) if self.groups else (channels,))
        affine = [Spec((batch if self.groups else 1, 2, channels))] * self.keeps_affine
        return xs[0], *[statistics] * (0 if self.frozen else 2), *affine

    def keeps(self) -> Kept:
        return ((0, 1, 3, 4), ()) if self.frozen else ((0, 1), (1, 2))

    def gradient(self, c: Backward) -> Gradients:
        if c.taped:
            batch, channels, *spatial = c.x[0].shape
            groups = self.groups or channels
            shape = (batch, groups, channels // max(groups, 1), math.prod(spatial))
            axes = (2, 3) if self.groups else (0, 3)
            return _spelled_out(c, shape, (1, *shape[1:3], 1), axes, self.eps)
        op = NormBackward(self.groups, self.eps, self.frozen, self.onednn)
        return apply(op, c.x[0], c.dy, c.x[1], *(c.x[3:] if self.frozen else c.y[1:]))


@dataclass(frozen=True)
class NormBackward(Op):
    """Takes (x, dy, scale, mean, variance) to (dx, dscale, dbias).

    With a prologue, which makes dy, the forward kernel's affine output takes dy's place.
    """

    kernel = "norm_backward"
    takes_epilogue = True
    groups: int
    eps: float
    frozen: bool = False
    onednn: bool = False

    def infer(self, xs: Specs) -> Specs:
        return xs[0], xs[2], xs[2]


@dataclass(frozen=True)
class Moments(Op):
    """Takes x to the mean and the biased variance of each of a sample's groups."""

    kernel = "moments"
    groups: int

    def attributes(self) -> dict[str, object]:
        return Norm(self.groups, 1).attributes()

    def infer(self, xs: Specs) -> Specs:
        return (Spec((xs[0].shape[0], self.groups)),) * 2


@dataclass(frozen=True)
class FoldNorm(Op):
    """Finds the batch statistics of a 1x1 convolution's result from its input.

    Takes (x, W, scale, bias) to the operands (x, W, bias) of a convolution that gives the
    normalized result; the mean and the biased variance; and for the gradient, the covariance of x
    times W, and the mean of the new x.
    """

    kernel = "fold_norm"
    eps: float

    def infer(self, xs: Specs) -> Specs:
        x, w, scale, _ = xs
        return x, w, scale, scale, scale, w, Spec(x.shape[1:2])


@dataclass(frozen=True)
class FoldNormBackward(Op):
    """Takes the gradients of the convolution's three operands, and then the new x, W, scale, the
    variance and the last two outputs of `FoldNorm`, to (dx, dW, dscale).
    """

    kernel = "fold_norm_backward"
    eps: float

    def infer(self, xs: Specs) -> Specs:
        return xs[:3]


@dataclass(frozen=True)
class LayerNorm(Op):
    """Takes (x, scale, bias) to (y, mean, biased variance), over the axes that scale has."""

    kernel = "layer_norm"
    takes_epilogue = True
    eps: float

    def infer(self, xs: Specs) -> Specs:
        statistics = Spec(xs[0].shape[: -len(xs[1].shape)])
        return xs[0], statistics, statistics

    def keeps(self) -> Kept:
        return (0, 1), (1, 2)

    def gradient(self, c: Backward) -> Gradients:
        if c.taped:
            width = c.x[1].spec.size
            return _spelled_out(c, (c.y[1].spec.size, width), (1, width), (1,), self.eps)
        return apply(LayerNormBackward(self.eps), c.x[0], c.dy, c.x[1], *c.y[1:])


@dataclass(frozen=True)
class LayerNormBackward(Op):
    kernel = "layer_norm_backward"
    takes_epilogue = True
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
