"""Functions of one element, and of the elements at one place in several tensors."""

from __future__ import annotations

import functools
import math

from kancil._engine import checks
from kancil._engine.ir import Shape
from kancil._engine.mode import is_training
from kancil._ops.create import Random, draw
from kancil._ops.pointwise import Scale
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors
from kancil.tensor._combine import combine, floats
from kancil.tensor._math import clip as clip
from kancil.tensor._math import compared, unary


def _binary(function: str, a: Tensor, b: Tensor) -> Tensor:
    check_tensors(function, a, b)
    return combine(function, a, b)


def relu(x: Tensor) -> Tensor:
    """max(x, 0). NaN stays NaN, and the gradient at 0 is 0."""
    check_tensors("relu", x)
    return unary("clip", x, 0.0, math.inf)


def relu6(x: Tensor) -> Tensor:
    """Unlike clip(x, 0, 6), it has no gradient at 0 and 6."""
    return unary("clip", x, 0.0, 6.0)


def negative(x: Tensor) -> Tensor:
    """-x."""
    check_tensors("negative", x)
    return -x


def identity(x: Tensor) -> Tensor:
    """The same values in storage of their own."""
    check_tensors("identity", x)
    return x.clone()


def add(a: Tensor, b: Tensor) -> Tensor:
    """a + b, broadcasting."""
    return _binary("add", a, b)


def sub(a: Tensor, b: Tensor) -> Tensor:
    """a - b, broadcasting."""
    return _binary("sub", a, b)


def mul(x: Tensor, y: Tensor) -> Tensor:
    """x * y, broadcasting."""
    return _binary("mul", x, y)


def div(a: Tensor, b: Tensor) -> Tensor:
    """a / b, broadcasting."""
    return _binary("div", a, b)


def pow(a: Tensor, b: Tensor) -> Tensor:
    """a ** b, broadcasting."""
    return _binary("pow", a, b)


def dropout_ratio(*args: float, seed: int | None = None, ratio: float | None = None) -> float:
    """The ratio among SINGA's arguments: (ratio) or (seed, ratio), or either by name."""
    named = {"seed": seed, "ratio": ratio}
    places = ["ratio"] if len(args) == 1 and ratio is None else ["seed", "ratio"][: len(args)]
    if len(args) > 2 or any(named[name] is not None for name in places):
        raise TypeError(f"dropout: takes (x, ratio) or (x, seed, ratio), not {args} and {named}")
    named.update(zip(places, args, strict=True))
    op = f"dropout, which reads {args} as ({', '.join(places)})" if args else "dropout"
    if named["seed"] is not None:
        checks.integer(op, "seed", named["seed"], -math.inf, math.inf)
    return 0.5 if named["ratio"] is None else checks.real(op, "ratio", named["ratio"], 0, 1)


def dropout(x: Tensor, *args: float, seed: int | None = None, ratio: float | None = None) -> Tensor:
    """In training, zeroes each element with probability `ratio` and scales the rest up to match.

    It is `dropout(x, ratio)` or SINGA's `dropout(x, seed, ratio)`, and the ratio is 0.5 by default.
    The mask comes from the device's random state, whatever the seed.
    """
    check_tensors("dropout", x)
    ratio = dropout_ratio(*args, seed=seed, ratio=ratio)
    if not is_training() or ratio == 0:
        return x.clone()
    return dropped(x, ratio, x.shape)


def dropped(x: Tensor, ratio: float, shape: Shape) -> Tensor:
    """One draw for each element of `shape`, which broadcasts to that of x."""
    checks.floats("dropout", (x._value.spec,))
    survivors = Random(shape, "bernoulli", 1 - ratio, 1 / (1 - ratio) if ratio < 1 else 0)
    mask = Tensor._of(draw(survivors, x.device, per_sample=True))
    return call(Scale("mul"), x, Tensor(data=mask, requires_grad=False))


def across(op: str, function: str, xs: tuple[Tensor, ...]) -> Tensor:
    check_tensors(op, *xs)
    if not xs:
        raise ValueError(f"{op}: needs at least one tensor, but was given none")
    if op == "mean":  # a sum of integers could wrap
        xs = tuple(map(floats, xs))
    y = functools.reduce(functools.partial(combine, function), xs) if xs[1:] else xs[0].clone()
    return as_one_op(y / len(xs) if op == "mean" else y, *xs)


def sum(*xs: Tensor) -> Tensor:
    """The tensors added together. `reduce_sum` sums within one."""
    return across("sum", "add", xs)


def mean(*xs: Tensor) -> Tensor:
    """The mean of the tensors' elements at each place. `reduce_mean` averages within one."""
    return across("mean", "add", xs)


def max(*xs: Tensor) -> Tensor:
    """The largest of the tensors' elements at each place. The first of equals gets the gradient."""
    return across("max", "max", xs)


def min(*xs: Tensor) -> Tensor:
    """As `max`, for the smallest."""
    return across("min", "min", xs)


def less(x: Tensor, y: Tensor) -> Tensor:
    """1 where x < y, and else 0."""
    return compared("lt", x, y)


def greater(x: Tensor, y: Tensor) -> Tensor:
    """1 where x > y, and else 0."""
    return compared("gt", x, y)


def equal(x: Tensor, y: Tensor) -> Tensor:
    """1 where x == y, and else 0."""
    return compared("eq", x, y)


def _and(a: Tensor, b: Tensor) -> Tensor:
    """1 where neither is 0, and else 0."""
    check_tensors("_and", a, b)
    return a & b


def _or(a: Tensor, b: Tensor) -> Tensor:
    """1 where either is not 0, and else 0."""
    check_tensors("_or", a, b)
    return a | b


def _xor(a: Tensor, b: Tensor) -> Tensor:
    """1 where exactly one is 0, and else 0."""
    check_tensors("_xor", a, b)
    return a ^ b


def _not(x: Tensor) -> Tensor:
    """1 where x is 0, and else 0."""
    check_tensors("_not", x)
    return x == 0


def cast(x: Tensor, to: int | str) -> Tensor:
    """Converts by value to tensor.float32 or tensor.int32; floats round toward zero."""
    check_tensors("cast", x)
    return x.as_type(to)
