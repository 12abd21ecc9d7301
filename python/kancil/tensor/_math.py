"""Applying a pointwise function, comparing, and summing over axes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

from kancil._engine import checks
from kancil._engine.ir import Shape, int32
from kancil._ops.integers import IntegerSum
from kancil._ops.pointwise import Sum, Unary
from kancil.tensor._base import as_one_op, call, check_tensors
from kancil.tensor._tensor import Tensor

Axes = Sequence[int] | int | None


def unary(function: str, x: Tensor, a: float = 0.0, b: float = 0.0) -> Tensor:
    check_tensors(function, x)
    return call(Unary(function, a, b), x)


def chosen_axes(op: str, x: Tensor, axes: Axes) -> Shape:
    """In rising order and counted from the front. None means all."""
    check_tensors(op, x)
    given = range(x.ndim()) if axes is None else checks.integers(op, "axis", axes, -math.inf)
    chosen = tuple(sorted(checks.axis(op, axis, x.shape) for axis in given))
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{op}: axes {axes} name an axis of shape {x.shape} twice")
    return chosen


def without_axes(x: Tensor, axes: Shape) -> Tensor:
    return x.reshape([n for i, n in enumerate(x.shape) if i not in axes])


def summed(op: str, x: Tensor, axes: Axes, keepdims: int, *, mean: bool = False) -> Tensor:
    chosen, keepdims = chosen_axes(op, x, axes), checks.flag(op, "keepdims", keepdims)
    count = math.prod(x.shape[i] for i in chosen) if mean else 1
    whole = x.dtype == int32 and not mean
    y = call(IntegerSum(chosen) if whole else Sum(chosen, 1 / max(count, 1)), x)
    return as_one_op(y if keepdims else without_axes(y, chosen), x)


def compared(op: str, t: Tensor, x: Tensor | float) -> Tensor:
    check_tensors(op, t, *[x] * (not isinstance(x, numbers.Real)))
    result: Tensor = getattr(t, f"__{op}__")(x)
    return result
