"""Translations of the ops that make, move and pick elements."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kancil import autograd
from kancil._engine.ir import Shape, Spec, Value, int32
from kancil._engine.mode import saves_gradients
from kancil._ops.create import filled
from kancil._ops.index import Scatter
from kancil._ops.integers import Exact
from kancil._ops.pointwise import MASK
from kancil._ops.shape import StridedBackward, inverse
from kancil.pytorch._table import TABLE, Site, need, need_room, translates
from kancil.tensor import Tensor, concatenate
from kancil.tensor._base import call, detached, widened
from kancil.tensor._indexing import constant, picked
from kancil.tensor._rearrange import along, expanded, shaped


@translates("getitem")
def _item(y: Site, results: list[Tensor], index: int) -> Tensor:
    return results[index]


@translates(
    """view reshape _unsafe_view flatten unflatten squeeze unsqueeze contiguous alias detach clone
    lift_fresh lift_fresh_copy"""
)
def _reshape(y: Site, x: Tensor, **how: Any) -> Tensor:
    need(y.given["self"] == y.dtype, "a view as another dtype")
    return shaped(x, y.shape)


@translates("permute")
def _permute(y: Site, x: Tensor, dims: Shape) -> Tensor:
    return x.transpose(dims)


@translates("transpose t")
def _transpose(y: Site, x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    order = list(range(x.ndim()))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.transpose(order)


@translates("expand")
def _expand(y: Site, x: Tensor, size: Shape) -> Tensor:
    return expanded(x, y.shape)


@translates("slice")
def _slice(y: Site, x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return along(x, dim, slice(start, end, step))


@translates("select")
def _select(y: Site, x: Tensor, dim: int, index: int) -> Tensor:
    return shaped(along(x, dim, slice(index, index + 1 or None)), y.shape)


@translates("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(y: Site, x: Tensor, dim: int, **sizes: Any) -> tuple[Tensor, ...]:
    (parts,), length = sizes.values(), x.shape[dim]
    if isinstance(parts, int):
        parts = [min(parts, length - at) for at in range(0, length, parts)]
    return autograd.split(x, dim, parts)


@translates("unbind")
def _unbind(y: Site, x: Tensor, dim: int) -> list[Tensor]:
    return [shaped(part, y.shape) for part in autograd.split(x, dim, [1] * x.shape[dim])]


@translates("cat")
def _cat(y: Site, xs: list[Tensor], dim: int) -> Tensor:
    return concatenate([y.cast(x) for x in xs if x.shape != (0,)], dim)


@translates("stack")
def _stack(y: Site, xs: list[Tensor], dim: int) -> Tensor:
    return autograd.stack([*map(y.cast, xs)], dim)


@translates("repeat")
def _repeat(y: Site, x: Tensor, repeats: Shape) -> Tensor:
    return x if x.shape == y.shape else autograd.tile(x, repeats)


@translates("roll")
def _roll(y: Site, x: Tensor, shifts: Shape, dims: Shape) -> Tensor:
    return autograd.roll(x, shifts, dims or None)


@translates("flip")
def _flip(y: Site, x: Tensor, dims: Shape) -> Tensor:
    return functools.reduce(lambda t, axis: along(t, axis, slice(None, None, -1)), dims, x)


@translates("pad constant_pad_nd")
def _pad(y: Site, x: Tensor, pad: Shape, value: float | None, mode: str = "constant") -> Tensor:
    if not any(pad):
        return x
    need(mode == "constant" or min(pad) >= 0, "cropping")
    pads = [*pad, *[0] * (2 * x.ndim() - len(pad))]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    value = bool(value) if y.dtype == torch.bool else value or 0
    need_room(y.dtype, value)
    return autograd.pad(x, mode, pads[-2::-2] + pads[::-2], value)


@translates("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(y: Site, x: Tensor, **factor: int) -> Tensor:
    move = autograd.depth_to_space if "upscale_factor" in factor else autograd.space_to_depth
    (size,), images = factor.values(), shaped(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))
    return shaped(move(images, size, "CRD"), y.shape)


@translates("channel_shuffle")
def _channel_shuffle(y: Site, x: Tensor, groups: int) -> Tensor:
    return (
        x.reshape(len(x), groups, x.shape[1] // groups, -1).transpose((0, 2, 1, 3)).reshape(y.shape)
    )


@translates("unfold")
def _unfold(y: Site, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % x.ndim()
    cells = [range(at * step, at * step + size) for at in range(y.shape[axis])]
    order = [*range(axis + 1), *range(axis + 2, x.ndim() + 1), axis + 1]
    return autograd.gather(x, axis, cells).transpose(order)


def _from_zero(index: Tensor, length: int) -> Tensor:
    """Makes a negative index fail, as in PyTorch, where Kancil would count it from the end."""
    return call(Exact("sub"), index, ((index < 0) * length * 2).as_type(int32))


@translates("index_select")
def _index_select(y: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return shaped(autograd.gather(x, dim, _from_zero(index, x.shape[dim])), y.shape)


@translates("embedding")
def _embedding(
    y: Site,
    weight: Tensor,
    indices: Tensor,
    padding_idx: int,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Tensor:
    need(not (scale_grad_by_freq or sparse), "a scaled or sparse gradient")
    rows = _index_select(y, weight, 0, indices)
    if padding_idx < 0:
        return rows
    return autograd.where(detached(rows), rows, (indices == padding_idx).reshape(*indices.shape, 1))


@translates("one_hot")
def _one_hot(y: Site, x: Tensor, num_classes: int) -> Tensor:
    """PyTorch's decomposition would not check the labels, as gathering them does."""
    classes = constant("one_hot", range(num_classes), x)
    labels = autograd.gather(classes, 0, _from_zero(x, num_classes))
    return y.cast(labels.reshape(*x.shape, 1) == classes)  # type: ignore[no-any-return]


