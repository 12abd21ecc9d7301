"""Making, converting and joining tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine import checks
from kancil._engine.dispatch import check_size, upload
from kancil._engine.ir import Spec, int32
from kancil._ops.shape import Concat
from kancil.device import Device
from kancil.tensor._base import call, check_tensors
from kancil.tensor._combine import combine
from kancil.tensor._convert import by_value
from kancil.tensor._indexing import constant
from kancil.tensor._tensor import Tensor, device_or_default


def from_numpy(np_array: ArrayLike, dev: Device | None = None) -> Tensor:
    """A copy: int32 for integers, float32 for floats and bools."""
    device = device_or_default("from_numpy", dev)
    return Tensor._of(upload(by_value("from_numpy", np_array), device))


def from_dlpack(source: Any, dev: Device | None = None) -> Tensor:
    """A copy of another library's CPU tensor."""
    return from_numpy(np.from_dlpack(source), dev)


def to_numpy(t: Tensor) -> NDArray[Any]:
    """A row-major copy."""
    check_tensors("to_numpy", t)
    return t.__array__()


def zeros(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """float32 zeros."""
    return Tensor(shape, device)


def ones(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """float32 ones."""
    return Tensor(shape, device).set_value(1)


def random(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """Uniform on [0, 1)."""
    return Tensor(shape, device).uniform(0, 1)


def full(shape: Sequence[int], value: float, device: Device | None = None) -> Tensor:
    """float32, with `value` everywhere."""
    return Tensor(shape, device).set_value(value)


def randn(*shape: Any, device: Device | None = None) -> Tensor:
    """Standard normal. It takes a shape or its extents."""
    if shape and isinstance(shape[-1], Device):
        *extents, device = shape
        return randn(*extents, device=device)
    return Tensor(shape[0] if len(shape) == 1 else shape, device).gaussian(0, 1)


def randn_like(t: Tensor) -> Tensor:
    """Standard normal, with the shape and device of `t`."""
    check_tensors("randn_like", t)
    return randn(t.shape, device=t.device)


def randint(
    low: int, high: Any = None, shape: Sequence[int] | int = (), device: Device | None = None
) -> Tensor:
    """int32, uniform from `low` up to but not including `high`, at most 2^24 above it.

    With one bound, as in `randint(10, (8,))`, it counts from 0.
    """
    if high is None or checks.is_sequence(high):
        low, high, shape = 0, low, shape if high is None else high
    low = checks.integer("randint", "low", low, -(2**31))
    high = checks.integer("randint", "high", high, low + 1, min(low + 2**24, 2**31))
    # One draw has too few bits to be even over a wide range.
    upper, lower = ((random(shape, device) * 2**bits).as_type(int32) for bits in (15, 16))  # type: ignore[arg-type]
    step, start = (constant("randint", n, upper) for n in (2**16, low))
    return start + combine("mod", upper * step + lower, high - low)


def arange(
    start: float, stop: float | None = None, step: float = 1, device: Device | None = None
) -> Tensor:
    """NumPy's `arange`: int32 if the arguments are ints, and else float32."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, end, stride = (checks.real("arange", "each argument", n) for n in bounds)
    if not stride:
        raise ValueError("arange: step must not be 0")
    check_size("arange", Spec((max(math.ceil((end - first) / stride), 0),)))
    return from_numpy(np.arange(*bounds), device)


def zeros_like(t: Tensor) -> Tensor:
    """Zeros with the shape, dtype and device of `t`."""
    check_tensors("zeros_like", t)
    return Tensor(t.shape, t.device, t.dtype)


def ones_like(t: Tensor) -> Tensor:
    """Ones with the shape, dtype and device of `t`."""
    check_tensors("ones_like", t)
    return zeros_like(t).set_value(1)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Joins tensors along `axis`. Their dtypes and other extents must agree."""
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"cat: needs a list of Tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError("cat: needs at least one tensor, but the list is empty")
    check_tensors("cat", *tensors)
    first: Tensor = tensors[0]
    return call(Concat(checks.axis("cat", axis, first.shape)), first, *tensors[1:])
