"""Matrix products."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from kancil._engine import checks
from kancil._engine.dispatch import apply, run
from kancil._engine.ir import Backward, Gradients, Kept, Op, Shape, Spec, Specs, Value
from kancil._ops.pointwise import broadcast_shapes, sum_to
from kancil._ops.shape import reshape


@dataclass(frozen=True)
class Matmul(Op):
    """a @ b over the last two axes, plus an optional third input: a bias for each column."""

    kernel = "matmul"
    takes_epilogue = True
    transpose_a: bool = False
    transpose_b: bool = False
    packs: bool = False  # b is a constant matrix, worth moving to the layout that suits the kernel
    # The gradient of a shared matrix. Both sides have the same leading axes, which are summed too.
    folds: bool = False
    sums: bool = False  # a second result is the sum of b's rows: the gradient of a bias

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
        if self.folds:
            return (Spec((rows, columns)), Spec((columns,)))[: 1 + self.sums]
        return (Spec((*broadcast_shapes("matmul", a, b, -2), rows, columns)),)

    def keeps(self) -> Kept:
        return (0, 1), ()

    def gradient(self, c: Backward) -> Gradients:
        a, b, dy, ta, tb = c.x[0], c.x[1], c.dy, self.transpose_a, self.transpose_b
        da = db = bias = None
        if c.needs[0]:
            op, xs = (Matmul(tb, True), (b, dy)) if ta else (Matmul(False, not tb), (dy, b))
            da = _summed_to(a.shape, op, *xs)
        biased = any(c.needs[2:])
        # In bfloat16 the product reads dy rounded, and oneDNN's takes no sums.
        own = (dy.device.precision, dy.device.kernels) == ("float32", "auto") and not c.taped
        if biased and c.needs[1] and own and not tb and len(b.shape) == 2 and a.spec.size:
            op = Matmul(not ta, folds=True, sums=True)
            return [da, *apply(op, a, dy)]
        if c.needs[1]:
            op, xs = (Matmul(True, ta), (dy, a)) if tb else (Matmul(not ta, False), (a, dy))
            db = _summed_to(b.shape, op, *xs)
        if biased:
            bias = sum_to(dy, c.x[2].shape)
        return [da, db, bias][: len(c.x)]


def _summed_to(shape: Shape, op: Matmul, a: Value, b: Value) -> Value:
    """The product, with the broadcasting from `shape` undone."""
    if math.prod(shape[:-2]) == 1 and math.prod(a.shape[:-2] + b.shape[:-2]) != 1:
        return reshape(run(replace(op, folds=True), a, b), shape)
    return sum_to(run(op, a, b), shape)
