"""Functions that select elements, or pad with them.

Indices, conditions and the like may be Tensors, ndarrays or lists. Only a Tensor can change from
one replay of a recorded step to the next.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine import checks
from kancil._engine.dispatch import check_size
from kancil._engine.ir import Spec, int32
from kancil._ops.create import Fill, filled
from kancil._ops.index import Gather, Ranking, Scatter
from kancil._ops.pointwise import broadcast_shapes
from kancil._ops.shape import Pad
from kancil.tensor import Tensor, from_numpy
from kancil.tensor._base import as_one_op, call, check_tensors
from kancil.tensor._convert import by_value
from kancil.tensor._indexing import chosen, constant
from kancil.tensor._rearrange import Axes, chosen_axes
from kancil.tensor._reduce import arg_extreme, extreme

TensorLike: TypeAlias = Tensor | ArrayLike


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor


def slice(
    x: Tensor,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    """x[start:end:step] along each of `axes`, which are the first ones by default."""
    check_tensors("slice", x)
    starts = checks.integers("slice", "each start", starts, -math.inf)
    ends = checks.integers("slice", "each end", ends, -math.inf)
    axes = tuple(range(len(starts))) if axes is None else axes
    axes = checks.integers("slice", "axis", axes, -math.inf)
    steps = [1] * len(starts) if steps is None else steps
    steps = checks.integers("slice", "each step", steps, -math.inf)
    if (
        not len(starts) == len(ends) == len(chosen_axes("slice", x, axes)) == len(steps)
        or 0 in steps
    ):
        raise ValueError(
            f"slice: starts {starts}, ends {ends}, axes {axes} and steps {steps} must be equally "
            "many, and no step may be 0"
        )
    key = [builtins.slice(None)] * x.ndim()
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        key[axis] = builtins.slice(*bounds)
    return x[tuple(key)]


def gather(x: Tensor, axis: int, indices: TensorLike) -> Tensor:
    """NumPy's `take`: the axes of `indices` stand in the place of `axis`."""
    check_tensors("gather", x)
    return call(Gather(checks.axis("gather", axis, x.shape)), x, constant("gather", indices, x))


def embedding(x: Tensor, w: Tensor) -> Tensor:
    """The rows of the matrix `w` that `x` names."""
    check_tensors("embedding", x, w)
    if w.ndim() != 2:
        raise ValueError(f"embedding: w must be a matrix, not of shape {w.shape}")
    return as_one_op(gather(w, 0, x), constant("embedding", x, w), w)


def gather_elements(x: Tensor, indices: TensorLike, axis: int = 0) -> Tensor:
    """y[i, j] = x[indices[i, j], j] for axis 0, and likewise for any axis and rank."""
    op = "gather_elements"
    check_tensors(op, x)
    return call(Gather(checks.axis(op, axis, x.shape), True), x, constant(op, indices, x))


def scatter_elements(
    x: Tensor, indices: TensorLike, updates: TensorLike, axis: int = 0, *, reduction: str = "none"
) -> Tensor:
    """A copy of `x` with y[indices[i, j], j] = updates[i, j] for axis 0, and likewise for others.

    Of several updates for one place the last is kept. With reduction="add" all are added to `x`.
    """
    op = "scatter_elements"
    check_tensors(op, x)
    adds = checks.choice(op, "reduction", reduction, ("none", "add")) == "add"
    if not isinstance(updates, Tensor):
        updates = constant(op, by_value(op, updates, x.dtype), x)
    return call(
        Scatter(checks.axis(op, axis, x.shape), True, adds), x, constant(op, indices, x), updates
    )


def where(x: Tensor, y: Tensor, condition: TensorLike) -> Tensor:
    """`x` where `condition` is not 0, and `y` elsewhere. All three broadcast."""
    check_tensors("where", x, y)
    test = constant("where", condition, x)
    broadcast_shapes("where", broadcast_shapes("where", x.shape, y.shape), test.shape)
    return as_one_op(chosen(x, y, test), x, y)


