"""Ops that only move elements."""

import math

import numpy as np

from .bound import Result, linear, terms


def _moved(move, *xs):
    """Follows each element's serial number through `move`, which gives the gradient too."""
    ends = np.cumsum([x.size for x in xs])
    serials = np.split(np.arange(ends[-1]), ends[:-1])
    origin = move(*(serial.reshape(x.shape) for serial, x in zip(serials, xs, strict=True)))

    def pullback(dy):
        flat = linear(lambda a: np.bincount(origin.ravel(), a.ravel(), ends[-1]), dy)
        return [
            linear(lambda a, serial=serial: a[serial], flat).reshape(x.shape)
            for serial, x in zip(serials, xs, strict=True)
        ]

    return Result(terms(move(*xs)), pullback)


def cat(*xs, axis=0):
    return _moved(lambda *arrays: np.concatenate(arrays, axis), *xs)


def split(x, axis, parts, keep):
    """The pieces numbered in `keep`, joined again in that order."""

    def move(a):
        pieces = np.split(a, np.cumsum(parts)[:-1], axis)
        return np.concatenate([pieces[i] for i in keep], axis)

    return _moved(move, x)


def reshape(x, shape):
    """A 0 keeps that axis's length."""
    shape = [n or x.shape[i] for i, n in enumerate(shape)]
    return _moved(lambda a: a.reshape(shape), x)


def flatten(x, axis=1):
    return reshape(x, (math.prod(x.shape[:axis]), -1))


def transpose(x, shape):
    return _moved(lambda a: a.transpose(shape), x)


def index(x, key):
    """An integer keeps its axis, with length 1."""
    slices = tuple(k if isinstance(k, slice) else slice(k, k + 1 or None) for k in key)
    return _moved(lambda a: a[slices], x)


def slice_axes(x, starts, ends, axes, steps):
    def move(a):
        for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
            a = a.take(np.arange(a.shape[axis])[slice(*bounds)], axis)
        return a

    return _moved(move, x)


def gather(x, indices, axis):
    return _moved(lambda a: a.take(indices.astype(int), axis), x)


def _named(indices, axis):
    """The coordinates that each of `indices` stands for."""
    places = list(np.indices(indices.shape))
    places[axis] = indices.astype(int)
    return tuple(places)


def gather_elements(x, indices, axis):
    return _moved(lambda a: a[_named(indices, axis)], x)


def scatter_elements(x, indices, updates, axis, reduction):
    places = _named(indices, axis)

    def write(a, b):
        a = a.copy()
        if reduction == "add":
            np.add.at(a, places, b)
        else:
            for i in range(b.shape[axis]):
                a[tuple(p.take([i], axis) for p in places)] = b.take([i], axis)
        return a

    def pullback(dy):
        if reduction == "add":
            return [dy, None, linear(lambda a: a[places], dy)]
        dx, dupdates = _moved(write, x, updates).pullback(dy)
        return [dx, None, dupdates]

    return Result(linear(write, x, updates), pullback)


def pad(x, mode, pads, constant=0.0):
    def move(a, value):
        options = {"constant_values": value} if mode == "constant" else {}
        return np.pad(a, np.reshape(pads, (2, -1)).T, mode, **options)

    return _moved(move, x, np.array(constant))


def tile(x, repeats):
    """Too few repeats apply to the leading axes."""
    return _moved(lambda a: np.tile(a, [*repeats, *[1] * (a.ndim - len(repeats))]), x)


def repeat(x, repeats, axis):
    return _moved(lambda a: a.repeat(repeats, axis), x)


def _block_channels(channels, size, mode):
    """Yields each place in a block, with the channels of the deep form that hold it."""
    depth = np.arange(channels // size**2)
    for k, place in enumerate(np.ndindex(size, size)):
        yield *place, k * len(depth) + depth if mode == "DCR" else depth * size**2 + k


def depth_to_space(x, blocksize, mode):
    def move(a):
        n, c, h, w = a.shape
        y = np.empty((n, c // blocksize**2, h * blocksize, w * blocksize), a.dtype)
        for i, j, channels in _block_channels(c, blocksize, mode):
            y[:, :, i::blocksize, j::blocksize] = a[:, channels]
        return y

    return _moved(move, x)


def space_to_depth(x, blocksize, mode):
    def move(a):
        n, c, h, w = a.shape
        y = np.empty((n, c * blocksize**2, h // blocksize, w // blocksize), a.dtype)
        for i, j, channels in _block_channels(y.shape[1], blocksize, mode):
            y[:, channels] = a[:, :, i::blocksize, j::blocksize]
        return y

    return _moved(move, x)


def _first_extreme(find, x, axes, keepdims):
    axes = sorted(axis % x.ndim for axis in axes or range(x.ndim))
    shape = x.sum(tuple(axes), keepdims=bool(keepdims)).shape

    def rows(a):
        return np.moveaxis(a, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)

    winners = find(rows(x), axis=1, keepdims=True)
    return _moved(lambda a: np.take_along_axis(rows(a), winners, 1).reshape(shape), x)


def reduce_max(x, axes, keepdims):
    return _first_extreme(np.argmax, x, axes, keepdims)


def reduce_min(x, axes, keepdims):
    return _first_extreme(np.argmin, x, axes, keepdims)


def stack(*xs, axis):
    return _moved(lambda *arrays: np.stack(arrays, axis), *xs)


def roll(x, shift, axis):
    return _moved(lambda a: np.roll(a, shift, axis), x)


def topk(x, k, axis, largest):
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k), axis)
    return _moved(lambda a: np.take_along_axis(a, order, axis), x)


def picks(x, rows, columns):
    return _moved(lambda a: a[rows.astype(int), None, ..., columns.astype(int)], x)


def assign(x, value, key):
    def move(a, b):
        a = a.copy()
        a[key] = b
        return a

    return _moved(move, x, value)
