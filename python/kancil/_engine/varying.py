"""A Python number that a recorded step takes as an input."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Function = Callable[[Sequence[Any]], Any]  # of all the numbers among a call's arguments


class Uses:
    """What one trace has done with the stand-ins."""

    def __init__(self, scope: Any) -> None:
        self.scope = scope
        self.pinned = False  # whether it has read a value, so that the graph holds for no other
        self.inputs: list[tuple[Function, Any]] = []  # each with its device
        self.conditions: list[tuple[Function, bool]] = []


class Varying:
    """It acts as its number. Arithmetic and comparisons are noted, and any other use pins it."""

    __slots__ = ("_function", "_number", "_uses")

    def __init__(self, uses: Uses, function: Function, number: Any) -> None:
        self._uses, self._function, self._number = uses, function, number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._number)

    def _pin(self) -> Any:
        self._uses.pinned = True
        return self._number

    def as_input(self, value: Any) -> Any:
        """The recording's new argument, which has that Value in this call."""
        self._uses.inputs.append((self._function, value.device))
        return self._uses.scope.argument(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pin(), name)

    def __bool__(self) -> bool:
        return bool(_applied(bool, self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if (
            method == "__call__"
            and not options
            and all(isinstance(x, numbers.Real) for x in operands)
        ):
            return _applied(ufunc, *operands)
        pinned = [x._pin() if type(x) is Varying else x for x in operands]
        return getattr(ufunc, method)(*pinned, **options)


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    uses = next(x._uses for x in operands if type(x) is Varying)
    parts = [x._function if type(x) is Varying else (lambda _, x=x: x) for x in operands]
    result = function(*(x._number if type(x) is Varying else x for x in operands))

    def again(given: Sequence[Any]) -> Any:
        return function(*[part(given) for part in parts])

    if isinstance(result, bool | np.bool_):
        uses.conditions.append((again, bool(result)))
        return result
    uses.pinned |= not isinstance(result, numbers.Real)
    return result if uses.pinned else Varying(uses, again, result)


def _operator(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        if all(isinstance(other, numbers.Real) for other in others):
            return _applied(function, *(self, *others)[::order])
        return NotImplemented

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest, **options: function(self._pin(), *rest, **options)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
for _name in (*_ARITHMETIC, "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name), 1))
for _name in _ARITHMETIC:
    setattr(Varying, f"__r{_name}__", _operator(getattr(operator, _name), -1))
for _reader in (float, int, operator.index, hash, str, repr, format, round, np.array):
    setattr(Varying, f"__{_reader.__name__}__", _pinning(_reader))
