"""Batch normalization with the statistics of all ranks' batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kancil._engine.dispatch import apply, download, run, upload
from kancil._engine.ir import Backward, Gradients, Kept, Op, Spec, Value, no_second_derivative
from kancil._engine.mode import current, is_training
from kancil._ops.norm import Norm, NormBackward
from kancil._ops.pointwise import ADD, MUL
from kancil._ranks import world
from kancil.autograd._norm import shaped
from kancil.layer._activation import activation_function
from kancil.layer._base import check_rank
from kancil.layer._norm import _BatchNorm
from kancil.tensor import Tensor
from kancil.tensor._base import OpNode, track


def _pooled(
    xs: Sequence[Value], samples: int, eps: float, momentum: float, what: str
) -> list[Value]:
    """From this rank's mean and variance and the running ones: all ranks', and -gain / count."""
    mean, variance, *running = (download(x).astype(np.float64) for x in xs)
    moments = samples * np.stack([np.ones_like(mean), mean, variance + mean**2])
    counts, total, squares = world().sum(moments, f"the statistics of {what}")
    count = counts.max(initial=0)
    if count == 1:
        raise ValueError(
            f"SyncBatchNorm: training needs more than one value per channel over all ranks, "
            f"but {what} has 1"
        )
    results = [mean, variance, *running, np.zeros_like(mean)]
    if count:
        mean = total / count
        variance = np.maximum(squares / count - mean**2, 0)
        news = mean, variance * count / (count - 1)
        blended = ((1 - momentum) * a + momentum * b for a, b in zip(running, news, strict=True))
        results = [mean, variance, *blended, -1 / np.sqrt(variance + eps) / count]
    return [upload(result.astype(np.float32), xs[0].device) for result in results]


@dataclass(frozen=True)
class _Synchronized(Op):
    """The gradient rule of normalizing (x, scale, bias) with (mean, variance, -gain / count)."""

    eps: float
    what: str

    def keeps(self) -> Kept:
        return (0, 1, 3, 4, 5), ()

    def _summed(self, xs: Sequence[Value]) -> list[Value]:
        sums = world().sum(np.stack([download(x) for x in xs]), f"the gradient of {self.what}")
        return [upload(row, xs[0].device) for row in sums]

    def gradient(self, c: Backward) -> Gradients:
        if c.taped:
            raise no_second_derivative("SyncBatchNorm")
        x, scale, _, mean, variance, factor = c.x
        dx, *own = apply(NormBackward(0, self.eps, frozen=True), x, c.dy, scale, mean, variance)
        if c.needs[0]:
            # What passes through the statistics is itself a normalization of x.
            sums = current.scope.host(self._summed, own, (scale.spec,) * 2)
            factor = run(MUL, factor, scale)
            slope, level = (run(MUL, total, factor) for total in sums)
            dx = run(ADD, run(Norm(0, self.eps, frozen=True), x, slope, level, mean, variance), dx)
        return dx, *own


class SyncBatchNorm(_BatchNorm):
    """Batch normalization of 2-D to 5-D input over the batches of all ranks, of whatever sizes.

    In training, every rank must call it at the same point. It takes `BatchNorm2d`'s arguments, and
    is the same as that in eval mode, when frozen, and in a world of one.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.frozen or not is_training() or world().size == 1:
            return super().forward(x)
        name, eps, what = "SyncBatchNorm", self.eps, self.name or "a SyncBatchNorm"
        check_rank(self, x, *self._ranks)
        scale, bias = (
            shaped(name, n, getattr(self, n), x, x.shape[1:2]) for n in ("scale", "bias")
        )
        samples, xs = x.shape[0] * math.prod(x.shape[2:]), [t._value for t in (x, scale, bias)]
        running, momentum = (self.running_mean, self.running_var), self.momentum
        mean, variance, *blended, factor = current.scope.host(
            lambda own: _pooled(own, samples, eps, momentum, what),
            [*apply(Norm(0, eps), *xs)[1:], *(t._value for t in running)],
            (Spec(scale.shape),) * 5,
        )
        y = Tensor._of(run(Norm(0, eps, frozen=True), *xs, mean, variance))
        saved, constant = (
            [*xs, mean, variance, factor],
            Tensor(device=x.device, requires_grad=False),
        )
        rule = _Synchronized(eps, what)
        inputs = [x, scale, bias, *[constant] * 3]
        track(lambda: OpNode(rule, saved, [y._value], Tensor, inputs), inputs, [y])
        for t, value in zip(running, blended, strict=True):
            t._overwrite(value)
        return activation_function(name, self.activation)(y)
