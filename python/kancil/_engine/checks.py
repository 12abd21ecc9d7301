"""Checks of arguments, whose errors name the op, the rule and the value."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kancil._engine.ir import Shape, Specs, float32

LARGEST = 2**31 - 1
MOST_AXES = 12
_FLAGS = (int, float, np.bool_, np.number)


def is_sequence(value: object) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integer(op: str, name: str, value: Any, low: float = 1, high: float = LARGEST) -> int:
    try:
        result = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, not {value!r}") from None
    if not low <= result <= high:
        raise ValueError(f"{op}: {name} must be from {low} to {high}, not {result}")
    return result


def real(op: str, name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number within the closed range."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be a number, not {value!r}")
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{op}: {name} must be finite and within [{low}, {high}], not {value}")
    return float(value)


def flag(op: str, name: str, value: Any) -> bool:
    """None and 0 are false, and 1 is true. Anything else was probably meant for another place."""
    if value is not None and not (isinstance(value, _FLAGS) and value in (0, 1)):
        raise TypeError(f"{op}: {name} must be True or False, not {value!r}")
    return bool(value)


def choice(op: str, name: str, value: Any, allowed: Iterable[str]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise ValueError(f"{op}: {name} must be one of {', '.join(allowed)}, not {value!r}")
    return value.lower()


def integers(op: str, name: str, value: Any, low: float = 0, high: float = math.inf) -> Shape:
    """One integer or a sequence of them."""
    values = tuple(value) if is_sequence(value) else (value,)
    for v in values:
        if type(v) is not int or not low <= v <= high:
            return tuple(integer(op, name, v, low, high) for v in values)
    return values


def per_axis(op: str, name: str, value: Any, rank: int, low: int = 1) -> Shape:
    result = integers(op, name, value, low, LARGEST)
    if len(result) == rank:
        return result
    if is_sequence(value):
        raise ValueError(f"{op}: {name} {value} must have a value for each of {rank} spatial axes")
    return result * rank


def axis(op: str, value: Any, shape: Shape, *, spare: int = 0) -> int:
    """An axis of `shape`, counted from the front. `spare` allows that many past the last."""
    if type(value) is int and 0 <= value < len(shape):
        return value
    result = integer(op, "axis", value, -math.inf, math.inf)
    if not -len(shape) <= result < len(shape) + spare:
        raise ValueError(f"{op}: axis {result} is out of range for shape {shape}")
    return result + len(shape) * (result < 0)


def floats(op: str, xs: Specs) -> None:
    for x in xs:
        if x.dtype != float32:
            raise TypeError(
                f"{op}: needs float32 tensors, but the one of shape {x.shape} has dtype int32; "
                "convert it with as_type('float')"
            )


def spatial_rank(op: str, shape: Sequence[int], most: int = 3) -> int:
    if not 3 <= len(shape) <= most + 2:
        raise ValueError(
            f"{op}: input must be (N, C, spatial...) with 1 to {most} spatial axes, "
            f"not {tuple(shape)}"
        )
    return len(shape) - 2


def alike(a: Shape, b: Shape) -> bool:
    """Whether the shapes are equal, or differ in rank and only by axes of length 1."""
    if len(a) == len(b):
        return a == b
    return [n for n in a if n != 1] == [n for n in b if n != 1]
