"""Reading an image at places that a tensor gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import check_size
from kancil._engine.ir import Spec, int32
from kancil._ops.pointwise import MASK
from kancil.autograd._elementwise import sum
from kancil.autograd._functions import floor, rounde
from kancil.autograd._index import gather
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors, detached, widened
from kancil.tensor._indexing import constant, counting
from kancil.tensor._math import unary

_MODES = ("linear", "bilinear", "nearest", "cubic", "bicubic")
_SHARPNESS = -0.75  # of the cubic, as in PyTorch and ONNX


def _padded(at: Tensor, side: int, mode: str, align_corners: bool) -> Tensor:
    """A place beyond the image, as the one inside whose value it has."""
    if mode == "reflection" and (span := side - align_corners):
        edge = 0 if align_corners else 0.5
        at = span - abs((at + edge) % (2 * span) - span) - edge
    return at if mode == "zeros" else unary("clip", at, 0.0, side - 1.0)


def _taps(at: Tensor, side: int, mode: str, *padding: Any) -> list[tuple[Tensor, Tensor | float]]:
    """The cells that are read along one axis, and their weights."""
    if mode.endswith("cubic"):
        low, a = detached(floor(detached(at))), _SHARPNESS
        t = at - low
        near = [((a + 2) * u - (a + 3)) * u * u + 1 for u in (t, 1 - t)]
        far = [a * u * (1 - u) ** 2 for u in (t, 1 - t)]
        weights = enumerate([far[0], *near, far[1]], -1)
        return [(detached(_padded(low + i, side, *padding)), weight) for i, weight in weights]
    at = _padded(at, side, *padding)
    if mode == "nearest":
        return [(detached(rounde(detached(at))), 1)]
    low = detached(floor(detached(at)))
    return [(low, low + 1 - at), (low + 1, at - low)]


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """x (N, C, spatial...) at the places in `grid` (N, output..., spatial axes), as in PyTorch.

    A place runs from -1 to 1, and has the last axis first: (x, y). `mode` is "linear", "nearest" or
    "cubic", and `padding_mode` is "zeros", "border" or "reflection".
    """
    op = "grid_sample"
    check_tensors(op, x, grid)
    checks.floats(op, (x._value.spec, grid._value.spec))
    rank, (batch, channels, *sides) = checks.spatial_rank(op, x.shape), x.shape
    if grid.ndim() != x.ndim() or (len(grid), grid.shape[-1]) != (batch, rank) or 0 in sides:
        raise ValueError(
            f"{op}: input {x.shape} must have no empty side, and needs a grid of shape "
            f"({batch}, {rank} output sizes, {rank}), not {grid.shape}"
        )
    mode = checks.choice(op, "mode", mode, _MODES)
    padding = checks.choice(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    aligned = checks.flag(op, "align_corners", align_corners)
    cells, points = math.prod(sides), math.prod(grid.shape[1:-1])
    checks.integer(op, f"the number of cells in {x.shape}", batch * cells, 0)
    checks.integer(op, f"each side of {x.shape}", max(sides), 1, 2**24)

    rows = x.reshape(batch, channels, cells).swapaxes(1, 2).reshape(batch * cells, channels)
    # Each has a row, whether that is inside the image, and its weight.
    corners: list[tuple[Tensor, Any, Any]] = [(counting(batch, x).reshape(batch, 1, 1), 1, 1)]
    places = widened(grid).reshape(batch, points, rank).chunk(rank, 2)
    for side, place in zip(sides, places[::-1], strict=True):
        at = (place + 1) * ((side - aligned) / 2) - (0 if aligned else 0.5)
        taps = []
        for cell, share in _taps(at, side, mode, padding, aligned):
            within = detached((cell >= 0) * (cell < side))
            taps.append((call(MASK, cell, within).as_type(int32), within, share))
        corners = [
            (row * constant(op, side, x) + cell, inside * within, weight * share)
            for row, inside, weight in corners
            for cell, within, share in taps
        ]
    terms = [
        call(MASK, gather(rows, 0, row.reshape(batch, points)), detached(inside)) * weight
        for row, inside, weight in corners
    ]
    y = sum(*terms).swapaxes(1, 2).reshape(batch, channels, *grid.shape[1:-1])
    return as_one_op(y, x, grid)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """The grid with which `grid_sample` gives `size` (N, C, spatial...), moved by N matrices."""
    op = "affine_grid"
    check_tensors(op, theta)
    size = checks.integers(op, "each of size", size)
    rank = checks.spatial_rank(op, size)
    if theta.shape != (size[0], rank, rank + 1):
        raise ValueError(
            f"{op}: size {size} needs theta {size[0], rank, rank + 1}, not {theta.shape}"
        )
    check_size(op, Spec((*size[2:], rank + 1)))
    aligned = checks.flag(op, "align_corners", align_corners)
    lines = [np.linspace(-1, 1, n) * (n > 1 if aligned else 1 - 1 / max(n, 1)) for n in size[2:]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size[2:])], -1)
    rows = constant(op, points.reshape(-1, rank + 1), theta)
    return as_one_op((rows @ theta.swapaxes(1, 2)).reshape(size[0], *size[2:], rank), theta)
