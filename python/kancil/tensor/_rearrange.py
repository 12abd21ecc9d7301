"""Reshaping, transposing, splitting and repeating. Tensors have the last ones here as methods."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import check_size, upload
from kancil._engine.ir import Op, Shape, Spec
from kancil._engine.mode import current
from kancil._ops.index import Gather
from kancil._ops.pointwise import Expand
from kancil._ops.shape import Reshape, Split, Transpose
from kancil.tensor._base import T, call, call_all, check_tensors

if TYPE_CHECKING:
    from kancil.tensor._tensor import Tensor

Axes = Sequence[int] | int | None


def chosen_axes(op: str, x: Tensor, axes: Axes) -> Shape:
    """In rising order and counted from the front. None means all."""
    check_tensors(op, x)
    given = range(x.ndim()) if axes is None else checks.integers(op, "axis", axes, -math.inf)
    chosen = tuple(sorted(checks.axis(op, axis, x.shape) for axis in given))
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{op}: axes {axes} name an axis of shape {x.shape} twice")
    return chosen


def without_axes(x: Tensor, axes: Shape) -> Tensor:
    return x.reshape([n for i, n in enumerate(x.shape) if i not in axes])


def _needless(idle: bool) -> bool:
    """An export must have the same ops at every size, so it skips none."""
    return idle and not (current.dry_run and current.scope.records)


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    if _needless(range(x.shape[axis])[part] == range(x.shape[axis])):
        return x
    return x[(slice(None),) * (axis % x.ndim()) + (part,)]


def shaped(x: Tensor, shape: Any) -> Tensor:
    return x if _needless(x.shape == tuple(shape)) else x.reshape(tuple(shape))


def expanded(x: Tensor, shape: Shape) -> Tensor:
    return x if _needless(x.shape == shape) else call(Expand(shape), x, x)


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


def squeeze(x: Tensor, axis: Sequence[int] | int | None = ()) -> Tensor:
    """Drops the given axes of length 1, or all such axes if none is given."""
    chosen = chosen_axes("squeeze", x, () if axis is None else axis)
    if any(x.shape[i] != 1 for i in chosen):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} must have length 1")
    return without_axes(x, chosen or tuple(i for i, n in enumerate(x.shape) if n == 1))


def unsqueeze(x: Tensor, axis: Sequence[int] | int = -1) -> Tensor:
    """Adds axes of length 1, numbered as in the result."""
    check_tensors("unsqueeze", x)
    given = checks.integers("unsqueeze", "axis", axis, -math.inf)
    rank = x.ndim() + len(given)
    added = {i % rank for i in checks.integers("unsqueeze", "axis", given, -rank, rank - 1)}
    if len(added) < len(given):
        raise ValueError(f"unsqueeze: axis {axis} names an axis twice, for shape {x.shape}")
    extents = iter(x.shape)
    return x.reshape([1 if i in added else next(extents) for i in range(rank)])


def permute(x: Tensor, *axes: Any) -> Tensor:
    """`transpose`, with the axes one by one or in a list."""
    return x.transpose(axes[0] if len(axes) == 1 else axes)


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    """Exchanges two axes, as PyTorch's `transpose` does."""
    order = list(range(x.ndim()))
    i, j = (checks.axis("swapaxes", axis, x.shape) for axis in (first, second))
    order[i], order[j] = j, i
    return x.transpose(order)


def flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    """Makes one axis of those from `start` to `end`, both included."""
    shape = x.shape or (1,)
    first, last = (checks.axis("flatten", axis, shape) for axis in (start, end))
    if first > last:
        raise ValueError(f"flatten: start={start} comes after end={end}, for shape {x.shape}")
    return x.reshape((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def _as_slice(part: Tensor) -> Tensor:
    part._is_slice = True
    return part


def select(x: Tensor, axis: int, index: int) -> Tensor:
    """The entry at `index` along `axis`, without that axis."""
    axis = checks.axis("select", axis, x.shape)
    index = checks.integer(
        "select", f"index into {x.shape}", index, -x.shape[axis], x.shape[axis] - 1
    )
    return _as_slice(without_axes(along(x, axis, slice(index, index + 1 or None)), (axis,)))


def unbind(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    """`select` for each index."""
    axis = checks.axis("unbind", axis, x.shape)
    entries = call_all(Split(axis, (1,) * x.shape[axis]), x) if x.shape[axis] else ()
    return tuple(_as_slice(without_axes(entry, (axis,))) for entry in entries)


def chunk(x: Tensor, count: int, axis: int = 0) -> tuple[Tensor, ...]:
    """At most `count` pieces along `axis`, of one length but for the last, as in PyTorch."""
    axis, count = checks.axis("chunk", axis, x.shape), checks.integer("chunk", "count", count)
    length = x.shape[axis]
    size = -(-length // count)
    parts = [min(size, length - at) for at in range(0, length, size)] if length else [0]
    return tuple(map(_as_slice, call_all(Split(axis, tuple(parts)), x)))
