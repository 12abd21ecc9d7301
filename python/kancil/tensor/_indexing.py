"""Reading and writing `x[key]`. An int is a slice of length 1; all else is as in NumPy."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import upload
from kancil._engine.ir import Shape, float32, int32
from kancil._engine.mode import current
from kancil._ops.index import Gather, Labels, Scatter
from kancil._ops.pointwise import MASK, broadcast_shapes
from kancil._ops.shape import Concat, Strided, row_major_strides
from kancil.tensor._base import TensorBase, as_one_op, call, detached
from kancil.tensor._convert import by_value
from kancil.tensor._rearrange import along, expanded, shaped

if TYPE_CHECKING:
    from kancil.tensor._tensor import Tensor

_ALL = slice(None)
_MASKS = "index: a float32 Tensor is a mask of 0 and 1; for indices, convert it with as_type('int')"


def constant(op: str, values: Any, beside: Tensor) -> Tensor:
    """A Tensor, an array or a list, as a Tensor that gets no gradient."""
    if isinstance(values, TensorBase):
        return detached(values)  # type: ignore[return-value]
    return beside._constant(upload(by_value(op, values), beside.device))


def counting(count: int, beside: Tensor) -> Tensor:
    return constant(
        "index", np.arange(checks.integer("index", "the size", count, 0), dtype=np.int32), beside
    )


def chosen(x: Tensor, y: Tensor, test: Tensor) -> Tensor:
    """x where the constant `test` is not 0, and y elsewhere."""

    def masked(side: Tensor, mask: Tensor) -> Tensor:
        mask = mask if side.dtype == float32 else mask.as_type(int32)
        mask._is_literal = test._is_literal
        return call(MASK, side, mask)

    return masked(x, test != 0) + masked(y, test == 0)


def _entry(key: Any) -> Any:
    """One of None, ..., a slice, an int, an array of indices, or a mask."""
    if key is None or key is Ellipsis or type(key) in (slice, int):
        return key
    if isinstance(key, TensorBase):
        if key.shape or key.dtype == int32:
            return key
    elif checks.is_sequence(key) or isinstance(key, range):
        array = np.asarray(key)
        if array.dtype.kind in "biu" or not array.size:
            return array if array.dtype.kind in "biu" else array.astype(int)
    elif hasattr(key, "__index__") and not isinstance(key, bool | np.bool_):
        return operator.index(key)
    raise ValueError(f"index: takes ints, slices, None, ..., integer arrays and masks, not {key!r}")


def _is_mask(key: Any) -> bool:
    if isinstance(key, TensorBase):
        return key.dtype == float32
    return isinstance(key, np.ndarray) and key.dtype == bool


def _entries(shape: Shape, key: Any) -> list[tuple[int, Any]]:
    """Each entry with its first axis, and slices in place of `...`."""
    keys = [*map(_entry, key if isinstance(key, tuple) else [key])]
    spans = [len(k.shape) if _is_mask(k) else k is not None and k is not Ellipsis for k in keys]
    gaps = [i for i, k in enumerate(keys) if k is Ellipsis]
    if len(gaps) > 1 or sum(spans) > len(shape):
        raise ValueError(f"index: {key} has too many entries for shape {shape}")
    at, rest = gaps[0] if gaps else len(keys), len(shape) - sum(spans)
    keys[at : at + 1], spans[at : at + 1] = [_ALL] * rest, [1] * rest
    entries = [(sum(spans[:i]), k) for i, k in enumerate(keys)]
    for axis, k in entries:
        if type(k) is int and not -shape[axis] <= k < shape[axis]:
            raise ValueError(f"index: {k} is out of range for shape {shape}")
        if _is_mask(k) and k.shape != shape[axis : axis + len(k.shape)]:
            raise ValueError(
                f"index: a mask of shape {k.shape} does not fit {shape} from axis {axis}. "
                "A float32 Tensor is a mask; for indices, convert it with as_type('int')"
            )
    return entries


def _marked(mask: Any) -> Sequence[Any]:
    """Their number decides the result's shape, so a recorded body must run at each call."""
    if isinstance(mask, TensorBase):
        current.scope.repeat(reads=True)
        mask = np.asarray(mask)
        if not np.isin(mask, (0, 1)).all():
            raise ValueError(f"{_MASKS}. This one has {mask.min()} to {mask.max()}")
    return np.nonzero(mask)


class _Plan(NamedTuple):
    picks: list[range]  # for each axis of x
    shape: Shape  # of those picks, with the new axes
    ints: list[int]  # the axes of that shape which an int has left
    arrays: dict[int, Tensor]  # by the same axes

    @classmethod
    def of(cls, x: Tensor, entries: list[tuple[int, Any]]) -> _Plan:
        picks, shape, ints, arrays = [], list[int](), [], {}
        for axis, key in entries:
            if key is None:
                shape.append(1)
                continue
            for i, k in enumerate(_marked(key) if _is_mask(key) else [key], axis):
                if type(k) is int:
                    ints.append(len(shape))
                    k = slice(k, k + 1 or None)
                elif type(k) is not slice:
                    arrays[len(shape)], k = constant("index", k, x), _ALL
                picks.append(range(x.shape[i])[k])
                shape.append(len(picks[-1]))
        return cls(picks, tuple(shape), ints, arrays)

    def read(self, x: Tensor) -> Tensor:
        if not self.arrays or self.picks != [*map(range, x.shape)]:
            steps = list(zip(self.picks, row_major_strides(x.shape), strict=True))
            strides = tuple(pick.step * stride if len(pick) > 1 else 0 for pick, stride in steps)
            offset = sum(pick.start * stride for pick, stride in steps)
            x = call(Strided(tuple(map(len, self.picks)), strides, offset), x)
        x = x.reshape(self.shape) if len(self.shape) > x.ndim() else x
        return picked(x, self.arrays) if self.arrays else x

    def result(self) -> list[int | None]:
        """The shape of what is read, with None for the axes that NumPy would have dropped."""
        extents = [None if i in self.ints else n for i, n in enumerate(self.shape)]
        if not self.arrays:
            return extents
        others = [n for i, n in enumerate(extents) if i not in self.arrays]
        first = _place_of(self.arrays)
        return [*others[:first], *_common_shape(self.arrays), *others[first:]]


