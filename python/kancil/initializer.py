"""Functions that fill a weight in place, from its device's random state.

A matrix is (fan_in, fan_out). A convolution's weight is (out, in, kernel...).
"""

from __future__ import annotations

import math

from kancil import _checks
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "lecun_uniform",
]


def _fans(t: Tensor) -> tuple[float, float]:
    check_tensors("initializer", t)
    _checks.floats("initializer", (t._slot.value.spec,))
    if t.ndim() == 2:
        return t.shape[0], t.shape[1]
    if 3 <= t.ndim() <= 5:
        return t.shape[1] * math.prod(t.shape[2:]), t.shape[0] * math.prod(t.shape[2:])
    return math.sqrt(t.size()), math.sqrt(t.size())


def _normal(t: Tensor, gain: float, fan: float) -> None:
    t.gaussian(0, math.sqrt(gain / max(fan, 1)))


def _uniform(t: Tensor, gain: float, fan: float) -> None:
    bound = math.sqrt(3 * gain / max(fan, 1))
    t.uniform(-bound, bound)


def he_normal(t: Tensor) -> None:
    """Variance 2 / fan_in."""
    _normal(t, 2, _fans(t)[0])


def he_uniform(t: Tensor) -> None:
    """Variance 2 / fan_in."""
    _uniform(t, 2, _fans(t)[0])


def lecun_normal(t: Tensor) -> None:
    """Variance 1 / fan_in."""
    _normal(t, 1, _fans(t)[0])


def lecun_uniform(t: Tensor) -> None:
    """Variance 1 / fan_in."""
    _uniform(t, 1, _fans(t)[0])


def glorot_normal(t: Tensor) -> None:
    """Variance 2 / (fan_in + fan_out)."""
    _normal(t, 2, sum(_fans(t)))


def glorot_uniform(t: Tensor) -> None:
    """Variance 2 / (fan_in + fan_out)."""
    _uniform(t, 2, sum(_fans(t)))
