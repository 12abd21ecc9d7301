"""Elementwise functions, reductions and matrix products."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

from kancil import _checks
from kancil._mode import is_training
from kancil._ops.create import Random, draw
from kancil._ops.elementwise import ADD, Scale, Sum, Unary, broadcast_shapes
from kancil._ops.matmul import Matmul
from kancil._ops.softmax import Softmax
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors
from kancil.tensor._tensor import combine


def _unary(function: str, x: Tensor, a: float = 0.0, b: float = 0.0) -> Tensor:
    check_tensors(function, x)
    return call(Unary(function, a, b), x)


def _binary(function: str, a: Tensor, b: Tensor) -> Tensor:
    check_tensors(function, a, b)
    return combine(function, a, b)


def relu(x: Tensor) -> Tensor:
    """max(x, 0). NaN stays NaN."""
    check_tensors("relu", x)
    return clip(x, 0)


def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """x limited to [min, max]. The gradient is 0 at and beyond the bounds."""
    low, high = -math.inf if min is None else float(min), math.inf if max is None else float(max)
    if not low <= high:
        raise ValueError(f"clip: min {min} must not be above max {max}")
    return _unary("clip", x, low, high)


def leakyrelu(x: Tensor, a: float = 0.01) -> Tensor:
    """x where it is positive, else a * x."""
    return _unary("leakyrelu", x, _checks.real("leakyrelu", "a", a))


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return _unary("elu", x, _checks.real("elu", "alpha", alpha))


def sigmoid(x: Tensor) -> Tensor:
    return _unary("sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    return _unary("tanh", x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return _unary("softplus", x)


def swish(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return _unary("swish", x)


def hardswish(x: Tensor) -> Tensor:
    """x * clip(x + 3, 0, 6) / 6."""
    return _unary("hardswish", x)


def mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x))."""
    return _unary("mish", x)


def gelu(x: Tensor) -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return _unary("gelu", x)


def erf(x: Tensor) -> Tensor:
    return _unary("erf", x)


def exp(x: Tensor) -> Tensor:
    return _unary("exp", x)


def log(x: Tensor) -> Tensor:
    return _unary("log", x)


def sqrt(x: Tensor) -> Tensor:
    return _unary("sqrt", x)


def reciprocal(x: Tensor) -> Tensor:
    return _unary("reciprocal", x)


def abs(x: Tensor) -> Tensor:
    return _unary("abs", x)


def sign(x: Tensor) -> Tensor:
    return _unary("sign", x)


def negative(x: Tensor) -> Tensor:
    check_tensors("negative", x)
    return -x


def identity(x: Tensor) -> Tensor:
    check_tensors("identity", x)
    return x.clone()


def add(a: Tensor, b: Tensor) -> Tensor:
    return _binary("add", a, b)


def sub(a: Tensor, b: Tensor) -> Tensor:
    return _binary("sub", a, b)


def mul(x: Tensor, y: Tensor) -> Tensor:
    return _binary("mul", x, y)


def div(a: Tensor, b: Tensor) -> Tensor:
    return _binary("div", a, b)


def pow(a: Tensor, b: Tensor) -> Tensor:
    return _binary("pow", a, b)


def softmax(x: Tensor, axis: int = 1, *, flatten: bool = True) -> Tensor:
    """Normalizes over `axis` and all later axes together, or over it alone if not `flatten`."""
    check_tensors("softmax", x)
    axis = _checks.axis("softmax", axis, x.shape)
    return call(Softmax(axis, x.ndim() if flatten else axis + 1), x)


def dropout(x: Tensor, seed: float = 0, ratio: float = 0.5) -> Tensor:
    """In training, zeroes each element with probability `ratio` and scales the rest up to match.

    A float in the place of `seed` is the ratio. The mask comes from the device's random state.
    """
    check_tensors("dropout", x)
    given = ratio if seed is None or isinstance(seed, numbers.Integral) else seed
    ratio = _checks.real("dropout", "ratio", given, 0, 1)
    if not is_training() or ratio == 0:
        return x.clone()
    survivors = Random(x.shape, "bernoulli", 1 - ratio, 1 / (1 - ratio) if ratio < 1 else 0)
    mask = Tensor._of(draw(survivors, x.device))
    mask.requires_grad = False
    return call(Scale("mul"), x, mask)


def _reduce(op: str, x: Tensor, axes: Sequence[int] | int | None, keepdims: int) -> Tensor:
    check_tensors(op, x)
    given = range(x.ndim()) if axes is None else _checks.integers(op, "axis", axes, -math.inf)
    chosen = tuple(sorted(_checks.axis(op, axis, x.shape) for axis in given))
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{op}: axes {axes} name an axis of shape {x.shape} twice")
    count = math.prod(x.shape[i] for i in chosen) if op == "reduce_mean" else 1
    y = call(Sum(chosen, 1 / max(count, 1)), x)
    if not keepdims:
        y = y.reshape([n for i, n in enumerate(x.shape) if i not in chosen])
    return as_one_op(y, x)


def reduce_sum(x: Tensor, axes: Sequence[int] | int | None = None, keepdims: int = 1) -> Tensor:
    return _reduce("reduce_sum", x, axes, keepdims)


def reduce_mean(x: Tensor, axes: Sequence[int] | int | None = None, keepdims: int = 1) -> Tensor:
    """The mean over `axes`, or over all. The mean of nothing is 0."""
    return _reduce("reduce_mean", x, axes, keepdims)


def matmul(x: Tensor, w: Tensor) -> Tensor:
    """x @ w over the last two axes; the others broadcast."""
    check_tensors("matmul", x, w)
    return call(Matmul(), x, w)


def gemm(
    A: Tensor,
    B: Tensor,
    C: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """alpha * A @ B + beta * C, for matrices that may each be transposed first."""
    check_tensors("gemm", A, B, *[C] * (C is not None))
    alpha, beta = _checks.real("gemm", "alpha", alpha), _checks.real("gemm", "beta", beta)
    if A.ndim() != 2 or B.ndim() != 2 or A.shape[not transA] != B.shape[bool(transB)]:
        raise ValueError(
            f"gemm: needs two matrices whose inner sizes agree, not shapes {A.shape} and "
            f"{B.shape} with transA={transA} and transB={transB}"
        )
    shape = (A.shape[bool(transA)], B.shape[not transB])
    if C and broadcast_shapes("gemm", C.shape, shape) != shape:
        raise ValueError(f"gemm: C of shape {C.shape} must broadcast to the product's, {shape}")
    op = Matmul(bool(transA), bool(transB))
    if C and alpha == beta == 1 and C.shape == shape[1:] and B.size():
        return call(op, A, B, C)
    y = call(op, A, B) if alpha == 1 else call(op, A, B) * alpha
    if C:
        y += C if beta == 1 else C * beta
    return as_one_op(y, A, B, C)


def add_bias(x: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    """Adds the vector `b` to each row of the matrix `x`, or with axis=1 to each column."""
    check_tensors("add_bias", x, b)
    if x.ndim() != 2 or axis not in (0, 1) or b.shape != (x.shape[1 - axis],):
        raise ValueError(
            f"add_bias: needs a matrix, and a vector as long as its rows (axis 0) or its columns "
            f"(axis 1), not shapes {x.shape} and {b.shape} with axis {axis}"
        )
    return as_one_op(call(ADD, x, b.reshape(b.size(), 1) if axis else b), x, b)
