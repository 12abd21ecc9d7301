"""SINGA's functions in `tensor` for what a Tensor's methods do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NoReturn

from numpy.typing import ArrayLike

from kancil._engine import checks
from kancil._engine.ir import float16, float32, int32
from kancil.tensor._base import check_tensors
from kancil.tensor._functions import concatenate
from kancil.tensor._tensor import Tensor

__all__ = [
    "CTensor", "PlaceHolder", "bernoulli", "contiguous", "copy_data_to_from", "copy_from_numpy",
    "from_raw_tensor", "from_raw_tensors", "gaussian", "product", "repeat", "reshape",
    "sizeof", "tensordot", "to_host", "transpose", "uniform",
]  # fmt: skip

PlaceHolder = CTensor = Tensor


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


def tensordot(A: Tensor, B: Tensor, axes: object = 2) -> NoReturn:
    """Raises, and says what to use instead."""
    raise NotImplementedError("tensordot: not in Kancil; use tensor.einsum")
