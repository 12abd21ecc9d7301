"""Functions that rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kancil import _checks
from kancil._ops.elementwise import Expand
from kancil._ops.shape import Split
from kancil.tensor import Tensor, concatenate
from kancil.tensor._base import call, call_all, check_tensors
from kancil.tensor._rearrange import reshaping


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """In `shape`, -1 is inferred and 0 keeps the input's extent."""
    check_tensors("reshape", x)
    return call(reshaping(x.shape, shape, zero_keeps=True), x)


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    """A matrix whose rows are the axes before `axis`."""
    check_tensors("flatten", x)
    axis = _checks.axis("flatten", axis, x.shape, spare=1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def transpose(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`shape` is a permutation: axis i of the result is axis shape[i] of `x`."""
    check_tensors("transpose", x)
    return x.transpose(shape)


def cat(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate(xs, axis)


def split(
    x: Tensor, axis: int, parts: Sequence[int] | None, num_output: int | None = None
) -> tuple[Tensor, ...]:
    """Pieces of the sizes in `parts`, or without them, `num_output` equal ones."""
    check_tensors("split", x)
    axis = _checks.axis("split", axis, x.shape)
    if parts is None:
        count = _checks.integer("split", "num_output", num_output, 1, max(x.shape[axis], 1))
        parts = [x.shape[axis] // count] * count
    return tuple(call_all(Split(axis, _checks.integers("split", "each part", parts)), x))


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` broadcast against `shape`."""
    check_tensors("expand", x)
    return call(Expand(_checks.integers("expand", "each extent", shape)), x, x)
