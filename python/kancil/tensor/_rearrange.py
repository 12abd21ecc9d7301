"""The ops behind reshaping, transposing, indexing and repeating, from their arguments."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import check_size, upload
from kancil._engine.ir import Op, Shape, Spec
from kancil._ops.index import Gather
from kancil._ops.pointwise import Expand
from kancil._ops.shape import Reshape, Strided, Transpose, row_major_strides
from kancil.tensor._base import T, call


def reshaping(old: Shape, shape: Any, *, zero_keeps: bool = False) -> Reshape:
    new = list(checks.integers("reshape", "each extent", shape, -1))
    if zero_keeps:
        new = [old[i] if n == 0 and i < len(old) else n for i, n in enumerate(new)]
    if -1 in new:
        known = -math.prod(new)
        if new.count(-1) > 1 or known == 0 or math.prod(old) % known:
            raise ValueError(f"reshape: cannot infer the -1 in {tuple(new)} from shape {old}")
        new[new.index(-1)] = math.prod(old) // known
    return Reshape(tuple(new))


def transposition(x: Spec, axes: Any) -> Op:
    rank = len(x.shape)
    order = tuple(reversed(range(rank)))
    if axes is not None:
        given = axes if hasattr(axes, "__iter__") else [axes]
        order = tuple(checks.axis("transpose", axis, x.shape) for axis in given)
    if sorted(order) != list(range(rank)):
        raise ValueError(f"transpose: axes {axes} are not a permutation for shape {x.shape}")
    return Reshape(x.shape) if order == tuple(range(rank)) else Transpose(order)


def indexing(shape: Shape, key: Any) -> Strided:
    keys = list(key) if isinstance(key, tuple) else [key]
    gaps = [i for i, k in enumerate(keys) if k is Ellipsis]
    if len(gaps) > 1 or len(keys) - len(gaps) > len(shape):
        raise ValueError(f"index: {key} has too many entries for shape {shape}")
    at = gaps[0] if gaps else len(keys)
    keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + len(gaps))
    picks = []
    for k, extent in zip(keys, shape, strict=True):
        if not isinstance(k, slice):
            if isinstance(k, bool) or not hasattr(k, "__index__") or checks.is_sequence(k):
                raise ValueError(f"index: takes ints, slices and ..., not {k!r}")
            if not -extent <= operator.index(k) < extent:
                raise ValueError(f"index: {k} is out of range for shape {shape}")
            k = slice(k % extent, k % extent + 1)
        picks.append(range(extent)[k])
    steps = list(zip(picks, row_major_strides(shape), strict=True))
    return Strided(
        tuple(map(len, picks)),
        tuple(pick.step * stride if len(pick) > 1 else 0 for pick, stride in steps),
        sum(pick.start * stride for pick, stride in steps),
    )


def duplicated(x: T, axis: int, count: int, *, whole: bool) -> T:
    """Repeats the `whole` of an axis `count` times, or else each of its entries."""
    shape, cut = x.shape, axis + (not whole)
    rows, columns = math.prod(shape[:cut]), math.prod(shape[cut:])
    single = call(Reshape((rows, 1, columns)), x)
    many = call(Expand((rows, count, columns)), single, single)
    return call(Reshape((*shape[:axis], shape[axis] * count, *shape[axis + 1 :])), many)


def repeated(x: T, repeats: Any, axis: int | None) -> T:
    """NumPy's `repeat`."""
    counts = checks.integers("repeat", "each of repeats", repeats)
    if axis is None:
        x, axis = call(Reshape((math.prod(x.shape),)), x), 0
    axis = checks.axis("repeat", axis, x.shape)
    if len(counts) == 1:
        return duplicated(x, axis, counts[0], whole=False)
    if len(counts) != x.shape[axis]:
        raise ValueError(
            f"repeat: needs one count, or one for each entry of axis {axis} of {x.shape}, "
            f"not {len(counts)}"
        )
    check_size("repeat", Spec((*x.shape[:axis], sum(counts), *x.shape[axis + 1 :])))
    indices = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return call(Gather(axis), x, x._constant(upload(indices, x.device)))
