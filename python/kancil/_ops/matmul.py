"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kancil._engine import checks
from kancil._engine.dispatch import run
from kancil._engine.ir import Backward, Gradients, Kept, Op, Spec, Specs, Value
from kancil._ops.pointwise import broadcast_shapes, sum_to


@dataclass(frozen=True)
class Matmul(Op):
    """a @ b over the last two axes, plus an optional third input: a bias for each column."""

    kernel = "matmul"
    transpose_a: bool = False
    transpose_b: bool = False
    packs: bool = False  # b is a constant matrix, worth moving to the layout that suits the kernel

    def infer(self, xs: Specs) -> Specs:
        checks.floats("matmul", xs)
        a, b = xs[0].shape, xs[1].shape
        if min(len(a), len(b)) < 2:
            raise ValueError(f"matmul: needs at least 2 axes on each side, not {a} and {b}")
        rows, inner = a[-2:][:: -1 if self.transpose_a else 1]
        other, columns = b[-2:][:: -1 if self.transpose_b else 1]
        if inner != other:
            raise ValueError(
                f"matmul: cannot multiply {a} by {b}: the inner sizes are {inner} and {other}"
            )
        if xs[2:] and xs[2].shape != (columns,):
            raise ValueError(f"matmul: the bias must have shape ({columns},), not {xs[2].shape}")
        return (Spec((*broadcast_shapes("matmul", a, b, -2), rows, columns)),)

    def keeps(self) -> Kept:
        return (0, 1), ()

    def gradient(self, c: Backward) -> Gradients:
        a, b, dy, ta, tb = c.x[0], c.x[1], c.dy, self.transpose_a, self.transpose_b
        rules: list[Callable[[], Value]] = [
            lambda: run(Matmul(tb, True), b, dy) if ta else run(Matmul(False, not tb), dy, b),
            lambda: run(Matmul(True, ta), dy, a) if tb else run(Matmul(not ta, False), a, dy),
            lambda: dy,
        ]
        return [
            sum_to(rule(), x.shape) if needed else None
            for rule, x, needed in zip(rules, c.x, c.needs, strict=False)
        ]