@translates("gather")
def _gather(y: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return autograd.gather_elements(x, _from_zero(index, x.shape[dim]), dim)


@dataclass(frozen=True)
class _Put(Scatter):
    """Of several values for one place, PyTorch keeps one, yet gives each the gradient."""

    def _survivors(self, shape: Shape, indices: Value) -> Value:
        return filled(Spec(()), 1, indices.device)


def _put(x: Tensor, axis: int, index: Tensor, values: Tensor, adds: bool = False) -> Tensor:
    op = _Put if saves_gradients() and values.requires_grad else Scatter  # which ONNX can take
    return call(op(axis % x.ndim(), True, adds), x, _from_zero(index, x.shape[axis]), values)


@translates("scatter scatter_add")
def _scatter(
    y: Site, x: Tensor, dim: int, index: Tensor, src: Tensor | None = None, value: float = 0
) -> Tensor:
    adds = y.name == "scatter_add"
    need(not adds or y.dtype.is_floating_point, "integers")
    updates = y.full(value, index.shape) if src is None else src[tuple(map(slice, index.shape))]
    return _put(x, dim, index, updates, adds)


@translates("max_unpool2d max_unpool3d")
def _unpool(y: Site, x: Tensor, indices: Tensor, output_size: Shape, **checked: Shape) -> Tensor:
    maps = math.prod(x.shape[: -len(output_size)])
    zeros = y.full(0, (maps, math.prod(output_size)))
    return _put(zeros, 1, indices.reshape(maps, -1), x.reshape(maps, -1)).reshape(y.shape)


@translates("sort")
def _sort(y: Site, x: Tensor, dim: int, descending: bool, stable: bool = True) -> list[Tensor]:
    return list(autograd.sort(x, dim, descending))


@translates("topk")
def _topk(y: Site, x: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> list[Tensor]:
    return list(autograd.topk(x, k, dim, largest))


@translates("index _unsafe_index")
def _index(y: Site, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    need(all(index.dtype == int32 for index in given.values()), "a mask")
    return picked(x, given)


@translates("index_put")
def _index_put(
    y: Site, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    *skipped, mask = indices
    if mask is not None and mask.dtype != int32 and all(index is None for index in skipped):
        need(values.size() == 1 and not accumulate, "several values under a mask")
        need(mask.shape == x.shape[len(skipped) :][: mask.ndim()], "this mask")
        mask = shaped(mask, mask.shape + (1,) * (x.ndim() - len(skipped) - mask.ndim()))
        return autograd.where(shaped(values, ()), x, mask)
    need(not accumulate or y.dtype.is_floating_point, "integers")
    places = _index(y, constant("index_put", np.arange(x.size()).reshape(x.shape), x), indices)
    values = expanded(values, places.shape).reshape(-1)
    return _put(x.reshape(-1), 0, places.reshape(-1), values, accumulate).reshape(y.shape)


@translates("replace")
def _replace(
    y: Site, whole: Tensor, part: Tensor, order: Shape, strides: Shape, offset: int
) -> Tensor:
    if not part.size():
        return whole
    axes = sorted(range(part.ndim()), key=lambda i: -strides[i])
    part, memory = part.transpose(axes), whole.transpose(order)
    steps = tuple(strides[i] if n > 1 else 0 for i, n in zip(axes, part.shape, strict=True))
    place = StridedBackward(memory.shape, steps, offset)
    kept: Tensor = call(place, Tensor._constant(filled(Spec(part.shape), 1, y.device))) == 0
    result: Tensor = call(MASK, memory, detached(y.cast(kept))) + call(place, part)
    return result.transpose(inverse(tuple(order)))


@translates("tril triu")
def _triangle(y: Site, x: Tensor, diagonal: int) -> Tensor:
    rows, columns = (constant("tril", range(n), x) for n in x.shape[-2:])
    offset = columns - rows.reshape(-1, 1)
    kept = offset <= diagonal if y.name == "tril" else offset >= diagonal
    return call(MASK, x, detached(y.cast(kept)))


MOVING = frozenset(TABLE[name] for name in TABLE if TABLE[name].__module__ == __name__)


@translates("_to_copy")
def _convert(y: Site, x: Tensor) -> Tensor:
    source = next(iter(y.given.values()))
    if y.dtype == torch.bool:
        return x != 0
    rounds = y.dtype == torch.bfloat16 != source
    need(not rounds or y.autocast, "rounding to bfloat16")
    cast: Tensor = y.cast(x)
    return widened(cast) if y.dtype == torch.float32 != source else cast


@translates("copy")
def _copy(y: Site, x: Tensor, src: Tensor) -> Tensor:
    src = _convert(y._replace(given={"src": y.given["src"]}), src)
    return _overwritten(
        y, x, expanded(shaped(src, src.shape[max(src.ndim() - x.ndim(), 0) :]), y.shape)
    )


@translates("fill zero")
def _fill(y: Site, x: Tensor, value: Tensor | float = 0) -> Tensor:
    return _overwritten(y, x, y.full(value))


def _overwritten(y: Site, old: Tensor, new: Tensor) -> Tensor:
    """PyTorch gives the old value a gradient of zeros, which an optimizer tells from none."""
    return new + call(MASK, old, y.full(0, ())) if old.requires_grad else new
