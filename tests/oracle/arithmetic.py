"""Broadcasting arithmetic, reductions and matrix products."""

import numpy as np

from .bound import Result, terms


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
    with np.errstate(invalid="ignore"):
        return _binary(a**b, a, b, b * a ** (b - 1), a**b * np.log(a))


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
