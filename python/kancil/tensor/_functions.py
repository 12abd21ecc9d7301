"""Making, converting and copying tensors, and their methods as functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine import checks
from kancil._engine.dispatch import upload
from kancil._engine.ir import float16, float32, int32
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


def from_raw_tensor(t: Tensor) -> Tensor:
    """An untracked Tensor on the same storage."""
    check_tensors("from_raw_tensor", t)
    return t.data


def from_raw_tensors(tt: Sequence[Tensor]) -> list[Tensor]:
    """`from_raw_tensor` for each of a list."""
    return [from_raw_tensor(t) for t in tt]


def to_host(t: Tensor) -> Tensor:
    """A clone on the default device."""
    check_tensors("to_host", t)
    result = t.clone()
    result.to_host()
    return result


def copy_from_numpy(data: Tensor, np_array: ArrayLike) -> None:
    """Gives `data` the values of an ndarray with as many elements."""
    check_tensors("copy_from_numpy", data)
    data.copy_from_numpy(np_array)


def sizeof(dtype: int) -> int:
    """The bytes in one element."""
    return 2 if checks.integer("sizeof", "dtype", dtype, float32, int32) == float16 else 4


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


def bernoulli(p: float, t: Tensor) -> Tensor:
    """`t.bernoulli(p)`."""
    check_tensors("bernoulli", t)
    return t.bernoulli(p)


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    """`t.gaussian(mean, std)`."""
    check_tensors("gaussian", t)
    return t.gaussian(mean, std)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    """`t.uniform(low, high)`."""
    check_tensors("uniform", t)
    return t.uniform(low, high)


def product(shape: Sequence[int]) -> int:
    """The number of elements in a shape."""
    return math.prod(shape)


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in another shape, as from `Tensor.reshape`."""
    check_tensors("reshape", tensor)
    return tensor.reshape(shape)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """`t.transpose(axes)`."""
    check_tensors("transpose", t)
    return t.transpose(axes)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Joins tensors along `axis`. Their dtypes and other extents must agree."""
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"cat: needs a list of Tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError("cat: needs at least one tensor, but the list is empty")
    check_tensors("cat", *tensors)
    first: Tensor = tensors[0]
    return call(Concat(checks.axis("cat", axis, first.shape)), first, *tensors[1:])


def contiguous(tensor: Tensor) -> Tensor:
    """The same values in storage of their own, as from `Tensor.clone`."""
    check_tensors("contiguous", tensor)
    return tensor.contiguous()


def repeat(t: Tensor, repeats: Sequence[int] | int, axis: int | None = None) -> Tensor:
    """`t.repeat(repeats, axis)`."""
    check_tensors("repeat", t)
    return t.repeat(repeats, axis)


def copy_data_to_from(
    dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0
) -> None:
    """Copies `size` elements by value, counting them in row-major order."""
    op = "copy_data_to_from"
    check_tensors(op, dst, src)
    size = checks.integer(op, "size", size, 0, min(dst.size(), src.size()))
    to = checks.integer(op, "dst_offset", dst_offset, 0, dst.size() - size)
    start = checks.integer(op, "src_offset", src_offset, 0, src.size() - size)
    old, run = dst.data.reshape(-1), src.data.reshape(-1)[start : start + size]
    dst.copy_data(concatenate([old[:to], run.as_type(dst.dtype), old[to + size :]], 0))


def einsum(ops: str, *args: Tensor) -> NoReturn:
    """Raises, and says what to use instead."""
    raise NotImplementedError("einsum: not in Kancil; use transpose, reshape and autograd.matmul")


def tensordot(A: Tensor, B: Tensor, axes: object = 2) -> NoReturn:
    """Raises, and says what to use instead."""
    raise NotImplementedError("tensordot: not in Kancil; reshape to matrices for autograd.matmul")
