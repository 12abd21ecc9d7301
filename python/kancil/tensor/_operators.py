"""Python's elementwise operators on two operands."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np

from kancil.tensor._base import TensorBase, check_tensors
from kancil.tensor._combine import combine

if TYPE_CHECKING:
    from kancil.tensor._tensor import Tensor


class Operators(TensorBase):
    _update: Callable[[str, object], Tensor]

    def _combine(self, function: str, other: object, reflected: bool = False) -> Tensor:
        if not isinstance(other, TensorBase | numbers.Real | np.bool_):
            if isinstance(other, np.ndarray):
                check_tensors(function, other)
            return cast("Tensor", NotImplemented)
        return combine(function, other, self) if reflected else combine(function, self, other)

    def _compare(self, function: str, other: object, reflected: bool = False) -> Tensor:
        result = self._combine(function, other, reflected)
        if result is not NotImplemented:
            result._is_comparison = True
        return result

    def __add__(self, other: Tensor | float) -> Tensor:
        return self._combine("add", other)

    def __radd__(self, other: Tensor | float) -> Tensor:
        return self._combine("add", other, reflected=True)

    def __iadd__(self, other: Tensor | float) -> Tensor:
        return self._update("add", other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self._combine("sub", other)

    def __rsub__(self, other: Tensor | float) -> Tensor:
        return self._combine("sub", other, reflected=True)

    def __isub__(self, other: Tensor | float) -> Tensor:
        return self._update("sub", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self._combine("mul", other)

    def __rmul__(self, other: Tensor | float) -> Tensor:
        return self._combine("mul", other, reflected=True)

    def __imul__(self, other: Tensor | float) -> Tensor:
        return self._update("mul", other)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return self._combine("div", other)

    def __rtruediv__(self, other: Tensor | float) -> Tensor:
        return self._combine("div", other, reflected=True)

    def __itruediv__(self, other: Tensor | float) -> Tensor:
        return self._update("div", other)

    def __floordiv__(self, other: Tensor | float) -> Tensor:
        return self._combine("floor_div", other)

    def __rfloordiv__(self, other: Tensor | float) -> Tensor:
        return self._combine("floor_div", other, reflected=True)

    def __mod__(self, other: Tensor | float) -> Tensor:
        return self._combine("mod", other)

    def __rmod__(self, other: Tensor | float) -> Tensor:
        return self._combine("mod", other, reflected=True)

    def __pow__(self, other: Tensor | float) -> Tensor:
        return self._combine("pow", other)

    def __rpow__(self, other: Tensor | float) -> Tensor:
        return self._combine("pow", other, reflected=True)

    def __lt__(self, other: Tensor | float) -> Tensor:
        return self._compare("less", other)

    def __le__(self, other: Tensor | float) -> Tensor:
        return self._compare("less_equal", other)

    def __gt__(self, other: Tensor | float) -> Tensor:
        return self._compare("less", other, reflected=True)

    def __ge__(self, other: Tensor | float) -> Tensor:
        return self._compare("less_equal", other, reflected=True)

    def __eq__(self, other: Tensor | float) -> Tensor:  # type: ignore[override]
        return self._compare("equal", other)

    def __ne__(self, other: Tensor | float) -> Tensor:  # type: ignore[override]
        return self._compare("not_equal", other)

    def _logical(self, function: str, other: Tensor) -> Tensor:
        """On masks, in which all but 0 is true."""
        if not isinstance(other, TensorBase | bool | np.bool_):
            check_tensors("&, | or ^", other)
        return combine(function, self != 0, other != 0) != 0

    def __and__(self, other: Tensor) -> Tensor:
        return self._logical("mul", other)

    def __or__(self, other: Tensor) -> Tensor:
        return self._logical("add", other)

    def __xor__(self, other: Tensor) -> Tensor:
        return self._logical("sub", other)

    def __invert__(self) -> Tensor:
        return self == 0

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __hash__ = object.__hash__
