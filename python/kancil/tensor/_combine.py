"""Functions of two operands, each a tensor or a number, and the dtypes that they compute in."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from kancil._engine.dispatch import upload
from kancil._engine.ir import float32, int32
from kancil._engine.mode import current, saves_gradients
from kancil._ops import create
from kancil._ops.integers import DIVISIONS, Exact
from kancil._ops.pointwise import COMPARISONS, Binary, Scale, Unary, row_of
from kancil.tensor._base import TensorBase, as_one_op, call, mark
from kancil.tensor._convert import by_value
from kancil.tensor._measure import Measure, gaps_of

if TYPE_CHECKING:
    from kancil.tensor._tensor import Tensor


# Those of cpp/simd/powers.h whose slopes are there too.
_FIXED_POWERS = 2, 3, 4, 0.5, -0.5, -1, -2


def floats(x: Tensor) -> Tensor:
    return x if x.dtype == float32 else x.as_type(float32)


def _among_integers(function: str, number: float, on_right: bool) -> np.generic:
    """An int32 or float32 that compares with every int32 as `number` does."""
    if math.isfinite(number) and number != math.floor(number):
        if function in ("equal", "not_equal"):
            return np.float32(math.nan)
        number = math.ceil(number) if (function == "less") == on_right else math.floor(number)
    return np.int32(number) if -(2**31) <= number < 2**31 else np.float32(number * math.inf)


def _operand(function: str, x: Any, other: Tensor, on_right: bool) -> Any:
    if isinstance(x, TensorBase):
        return x
    if other.dtype == int32 and function in COMPARISONS:
        value = upload(np.array(_among_integers(function, float(x), on_right)), other.device)
    elif other.dtype == int32 and function in DIVISIONS and isinstance(x, numbers.Integral):
        value = upload(by_value(function, float(x), int32), other.device)
    else:
        value = create.scalar(x, other.device)
    return other._constant(value)


def _divisor(function: str, b: Tensor) -> Tensor:
    """A dry run's inputs are placeholders, so an integer 0 in them is no fault."""
    if current.dry_run and not current.scope.records and function in DIVISIONS and b.dtype == int32:
        return b + (b == 0).as_type(int32)
    return b


def exactly(function: str, a: Tensor, b: Tensor) -> Tensor:
    """`Exact` on two int32 tensors."""
    return call(Exact(function), a, _divisor(function, b))


def combine(function: str, a: Any, b: Any) -> Tensor:
    """A row of the Binary table, on two tensors or on a tensor and a number."""
    y = _combined(function, a, b)
    if (
        (type(a) is Measure or type(b) is Measure)
        and not row_of(function).stepwise
        and saves_gradients()
    ):
        mark(y, gaps_of(a, b))
    return y


def _combined(function: str, a: Any, b: Any) -> Tensor:
    if function == "mul" and not isinstance(a, TensorBase):
        a, b = b, a
    left, right = isinstance(a, TensorBase), isinstance(b, TensorBase)
    op = (Scale if function in ("mul", "div") and not right else Binary)(function)
    operands: list[Tensor] = [a]
    if function == "pow" and not right and b in _FIXED_POWERS and a.dtype == float32:
        named = {2: "square", -1: "reciprocal"}.get(b)
        return call(Unary(named) if named else Unary("power", float(b)), *operands)
    operands = [_operand(function, a, b, False), _operand(function, b, a, True)]
    if function in COMPARISONS:
        return call(op, *operands)
    if function == "mod" and operands[0].dtype == operands[1].dtype == int32:
        return exactly(function, *operands)
    if operands[0].dtype != operands[1].dtype or not op.closed_on_integers():
        operands = [*map(floats, operands)]
    y = call(op, operands[0], _divisor(function, operands[1]))
    if left == right or function not in ("add", "sub", "div", "pow"):
        return y
    return as_one_op(y, operands[right])
