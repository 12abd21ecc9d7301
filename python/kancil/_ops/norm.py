"""Batch, instance, group and layer normalization."""

from __future__ import annotations

from dataclasses import dataclass

from kancil._engine.dispatch import apply
from kancil._engine.ir import Backward, Gradients, Kept, Op, Spec, Specs
from kancil.device import Device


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