def pad(x: Tensor, mode: str, pads: Sequence[int], constant: float = 0.0) -> Tensor:
    """As NumPy's. `pads` has all the axes' begins, then their ends. Negative ones crop first."""
    check_tensors("pad", x)
    mode = checks.choice("pad", "mode", mode, ("constant", "reflect", "edge", "wrap"))
    pads, rank = checks.integers("pad", "each of pads", pads, -math.inf), x.ndim()
    if not isinstance(constant, int | float | np.number):
        raise TypeError(f"pad: constant must be a number, not {constant!r}")
    sides = list(zip(pads[:rank], pads[rank:], strict=False))
    kept = [(max(-a, 0), n + min(b, 0)) for (a, b), n in zip(sides, x.shape, strict=False)]
    if len(pads) != 2 * rank or any(start > stop for start, stop in kept):
        raise ValueError(
            f"pad: pads {pads} must have a begin and an end for each axis of {x.shape}, "
            "and crop no more than there is"
        )
    y = x[tuple(builtins.slice(*ends) for ends in kept)] if min(pads, default=0) < 0 else x
    added = [(max(begin, 0), max(end, 0)) for begin, end in sides]
    grown = [axis for axis, ends in enumerate(added) if any(ends)]
    if mode != "constant" and (empty := [axis for axis in grown if not y.shape[axis]]):
        raise ValueError(f"pad: mode {mode} cannot extend the empty axis {empty[0]} of {y.shape}")
    if grown:
        wide = tuple(n + sum(ends) for n, ends in zip(y.shape, added, strict=True))
        fill = Fill(wide, y.dtype, float(constant) if mode == "constant" else 0)
        fill.infer(())
        empty_input = not y.size()
        y = call(Pad(wide, tuple(begin for begin, _ in added), mode, value=fill.value), y)
        if empty_input:  # on which no kernel runs
            y = y + Tensor._of(filled(Spec((1,), y.dtype), fill.value, y.device))
    return as_one_op(x.clone() if y is x else y, x)


def argmax(x: Tensor, axis: int = 0, keepdims: int = 1) -> Tensor:
    """The int32 index of the first NaN along `axis`, or else of the first maximum."""
    return arg_extreme("argmax", x, axis, keepdims)


def argmin(x: Tensor, axis: int = 0, keepdims: int = 1) -> Tensor:
    """As `argmax`, for the minimum."""
    return arg_extreme("argmin", x, axis, keepdims)


def reduce_max(x: Tensor, axes: Axes = None, keepdims: int = 1) -> Tensor:
    """The maximum over `axes`, or over all. The first maximum gets the gradient."""
    return extreme("reduce_max", x, axes, keepdims)


def reduce_min(x: Tensor, axes: Axes = None, keepdims: int = 1) -> Tensor:
    """As `reduce_max`, for the minimum."""
    return extreme("reduce_min", x, axes, keepdims)


def _ranked(op: str, x: Tensor, count: int | None, axis: int, descending: bool) -> Ranked:
    check_tensors(op, x)
    axis = checks.axis(op, axis, x.shape)
    length = x.shape[axis]
    count = length if count is None else checks.integer(op, f"k, for {x.shape},", count, 0, length)
    indices = call(Ranking(axis, count, descending), constant(op, x, x))
    return Ranked(gather_elements(x, indices, axis), indices)


def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Ranked:
    """(values, int32 indices) in order along `axis`. Equals keep theirs, and NaN is largest."""
    return _ranked("sort", x, None, axis, checks.flag("sort", "descending", descending))


def topk(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> Ranked:
    """The first k of `sort`, from the largest or from the smallest."""
    k = checks.integer("topk", "k", k, 0)
    return _ranked("topk", x, k, axis, checks.flag("topk", "largest", largest))


def onehot(axis: int, indices: Tensor, depth: int, values: ArrayLike) -> Tensor:
    """Adds an axis of length `depth`, with values[1] at each index and values[0] elsewhere.

    Negative indices count from the end, and those out of range mark nothing.
    """
    check_tensors("onehot", indices)
    shape, depth = indices.shape, checks.integer("onehot", "depth", depth)
    axis = checks.integer("onehot", "axis", axis, -len(shape) - 1, len(shape)) % (len(shape) + 1)
    check_size("onehot", Spec((*shape, depth)))
    pair = by_value("onehot", values)
    if pair.shape != (2,):
        raise ValueError(f"onehot: values must be [off, on], not {values!r}")
    labels = constant("onehot", indices.as_type(int32), indices).reshape(
        *shape[:axis], 1, *shape[axis:]
    )
    classes = np.arange(depth, dtype=np.int32).reshape(depth, *[1] * (len(shape) - axis))
    hits = [labels == constant("onehot", names, indices) for names in (classes, classes - depth)]
    off, on = (constant("onehot", value, indices) for value in pair)
    return where(on, off, hits[0] + hits[1])


def shape(x: Tensor) -> Tensor:
    """The extents, as int32."""
    check_tensors("shape", x)
    return from_numpy(np.array(x.shape, np.int64), x.device)


def _on_host(op: str, x: Tensor) -> NDArray[Any]:
    check_tensors(op, x)
    try:
        return x.__array__()
    except RuntimeError as error:
        raise RuntimeError(f"{op}: the result's shape depends on values, and {error}") from None


def nonzero(x: Tensor) -> Tensor:
    """The int32 coordinates of the elements that are not 0, with a row for each axis."""
    return from_numpy(np.argwhere(_on_host("nonzero", x)).T, x.device)


def constant_of_shape(x: Tensor, value: float = 0) -> Tensor:
    """A float32 tensor whose extents are the elements of `x`."""
    op = "constant_of_shape"
    extents = [int(n) if n % 1 == 0 else n for n in _on_host(op, x).ravel().tolist()]
    return Tensor._of(
        filled(Spec(checks.integers(op, "each extent", extents)), float(value), x.device)
    )
