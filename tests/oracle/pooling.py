"""Ops that shrink or enlarge maps."""

import math

import numpy as np

from .arithmetic import reduce_mean
from .bound import Result, linear, terms
from .windows import Windows, per_axis


def _spread(dy, shares, windows):
    """Hands each window's gradient to its cells, in the proportions `shares`."""
    return [linear(windows.scatter, linear(lambda a: a[:, :, None], dy) * shares)]


def max_pool(x, kernel, *, stride=None, padding=0, dilation=1, ceil_mode=False):
    """The gradient goes to the first of equal maxima."""
    windows = Windows(x.shape[2:], kernel, stride or kernel, padding, dilation, ceil_mode)
    cells = windows.gather(x, -np.inf, -np.inf)
    y = cells.max(axis=2, keepdims=True)
    best = (cells == y) & (windows.gather(np.ones_like(x)) == 1)
    first = best & (best.cumsum(axis=2) == 1)
    return Result(terms(y[:, :, 0]), lambda dy: _spread(dy, first, windows))


def avg_pool(x, kernel, *, stride=None, padding=0, ceil_mode=False, count_include_pad=False):
    """What `ceil_mode` adds beyond the padding never counts in the divisor."""
    windows = Windows(x.shape[2:], kernel, stride or kernel, padding, 1, ceil_mode)
    counted = windows.gather(np.ones((1, 1, *x.shape[2:])), float(count_include_pad))
    shares = counted / counted.sum(axis=2, keepdims=True)
    y = linear(lambda a: a.sum(axis=2), linear(windows.gather, x) * shares)
    return Result(y, lambda dy: _spread(dy, shares, windows))


def globalaveragepool(x, data_format="channels_first"):
    first = 2 if data_format == "channels_first" else 1
    return reduce_mean(x, range(first, first + x.ndim - 2))


def _interpolation(old, new, scale, mode, align_corners):
    """The (old, new) matrix that resamples one axis."""
    index = np.arange(new)
    if mode == "nearest":
        source = np.floor(index / scale if scale else index * old / new)
    elif align_corners:
        source = index * (old - 1) / max(new - 1, 1)
    else:
        source = (index + 0.5) / (scale or new / old) - 0.5
    distance = np.abs(np.arange(old)[:, None] - np.clip(source, 0, old - 1))
    return np.maximum(1 - distance, 0)


def upsample(x, scale=None, *, size=None, mode="nearest", align_corners=False):
    spatial = x.shape[2:]
    scales = (None,) * len(spatial) if scale is None else per_axis(scale, len(spatial))
    if size is None:
        size = [math.floor(n * factor) for n, factor in zip(spatial, scales, strict=True)]
    axes = zip(spatial, per_axis(size, len(spatial)), scales, strict=True)
    return _resampled(x, [_interpolation(*axis, mode, align_corners) for axis in axes])


def adaptive_avg_pool(x, size):
    def windows(old, new):
        cell, window = np.ogrid[:old, :new]
        inside = (window * old // new <= cell) & (cell * new < (window + 1) * old)
        return inside / inside.sum(0)

    return _resampled(x, [*map(windows, x.shape[2:], size)])


def _resampled(x, matrices):
    def resample(maps, matrices):
        for axis, matrix in enumerate(matrices, start=2):
            maps = (maps.swapaxes(axis, -1) @ matrix).swapaxes(axis, -1)
        return maps

    return Result(resample(terms(x), matrices), lambda dy: [resample(dy, [m.T for m in matrices])])
