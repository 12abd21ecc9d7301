"""Convolution, its transpose, and the rearrangement that makes them matrix products."""

import math

from .bound import Result, linear, terms
from .windows import Windows, extents, padding_pairs, per_axis


def _unfold(x, windows, group):
    """To (N, group, channels of a group * cells of a window, positions)."""
    cells = linear(windows.gather, x)
    return cells.reshape((len(cells.value), group, -1, math.prod(windows.positions)))


def _fold(columns, windows):
    shape = (len(columns.value), -1, math.prod(windows.kernel), *windows.positions)
    return linear(windows.scatter, columns.reshape(shape))


def _by_group(x, group):
    """To (N, group, channels of a group, positions)."""
    batch, channels = terms(x).value.shape[:2]
    return terms(x).reshape((batch, group, channels // group, -1))


def _filters(W, group):
    return terms(W).reshape((group, len(W) // group, -1))


def _with_bias(y, b, pullback):
    if b is None:
        return Result(y, pullback)
    shape = (len(b),) + (1,) * (y.value.ndim - 2)
    return Result(
        y + b.reshape(shape), lambda dy: [*pullback(dy), dy.sum_to(shape).reshape(b.shape)]
    )


def conv(x, W, b=None, *, stride=1, padding=0, dilation=1, group=1):
    windows = Windows(x.shape[2:], W.shape[2:], stride, padding, dilation)
    columns, filters = _unfold(x, windows, group), _filters(W, group)

    def pullback(dy):
        dy = _by_group(dy, group)
        dW = (dy @ columns.swapaxes(2, 3)).sum(0).reshape(W.shape)
        return [_fold(filters.swapaxes(1, 2) @ dy, windows), dW]

    y = (filters @ columns).reshape((len(x), len(W), *windows.positions))
    return _with_bias(y, b, pullback)


def conv_transpose(x, W, b=None, *, stride=1, padding=0, output_padding=0, dilation=1, group=1):
    kernel, rank = W.shape[2:], x.ndim - 2
    strides, spans = per_axis(stride, rank), extents(kernel, dilation)
    axes = list(zip(x.shape[2:], strides, spans, per_axis(output_padding, rank), strict=True))
    untrimmed = [(n - 1) * s + span + extra for n, s, span, extra in axes]
    pairs = padding_pairs(padding, [span + extra - s for _, s, span, extra in axes])
    spatial = [n - sum(pair) for n, pair in zip(untrimmed, pairs, strict=True)]
    windows = Windows(spatial, kernel, stride, pairs, dilation)
    windows.positions = x.shape[2:]  # A large output_padding leaves room for unused windows.
    sources, filters = _by_group(x, group), _filters(W, group)

    def pullback(dy):
        columns = _unfold(dy, windows, group)
        dW = (sources @ columns.swapaxes(2, 3)).sum(0).reshape(W.shape)
        return [(filters @ columns).reshape(x.shape), dW]

    return _with_bias(_fold(filters.swapaxes(1, 2) @ sources, windows), b, pullback)


def im2col(x, kernel, **geometry):
    windows = Windows(x.shape[2:], kernel, **geometry)
    columns = linear(lambda a: a[:, 0], _unfold(x, windows, 1))
    return Result(columns, lambda dy: [_fold(dy, windows)])


def col2im(cols, spatial_shape, kernel, **geometry):
    windows = Windows(spatial_shape, kernel, **geometry)
    image = _fold(terms(cols), windows)
    return Result(image, lambda dy: [_unfold(dy, windows, 1).reshape(cols.shape)])
