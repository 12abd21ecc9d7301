"""Making, converting and joining tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine import checks
from kancil._engine.dispatch import upload
from kancil._ops.shape import Concat
from kancil.device import Device
from kancil.tensor._base import call, check_tensors
from kancil.tensor._convert import by_value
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
