"""Applying a pointwise function, clipping and comparing."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING

import numpy as np

from kancil._engine.dispatch import upload
from kancil._engine.ir import float32
from kancil._engine.mode import saves_gradients
from kancil._ops.pointwise import Unary
from kancil.tensor._base import TensorBase, as_one_op, call, check_tensors, mark
from kancil.tensor._combine import combine
from kancil.tensor._measure import gaps_of

if TYPE_CHECKING:
    from kancil.tensor._tensor import Tensor


def unary(function: str, x: Tensor, a: float = 0.0, b: float = 0.0) -> Tensor:
    check_tensors(function, x)
    return call(Unary(function, a, b), x)


def compared(op: str, t: Tensor, x: Tensor | float) -> Tensor:
    check_tensors(op, t, *[x] * (not isinstance(x, numbers.Real)))
    result: Tensor = getattr(t, f"__{op}__")(x)
    return result


def _bound(name: str, value: Tensor | float, x: Tensor) -> Tensor | float:
    if isinstance(value, TensorBase):
        return value
    if not isinstance(value, numbers.Real | np.ndarray) or np.size(value) != 1:
        raise TypeError(f"clip: {name} must be a number or a Tensor, not {value!r}")
    number = value if isinstance(value, float) else float(np.asarray(value).item())
    if x.dtype == float32 or not (number.is_integer() or math.isinf(number)):
        return number
    return x._constant(upload(np.array(np.clip(number, -(2**31), 2**31 - 1), np.int32), x.device))


def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """x limited to [min, max]. The gradient passes at the bounds, and is 0 beyond them."""
    check_tensors("clip", x)
    given = -math.inf if min is None else min, math.inf if max is None else max
    low, high = _bound("min", given[0], x), _bound("max", given[1], x)
    if not any(isinstance(bound, TensorBase) for bound in given) and not given[0] <= given[1]:
        raise ValueError(f"clip: min {min} must not be above max {max}")
    if x.dtype == float32 and isinstance(low, float) and isinstance(high, float):
        y = call(Unary("clip", float(low), float(high), closed=True), x)
        return mark(y, gaps_of(low, high)) if saves_gradients() else y
    y = combine("min", combine("max", x, low), high)
    return as_one_op(y, x, *(bound for bound in given if isinstance(bound, TensorBase)))
