"""Functions of one and two elements, and sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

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
    no_second_derivative,
)
from kancil._ops.shape import reshape

COMPARISONS = frozenset(["less", "less_equal", "equal", "not_equal"])
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Row:
    """Python's half of a function whose formula is a row in cpp/simd/elementwise.cpp.

    As a decorator, it is the row of the formula that has the decorated function's name.
    """

    # What the gradient reads, and so what is kept. Only a function of two may read both.
    reads: Literal["input", "output", "both", "nothing"] = "input"
    # An ONNX op, followed by the attributes that stand for the constants; or a composition, which
    # takes (writer, node, the inputs' names) to the result's name.
    onnx: str | Callable[..., str] | None = None
    # For a function of two: each takes (a, b, y, dy) to that input's gradient, still broadcast.
    slopes: tuple[Callable[[Value, Value, Value, Value], Value] | None, ...] = ()
    # For a function of one: from (the Value that its gradient reads, a, b), the slope's derivative
    # by that value, or None where that is 0.
    curve: Callable[[Value, float, float], Value | None] | None = None
    stepwise: bool = False  # whether its slope is 0 wherever it has one
    on_integers: bool = False  # whether two int32 give an int32

    def __call__(self, function: F) -> F:
        ROWS[function.__name__] = self
        return function

    def keeps(self, inputs: Shape) -> Kept:
        return inputs * (self.reads in ("input", "both")), (0,) * (self.reads in ("output", "both"))


ROWS: dict[str, Row] = {}  # filled by rows.py, int8.py and autograd
_NO_ROW = Row()


def row_of(function: str) -> Row:
    return ROWS.get(function, _NO_ROW)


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
        return ((0,), ()) if self.closed else row_of(self.function).keeps((0,))

    def backward(self) -> UnaryBackward:
        """The op that takes (the value kept, dy) to dx."""
        if not self.closed:
            return UnaryBackward(self.function, self.a, self.b)
        return UnaryBackward(self.function, -_just_above(-self.a), _just_above(self.b))

    def gradient(self, c: Backward) -> Gradients:
        if self.function == "affine":
            return [scaled(c.dy, self.a)]
        if c.taped and not (row_of(self.function).curve or row_of(self.function).stepwise):
            raise no_second_derivative(self.function)
        return [run(self.backward(), c.y[0] if self.keeps()[1] else c.x[0], c.dy)]


@dataclass(frozen=True)
class UnaryBackward(Unary):
    kernel = "unary_backward"

    def keeps(self) -> Kept:
        return (0, 1), ()

    def gradient(self, c: Backward) -> Gradients:
        (kept, dy), curve = c.x, row_of(self.function).curve
        bend = curve(kept, self.a, self.b) if curve and c.needs[0] else None
        return [
            bend and run(MUL, run(MUL, c.dy, dy), bend),
            run(self, kept, c.dy) if c.needs[1] else None,
        ]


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
        return row_of(self.function).on_integers

    def infer(self, xs: Specs) -> Specs:
        shape = broadcast_shapes(self.function, xs[0].shape, xs[1].shape)
        if self.closed_on_integers() and xs[0].dtype == xs[1].dtype:
            return (Spec(shape, xs[0].dtype),)
        if self.function not in COMPARISONS:  # which take any mix of dtypes, exactly
            checks.floats(self.function, xs)
        return (Spec(shape),)

    def keeps(self) -> Kept:
        return row_of(self.function).keeps((0, 1))

    def gradient(self, c: Backward) -> Gradients:
        return [
            sum_to(slope(c.x[0], c.x[1], c.y[0], c.dy), x.shape) if needed and slope else None
            for slope, x, needed in zip(row_of(self.function).slopes, c.x, c.needs, strict=False)
        ]


ADD, SUB, MUL, DIV = Binary("add"), Binary("sub"), Binary("mul"), Binary("div")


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
class RunningSum(Op):
    """Each element plus those before it along `axis`, or with `reverse`, those after it."""

    kernel = "running_sum"

    axis: int
    reverse: bool = False

    def infer(self, xs: Specs) -> Specs:
        return xs

    def gradient(self, c: Backward) -> Gradients:
        return [run(RunningSum(self.axis, not self.reverse), c.dy)]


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
