"""Labelling an image of any size, a patch at a time.

The windows' edges cut the image into cells. A cell's sums are kept only until its last window.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine import checks
from kancil._engine.dispatch import check_size
from kancil._engine.ir import Spec
from kancil.inference._mode import evaluating
from kancil.layer import Layer
from kancil.tensor import Tensor, from_numpy

_OP = "sliding_window"
_MOST_PENDING_BYTES = 1 << 30
_SIGMA, _LEAST_WEIGHT = 1 / 8, 1e-3  # as in MONAI

Array = NDArray[Any]
Cell = tuple[int, int]  # its start and stop


class _Axis(NamedTuple):
    size: int
    patch: int
    starts: list[int]  # of the windows. One that is longer than the image starts before it
    cells: list[Cell]

    @classmethod
    def of(cls, size: int, patch: int, overlap: float) -> _Axis:
        step = max(int(patch * (1 - overlap)), 1)
        starts = [*range(0, size - patch, step), size - patch]
        starts = starts if size >= patch else [-((patch - size) // 2)]
        edges = sorted({min(max(start + n, 0), size) for start in starts for n in (0, patch)})
        return cls(size, patch, starts, list(itertools.pairwise(edges)))

    def windows(self) -> Iterator[tuple[int, list[tuple[Cell, bool]]]]:
        """Those that cover some of its cells, with each cell and whether no later one does."""
        for start, following in itertools.pairwise([*self.starts, self.size]):
            inside = [x for x in self.cells if start <= x[0] < start + self.patch]
            if inside:
                yield start, [(cell, cell[0] < following) for cell in inside]

    def extent(self) -> int:
        return self.cells[-1][1] - self.cells[0][0]


def count_windows(shape: Sequence[int], patch: Sequence[int], overlap: float = 0.5) -> int:
    return math.prod(len(_Axis.of(*x, overlap).starts) for x in zip(shape, patch, strict=True))


def _strips(axes: list[_Axis], most: float) -> Iterator[list[_Axis]]:
    """Parts in which at most so many positions wait. The windows on their borders run twice."""
    first = axes[0]
    depth = max((a + first.patch - b for a, b in itertools.pairwise(first.starts)), default=0)
    divisible = [i for i in range(1, len(axes)) if axes[i].extent() > 2 * axes[i].patch]
    if not divisible or depth * math.prod(axis.extent() for axis in axes[1:]) <= most:
        yield axes
        return
    i = max(divisible, key=lambda i: axes[i].extent() / axes[i].patch)
    cells = axes[i].cells
    for half in cells[: len(cells) // 2], cells[len(cells) // 2 :]:
        yield from _strips([*axes[:i], axes[i]._replace(cells=half), *axes[i + 1 :]], most)


def _weights(patch: Sequence[int]) -> Array:
    lines = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n * _SIGMA)) ** 2) for n in patch]
    return np.array(np.maximum(functools.reduce(np.multiply.outer, lines), _LEAST_WEIGHT), "f4")


def cut(image: Any, starts: Any, patch: Any, fill: float = 0) -> Array:
    """A box in the last axes, with `fill` wherever it leaves the image."""
    lead = image.ndim - len(patch)
    box: Any = np.full((*image.shape[:lead], *patch), fill, image.dtype)
    inside = image[
        ..., *(slice(max(a, 0), max(a + n, 0)) for a, n in zip(starts, patch, strict=True))
    ]
    ends = zip(starts, inside.shape[lead:], strict=True)
    box[..., *(slice(max(-a, 0), max(-a, 0) + n) for a, n in ends)] = inside
    return box  # type: ignore[no-any-return]


def _scorer(net: Callable[[Tensor], Any], rank: int, mirror: bool) -> Callable[[Array], Array]:
    held = net._held_tensors().values() if isinstance(net, Layer) else ()
    device = next((t.device for t in held), None)

    def scores(window: Array) -> Array:
        y = net(from_numpy(window[None].astype(np.float32, copy=False), device))
        y = np.asarray(y[0] if isinstance(y, list | tuple) else y, np.float32)
        if y.shape[:1] + y.shape[2:] != (1, *window.shape[1:]):
            raise ValueError(
                f"{_OP}: the network must keep a patch's size, but gives {y.shape} for "
                f"{(1, *window.shape)}"
            )
        return y[0]  # type: ignore[no-any-return]

    def mirrored(window: Array) -> Array:
        ways = [x for n in range(rank + 1) for x in itertools.combinations(range(1, rank + 1), n)]
        each = (np.flip(scores(np.flip(window, way)), way) for way in ways)
        return functools.reduce(np.add, each) / np.float32(len(ways))

    return mirrored if mirror else scores


def _blended(
    scores: Callable[[tuple[int, ...]], Array], axes: list[_Axis], order: list[int], weights: Array
) -> Iterator[tuple[tuple[slice, ...], Array, Array]]:
    """Each cell's place, and the sums of its weighted logits and of its weights."""
    pending: dict[tuple[Cell, ...], tuple[Array, Array]] = {}
    for ordered in itertools.product(*(list(axis.windows()) for axis in axes)):
        starts, covered = zip(*(ordered[order.index(i)] for i in range(len(axes))), strict=True)
        y = scores(starts)
        for choice in itertools.product(*covered):
            cell, last = zip(*choice, strict=True)
            part = tuple(slice(a - s, b - s) for (a, b), s in zip(cell, starts, strict=True))
            sums, total = y[:, *part] * weights[part], weights[part]
            if earlier := pending.pop(cell, None):
                sums, total = np.add(sums, earlier[0], out=sums), total + earlier[1]
            if all(last):
                yield tuple(itertools.starmap(slice, cell)), sums, total
            else:
                pending[cell] = sums, total


