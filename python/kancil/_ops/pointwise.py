"""Functions of one and two elements, and sums."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import run
from kancil._engine.ir import (
    Backward,
    Gradients,
    Kept,
    Op,
    Shape,
    Spec,
    Specs,
    Value,
    float32,
    int32,
)
from kancil._ops.create import scalar
from kancil._ops.shape import reshape

# Their slope follows from the output, so the input need not be kept.
_FROM_OUTPUT = frozenset(["clip", "sigmoid", "tanh", "exp", "sqrt", "root", "reciprocal"])
_ON_INTEGERS = frozenset(["add", "sub", "mul", "mul_or_zero", "floor_div", "max", "min", "left"])
COMPARISONS = frozenset(["less", "less_equal", "equal", "not_equal"])
# Their slope is 0 wherever they have one.
STEPWISE = COMPARISONS | {"floor_div", "sign", "ceil", "floor", "round", "rounde"}
_REMAINDERS = ("mod", "fmod")


def _just_above(bound: float) -> float:
    """The next float32 that kernels, which take denormals for 0, can tell from `bound`."""
    tiny = float(np.finfo(np.float32).tiny)
    with np.errstate(over="ignore", under="ignore"):
        return tiny if abs(bound) < tiny else float(np.nextafter(np.float32(bound), np.inf))


@dataclass(frozen=True)
class Unary(Op):
    """One row of the table in cpp/simd/elementwise.cpp, with its constants."""

    kernel = "unary"
    function: str
    a: float = 0.0
    b: float = 0.0
    closed: bool = False  # whether a clip's gradient passes at its bounds too

    @property
    def label(self) -> str:
        name = "relu" if (self.function, self.a, self.b) == ("clip", 0, math.inf) else self.function
        return self.kernel.replace("unary", name)

    def infer(self, xs: Specs) -> Specs:
        checks.floats("relu or clip" if self.function == "clip" else self.function, xs)
        return xs[:1]

    def keeps(self) -> Kept:
        if self.function == "affine":
            return (), ()
        return ((), (0,)) if self.function in _FROM_OUTPUT and not self.closed else ((0,), ())

    def backward(self) -> UnaryBackward:
        """The op that takes (the value kept, dy) to dx."""
        if not self.closed:
            return UnaryBackward(self.function, self.a, self.b)
        return UnaryBackward(self.function, -_just_above(-self.a), _just_above(self.b))

    def gradient(self, c: Backward) -> Gradients:
        if self.function == "affine":
            return [scaled(c.dy, self.a)]
        return [run(self.backward(), c.y[0] if self.keeps()[1] else c.x[0], c.dy)]


@dataclass(frozen=True)
class UnaryBackward(Unary):
    kernel = "unary_backward"


def broadcast_shapes(op: str, a: Shape, b: Shape, end: int | None = None) -> Shape:
    """Of the axes before `end`."""
    given, a, b = f"{a} and {b}", a[:end], b[:end]
    rank = max(len(a), len(b))
    pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ValueError(f"{op}: shapes {given} do not broadcast")
    return tuple(n if m == 1 else m for m, n in pairs)


@dataclass(frozen=True)
class Binary(Op):
    """One row of the table in cpp/simd/elementwise.cpp, broadcasting as NumPy does."""

    kernel = "binary"
    function: str

    @property
    def label(self) -> str:
        return self.function

    def closed_on_integers(self) -> bool:
        return self.function in _ON_INTEGERS

    def infer(self, xs: Specs) -> Specs:
        shape = broadcast_shapes(self.function, xs[0].shape, xs[1].shape)
        if self.closed_on_integers() and xs[0].dtype == xs[1].dtype:
            return (Spec(shape, xs[0].dtype),)
        if self.function not in COMPARISONS:  # which take any mix of dtypes, exactly
            checks.floats(self.function, xs)
        return (Spec(shape),)

    def keeps(self) -> Kept:
        reads = self.function not in STEPWISE | {"add", "sub"}
        return (0, 1) * reads, (0,) * (self.function in ("div", "pow", *_REMAINDERS))

    def gradient(self, c: Backward) -> Gradients:
        if self.function in STEPWISE:
            return ()
        return [
            sum_to(slope(c), x.shape) if needed else None
            for slope, x, needed in zip((self._left, self._right), c.x, c.needs, strict=True)
        ]

    def _left(self, c: Backward) -> Value:
        a, b = c.x
        if self.function in ("add", "sub", *_REMAINDERS):
            return c.dy
        if self.function == "pow":
            lower = run(Binary("pow"), a, run(Unary("affine", 1, -1), b))
            return run(MUL, run(Binary("mul_or_zero"), lower, b), c.dy)
        if self.function in ("bce", "prelu"):
            return run(MUL, run(Binary(f"{self.function}_slope"), a, b), c.dy)
        if self.function in ("max", "min"):  # a tie goes to the left
            return run(MASK, c.dy, run(Binary("less_equal"), *self._if_left_wins(a, b)))
        return run(self, c.dy, b)

    def _right(self, c: Backward) -> Value:
        a, b = c.x
        if self.function in ("add", "sub"):
            return c.dy if self.function == "add" else scaled(c.dy, -1)
        if self.function == "pow":
            # At 0 ** 0 the slope is taken from above, where it is 0.
            both_zero = run(MUL, *(run(Binary("equal"), v, scalar(0, v.device)) for v in (a, b)))
            log = run(Unary("log"), run(ADD, a, both_zero))
            return run(MUL, run(Binary("mul_or_zero"), log, c.y[0]), c.dy)
        if self.function == "div":
            return scaled(run(self, run(MUL, c.dy, c.y[0]), b), -1)
        if self.function in ("max", "min"):
            return run(MASK, c.dy, run(Binary("less"), *self._if_left_wins(b, a)))
        if self.function in _REMAINDERS:
            a = run(Binary("div"), run(Binary("sub"), c.y[0], a), b)
        if self.function == "bce":
            a = scaled(a, -1)
        if self.function == "prelu":
            a = run(Unary("clip", -math.inf, 0), a)
        return run(MUL, c.dy, a)

    def _if_left_wins(self, a: Value, b: Value) -> tuple[Value, Value]:
        """The two in rising order."""
        return (b, a) if self.function == "max" else (a, b)


ADD, MUL = Binary("add"), Binary("mul")


@dataclass(frozen=True)
class Scale(Binary):
    """Multiplies or divides by a constant second input, so the first need not be kept."""

    def keeps(self) -> Kept:
        return (1,), ()

    def gradient(self, c: Backward) -> Gradients:
        return [sum_to(run(self, c.dy, c.x[1]), c.x[0].shape)]


# The first input where the second is 1, and 0 where it is 0, even against NaN.
MASK = Scale("mul_or_zero")


@dataclass(frozen=True)
class Expand(Op):
    """Broadcasts to `shape`. It takes its input twice, being the function that picks the left."""

    kernel = "binary"
    label = "expand"
    shape: Shape
    function: str = "left"

    def infer(self, xs: Specs) -> Specs:
        return (Spec(broadcast_shapes("expand", xs[0].shape, self.shape), xs[0].dtype),)

    def gradient(self, c: Backward) -> Gradients:
        return [sum_to(c.dy, c.x[0].shape)]


@dataclass(frozen=True)
class Sum(Op):
    """scale * the sum of term(x) over `axes`, which stay with length 1."""

    kernel = "sum"
    axes: Shape
    scale: float = 1.0
    term: str = "identity"  # or "abs" or "square"

    def infer(self, xs: Specs) -> Specs:
        checks.floats("sum", xs)
        return (Spec(tuple(1 if i in self.axes else n for i, n in enumerate(xs[0].shape))),)

    def keeps(self) -> Kept:
        return (0,) * (self.term != "identity"), ()

    def gradient(self, c: Backward) -> Gradients:
        dy = scaled(c.dy, self.scale * (2 if self.term == "square" else 1))
        if self.term == "identity":
            return [run(Expand(c.x[0].shape), dy, dy)]
        return [run(MUL if self.term == "square" else Binary("sign_times"), c.x[0], dy)]


@dataclass(frozen=True)
class Length(Op):
    """The L2 norm of all the elements, of shape (1,). It has no gradient."""

    kernel = "length"
    scale: float = 1.0
    term: str = "square"

    def infer(self, xs: Specs) -> Specs:
        return (Spec((1,)),)


@dataclass(frozen=True)
class Cast(Op):
    """Between float32 and int32, rounding toward zero."""

    kernel = "cast"

    def infer(self, xs: Specs) -> Specs:
        return (Spec(xs[0].shape, int32 if xs[0].dtype == float32 else float32),)


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else run(Unary("affine", factor, -0.0), x)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes broadcasting from `shape`."""
    if x.shape == shape:
        return x
    aligned = (1,) * (len(x.shape) - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(aligned) if n != x.shape[i])
    return reshape(run(Sum(axes), x) if axes else x, shape)


def channel_sums(x: Value) -> Value:
    """The gradient of a bias on axis 1."""
    return reshape(run(Sum((0, *range(2, len(x.shape)))), x), x.shape[1:2])
