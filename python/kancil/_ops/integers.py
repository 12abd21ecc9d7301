"""Arithmetic on int32 that is exact, and raises where a result does not fit or does not exist."""

from __future__ import annotations

from dataclasses import dataclass

from kancil._engine.ir import Op, Shape, Spec, Specs, int32
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import Binary, RunningSum, Sum

DIVISIONS = frozenset(["floor_div", "trunc_div", "mod", "fmod"])


def _like(op: Op, xs: Specs) -> Specs:
    """The shapes that `op` gives for floats."""
    return tuple(Spec(y.shape, int32) for y in op.infer(tuple(Spec(x.shape) for x in xs)))


@dataclass(frozen=True)
class Exact(Op):
    """One of DIVISIONS, "add", "sub", "mul" or "pow", broadcasting. A power rounds toward zero."""

    kernel = "exact"
    function: str

    def infer(self, xs: Specs) -> Specs:
        if any(x.dtype != int32 for x in xs):
            raise TypeError(f"{self.function}: exact arithmetic needs int32 on both sides")
        return _like(Binary(self.function), xs)


@dataclass(frozen=True)
class IntegerSum(Op):
    """The sum over `axes`, which stay with length 1, over `divisor` and rounded toward zero."""

    kernel = "integer_sum"
    axes: Shape
    divisor: int = 1

    def infer(self, xs: Specs) -> Specs:
        return _like(Sum(self.axes), xs)


@dataclass(frozen=True)
class IntegerMatmul(Op):
    kernel = "integer_matmul"

    def infer(self, xs: Specs) -> Specs:
        return _like(Matmul(), xs)


def can_fail(op: object, xs: Specs) -> bool:
    """Whether it is an op on integers that checks their values."""
    if isinstance(op, Binary):
        return op.function in DIVISIONS and xs[0].dtype == int32
    if isinstance(op, RunningSum):
        return xs[0].dtype == int32
    return isinstance(op, Exact | IntegerSum | IntegerMatmul)
