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