def _labels(sums: Array) -> Array:
    """`argmax` over the first axis, which NumPy's own would first move."""
    best, labels = sums[0].copy(), np.zeros(sums.shape[1:], np.int32)
    for label, plane in enumerate(sums[1:], 1):
        np.putmask(labels, plane > best, label)
        np.maximum(best, plane, out=best)
    if np.isnan(best).any():
        raise ValueError(f"{_OP}: the network gives NaN, so there is no label")
    return labels


def sliding_window(
    net: Callable[[Tensor], Any],
    image: ArrayLike,
    patch: Sequence[int] | int,
    *,
    overlap: float = 0.5,
    mirror: bool = False,
    logits: bool = False,
) -> NDArray[Any]:
    """The int32 labels (spatial...) of an array (C, spatial...), from `net` on windows of `patch`.

    Windows overlap by that share, and are blended with Gaussian weights. An image that is smaller
    than one is padded with zeros. `mirror` averages over all mirror images. With `logits` it
    returns those, as (classes, spatial...). `net` runs in eval mode.
    """
    array = np.asarray(image)
    if array.dtype.kind not in "biuf" or not 2 <= array.ndim <= 4 or not array.size:
        raise ValueError(
            f"{_OP}: image must be real numbers (C, spatial...), with 1 to 3 spatial axes, "
            f"not {array.dtype} of shape {array.shape}"
        )
    sides = checks.per_axis(_OP, f"patch, for an image {array.shape},", patch, array.ndim - 1)
    check_size(_OP, Spec((len(array), *sides)))
    if not 0 <= checks.real(_OP, "overlap", overlap) < 1:
        raise ValueError(f"{_OP}: overlap must be from 0 to below 1, not {overlap}")
    if not np.isfinite([array.min(), array.max()]).all():
        raise ValueError(f"{_OP}: the image has values that are NaN or infinite")
    score = _scorer(net, len(sides), checks.flag(_OP, "mirror", mirror))
    keeps = checks.flag(_OP, "logits", logits)
    axes = [_Axis.of(n, side, overlap) for n, side in zip(array.shape[1:], sides, strict=True)]
    order = sorted(range(len(axes)), key=lambda i: -len(axes[i].starts))
    scores = functools.lru_cache(1)(lambda starts: score(cut(array, starts, sides)))
    with evaluating(net):
        classes, weights = len(scores(tuple(axis.starts[0] for axis in axes))), _weights(sides)
        check_size(_OP, spec := Spec((classes,) * keeps + array.shape[1:]))
        result: Any = np.empty(spec.shape, np.float32 if keeps else np.int32)
        most = math.inf if keeps else _MOST_PENDING_BYTES / (4 * classes + 4)
        for strip in _strips([axes[i] for i in order], most):
            for place, sums, total in _blended(scores, strip, order, weights):
                result[..., *place] = sums / total if keeps else _labels(sums)
    return result  # type: ignore[no-any-return]