def _place_of(arrays: Mapping[int, Tensor]) -> int:
    """The arrays' axes take their place if they are neighbours, and else come first."""
    return min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0


def _common_shape(arrays: Mapping[int, Tensor]) -> Shape:
    shapes = [index.shape for index in arrays.values()]
    return functools.reduce(functools.partial(broadcast_shapes, "index"), shapes)


def picked(x: Tensor, arrays: Mapping[int, Tensor]) -> Tensor:
    """NumPy's indexing by int32 constants, in rising order of their axes."""
    if len(arrays) == 1:
        ((axis, index),) = arrays.items()
        return call(Gather(axis), x, index)
    _common_shape(arrays)
    sizes = tuple(x.shape[axis] for axis in arrays)
    checks.integer("index", f"the size of the indexed axes {sizes}", math.prod(sizes), 0)
    # Gathering each axis's offsets checks its index, and counts a negative one from the end.
    offsets = [
        call(Gather(0), constant("index", np.arange(n) * step, x), index)
        for index, n, step in zip(arrays.values(), sizes, row_major_strides(sizes), strict=True)
    ]
    others, first = [axis for axis in range(x.ndim()) if axis not in arrays], _place_of(arrays)
    x = x.transpose([*others[:first], *arrays, *others[first:]])
    x = x.reshape((*x.shape[:first], math.prod(sizes), *x.shape[first + len(arrays) :]))
    return call(Gather(first), x, functools.reduce(operator.add, offsets))


def read(x: Tensor, key: Any) -> Tensor:
    plan = _Plan.of(x, _entries(x.shape, key))
    y = plan.read(x)
    y._is_slice = not plan.arrays
    return as_one_op(y, x) if plan.arrays or y.ndim() > x.ndim() else y


def _fitted(value: Tensor, wanted: Sequence[int | None]) -> Tensor:
    """The value may lack the axes that ints have left, as in NumPy, or have them."""
    shape, kept = tuple(1 if n is None else n for n in wanted), [n for n in wanted if n is not None]
    own = list(value.shape)
    if len(own) <= len(kept):
        own = [1 if n is None or not own else own.pop() for n in reversed(wanted)][::-1]
    while len(own) > len(shape) and own[0] == 1:
        del own[0]
    pairs = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or any(m not in (1, n) for m, n in pairs):
        raise ValueError(f"index: cannot assign shape {value.shape} to a part of shape {shape}")
    return expanded(shaped(value, own), shape)


def _spliced(x: Tensor, picks: Sequence[range], value: Tensor, axis: int = 0) -> Tensor:
    if axis == x.ndim():
        return value
    start, stop = picks[axis][0], picks[axis][-1] + 1
    middle = _spliced(along(x, axis, slice(start, stop)), picks, value, axis + 1)
    before = [along(x, axis, slice(start))] if start else []
    after = [along(x, axis, slice(stop, None))] if stop < x.shape[axis] else []
    return call(Concat(axis), *before, middle, *after) if before or after else middle


def written(x: Tensor, key: Any, value: Tensor) -> Tensor:
    """A copy of x with `value` at `key`. Of several values for one place, the last is kept."""
    entries = _entries(x.shape, key)
    choosing = [
        (axis, k) for axis, k in entries if k is not _ALL and not (type(k) is slice and k == _ALL)
    ]
    if len(choosing) == 1 and _is_mask(choosing[0][1]):
        axis, mask = choosing[0]
        trailing = x.shape[axis + len(mask.shape) :]
        if value.size() == 1 or value.ndim() <= len(trailing):  # so the count does not matter
            _fitted(value, trailing)
            test = constant("index", mask, x).reshape(mask.shape + (1,) * len(trailing))
            if isinstance(mask, TensorBase):  # a kernel checks it, so that a recording can replay
                test = call(Labels(f"{_MASKS}. As a mask", 2, ()), test)
            return chosen(
                shaped(
                    value, value.shape[value.ndim() - len(trailing) :] if value.size() > 1 else ()
                ),
                x,
                test,
            )
    plan = _Plan.of(x, entries)
    value = _fitted(value, plan.result())
    if not plan.arrays and all(len(pick) == 1 or (pick and pick.step == 1) for pick in plan.picks):
        return _spliced(x, plan.picks, shaped(value, [*map(len, plan.picks)])).clone()
    places = detached(plan.read(counting(x.size(), x).reshape(x.shape)).flatten())
    return call(Scatter(0, True), x.flatten(), places, value.flatten()).reshape(x.shape)
