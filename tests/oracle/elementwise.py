"""Functions of one element. Differences are written in Terms, since they can cancel."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from .bound import Result, Terms, linear, terms

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _unary(x, y, slope, kinks=()):
    """`clearance` is the plain distance here; `activated` makes it relative."""
    distance = np.min([np.full(x.shape, np.inf), *(np.abs(x - kink) for kink in kinks)], axis=0)
    return Result(terms(y), lambda dy: [dy * slope], clearance=distance)


def _where(condition, a, b):
    return linear(partial(np.where, condition), a, b)


def _logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def relu(x):
    return _unary(x, np.maximum(x, 0), x > 0, [0])


def clip(x, min=None, max=None):
    low, high = -np.inf if min is None else min, np.inf if max is None else max
    return _unary(x, np.clip(x, low, high), (low <= x) & (x <= high), [low, high])


def relu6(x):
    return _unary(x, np.clip(x, 0, 6), (x > 0) & (x < 6), [0, 6])


def leakyrelu(x, a=0.01):
    return _unary(x, np.where(x > 0, x, a * x), np.where(x > 0, 1, a), [0])


def sigmoid(x):
    y = _logistic(x)
    return _unary(x, y, terms(y) - y * y)


def tanh(x):
    y = np.tanh(x)
    return _unary(x, y, 1 - terms(y * y))


def elu(x, alpha=1):
    curve = alpha * np.exp(np.minimum(x, 0))
    y = _where(x > 0, x, terms(curve) - alpha)
    return _unary(x, y, _where(x > 0, 1, y + alpha), [0])


def exp(x):
    return _unary(x, np.exp(x), np.exp(x))


def log(x):
    return _unary(x, np.log(x), 1 / x)


def sqrt(x):
    return _unary(x, np.sqrt(x), 0.5 / np.sqrt(x))


def abs(x):
    return _unary(x, np.abs(x), np.sign(x), [0])


def negative(x):
    return _unary(x, -x, -1)


def softplus(x):
    return _unary(x, np.logaddexp(0, x), _logistic(x))


def logsigmoid(x):
    return _unary(x, -np.logaddexp(0, -x), _logistic(-x))


def erf(x):
    return _unary(x, _erf(x), 2 / math.sqrt(math.pi) * np.exp(-x * x))


def swish(x):
    gate = _logistic(x)
    return _unary(x, x * gate, terms(gate) + x * gate * (1 - terms(gate)))


def hardswish(x):
    gate = _where(np.abs(x) < 3, terms(x / 6) + 0.5, x > 0)
    return _unary(x, gate * x, gate + np.where(np.abs(x) < 3, x / 6, 0), [-3, 3])


def mish(x):
    gate = np.tanh(np.logaddexp(0, x))
    return _unary(x, x * gate, terms(gate) + x * _logistic(x) * (1 - terms(gate * gate)))


def gelu(x):
    gate = 0.5 + terms(0.5 * _erf(x / math.sqrt(2)))
    return _unary(x, gate * x, gate + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def selu(x, alpha=1.67326, gamma=1.0507):
    inner = elu(x, alpha)
    return replace(
        inner, output=inner.output * gamma, pullback=lambda dy: inner.pullback(dy * gamma)
    )


def hardsigmoid(x, alpha=0.2, gamma=0.5):
    line = terms(alpha * x) + gamma
    inside = (line.value > 0) & (line.value < 1)
    kinks = [-gamma / alpha, (1 - gamma) / alpha]
    return _unary(x, _where(inside, line, line.value >= 1), alpha * inside, kinks)


#: Functions that need no more than a value and a slope.
PLAIN = {
    "softsign": (lambda x: x / (1 + np.abs(x)), lambda x: (1 + np.abs(x)) ** -2),
    "reciprocal": (np.reciprocal, lambda x: -(x**-2)),
    "sign": (np.sign, np.zeros_like),
    "ceil": (np.ceil, np.zeros_like),
    "floor": (np.floor, np.zeros_like),
    "round": (lambda x: np.trunc(x + np.copysign(0.5, x)), np.zeros_like),
    "rounde": (np.rint, np.zeros_like),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: 1 + np.tan(x) ** 2),
    "asin": (np.arcsin, lambda x: (1 - x * x) ** -0.5),
    "acos": (np.arccos, lambda x: -((1 - x * x) ** -0.5)),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "sinh": (np.sinh, np.cosh),
    "cosh": (np.cosh, np.sinh),
    "asinh": (np.arcsinh, lambda x: (x * x + 1) ** -0.5),
    "acosh": (np.arccosh, lambda x: (x * x - 1) ** -0.5),
    "atanh": (np.arctanh, lambda x: 1 / (1 - x * x)),
}


def plain(name):
    def reference(x):
        return _unary(x, *(function(x) for function in PLAIN[name]))

    reference.__name__ = name
    return reference


ACTIVATIONS = {
    "relu": relu,
    "relu6": relu6,
    "leaky": partial(leakyrelu, a=0.1),
    "logistic": sigmoid,
    "tanh": tanh,
    "elu": elu,
    "swish": swish,
    "hardswish": hardswish,
    "mish": mish,
    "gelu": gelu,
}


def activated(op):
    """`op` with a layer's `activation=` keyword."""

    def composed(*inputs, activation=None, **options):
        inner = op(*inputs, **options)
        if activation is None:
            return inner
        outer = ACTIVATIONS[activation.lower()](inner.output.value)
        # No activation is much steeper than 1, so it passes on the error of its input.
        carried = inner.output.squares
        output = Terms(outer.output.value, np.maximum(outer.output.squares, carried))
        return replace(
            inner,
            output=output,
            pullback=lambda dy: inner.pullback(*outer.pullback(dy)),
            clearance=outer.clearance / np.sqrt(np.maximum(carried, 1e-30)),
        )

    return composed
