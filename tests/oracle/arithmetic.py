"""Broadcasting arithmetic, reductions and matrix products."""

import numpy as np

from .bound import Result, Terms, linear, terms


def _binary(y, a, b, slope_a, slope_b):
    return Result(
        terms(y),
        lambda dy: [(dy * slope_a).sum_to(np.shape(a)), (dy * slope_b).sum_to(np.shape(b))],
    )


def add(a, b):
    return _binary(terms(a) + b, a, b, 1, 1)


def sub(a, b):
    return _binary(terms(a) - b, a, b, 1, -1)


def mul(a, b):
    return _binary(a * b, a, b, b, a)


def div(a, b):
    return _binary(a / b, a, b, 1 / b, -a / b**2)


def pow(a, b):
    """The exponent's gradient is NaN for a negative base."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return _binary(a**b, a, b, b * a ** (b - 1), a**b * np.log(a))


def max(a, b):
    return _binary(np.maximum(a, b), a, b, a >= b, a < b)


def min(a, b):
    return _binary(np.minimum(a, b), a, b, a <= b, a > b)


def mean(a, b):
    return _binary((terms(a) + b) / 2, a, b, 0.5, 0.5)


def prelu(x, slope):
    slopes = np.where(x > 0, 1, slope)
    return _binary(x * slopes, x, slope, slopes, np.minimum(x, 0))


def where(x, y, condition):
    return _binary(np.where(condition, x, y), x, y, condition != 0, condition == 0)


def cossim(a, b):
    lengths = [np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b)]
    u, v = a / lengths[0], b / lengths[1]
    y = terms(u * v).sum(1)

    def pullback(dy):
        dy = dy.reshape((-1, 1))
        return [dy * (v - y * u) / lengths[0], dy * (u - y * v) / lengths[1]]

    return Result(y.reshape(-1), pullback)


def _reduce(x, axes, keepdims, average):
    axes = None if axes is None else tuple(axes)
    total = terms(x).sum(axes)
    factor = total.value.size / x.size if average else 1
    y = total * factor if keepdims else (total * factor).reshape(total.value.squeeze(axes).shape)
    return Result(y, lambda dy: [dy.reshape(total.value.shape) * np.full(x.shape, factor)])


def reduce_sum(x, axes=None, keepdims=1):
    return _reduce(x, axes, keepdims, average=False)


def reduce_mean(x, axes=None, keepdims=1):
    return _reduce(x, axes, keepdims, average=True)


def matmul(x, w):
    def pullback(dy):
        dx, dw = dy @ w.swapaxes(-1, -2), terms(x.swapaxes(-1, -2)) @ dy
        return [dx.sum_to(x.shape), dw.sum_to(w.shape)]

    return Result(terms(x) @ w, pullback)


def gemm(A, B, C=None, alpha=1.0, beta=1.0, transA=0, transB=0):
    product = matmul(A.T if transA else A, B.T if transB else B)

    def pullback(dy):
        dA, dB = product.pullback(dy * alpha)
        dC = None if C is None else (dy * beta).sum_to(C.shape)
        return [dA.swapaxes(0, 1) if transA else dA, dB.swapaxes(0, 1) if transB else dB, dC]

    return Result(product.output * alpha + (0 if C is None else beta * C), pullback)


def add_bias(x, b, axis=0):
    """Axis 0 adds `b` to each row, and axis 1 to each column."""
    y = terms(x) + np.expand_dims(b, axis)
    return Result(y, lambda dy: [dy, dy.sum(axis).reshape(b.shape)])


def mod(a, b):
    quotient = np.floor(a / b)
    return _binary(terms(a) - quotient * b, a, b, 1, -quotient)


def cumsum(x, axis):
    def backwards(a):
        return np.flip(np.flip(a, axis).cumsum(axis), axis)

    return Result(linear(lambda a: a.cumsum(axis), x), lambda dy: [linear(backwards, dy)])


def var(x, axis):
    centred = terms(x) - x.mean(axis, keepdims=True)
    slope = centred * (2 / x.shape[axis])
    return Result(terms(x.var(axis, keepdims=True)), lambda dy: [dy * slope])


def std(x, axis):
    y, inner = x.std(axis, keepdims=True), var(x, axis)
    return Result(terms(y), lambda dy: inner.pullback(dy / np.where(y > 0, 2 * y, np.inf)))


def normalize(x, axis):
    length = np.linalg.norm(x, axis=axis, keepdims=True)
    y = x / length
    return Result(terms(y), lambda dy: [(dy - (dy * y).sum(axis) * y) / length])


def einsum(a, b, equation):
    """For equations in which each letter is in two of the three parts, or in all."""
    left, right, out = equation.replace("->", ",").split(",")

    def contract(spec, u, v):
        return Terms(np.einsum(spec, u.value, v), np.einsum(spec, u.squares, v * v))

    return Result(
        contract(equation, terms(a), b),
        lambda dy: [
            contract(f"{out},{right}->{left}", dy, b),
            contract(f"{out},{left}->{right}", dy, a),
        ],
    )
