"""Tensors, and functions that make, convert and combine them. All are differentiated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil import _checks
from kancil._dispatch import upload
from kancil._ir import float16, float32, int32
from kancil._ops.shape import Concat
from kancil.device import Device
from kancil.tensor._base import call, check_tensors
from kancil.tensor._convert import by_value
from kancil.tensor._tensor import Tensor, device_or_default

__all__ = [
    "PlaceHolder",
    "Tensor",
    "axpy",
    "bernoulli",
    "concatenate",
    "einsum",
    "float16",
    "float32",
    "from_dlpack",
    "from_numpy",
    "gaussian",
    "int32",
    "ones",
    "ones_like",
    "product",
    "random",
    "reshape",
    "tensordot",
    "to_numpy",
    "transpose",
    "uniform",
    "zeros",
    "zeros_like",
]

PlaceHolder = Tensor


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
    return Tensor(shape, device)


def ones(shape: Sequence[int], device: Device | None = None) -> Tensor:
    return Tensor(shape, device).set_value(1)


def random(shape: Sequence[int], device: Device | None = None) -> Tensor:
    """Uniform on [0, 1)."""
    return Tensor(shape, device).uniform(0, 1)


def zeros_like(t: Tensor) -> Tensor:
    check_tensors("zeros_like", t)
    return Tensor(t.shape, t.device, t.dtype)


def ones_like(t: Tensor) -> Tensor:
    check_tensors("ones_like", t)
    return zeros_like(t).set_value(1)


def bernoulli(p: float, t: Tensor) -> Tensor:
    check_tensors("bernoulli", t)
    return t.bernoulli(p)


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    check_tensors("gaussian", t)
    return t.gaussian(mean, std)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    check_tensors("uniform", t)
    return t.uniform(low, high)


def product(shape: Sequence[int]) -> int:
    return math.prod(shape)


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    check_tensors("reshape", tensor)
    return tensor.reshape(shape)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    check_tensors("transpose", t)
    return t.transpose(axes)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"cat: needs a list of Tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError("cat: needs at least one tensor, but the list is empty")
    check_tensors("cat", *tensors)
    first: Tensor = tensors[0]
    return call(Concat(_checks.axis("cat", axis, first.shape)), first, *tensors[1:])


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    """y += alpha * x."""
    check_tensors("axpy", x, y)
    y += alpha * x
    return y


def einsum(ops: str, *args: Tensor) -> NoReturn:
    """Raises, and says what to use instead."""
    raise NotImplementedError("einsum: not in Kancil; use transpose, reshape and autograd.matmul")


def tensordot(A: Tensor, B: Tensor, axes: object = 2) -> NoReturn:
    """Raises, and says what to use instead."""
    raise NotImplementedError("tensordot: not in Kancil; reshape to matrices for autograd.matmul")
