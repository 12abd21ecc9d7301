"""Pooling and upsampling, over 1 to 3 spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kancil._engine import checks
from kancil._ops.pointwise import Sum
from kancil._ops.pool import AveragePool, GlobalAverage, MaxPool, Upsample, pooling
from kancil.autograd._conv import Padding, Sizes
from kancil.tensor import Tensor
from kancil.tensor._base import call, check_tensors


def max_pool(
    x: Tensor,
    kernel: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Each window's maximum, or NaN if it holds one. The first maximum gets the gradient."""
    check_tensors("max_pool", x)
    ceil_mode = checks.flag("max_pool", "ceil_mode", ceil_mode)
    return call(pooling(MaxPool, x.shape, kernel, stride, padding, dilation, ceil_mode), x)


def avg_pool(
    x: Tensor,
    kernel: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """Each window's mean. Cells that `ceil_mode` adds past the padding never count."""
    check_tensors("avg_pool", x)
    ceil_mode = checks.flag("avg_pool", "ceil_mode", ceil_mode)
    count_include_pad = checks.flag("avg_pool", "count_include_pad", count_include_pad)
    op = pooling(AveragePool, x.shape, kernel, stride, padding, 1, ceil_mode, count_include_pad)
    return call(op, x)


def globalaveragepool(x: Tensor, data_format: str = "channels_first") -> Tensor:
    """The mean over the spatial axes, which stay with length 1."""
    check_tensors("globalaveragepool", x)
    checks.spatial_rank("globalaveragepool", x.shape, checks.MOST_AXES - 2)
    formats = ("channels_first", "channels_last", "channel_last")
    if checks.choice("globalaveragepool", "data_format", data_format, formats) == formats[0]:
        return call(GlobalAverage.of(x.shape), x)
    return call(Sum(tuple(range(1, x.ndim() - 1)), 1 / max(math.prod(x.shape[1:-1]), 1)), x)


def adaptive_avg_pool(x: Tensor, size: Sizes | Sequence[int | None]) -> Tensor:
    """The means of `size` windows along each spatial axis, as in PyTorch. None keeps a size."""
    op = "adaptive_avg_pool"
    check_tensors(op, x)
    rank, old = checks.spatial_rank(op, x.shape), x.shape[2:]
    if isinstance(size, list | tuple) and len(size) == rank:
        size = [m if n is None else n for m, n in zip(old, size, strict=True)]
    new = checks.per_axis(op, "size", size, rank)
    if 0 in old:
        raise ValueError(f"{op}: an input of shape {x.shape} has nothing to average")
    if math.prod(new) == 1:
        return globalaveragepool(x)
    return call(Upsample((*x.shape[:2], *new), "area", (0,) * rank, False), x)


def resize(
    x: Tensor,
    scale: float | Sequence[float] | None,
    size: Sizes | None,
    mode: str,
    align_corners: bool,
) -> Tensor:
    op = "upsample"
    check_tensors(op, x)
    rank, old = checks.spatial_rank(op, x.shape), x.shape[2:]
    if size is not None:
        new = checks.per_axis(op, "size", size, rank)
        steps = [m / n for m, n in zip(old, new, strict=True)]
    else:
        given = scale if checks.is_sequence(scale) else [scale] * rank
        scales = [checks.real(op, "scale", factor, 0, checks.LARGEST) for factor in given]  # type: ignore[union-attr]
        if len(scales) != rank:
            raise ValueError(f"{op}: scale {scale} must have a value for each of {rank} axes")
        new = tuple(math.floor(m * factor) for m, factor in zip(old, scales, strict=True))
        steps = [1 / (factor or 1) for factor in scales]
    if 0 in old + new:
        raise ValueError(f"{op}: cannot go from size {old} to {new}; the scale is {scale}")
    if align_corners:
        steps = [(m - 1) / max(n - 1, 1) for m, n in zip(old, new, strict=True)]
    return call(Upsample((*x.shape[:2], *new), mode, tuple(steps), align_corners), x)


def upsample(x: Tensor, mode: str, scales: Sequence[float]) -> Tensor:
    """Enlarges by `scales`, which has a factor for every axis: 1 for the first two."""
    if not checks.is_sequence(scales) or list(scales[:2]) != [1, 1]:
        raise ValueError(f"upsample: scales must be (1, 1, spatial factors...), not {scales}")
    mode = checks.choice("upsample", "mode", mode, ("nearest", "linear"))
    return resize(x, scales[2:], None, mode, False)
