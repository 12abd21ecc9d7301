"""Importing ops that rearrange or select elements, and those that describe shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kancil import autograd
from kancil._engine import checks
from kancil._engine.dispatch import check_size
from kancil._engine.ir import Spec
from kancil._ops.pointwise import RunningSum, broadcast_shapes
from kancil.sonnx._dtypes import is_wide_integer
from kancil.sonnx._node import Array, Call, Function, Operand, floating, like
from kancil.tensor import Tensor, float32
from kancil.tensor._base import call
from kancil.tensor._combine import exactly


def _reshape(n: Call) -> Tensor:
    function: Any = Tensor.reshape if n.get("allowzero") else autograd.reshape
    return function(n.tensor(), n.setting(1, "shape"))  # type: ignore[no-any-return]


def _split(n: Call) -> tuple[Tensor, ...]:
    x, axis, count = n.tensor(), n.axis(0), len(n.wanted)
    part = -(-x.shape[axis] // count)
    even = [part] * (count - 1) + [x.shape[axis] - part * (count - 1)]
    return autograd.split(x, axis, n.setting(1, "split") or even)


def _slice(n: Call) -> Tensor:
    x, starts = n.tensor(), n.setting(1, "starts")
    axes = [checks.axis(n.op, a, x.shape) for a in n.setting(3, "axes", range(len(starts)))]
    # Going backward from before the first element, ONNX takes it and Python does not.
    starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return autograd.slice(x, starts, n.setting(2, "ends"), axes, n.setting(4, ""))


def pads_of(n: Call) -> list[int]:
    """The begins of all axes, then their ends."""
    shape, given = n.operand(0).shape, n.setting(1, "pads")
    axes, pads = n.setting(3, "", range(len(shape))), [0] * (2 * len(shape))
    if len(given) != 2 * len(axes):
        raise ValueError(f"pads {given} must have two values for each of {len(axes)} axes")
    for i, axis in enumerate(axes):
        pads[checks.axis(n.op, axis, shape) :: len(shape)] = given[i :: len(axes)]
    return pads


def _pad(n: Call) -> Tensor:
    x, pads, mode = n.tensor(), pads_of(n), n.get("mode", "constant")
    if mode == "constant" and min(pads, default=0) < 0:
        # Cropping may reach into what the other side adds.
        x = autograd.pad(x, mode, [max(pad, 0) for pad in pads], n.scalar(2, "value", 0))
        pads = [min(pad, 0) for pad in pads]
    return autograd.pad(x, mode, pads, n.scalar(2, "value", 0))


def _scatter_elements(n: Call) -> Tensor:
    x, indices, updates = n.tensors()
    return _scatter(n, x, indices, updates, n.axis(0))


def _scatter(n: Call, x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    reduction, wide = n.get("reduction", "none"), is_wide_integer(n.dtype)
    if reduction in ("none", "add"):
        y = autograd.scatter_elements(x, indices, updates, axis, reduction=reduction)
        if not (wide and reduction == "add"):
            return y
        # A sum that wrapped is further from the sum of floats than int32 reaches, so this raises.
        rough = autograd.scatter_elements(
            floating(x), indices, floating(updates), axis, reduction="add"
        )
        return y + like(rough - y, y) * n.constant(0)
    if reduction == "mean":
        one, ones = (Tensor(t.shape, n.device, x.dtype).set_value(1) for t in (x, updates))
        total, count = (
            autograd.scatter_elements(a, indices, b, axis, reduction="add")
            for a, b in ((x, updates), (one, ones))
        )
        return total / count if x.dtype == float32 else total // count
    checks.choice(n.op, "reduction", reduction, ("mul", "max", "min"))
    join = partial(exactly, "mul") if wide and reduction == "mul" else getattr(autograd, reduction)
    # Within one slice across the axis, no two updates meet.
    for i in range(indices.shape[axis]):
        places, values = (autograd.slice(t, [i], [i + 1], [axis]) for t in (indices, updates))
        values = join(autograd.gather_elements(x, places, axis), values)
        x = autograd.scatter_elements(x, places, values, axis)
    return x


def _rows(n: Call) -> tuple[Tensor, Tensor]:
    """Makes one axis of those that the tuples of indices span, and one index of each tuple."""
    x, indices, shared = n.tensor(), n.tensor(1), n.get("batch_dims", 0)
    if not (indices.shape and shared + indices.shape[-1] <= x.ndim()):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    end = shared + indices.shape[-1]
    places = np.arange(math.prod(x.shape[:shared]))
    flat = n.constant(places.reshape(x.shape[:shared] + (1,) * (indices.ndim() - shared)))
    for i, length in enumerate(x.shape[shared:end]):
        # Gathering checks the range, and counts negative indices from the end.
        index = autograd.gather(n.constant(np.arange(length)), 0, indices[..., i])
        flat = flat * n.constant(length) + index
    rows = x.reshape(math.prod(x.shape[:end]), *x.shape[end:])
    return rows, flat.reshape(indices.shape[:-1])


def _gather_nd(n: Call) -> Tensor:
    rows, places = _rows(n)
    return autograd.gather(rows, 0, places)


def _scatter_nd(n: Call) -> Tensor:
    (rows, places), updates = _rows(n), n.tensor(2)
    if updates.shape != (wanted := places.shape + rows.shape[1:]):
        raise ValueError(f"updates must have shape {wanted}, not {updates.shape}")
    shape = (places.size(), *rows.shape[1:])
    places = autograd.expand(places.reshape(shape[0], *[1] * len(shape[1:])), shape)
    return _scatter(n, rows, places, updates.reshape(shape), 0).reshape(n.operand(0).shape)


def _one_hot(n: Call) -> Tensor:
    hot = autograd.onehot(n.get("axis", -1), n.tensor(), int(n.scalar(1, "")), [0, 1])
    return autograd.where(n.tensor(2)[1], n.tensor(2)[0], hot)


def _trilu(n: Call) -> Tensor:
    x, k = n.tensor(), int(n.scalar(1, "", 0))
    if x.ndim() < 2:
        raise ValueError(f"the input needs at least two axes, not shape {x.shape}")
    rows, columns = x.shape[-2:]
    edges = n.constant(np.arange(rows)[:, None] + min(max(k, -rows), columns))
    places = n.constant(np.arange(columns))
    kept = places >= edges if n.get("upper", 1) else places <= edges
    return autograd.where(x, like(n.constant(0), x), kept)


def _top_k(n: Call) -> Sequence[Tensor]:
    return autograd.topk(n.tensor(), n.scalar(1, "k"), n.axis(-1), n.get("largest", 1))


def running_axis(n: Call) -> int:
    return checks.axis(n.op, n.scalar(1, ""), n.operand(0).shape)


def _running_sum(n: Call) -> Tensor:
    x, axis, reverse = n.tensor(), running_axis(n), bool(n.get("reverse"))
    if n.get("exclusive") and x.shape[axis]:
        pads = [0] * (2 * x.ndim())
        pads[axis :: x.ndim()] = [-1, 1] if reverse else [1, -1]
        x = autograd.pad(x, "constant", pads)
    return call(RunningSum(axis, reverse), x)


def _constant_of_shape(n: Call) -> Array:
    shape = checks.integers(n.op, "each extent", n.setting(0, ""))
    check_size(n.op, Spec(shape))
    return np.broadcast_to(n.get("value", np.zeros(1, np.float32)).reshape(()), shape)


def _expand(n: Call) -> Operand:
    x, shape = n.operand(0), checks.integers(n.op, "each extent", n.setting(1, ""))
    if isinstance(x, Tensor):
        return autograd.expand(x, shape)
    shape = broadcast_shapes(n.op, x.shape, shape)
    check_size(n.op, Spec(shape))
    return np.broadcast_to(x, shape)


def _range(n: Call) -> Array:
    start, limit, delta = (np.asarray(n.operand(i)).reshape(()) for i in range(3))
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    check_size(n.op, Spec((count,)))
    return (start + np.arange(count) * delta).astype(start.dtype)  # type: ignore[no-any-return]


def _constant(n: Call) -> Array:
    ((name, value),) = n.attributes.items()
    if name.startswith(("sparse", "value_string")):
        raise NotImplementedError(f"{name} is not supported")
    return np.asarray(value, np.float32 if name.startswith("value_float") else None)


OPS: dict[str, Function] = {
    "Reshape": _reshape,
    "Flatten": lambda n: autograd.flatten(n.tensor(), n.get("axis", 1)),
    "Squeeze": lambda n: autograd.squeeze(n.tensor(), n.setting(1, "axes")),
    "Unsqueeze": lambda n: autograd.unsqueeze(n.tensor(), n.setting(1, "axes")),
    "Transpose": lambda n: n.tensor().transpose(n.get("perm")),
    "Concat": lambda n: autograd.cat(n.tensors(), n.axis()),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": lambda n: autograd.tile(n.tensor(), n.setting(1, "")),
    "Gather": lambda n: autograd.gather(n.tensor(), n.axis(0), n.tensor(1)),
    "GatherElements": lambda n: autograd.gather_elements(n.tensor(), n.tensor(1), n.axis(0)),
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "OneHot": _one_hot,
    "TopK": _top_k,
    "CumSum": _running_sum,
    "Einsum": lambda n: autograd.einsum(n.get("equation"), *n.tensors()),
    "Trilu": _trilu,
    "NonZero": lambda n: autograd.nonzero(n.tensor()),
    "DepthToSpace": lambda n: autograd.depth_to_space(
        n.tensor(), n.get("blocksize"), n.get("mode", "DCR")
    ),
    "SpaceToDepth": lambda n: autograd.space_to_depth(
        n.tensor(), n.get("blocksize"), n.get("mode", "DCR")
    ),
}

ON_HOST: dict[str, Function] = {
    "Identity": lambda n: n.inputs[:1],
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Range": _range,
    "Shape": lambda n: np.array(n.operand(0).shape[n.get("start") : n.get("end")], np.int64),
    "Size": lambda n: np.array(math.prod(n.operand(0).shape), np.int64),
    "If": lambda n: n.get("then_branch" if n.scalar(0, "") else "else_branch")(),
}
