"""Translations of pooling, resizing and sliding windows."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kancil import autograd
from kancil._engine.dispatch import immediately
from kancil._engine.ir import Shape
from kancil._ops.matmul import Matmul
from kancil.autograd._pool import resize
from kancil.pytorch._network_ops import batched, per_axis
from kancil.pytorch._nodes import Mode
from kancil.pytorch._reduction_ops import average
from kancil.pytorch._table import Site, need, translates
from kancil.tensor import Tensor
from kancil.tensor._base import call
from kancil.tensor._indexing import constant
from kancil.tensor._rearrange import shaped

_MOST_WEIGHTS = 1 << 22  # of the matrix that resizes one axis


def _rank(y: Site) -> int:
    return int(next(c for c in y.name if c.isdigit()))


@translates("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d")
def _pool(
    y: Site,
    x: Tensor,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    divisor_override: int | None = None,
    **options: Any,
) -> Tensor:
    need(divisor_override is None, "divisor_override")
    rank = _rank(y)
    options |= {"stride": stride or kernel_size, "padding": padding}
    options = {k: v if isinstance(v, bool) else per_axis(v, rank) for k, v in options.items()}
    pool: Any = autograd.max_pool if "dilation" in options else autograd.avg_pool
    return shaped(pool(batched(x, rank + 2), per_axis(kernel_size, rank), **options), y.shape)


@functools.lru_cache(256)
def _one_axis(
    op: Any, rank: int, old: int, given: tuple[tuple[str, Any], ...], picks: bool
) -> NDArray[Any]:
    """What PyTorch's op does along an axis: the cells that it `picks`, or a matrix of weights.

    It is asked about its last axis, since its antialiasing is wrong on images one cell wide.
    """
    with immediately():
        probe = (
            torch.arange(old, dtype=torch.float32)[None]
            if picks
            else torch.eye(old, dtype=torch.float32)
        )
        probe = probe.reshape(len(probe), 1, *[1] * (rank - 1), old)
        result = Mode(False, None).call(op, probe, **dict(given)).reshape(len(probe), -1)
        return (result[0].int() if picks else result).numpy()  # type: ignore[no-any-return]


def _by_axes(y: Site, x: Tensor, rank: int, given: dict[str, Any], picks: bool = False) -> Tensor:
    """An op that treats each of the last axes alone, with PyTorch's own rounding of the places."""
    for axis in reversed(range(rank)):
        at = x.ndim() - rank + axis
        old, new = x.shape[at], y.shape[at]
        need(old < 2**24 if picks else old * max(old, new) <= _MOST_WEIGHTS, f"a side of {old}")
        alone = {
            k: (1,) * (rank - 1) + (per_axis(v, rank)[axis],) if isinstance(v, list) else v
            for k, v in given.items()
        }
        found = _one_axis(y.op, rank, old, tuple(alone.items()), picks)
        if np.array_equal(found, np.arange(old) if picks else np.eye(old)):
            continue
        if picks:
            x = autograd.gather(x, at, found)
        elif axis == rank - 1:
            x = call(Matmul(), x, constant("resize", found, x))
        else:
            rows = x.reshape(math.prod(x.shape[:at]), old, -1)
            rows = call(Matmul(), constant("resize", found.T, x), rows)
            x = rows.reshape(*x.shape[:at], new, *x.shape[at + 1 :])
    return x


@translates("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_average(y: Site, x: Tensor, output_size: Shape) -> Tensor:
    rank = _rank(y)
    if x.shape == y.shape:
        return x
    if math.prod(y.shape[-rank:]) == 1:
        return average(x, range(-rank, 0))
    return shaped(autograd.adaptive_avg_pool(batched(x, rank + 2), y.shape[-rank:]), y.shape)


def _peaks(y: Site, x: Tensor, windows: list[list[range]]) -> list[Tensor]:
    """The first maximum of each window and its place, from each axis's list of windows."""
    rank = len(windows)
    places: NDArray[Any] = np.zeros((), np.int64)
    for axis, ranges in enumerate(windows):
        longest = max(map(len, ranges))
        cells = np.array([[*cells, *[cells[-1]] * (longest - len(cells))] for cells in ranges])
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = cells.shape
        places = places * x.shape[axis - rank] + cells.reshape(shape)
    places = places.reshape(math.prod(y.shape[-rank:]), -1)
    flat = x.reshape(-1, math.prod(x.shape[-rank:]))
    best = autograd.argmax(autograd.gather(flat, 1, places), 2, False)
    best += constant("pool", np.arange(0, places.size, places.shape[1]), x)
    found = autograd.gather(constant("pool", places.ravel(), x), 0, best)
    return [shaped(autograd.gather_elements(flat, found, 1), y.shape), shaped(found, y.shape)]


@translates("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(y: Site, x: Tensor, output_size: Shape) -> list[Tensor]:
    sides = list(zip(x.shape, y.shape, strict=True))[-_rank(y) :]
    return _peaks(
        y, x, [[range(i * m // n, -(-(i + 1) * m // n)) for i in range(n)] for m, n in sides]
    )


@translates("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool_with_places(
    y: Site,
    x: Tensor,
    kernel_size: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil_mode: bool,
) -> list[Tensor]:
    rank, windows = _rank(y), []
    steps = (per_axis(v, rank) for v in (kernel_size, stride or kernel_size, padding, dilation))
    for old, new, taps, step, pad, gap in zip(
        x.shape[-rank:], y.shape[-rank:], *steps, strict=True
    ):
        starts = range(-pad, new * step - pad, step)
        windows.append([range(max(at, at % gap), min(at + taps * gap, old), gap) for at in starts])
    return _peaks(y, x, windows)


@translates(
    """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
)
def _upsample(y: Site, x: Tensor, **given: Any) -> Tensor:
    need("scale_factors" in given and y.dtype.is_floating_point, "this overload or dtype")
    name, rank = y.name, _rank(y)
    ratios = [new / old for old, new in zip(x.shape[2:], y.shape[2:], strict=True)]
    exact = given["scale_factors"] in (None, ratios)
    if exact and x.shape == y.shape:
        return x
    if "nearest" in name and exact and all(ratio in (1, 2, 4, 8, 16, 32) for ratio in ratios):
        return resize(x, None, y.shape[2:], "nearest", False)
    if "linear" in name and "_aa" not in name and (exact or given["align_corners"]):
        return resize(x, None, y.shape[2:], "linear", given["align_corners"])
    return _by_axes(y, x, rank, given, picks="nearest" in name)


@translates("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(
    y: Site,
    x: Tensor,
    grid: Tensor,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Tensor:
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return autograd.grid_sample(x, grid, mode, padding, align_corners)


@translates("affine_grid_generator")
def _affine_grid(y: Site, theta: Tensor, size: Shape, align_corners: bool) -> Tensor:
    return autograd.affine_grid(theta, size, align_corners)


@translates("im2col")
def _im2col(y: Site, x: Tensor, kernel_size: Shape, **options: Shape) -> Tensor:
    steps = {name: per_axis(value, 2) for name, value in options.items()}
    return shaped(autograd.im2col(batched(x, 4), per_axis(kernel_size, 2), **steps), y.shape)


@translates("col2im")
def _col2im(y: Site, x: Tensor, output_size: Shape, kernel_size: Shape, **options: Shape) -> Tensor:
    steps = {name: per_axis(value, 2) for name, value in options.items()}
    image = autograd.col2im(batched(x, 3), y.shape[-2:], per_axis(kernel_size, 2), **steps)
    return shaped(image, y.shape)
