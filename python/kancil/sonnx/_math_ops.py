"""Importing elementwise ops and reductions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from kancil import _checks, autograd
from kancil.sonnx._node import Call, Function, Operand, floating, like
from kancil.tensor import Tensor, float32, int32

_SAME_NAME = (
    "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish Log Mish "
    "Reciprocal Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"
)


def _unary(function: Callable[..., Tensor], **defaults: float) -> Function:
    def run(n: Call) -> Tensor:
        x = n.tensor()
        return like(function(floating(x), *(n.get(*item) for item in defaults.items())), x)

    return run


def _binary(function: Callable[[Any, Any], Tensor]) -> Function:
    def run(n: Call) -> Tensor:
        a, b = n.tensor(0), n.operand(1)
        # A number, unlike a tensor, spares backward from keeping `a`.
        number = isinstance(b, np.ndarray) and not b.shape and b.dtype.kind == "f"
        return function(a, float(b) if number else n.constant(b))

    return run


def _across(function: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return lambda n: functools.reduce(function, n.tensors())


def _signs(x: Tensor) -> Tensor:
    return like(autograd.sign(floating(x)), x)


def _abs(x: Tensor) -> Tensor:
    return abs(x) if x.dtype == float32 else x * _signs(x)


def _relu(n: Call) -> Tensor:
    x = n.tensor()
    return autograd.relu(x) if x.dtype == float32 else autograd.max(x, n.constant(0))


def _divide(a: Tensor, b: Any) -> Tensor:
    """Integers round toward zero."""
    if a.dtype == float32:
        return a / b  # type: ignore[no-any-return]
    return _abs(a) // _abs(b) * _signs(a) * _signs(b)


def _mod(n: Call) -> Tensor:
    a, b = n.tensors()
    if a.dtype == float32:
        raise NotImplementedError("Mod takes floats only if both are constants")
    return a - b * (_divide(a, b) if n.get("fmod") else a // b)


def _clip(n: Call) -> Tensor:
    x = n.tensor()
    if x.dtype == float32 and not any(isinstance(v, Tensor) for v in n.inputs[1:]):
        low, high = n.scalar(1, "min", -math.inf), n.scalar(2, "max", math.inf)
        return autograd.clip(x, min(low, high), high)
    for i, limit in ((1, autograd.max), (2, autograd.min)):
        x = x if n.given(i) is None else limit(x, n.tensor(i))
    return x


def _gelu(n: Call) -> Tensor:
    x = n.tensor()
    if (
        _checks.choice(n.op, "approximate", n.get("approximate", "none"), ("none", "tanh"))
        == "none"
    ):
        return autograd.gelu(x)
    return x * autograd.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _convert(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if dtype.kind not in "biuf" or (dtype.kind == "f" and dtype.itemsize < 2):
        raise NotImplementedError(f"a tensor cannot be cast to {dtype}")
    if dtype.kind == "b":
        return x != 0
    if dtype.kind == "f":
        return floating(x)
    x = x.as_type(int32)
    if dtype.itemsize < 4:
        low, span = (
            Tensor(device=x.device, data=v) for v in (np.iinfo(dtype).min, 256**dtype.itemsize)
        )
        x = x - (x - low) // span * span
    return x


def _cast_like(n: Call) -> Operand:
    x, other = n.operand(0), n.operand(1)
    if isinstance(x, np.ndarray):
        return x.astype(np.float32 if other.dtype == float32 else np.int64)
    return like(x, other) if isinstance(other, Tensor) else _convert(x, other.dtype)


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return like(autograd.reduce_sum(floating(x), axes), x)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if axes and axes == list(range(2, x.ndim())) and x.dtype == float32:
        return autograd.globalaveragepool(x)
    return like(autograd.reduce_mean(floating(x), axes), x)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    """Multiplies the two halves of each axis until one element is left."""
    for axis in axes:
        while (length := x.shape[axis]) != 1:
            pads = [0] * (2 * x.ndim())
            pads[x.ndim() + axis] = length % 2 if length else 2
            x = autograd.mul(*autograd.split(autograd.pad(x, "constant", pads, 1), axis, None, 2))
    return x


def _log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    # A finite shift, since an infinite one would give NaN.
    most = float(np.finfo(np.float32).max)
    top = autograd.clip(autograd.reduce_max(floating(x).data, axes), -most, most)
    return like(autograd.log(_sum(autograd.exp(x - top), axes)) + top, x)


def _is_infinite(n: Call) -> Tensor:
    x = n.tensor()
    above, below = (bool(n.get(f"detect_{sign}", 1)) for sign in ("positive", "negative"))
    return (x == math.inf) * above + (x == -math.inf) * below


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Function:
    def run(n: Call) -> Tensor:
        x = n.tensor()
        given = n.setting(1, "axes") or range(0 if n.get("noop_with_empty_axes") else x.ndim())
        axes = sorted(_checks.axis(n.op, axis, x.shape) for axis in given)
        y = function(x, axes)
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
    **{name: _unary(getattr(autograd, name.lower())) for name in _SAME_NAME.split()},
    "Abs": lambda n: _abs(n.tensor()),
    "Relu": _relu,
    "Round": _unary(autograd.rounde),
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
    "Neg": lambda n: -n.tensor(),
    "Add": _binary(operator.add),
    "Sub": _binary(operator.sub),
    "Mul": _binary(operator.mul),
    "Div": _binary(_divide),
    "Pow": _binary(lambda a, b: like(a**b, a)),
    "Mod": _mod,
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "Equal": _binary(operator.eq),
    "IsNaN": lambda n: n.tensor() != n.tensor(),
    "IsInf": _is_infinite,
    "And": _across(autograd._and),
    "Or": _across(autograd._or),
    "Xor": _across(autograd._xor),
    "Not": _unary(autograd._not),
    "Where": lambda n: autograd.where(n.tensor(1), n.tensor(2), n.tensor(0)),
    "Sum": _across(autograd.add),
    "Mean": lambda n: autograd.mean(*n.tensors()),
    "Max": _across(autograd.max),
    "Min": _across(autograd.min),
    "Cast": lambda n: _convert(n.tensor(), helper.tensor_dtype_to_np_dtype(n.get("to"))),
    "CastLike": _cast_like,
    "ReduceSum": _reduction(_sum),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(autograd.reduce_max),
    "ReduceMin": _reduction(autograd.reduce_min),
    "ReduceProd": _reduction(_product),
    "ReduceL1": _reduction(lambda x, axes: _sum(_abs(x), axes)),
    "ReduceL2": _reduction(lambda x, axes: autograd.sqrt(_sum(x**2, axes))),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(x**2, axes)),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ArgMax": _position,
    "ArgMin": _position,
}
