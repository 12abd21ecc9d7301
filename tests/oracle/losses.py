"""Softmax and the losses, which have shape (1,). Their pullbacks leave the targets out."""

import numpy as np

from .bound import Result, linear, terms
from .elementwise import sigmoid


def _log_softmax(x, axes):
    peak = x.max(axes, keepdims=True)
    return terms(x) - (peak + np.log(np.exp(x - peak).sum(axes, keepdims=True)))


def softmax(x, axis=1, *, flatten=True):
    axes = tuple(range(x.ndim))[axis:] if flatten else axis
    y = np.exp(_log_softmax(x, axes).value)
    return Result(terms(y), lambda dy: [(dy - (dy * y).sum(axes)) * y])


def _loss(parts, slope, divisor):
    total = linear(lambda a: a.sum().reshape(1), parts)
    return Result(total / divisor, lambda dy: [dy.reshape(()) * slope / divisor])


def softmax_cross_entropy(x, t, weight=None, *, ignore_index=None, label_smoothing=0):
    """Class indices are averaged by their weights, and rows of probabilities by their number."""
    classes = x.shape[1]
    shape = (classes,) + (1,) * (x.ndim - 2)
    weight = (np.ones(classes) if weight is None else weight).reshape(shape)
    if t.shape == x.shape:
        target, counted = t / t.sum(axis=1, keepdims=True), 1
        divisor = x.size // classes
    else:
        labels = t.reshape(len(x), 1, *x.shape[2:])
        counted = labels != ignore_index
        target = counted * (labels == np.arange(classes).reshape(shape))
        divisor = (target * weight).sum()
    share = weight * counted * ((1 - label_smoothing) * target + label_smoothing / classes)
    log_p = _log_softmax(x, 1)
    slope = terms(np.exp(log_p.value) * share.sum(axis=1, keepdims=True)) - share
    return _loss(-log_p * share, slope, divisor)


def bce_with_logits(x, t):
    return _loss(terms(np.logaddexp(0, x)) - x * t, sigmoid(x).output - t, x.size)


def cross_entropy(x, t):
    return _loss(-t * np.log(x), -t / x, len(x))


def binary_cross_entropy(x, t):
    yes, no = x + 1e-4, 1.0001 - x
    parts = -t * np.log(yes) - (1 - t) * np.log(no)
    return _loss(parts, terms((1 - t) / no) - t / yes, len(x))


def ranking_loss(pos, neg, M=0.2):
    excess = terms(neg) - pos + M
    active = excess.value > 0
    loss = _loss(excess * active, active, len(pos))
    return Result(loss.output, lambda dy: [-loss.pullback(dy)[0], *loss.pullback(dy)])


def l1_loss(x, t):
    return _loss(np.abs(x - t), np.sign(x - t), x.size)


def mse_loss(x, t):
    return _loss((x - t) ** 2, 2 * (x - t), x.size)


def log_softmax(x, axis):
    y = _log_softmax(x, axis)
    return Result(y, lambda dy: [dy - dy.sum(axis) * np.exp(y.value)])


def logsumexp(x, axis, keepdims):
    logs = _log_softmax(x, axis).value
    y = (terms(x) - logs).sum(axis) / x.shape[axis]
    return Result(y, lambda dy: [dy * np.exp(logs)])


def huber_loss(x, t, delta=1.5):
    d = np.abs(x - t)
    parts = np.where(d < delta, d * d / 2, delta * (d - delta / 2))
    return _loss(parts, np.clip(x - t, -delta, delta), x.size)


def weighted_bce(x, t, pos_weight):
    parts = pos_weight * t * np.logaddexp(0, -x) + (1 - t) * np.logaddexp(0, x)
    slope = sigmoid(x).output * (1 - t) - sigmoid(-x).output * (pos_weight * t)
    return Result(terms(parts), lambda dy: [dy * slope])


def _one_hot(x, t):
    return np.moveaxis(np.eye(x.shape[1])[t.astype(int)], -1, 1)


def focal_loss(x, t, gamma):
    logs, target = _log_softmax(x, 1).value, _one_hot(x, t)
    log_p = (logs * target).sum(1, keepdims=True)
    miss = -np.expm1(log_p)
    by_log_p = gamma * miss ** (gamma - 1) * np.exp(log_p) * log_p - miss**gamma
    return _loss(-(miss**gamma) * log_p, (terms(target) - np.exp(logs)) * by_log_p, t.size)


def dice_loss(x, t, batch, background):
    inner, target = softmax(x, flatten=False), _one_hot(x, t)
    p, axes = inner.output.value, (0,) * batch + tuple(range(2, x.ndim))
    both = 2 * (p * target).sum(axes, keepdims=True) + 1e-5
    either = (p + target).sum(axes, keepdims=True) + 1e-5
    counted = np.ones_like(both)
    counted[:, 0] = background
    slope = (terms(both / either) - 2 * target) / either * counted
    loss = _loss((1 - terms(both / either)) * counted, slope, counted.sum())
    return Result(loss.output, lambda dy: inner.pullback(*loss.pullback(dy)))
