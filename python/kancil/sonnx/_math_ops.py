"""Importing elementwise ops and reductions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import numpy as np

from kancil import autograd
from kancil._engine import checks
from kancil._ops.integers import IntegerSum
from kancil._ops.pointwise import ROWS
from kancil.autograd import _functions
from kancil.autograd._elementwise import relu6
from kancil.sonnx._dtypes import DType, fits, is_wide
from kancil.sonnx._node import Array, Call, Function, Operand, as_tensor, floating, like
from kancil.tensor import Tensor, float32, int32
from kancil.tensor._base import call
from kancil.tensor._combine import combine, exactly
from kancil.tensor._math import unary


def _unary(function: Callable[..., Tensor], **defaults: float) -> Function:
    def run(n: Call) -> Tensor:
        x = n.tensor()
        return like(function(floating(x), *(n.get(*item) for item in defaults.items())), x)

    return run


def _right(n: Call) -> Any:
    """A number, unlike a tensor, spares backward from keeping the left operand."""
    b = n.operand(1)
    return (
        float(b)
        if isinstance(b, np.ndarray) and not b.shape and b.dtype.kind == "f"
        else n.tensor(1)
    )


def _comparison(function: Callable[[Any, Any], Tensor]) -> Function:
    def run(n: Call) -> Tensor:
        a, b = n.operand(0), n.operand(1)
        return function(
            a.item() if _is_huge(a) else n.tensor(), b.item() if _is_huge(b) else _right(n)
        )

    return run


def _is_huge(x: Operand) -> TypeGuard[Array]:
    return isinstance(x, np.ndarray) and not x.shape and x.dtype.kind != "f" and not fits(x)


def _whole(n: Call, function: str, a: Tensor, b: Tensor) -> Tensor:
    """Arithmetic on integers. It wraps as the node's dtype does, or raises where int32 cannot."""
    if function in ("add", "sub", "mul") and not is_wide(n.dtype):
        return _wrapped(combine(function, a, b), n.dtype)
    return _wrapped(exactly(function, a, b), n.dtype)


def _wrapped(x: Tensor, dtype: DType | None) -> Tensor:
    if dtype is None or (dtype.kind == "i" and dtype.itemsize >= 4):
        return x
    if dtype.itemsize >= 4:  # a negative number would wrap to one past int32, so make it overflow
        least = as_tensor(-(2**31), x.device)
        return exactly("sub", exactly("add", x, least), least)
    low, span = (as_tensor(v, x.device) for v in (np.iinfo(dtype).min, 256**dtype.itemsize))
    return exactly("mod", x - low, span) + low


def _arithmetic(function: str, on_integers: str | None = None) -> Function:
    def run(n: Call) -> Tensor:
        if (a := n.tensor()).dtype == float32:
            return combine(function, a, _right(n))
        return _whole(n, on_integers or function, a, n.tensor(1))

    return run


def _power(n: Call) -> Tensor:
    a, b = n.tensor(), n.operand(1)
    if a.dtype == float32:
        if isinstance(b, np.ndarray) and b.size == 1 and 0 < b.item() < 1:
            # As in `_root`.
            zeros = a == 0
            return (a + zeros) ** _right(n) * (1 - zeros)  # type: ignore[no-any-return]
        return a ** _right(n)  # type: ignore[no-any-return]
    if isinstance(b, np.ndarray) and b.dtype.kind == "f" and (b == np.floor(b)).all():
        b = b.astype(np.int64)
    b = n.constant(b)
    return _whole(n, "pow", a, b) if b.dtype == int32 else _wrapped(like(a**b, a), n.dtype)


def _root(x: Tensor) -> Tensor:
    """Exporters spell norms and deviations with roots, and those have a gradient of 0 at 0."""
    return unary("root", x)


