"""SINGA's arithmetic functions in `tensor`. They are the ops that `autograd` has.

Where one takes `out`, `ret` or `C`, that tensor takes the result, as with `+=`, and is returned.
"""

from __future__ import annotations

import numbers

from kancil._engine import checks
from kancil.tensor._base import check_tensors
from kancil.tensor._combine import combine
from kancil.tensor._math import compared, unary
from kancil.tensor._measure import measured
from kancil.tensor._rearrange import Axes
from kancil.tensor._reduce import summed
from kancil.tensor._tensor import Tensor

__all__ = [
    "abs", "add", "add_column", "add_row", "average", "axpy", "ceil", "div", "eltwise_mult", "eq",
    "exp", "ge", "gt", "le", "log", "lt", "mult", "pow", "sigmoid", "sign", "softmax", "sqrt",
    "square", "sub", "sum", "sum_columns", "sum_rows", "tanh",
]  # fmt: skip


def _into(op: str, out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    check_tensors(op, out)
    if result.shape != out.shape and checks.alike(result.shape, out.shape):
        result = result.reshape(out.shape)
    return out._become(op, result)


def _binary(function: str, t: Tensor, x: Tensor | float, out: Tensor | None) -> Tensor:
    check_tensors(function, t, *[x] * (not isinstance(x, numbers.Real)))
    return _into(function, out, combine(function, t, x))


def abs(t: Tensor) -> Tensor:
    """The absolute value."""
    check_tensors("abs", t)
    return t.__abs__()


def exp(t: Tensor) -> Tensor:
    """e to the power t."""
    return unary("exp", t)


def ceil(t: Tensor) -> Tensor:
    """Rounds up."""
    return unary("ceil", t)


def log(t: Tensor) -> Tensor:
    """The natural logarithm."""
    return unary("log", t)


def sigmoid(t: Tensor) -> Tensor:
    """1 / (1 + exp(-t))."""
    return unary("sigmoid", t)


def sign(t: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return unary("sign", t)


def sqrt(t: Tensor) -> Tensor:
    """The square root."""
    return unary("sqrt", t)


def square(t: Tensor) -> Tensor:
    """t * t."""
    return unary("square", t)


def tanh(t: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return unary("tanh", t)


def lt(t: Tensor, x: Tensor | float) -> Tensor:
    """1 where t < x, and else 0."""
    return compared("lt", t, x)


def le(t: Tensor, x: Tensor | float) -> Tensor:
    """1 where t <= x, and else 0."""
    return compared("le", t, x)


def gt(t: Tensor, x: Tensor | float) -> Tensor:
    """1 where t > x, and else 0."""
    return compared("gt", t, x)


def ge(t: Tensor, x: Tensor | float) -> Tensor:
    """1 where t >= x, and else 0."""
    return compared("ge", t, x)


def eq(t: Tensor, x: Tensor | float) -> Tensor:
    """1 where t == x, and else 0."""
    return compared("eq", t, x)


def add(lhs: Tensor, rhs: Tensor | float, ret: Tensor | None = None) -> Tensor:
    """lhs + rhs, into `ret` if given."""
    return _binary("add", lhs, rhs, ret)


def sub(lhs: Tensor, rhs: Tensor | float, ret: Tensor | None = None) -> Tensor:
    """lhs - rhs, into `ret` if given."""
    return _binary("sub", lhs, rhs, ret)


def eltwise_mult(lhs: Tensor, rhs: Tensor | float, ret: Tensor | None = None) -> Tensor:
    """lhs * rhs, into `ret` if given."""
    return _binary("mul", lhs, rhs, ret)


def div(lhs: Tensor, rhs: Tensor | float, ret: Tensor | None = None) -> Tensor:
    """lhs / rhs, into `ret` if given."""
    return _binary("div", lhs, rhs, ret)


def pow(t: Tensor, x: Tensor | float, out: Tensor | None = None) -> Tensor:
    """t ** x, into `out` if given."""
    return _binary("pow", t, x, out)


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    """y += alpha * x."""
    check_tensors("axpy", x, y)
    y += alpha * x
    return y


def softmax(t: Tensor, out: Tensor | None = None) -> Tensor:
    """Along the last axis: for a matrix, each row."""
    check_tensors("softmax", t)
    return _into("softmax", out, t.softmax())


def sum(t: Tensor, axis: Axes = None, out: Tensor | None = None) -> Tensor:
    """Drops the axes that it sums over. The sum of everything has shape (1, 1)."""
    y = summed("sum", t, axis, False)
    return _into("sum", out, y if y.shape else y.reshape(1, 1))


def average(t: Tensor, axis: int | None = None) -> Tensor | float:
    """The mean along `axis`, which is dropped. The mean of everything is a Python float."""
    y = summed("average", t, axis, False, mean=True)
    return y if y.shape else measured(float(y), t)


def _matrix(op: str, M: Tensor) -> Tensor:
    check_tensors(op, M)
    if M.ndim() != 2:
        raise ValueError(f"{op}: needs a matrix, not shape {M.shape}")
    return M


def sum_rows(M: Tensor) -> Tensor:
    """The sum of the rows, of shape (1, columns)."""
    return summed("sum_rows", _matrix("sum_rows", M), 0, True)


def sum_columns(M: Tensor) -> Tensor:
    """The sum of the columns, of shape (rows, 1)."""
    return summed("sum_columns", _matrix("sum_columns", M), 1, True)


def _blend(op: str, alpha: float, x: Tensor, beta: float, out: Tensor) -> Tensor:
    """out = alpha * x + beta * out. As in BLAS, beta = 0 ignores what `out` held, even NaN."""
    checks.real(op, "alpha", alpha)
    checks.real(op, "beta", beta)
    return out._become(op, alpha * x + (beta * out if beta else Tensor(out.shape, out.device)))


def mult(
    A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """The matrix product, where B may be a vector. With C, C = alpha * A @ B + beta * C."""
    check_tensors("mult", A, B, *[C] * (C is not None))
    y = (A @ B.reshape(B.size(), 1)).reshape(A.shape[:-1]) if B.ndim() == 1 else A @ B
    if C is None:
        if (alpha, beta) != (1, 0):
            raise ValueError(f"mult: alpha={alpha} and beta={beta} apply only when C is given")
        return y
    if not checks.alike(C.shape, y.shape):
        raise ValueError(f"mult: C must have the product's shape {y.shape}, not {C.shape}")
    return _blend("mult", alpha, y.reshape(C.shape), beta, C)


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each row of M becomes alpha * v + beta * itself."""
    return _blend("add_row", alpha, _matrix("add_row", M)._line("add_row", v, 1), beta, M)


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Each column of M becomes alpha * v + beta * itself."""
    return _blend("add_column", alpha, _matrix("add_column", M)._line("add_column", v, 0), beta, M)
