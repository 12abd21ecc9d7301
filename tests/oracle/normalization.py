"""Batch, instance, group and layer normalization: one formula over different axes."""

from dataclasses import replace

import numpy as np

from .bound import Result, terms


def statistics(x, axes):
    """The mean and the biased variance, with `axes` kept."""
    mean = terms(x).mean(axes)
    return mean, terms((x - mean.value) ** 2).mean(axes)


def batch_axes(x):
    return (0, *range(2, x.ndim))


def _standardize(x, axes, eps, constants=None):
    mean, variance = constants or statistics(x, axes)
    invstd = 1 / np.sqrt(variance.value + eps)
    y = (terms(x) - mean) * invstd

    def pullback(dy):
        if constants is None:
            dy = dy - dy.mean(axes) - (dy * y.value).mean(axes) * y.value
        return [dy * invstd]

    return Result(y, pullback)


def _affine(standardized, scale, bias, shape):
    """Applies `scale` and `bias`, which broadcast once they have `shape`."""
    factor = 1.0 if scale is None else scale.reshape(shape)
    shift = 0.0 if bias is None else bias.reshape(shape)

    def pullback(dy):
        dscale, dbias = (dy * standardized.output).sum_to(shape), dy.sum_to(shape)
        return [
            *standardized.pullback(dy * factor),
            None if scale is None else dscale.reshape(scale.shape),
            None if bias is None else dbias.reshape(bias.shape),
        ]

    return Result(standardized.output * factor + shift, pullback)


def _per_channel(x):
    return (x.shape[1],) + (1,) * (x.ndim - 2)


def batch_norm(x, scale, bias, running_mean, running_var, *, momentum=0.9, eps=1e-5, frozen=False):
    """Training mode; `frozen` is also what evaluation mode computes."""
    axes, shape = batch_axes(x), _per_channel(x)
    if frozen:
        constants = terms(running_mean).reshape(shape), terms(running_var).reshape(shape)
        return _affine(_standardize(x, axes, eps, constants), scale, bias, shape)
    mean, variance = (s.reshape(running_mean.shape) for s in statistics(x, axes))
    count = x.size // x.shape[1]
    updates = {
        3: mean * momentum + running_mean * (1 - momentum),
        4: variance * (momentum * count / (count - 1)) + running_var * (1 - momentum),
    }
    return replace(_affine(_standardize(x, axes, eps), scale, bias, shape), updates=updates)


def group_norm(x, groups, scale=None, bias=None, *, eps=1e-5):
    shape = (len(x), groups, -1)
    rows = _standardize(x.reshape(shape), 2, eps)
    standardized = Result(
        rows.output.reshape(x.shape),
        lambda dy: [dx.reshape(x.shape) for dx in rows.pullback(dy.reshape(shape))],
    )
    affine = _affine(standardized, scale, bias, _per_channel(x))

    def pullback(dy):
        dx, dscale, dbias = affine.pullback(dy)
        return [dx, None, dscale, dbias]

    return Result(affine.output, pullback)


def instance_norm(x, scale=None, bias=None, *, eps=1e-5):
    return _affine(_standardize(x, tuple(range(2, x.ndim)), eps), scale, bias, _per_channel(x))


def layer_norm(x, scale=None, bias=None, *, axis=-1, eps=1e-5):
    axes = tuple(range(x.ndim))[axis:]
    return _affine(_standardize(x, axes, eps), scale, bias, x.shape[axis:])
