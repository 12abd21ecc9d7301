"""The oracle's functions chained, with the names and operators that networks use in Kancil."""

import functools

import numpy as np

from . import arithmetic, convolution, elementwise, losses, movement, normalization, pooling
from .attention import attention
from .bound import Terms, terms
from .windows import Windows

_MODULES = elementwise, arithmetic, convolution, normalization, pooling, losses


def _operator(function, reflected=False):
    def method(a, b):
        b = b if isinstance(b, Taped) else a.tape.leaf(b)
        return a.tape.apply(function, *((b, a) if reflected else (a, b)))

    return method


class Taped:
    """A value, and after `Tape.backward` its gradient, both as Terms."""

    def __init__(self, tape, sums):
        self.tape, self.sums, self.value, self.shape = tape, sums, sums.value, sums.value.shape
        self.gradient = terms(np.zeros(self.shape))

    __add__, __radd__ = _operator(arithmetic.add), _operator(arithmetic.add, True)
    __sub__, __rsub__ = _operator(arithmetic.sub), _operator(arithmetic.sub, True)
    __mul__, __truediv__ = _operator(arithmetic.mul), _operator(arithmetic.div)
    __matmul__, __pow__ = _operator(arithmetic.matmul), _operator(arithmetic.pow)

    def __neg__(self):
        return self.tape.negative(self)

    def __getitem__(self, key):
        return self.tape.apply(movement.index, self, key if isinstance(key, tuple) else (key,))

    def reshape(self, shape):
        return self.tape.apply(movement.reshape, self, shape)

    def transpose(self, axes):
        return self.tape.apply(movement.transpose, self, axes)


class Tape:
    """Stands for `autograd`. Each op that computes errs at random by `noise` of its terms, so that
    a second run tells how far rounding can carry a result.
    """

    def __init__(self, training=True, noise=0.0):
        self.training, self.noise, self.rng = training, noise, np.random.default_rng(0)
        self.steps = []
        self.clearance = np.inf  # the least distance from a kink, but for exact ties

    def leaf(self, array):
        return Taped(self, terms(array))

    def _rounded(self, sums, function):
        if not self.noise or function.__module__ == movement.__name__:
            return sums
        size = np.sqrt(np.maximum(sums.squares, sums.value**2))
        return Terms(
            sums.value + self.noise * size * self.rng.normal(size=size.shape), sums.squares
        )

    def _near(self, distances):
        self.clearance = distances.min(initial=self.clearance, where=distances > 0)

    def apply(self, function, *arguments, **options):
        result = function(*(getattr(x, "value", x) for x in arguments), **options)
        for i, updated in result.updates.items():
            arguments[i].sums = self._rounded(terms(updated), function)
        self._near(np.asarray(result.clearance))
        y = Taped(self, self._rounded(result.output, function))
        self.steps.append((function, arguments, result.pullback, y))
        return y

    def backward(self, y, dy):
        y.gradient = terms(dy)
        for function, arguments, pullback, made in reversed(self.steps):
            for x, dx in zip(arguments, pullback(made.gradient), strict=False):
                if dx is not None:
                    x.gradient += self._rounded(dx, function)

    def __getattr__(self, name):
        module = next(module for module in _MODULES if hasattr(module, name))
        return functools.partial(self.apply, getattr(module, name))

    def softsign(self, x):
        return self.apply(elementwise.plain("softsign"), x)

    def max_pool(self, x, kernel, stride=None, padding=0):
        cells = Windows(x.shape[2:], kernel, stride or kernel, padding).gather(x.value, -np.inf)
        self._near(cells.max(axis=2, keepdims=True) - cells)
        return self.apply(pooling.max_pool, x, kernel, stride=stride, padding=padding)

    def batch_norm(self, *xs, frozen=False):
        return self.apply(normalization.batch_norm, *xs, frozen=frozen or not self.training)

    def attention(self, q, k, v, *, mask, causal):
        return self.apply(attention, q, k, v, mask, causal=causal)

    def cat(self, xs, axis):
        return self.apply(movement.cat, *xs, axis=axis)

    def split(self, x, axis, parts):
        return [self.apply(movement.split, x, axis, parts, [i]) for i in range(len(parts))]
