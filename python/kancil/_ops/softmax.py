"""Softmax and its cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass

from kancil._engine import checks
from kancil._engine.dispatch import run
from kancil._engine.ir import (
    Backward,
    Gradients,
    Kept,
    Op,
    Spec,
    Specs,
    Value,
    no_second_derivative,
)
from kancil._ops.formula import Formula
from kancil._ops.index import ArgExtreme, Gather
from kancil._ops.pointwise import DIV, MASK, MUL, SUB, Sum, Unary, scaled
from kancil._ops.shape import reshape


@dataclass(frozen=True)
class Softmax(Op):
    """Over the axes from `begin` up to `end`, together."""

    kernel = "softmax"
    begin: int
    end: int

    def infer(self, xs: Specs) -> Specs:
        checks.floats("softmax", xs)
        return xs[:1]

    def keeps(self) -> Kept:
        return (), (0,)

    def gradient(self, c: Backward) -> Gradients:
        if c.taped:
            y, dy = Formula(c.y[0]), Formula(c.dy)
            return [(y * (dy - (y * dy).sum(tuple(range(self.begin, self.end))))).value]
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
    soft: bool = False  # whether the targets are distributions that take a gradient

    def infer(self, xs: Specs) -> Specs:
        op = "softmax_cross_entropy"
        checks.floats(op, (xs[0], *xs[2:]))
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
        return (0, 1) * self.soft, (1,)

    def gradient(self, c: Backward) -> Gradients:
        if c.taped:
            raise no_second_derivative("softmax_cross_entropy", '. With reduction="none" it has')
        dx = run(MUL, c.y[1], c.dy)
        return [dx, run(MUL, self._target_slope(*c.x), c.dy)] if self.soft and c.needs[1] else [dx]

    def _target_slope(self, x: Value, t: Value, weight: Value | None = None) -> Value:
        """Dividing `t` by its sum takes from each class's cost the mean cost under `t`."""
        over_classes = Sum((1,))
        below_peak = run(SUB, x, run(Gather(1, True), x, run(ArgExtreme(1, True), x)))
        log_sum = run(Unary("log"), run(over_classes, run(Unary("exp"), below_peak)))
        cost = run(SUB, log_sum, below_peak)
        if weight:
            cost = run(MASK, cost, reshape(weight, (x.shape[1], *[1] * len(x.shape[2:]))))
        total = run(over_classes, t)
        mean = run(DIV, run(over_classes, run(MASK, cost, t)), total)
        slope = run(DIV, run(SUB, cost, mean), total)
        # A position whose targets are all 0 is left out of the loss.
        counted = run(Unary("abs"), run(Unary("sign"), total))
        return scaled(run(MASK, slope, counted), (1 - self.smoothing) / max(total.spec.size, 1))
