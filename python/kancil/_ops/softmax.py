"""Softmax and its cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass

from kancil import _checks
from kancil._dispatch import run
from kancil._ir import Backward, Gradients, Kept, Op, Spec, Specs
from kancil._ops.elementwise import MUL


@dataclass(frozen=True)
class Softmax(Op):
    """Over the axes from `begin` up to `end`, together."""

    kernel = "softmax"
    begin: int
    end: int

    def infer(self, xs: Specs) -> Specs:
        _checks.floats("softmax", xs)
        return xs[:1]

    def keeps(self) -> Kept:
        return (), (0,)

    def gradient(self, c: Backward) -> Gradients:
        return [run(SoftmaxBackward(self.begin, self.end), c.y[0], c.dy)]


@dataclass(frozen=True)
class SoftmaxBackward(Softmax):
    kernel = "softmax_backward"


@dataclass(frozen=True)
class CrossEntropy(Op):
    """Takes (logits, targets, optional class weights) to (the loss, its gradient)."""

    kernel = "cross_entropy"
    ignore_index: tuple[int, ...]
    smoothing: float

    def infer(self, xs: Specs) -> Specs:
        op = "softmax_cross_entropy"
        _checks.floats(op, (xs[0], *xs[2:]))
        x, t = xs[0].shape, xs[1].shape
        if len(x) < 2 or x[1] == 0:
            raise ValueError(f"{op}: logits must be (N, classes, spatial...), not {x}")
        indices = (x[0], *x[2:])
        if t not in (x, indices, (x[0], 1, *x[2:])):
            raise ValueError(
                f"{op}: logits {x} need labels of shape {indices} or distributions of shape {x}, "
                f"not {t}"
            )
        if xs[2:] and xs[2].shape != x[1:2]:
            raise ValueError(f"{op}: weight must have shape {x[1:2]}, not {xs[2].shape}")
        return Spec((1,)), xs[0]

    def keeps(self) -> Kept:
        return (), (1,)

    def gradient(self, c: Backward) -> Gradients:
        return [run(MUL, c.y[1], c.dy)]