def _across(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda n: functools.reduce(function, n.tensors())


def _signs(x: Tensor) -> Tensor:
    return like(autograd.sign(floating(x)), x)


def _abs(n: Call, x: Tensor) -> Tensor:
    return abs(x) if x.dtype == float32 else _whole(n, "mul", x, _signs(x))


def _negative(n: Call) -> Tensor:
    x = n.tensor()
    return -x if x.dtype == float32 else _whole(n, "sub", n.constant(0), x)


def _relu(n: Call) -> Tensor:
    x = n.tensor()
    return autograd.relu(x) if x.dtype == float32 else autograd.max(x, n.constant(0))


def _bound(n: Call, x: Operand, upper: bool) -> Tensor:
    """An integer that limits nothing which a tensor can hold is as good as the end of int32."""
    if isinstance(x, np.ndarray) and x.dtype.kind != "f" and not fits(x):
        x = np.minimum(x, 2**31 - 1) if upper else np.maximum(x, -(2**31) * (x.dtype.kind == "i"))
    return n.constant(x)


def _extreme(n: Call) -> Tensor:
    xs = [_bound(n, n.operand(i), n.op == "Min") for i in range(len(n.inputs))]
    return functools.reduce(autograd.min if n.op == "Min" else autograd.max, xs)


def _clip(n: Call) -> Tensor:
    x = n.tensor()
    if x.dtype == float32 and not any(isinstance(v, Tensor) for v in n.inputs[1:]):
        low, high = n.scalar(1, "min", -math.inf), n.scalar(2, "max", math.inf)
        # ReLU6 is written so, and has no gradient at its bounds.
        return relu6(x) if (low, high) == (0, 6) else autograd.clip(x, min(low, high), high)
    for i, limit in ((1, autograd.max), (2, autograd.min)):
        x = x if n.given(i) is None else limit(x, _bound(n, n.operand(i), i == 2))
    return x


def _gelu(n: Call) -> Tensor:
    x = n.tensor()
    if checks.choice(n.op, "approximate", n.get("approximate", "none"), ("none", "tanh")) == "none":
        return autograd.gelu(x)
    return x * autograd.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _cast(n: Call) -> Tensor:
    x, dtype, source = n.tensor(), n.dtype, n.input_dtypes[0]
    if dtype is None:
        return like(x, n.tensor(1))
    if source is not None and dtype == source:
        return x
    if dtype.kind == "b":
        return x != 0
    if dtype.kind == "f":
        return unary("half", floating(x)) if dtype == np.float16 else floating(x)
    return _wrapped(x.as_type(int32), dtype)


def _sum(n: Call, x: Tensor, axes: list[int]) -> Tensor:
    return autograd.reduce_sum(x, axes)


def _mean(n: Call, x: Tensor, axes: list[int]) -> Tensor:
    if x.dtype == int32:
        return call(IntegerSum(tuple(axes), max(math.prod(x.shape[i] for i in axes), 1)), x)
    if axes and axes == list(range(2, x.ndim())):
        return autograd.globalaveragepool(x)
    return autograd.reduce_mean(x, axes)


def _squares(n: Call, x: Tensor, axes: list[int]) -> Tensor:
    return _sum(n, x**2 if x.dtype == float32 else exactly("mul", x, x), axes)


def _length(n: Call, x: Tensor, axes: list[int]) -> Tensor:
    total = _squares(n, x, axes)
    if x.dtype == float32:
        return _root(total)
    # A float32 root may have rounded up to the next whole number.
    y = like(_root(floating(total)), x)
    return y - like(y * y > total, x)


def _product(n: Call, x: Tensor, axes: list[int]) -> Tensor:
    """Multiplies the two halves of each axis until one element is left."""
    times = autograd.mul if x.dtype == float32 else functools.partial(_whole, n, "mul")
    for axis in axes:
        while (length := x.shape[axis]) != 1:
            pads = [0] * (2 * x.ndim())
            pads[x.ndim() + axis] = length % 2 if length else 2
            x = times(*autograd.split(autograd.pad(x, "constant", pads, 1), axis, None, 2))
    return x


def _largest(n: Call, x: Tensor, axes: list[int]) -> Tensor:
    y = autograd.reduce_max(x, axes)
    return y > 0 if n.dtype == np.bool_ else y  # the largest of no bools is false


def _log_sum_exp(n: Call, x: Tensor, axes: list[int]) -> Tensor:
    # A finite shift, since an infinite one would give NaN.
    most = float(np.finfo(np.float32).max)
    top = autograd.clip(autograd.reduce_max(floating(x).data, axes), -most, most)
    return like(autograd.log(_sum(n, autograd.exp(x - top), axes)) + top, x)


def _is_infinite(n: Call) -> Tensor:
    x = n.tensor()
    above, below = (bool(n.get(f"detect_{sign}", 1)) for sign in ("positive", "negative"))
    return (x == math.inf) * above + (x == -math.inf) * below


def reduced_axes(n: Call) -> list[int]:
    shape = n.operand(0).shape
    given = n.setting(1, "axes") or range(0 if n.get("noop_with_empty_axes") else len(shape))
    return sorted({checks.axis(n.op, axis, shape) for axis in given})


def _reduction(function: Callable[[Call, Tensor, list[int]], Tensor]) -> Function:
    def run(n: Call) -> Tensor:
        x, axes = n.tensor(), reduced_axes(n)
        y = function(n, x, axes)
        if n.get("keepdims", 1):
            return y
        return y.reshape([m for i, m in enumerate(x.shape) if i not in axes])

    return run


def _position(n: Call) -> Tensor:
    x, axis, last = n.tensor(), n.axis(0), n.get("select_last_index")
    find = autograd.argmax if n.op == "ArgMax" else autograd.argmin
    y = find(
        x[(*[slice(None)] * axis, slice(None, None, -1))] if last else x, axis, n.get("keepdims", 1)
    )
    return n.constant(x.shape[axis] - 1) - y if last else y


OPS: dict[str, Function] = {
    # A function of one element that is written as one ONNX op is read from it, unless listed below.
    **{
        row.onnx: _unary(getattr(autograd, name))
        for name, row in ROWS.items()
        if name in _functions.__all__
        and isinstance(row.onnx, str)
        and " " not in row.onnx
        and not row.slopes
    },
    "Abs": lambda n: _abs(n, n.tensor()),
    "Relu": _relu,
    "Elu": _unary(autograd.elu, alpha=1),
    "Celu": _unary(lambda x, a: autograd.elu(x / a) * a, alpha=1),
    "Selu": _unary(autograd.selu, alpha=1.6732632423543772, gamma=1.0507009873554805),
    "LeakyRelu": _unary(autograd.leakyrelu, alpha=0.01),
    "HardSigmoid": _unary(autograd.hardsigmoid, alpha=0.2, beta=0.5),
    "Swish": _unary(
        lambda x, a: autograd.swish(x) if a == 1 else x * autograd.sigmoid(x * a), alpha=1
    ),
    "Gelu": _gelu,
    "Clip": _clip,
    "PRelu": lambda n: autograd.prelu(*n.tensors()),
    "Sqrt": _unary(_root),
    "Neg": _negative,
    "Add": _arithmetic("add"),
    "Sub": _arithmetic("sub"),
    "Mul": _arithmetic("mul"),
    "Div": _arithmetic("div", "trunc_div"),
    "Mod": lambda n: _arithmetic("fmod" if n.get("fmod") else "mod")(n),
    "Pow": _power,
    "Less": _comparison(operator.lt),
    "LessOrEqual": _comparison(operator.le),
    "Greater": _comparison(operator.gt),
    "GreaterOrEqual": _comparison(operator.ge),
    "Equal": _comparison(operator.eq),
    "IsNaN": lambda n: n.tensor() != n.tensor(),
    "IsInf": _is_infinite,
    "And": _across(autograd._and),
    "Or": _across(autograd._or),
    "Xor": _across(autograd._xor),
    "Not": _unary(autograd._not),
    "Where": lambda n: autograd.where(n.tensor(1), n.tensor(2), n.tensor(0)),
    "Sum": _across(autograd.add),
    "Mean": lambda n: autograd.mean(*n.tensors()),
    "Max": _extreme,
    "Min": _extreme,
    "Cast": _cast,
    "CastLike": _cast,
    "ReduceSum": _reduction(_sum),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(_largest),
    "ReduceMin": _reduction(lambda n, x, axes: autograd.reduce_min(x, axes)),
    "ReduceProd": _reduction(_product),
    "ReduceL1": _reduction(lambda n, x, axes: _sum(n, _abs(n, x), axes)),
    "ReduceL2": _reduction(_length),
    "ReduceSumSquare": _reduction(_squares),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ArgMax": _position,
    "ArgMin": _position,
}
