"""The floats that `average`, `l1` and `l2` give for a tracked tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kancil._engine.tape import Gaps
from kancil.tensor._base import TensorBase
from kancil.tensor._gaps import gaps_if_tracked, merged

_CAUSE = (
    "a number from tensor.average, l1() or l2(), which has no gradient. Compute it as a tensor, "
    "with autograd.reduce_mean or reduce_sum; if it is meant as a constant, take float() of it"
)


def _measure(value: Any, gaps: Gaps) -> Any:
    if not gaps or not isinstance(value, float | np.floating):
        return value
    result = Measure(value)
    result.gaps = gaps
    return result


def gaps_of(*operands: object) -> Gaps:
    return merged(*(x.gaps for x in operands if isinstance(x, Measure)))


def _keeping_gaps(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: _measure(method(*operands), gaps_of(*operands))


class Measure(float):
    """A float that remembers, through arithmetic, that a gradient ends at it. It holds no tape."""

    __slots__ = ("gaps",)
    gaps: Gaps

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        plain = [float(x) if isinstance(x, Measure) else x for x in operands]
        return _measure(getattr(ufunc, method)(*plain, **options), gaps_of(*operands))

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return float, (float(self),)


for _name in ("add", "sub", "mul", "truediv", "mod", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Measure, _method, _keeping_gaps(getattr(float, _method)))
for _method in ("__neg__", "__pos__", "__abs__"):
    setattr(Measure, _method, _keeping_gaps(getattr(float, _method)))


def measured(value: float, source: TensorBase) -> float:
    result: float = _measure(value, gaps_if_tracked(_CAUSE, source))
    return result
