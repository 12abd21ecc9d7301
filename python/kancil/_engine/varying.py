"""A Python number that a recorded step takes as an input."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Known(NamedTuple):
    given: Sequence[Any]  # the numbers among a call's arguments
    results: list[Any]  # of the steps so far


Function = Callable[[Known], Any]


class Uses:
    """What one trace has done with the stand-ins."""

    def __init__(self, scope: Any) -> None:
        self.scope = scope
        self.pinned = False  # whether it has read a value, so that the graph holds for no other
        self.inputs: list[tuple[Function, Any]] = []  # each with its device
        self.steps: list[tuple[Function, object]] = []  # each with its outcome

    def redo(self, given: Sequence[Any]) -> Known | None:
        """The same arithmetic on other numbers, unless the body would have gone another way."""
        known = Known(given, [])
        for step, outcome in self.steps:
            known.results.append(step(known))
            if _outcome(known.results[-1]) is not outcome:
                return None
        return known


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


def _outcome(result: Any) -> object:
    """All that the body can learn of a result without pinning it."""
    return bool(result) if isinstance(result, bool | np.bool_) else type(result)


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    uses = next(x._uses for x in operands if type(x) is Varying)
    parts = [x._function if type(x) is Varying else (lambda _, x=x: x) for x in operands]
    try:
        result = function(*(x._number if type(x) is Varying else x for x in operands))
    except Exception:
        uses.pinned = True  # the body may catch it
        raise
    place = operator.itemgetter(len(uses.steps))
    uses.steps.append((lambda known: function(*[part(known) for part in parts]), _outcome(result)))
    if isinstance(result, bool | np.bool_):
        return result
    uses.pinned |= not isinstance(result, numbers.Real)
    return result if uses.pinned else Varying(uses, lambda known: place(known.results), result)


def _operator(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    def method(self: Varying, *others: Any) -> Any:
        if all(isinstance(other, numbers.Number) for other in others):
            return _applied(function, *(self, *others)[::order])
        return NotImplemented

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest, **options: function(self._pin(), *rest, **options)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name), 1))
for _name in _ARITHMETIC + _BITWISE:
    for _side, _order in ("", 1), ("r", -1):
        setattr(Varying, f"__{_side}{_name}__", _operator(vars(operator)[f"__{_name}__"], _order))
for _reader in (float, int, operator.index, hash, str, repr, format, round, np.array):
    setattr(Varying, f"__{_reader.__name__}__", _pinning(_reader))
