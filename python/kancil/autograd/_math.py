"""Softmax, sums, lengths and matrix products."""

from __future__ import annotations

from kancil._engine import checks
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import ADD, RunningSum, Scale, Sum, broadcast_shapes
from kancil._ops.softmax import Softmax
from kancil.autograd._functions import sqrt
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors
from kancil.tensor._math import clip, unary
from kancil.tensor._rearrange import Axes, chosen_axes
from kancil.tensor._reduce import summed


def softmax(x: Tensor, axis: int = 1, *, flatten: bool = True) -> Tensor:
    """Normalizes over `axis` and all later axes together, or over it alone if not `flatten`."""
    check_tensors("softmax", x)
    axis = checks.axis("softmax", axis, x.shape)
    return call(
        Softmax(axis, x.ndim() if checks.flag("softmax", "flatten", flatten) else axis + 1), x
    )


def reduce_sum(x: Tensor, axes: Axes = None, keepdims: int = 1) -> Tensor:
    """The sum over `axes`, or over all."""
    return summed("reduce_sum", x, axes, keepdims)


def reduce_mean(x: Tensor, axes: Axes = None, keepdims: int = 1) -> Tensor:
    """The mean over `axes`, or over all. The mean of nothing is 0."""
    return summed("reduce_mean", x, axes, keepdims, mean=True)


def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor. It adds in double."""
    check_tensors("cumsum", x)
    if axis is None:
        return as_one_op(cumsum(x.flatten(), 0), x)
    return call(RunningSum(checks.axis("cumsum", axis, x.shape)), x)


def normalize(x: Tensor, axis: Axes = 1, *, p: int = 2, eps: float = 1e-12) -> Tensor:
    """x over its L2 or L1 length along `axis`, or over `eps` where that is more."""
    axes, p = chosen_axes("normalize", x, axis), checks.integer("normalize", "p", p, 1, 2)
    checks.floats("normalize", (x._value.spec,))
    total = call(Sum(axes, term="square" if p == 2 else "abs"), x)
    length = unary("root", total) if p == 2 else total
    return as_one_op(x / clip(length, checks.real("normalize", "eps", eps, 0)), x)


def matmul(x: Tensor, w: Tensor) -> Tensor:
    """x @ w over the last two axes; the others broadcast."""
    check_tensors("matmul", x, w)
    return x @ w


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
    alpha, beta = checks.real("gemm", "alpha", alpha), checks.real("gemm", "beta", beta)
    transA, transB = checks.flag("gemm", "transA", transA), checks.flag("gemm", "transB", transB)
    if A.ndim() != 2 or B.ndim() != 2 or A.shape[not transA] != B.shape[transB]:
        raise ValueError(
            f"gemm: needs two matrices whose inner sizes agree, not shapes {A.shape} and "
            f"{B.shape} with transA={transA} and transB={transB}"
        )
    shape = (A.shape[transA], B.shape[not transB])
    if C is not None and broadcast_shapes("gemm", C.shape, shape) != shape:
        raise ValueError(f"gemm: C of shape {C.shape} must broadcast to the product's, {shape}")
    op = Matmul(transA, transB)
    if C is not None and alpha == beta == 1 and C.shape == shape[1:] and B.size():
        return call(op, A, B, C)
    y = call(op, A, B) if alpha == 1 else call(op, A, B) * alpha
    if C is not None:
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


def _with_length(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows, scaled so that their squares neither overflow nor vanish, and their lengths.

    A row of zeros counts as 1e-8 long, which gives PyTorch's gradient.
    """
    size = call(Sum((1,), term="abs"), x)
    empty = size == 0
    scaled = call(Scale("div"), x, size + empty * 1e-8)  # the cosine does not change with size
    return scaled, sqrt(call(Sum((1,), term="square"), scaled) + empty)


def cossim(a: Tensor, b: Tensor) -> Tensor:
    """The cosine between each row of `a` and that of `b`, or 0 for zeros: (N, D) to (N,)."""
    check_tensors("cossim", a, b)
    if a.ndim() != 2 or a.shape != b.shape:
        raise ValueError(f"cossim: needs two matrices of one shape, not {a.shape} and {b.shape}")
    (u, first), (v, second) = _with_length(a), _with_length(b)
    cosines = summed("cossim", u * v, 1, True) / (first * second)
    return as_one_op(cosines.reshape(len(a)), a, b)
