"""Translations of pointwise functions and random draws."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from kancil import autograd
from kancil._engine.ir import float32
from kancil._ops.create import Random, draw
from kancil._ops.integers import Exact
from kancil._ops.pointwise import MASK
from kancil.pytorch._table import NARROW, Site, need, need_room, times, translates
from kancil.tensor import Tensor
from kancil.tensor._base import call
from kancil.tensor._combine import combine
from kancil.tensor._math import unary
from kancil.tensor._rearrange import shaped

Operand = Tensor | float

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: getattr(autograd, name)
        for name in """acos acosh asin asinh atan atanh ceil cos cosh erf exp floor hardswish log
        mish reciprocal relu sigmoid sin sinh sqrt tan tanh abs""".split()  # noqa: SIM905
    },
    "round": autograd.rounde,
    "sign": lambda x: call(MASK, autograd.sign(x), x == x),
    "silu": autograd.swish,
    "log_sigmoid": autograd.logsigmoid,
    "hardsigmoid": lambda x: autograd.hardsigmoid(x, 1 / 6),
    "rsqrt": lambda x: x**-0.5,
    "log2": lambda x: autograd.log(x) / math.log(2),
    "log10": lambda x: autograd.log(x) / math.log(10),
    "square": lambda x: x**2,
    "relu6": lambda x: unary("clip", x, 0.0, 6.0),
}


@translates(" ".join(_FUNCTIONS))
def _function(y: Site, x: Tensor) -> Tensor:
    need(y.dtype.is_floating_point, "integers")
    return _FUNCTIONS[y.name](y.cast(x))


@translates("gelu")
def _gelu(y: Site, x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return autograd.gelu(x)
    return x * autograd.sigmoid(x * (x**2 * 0.044715 + 1) * math.sqrt(8 / math.pi))


@translates("leaky_relu")
def _leaky_relu(y: Site, x: Tensor, negative_slope: float) -> Tensor:
    return autograd.leakyrelu(x, negative_slope)


@translates("elu")
def _elu(y: Site, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    need(input_scale > 0, f"input_scale={input_scale}")
    return times(autograd.elu(times(x, input_scale), alpha * input_scale), scale / input_scale)


@translates("celu")
def _celu(y: Site, x: Tensor, alpha: float) -> Tensor:
    return _elu(y, x, alpha, 1, 1 / alpha)


@translates("softplus")
def _softplus(y: Site, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = times(x, beta)
    curve = times(autograd.softplus(scaled), 1 / beta)
    return curve if threshold >= 17 else autograd.where(x, curve, scaled > threshold)


@translates("prelu")
def _prelu(y: Site, x: Tensor, weight: Tensor) -> Tensor:
    return autograd.prelu(x, shaped(weight, (weight.size(), *[1] * (x.ndim() - 2))[: x.ndim()]))


@translates("glu")
def _glu(y: Site, x: Tensor, dim: int) -> Tensor:
    value, gate = autograd.split(x, dim, None, 2)
    return value * autograd.sigmoid(gate)


@translates("hardtanh")
def _hardtanh(y: Site, x: Tensor, min_val: float, max_val: float) -> Tensor:
    return unary("clip", x, float(min_val), float(max_val))


@translates("clamp clamp_min clamp_max clip")
def _clamp(y: Site, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    return autograd.clip(y.cast(x), y.cast(min), y.cast(max))


def _arithmetic(y: Site, function: str, a: Operand, b: Operand) -> Tensor:
    need(y.dtype != torch.bool or function == "mul", "bools")
    if y.dtype.is_floating_point or y.dtype == torch.bool:
        return combine(function, y.cast(a), y.cast(b))
    return call(
        Exact(function), *(y.cast(x) if isinstance(x, Tensor) else y.full(x, ()) for x in (a, b))
    )


@translates("add sub rsub")
def _add(y: Site, x: Tensor, other: Operand, alpha: float) -> Tensor:
    a, b = (other, x) if y.name == "rsub" else (x, other)
    if alpha != 1:
        b = _arithmetic(y, "mul", b, alpha) if isinstance(b, Tensor) else b * alpha
    return _arithmetic(y, y.name[-3:], a, b)


@translates("mul")
def _mul(y: Site, x: Tensor, other: Operand) -> Tensor:
    return _arithmetic(y, "mul", x, other)


@translates("neg")
def _neg(y: Site, x: Tensor) -> Tensor:
    return -x if y.dtype.is_floating_point else _arithmetic(y, "sub", 0, x)


@translates("div true_divide")
def _div(y: Site, x: Tensor, other: Operand, rounding_mode: str | None = None) -> Tensor:
    need(not (rounding_mode and y.dtype.is_floating_point), "rounding of floats")
    return _arithmetic(y, f"{rounding_mode}_div" if rounding_mode else "div", x, other)


@translates("floor_divide")
def _floor_divide(y: Site, x: Tensor, other: Operand) -> Tensor:
    return _div(y, x, other, "floor")


@translates("remainder fmod")
def _remainder(y: Site, x: Operand, other: Operand) -> Tensor:
    return _arithmetic(y, "mod" if y.name == "remainder" else "fmod", x, other)


@translates("pow")
def _pow(y: Site, x: Operand, exponent: Operand) -> Tensor:
    need(y.dtype.is_floating_point, "integers")
    return _arithmetic(y, "pow", x, exponent)


@translates("addcmul addcdiv")
def _add_product(y: Site, x: Tensor, tensor1: Tensor, tensor2: Tensor, value: float) -> Tensor:
    return _add(y._replace(name="add"), x, _arithmetic(y, y.name[-3:], tensor1, tensor2), value)


@translates("lerp")
def _lerp(y: Site, x: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return x * (1 - weight) + end * weight


@translates("maximum minimum")
def larger(y: Site, x: Tensor, other: Tensor) -> Tensor:
    """Equal values share the gradient."""
    function, a, b = y.name[:3], y.cast(x), y.cast(other)
    if not y.dtype.is_floating_point:
        return combine(function, a, b)
    return combine(function, a, b) * 0.5 + combine(function, b, a) * 0.5


@translates("eq ne lt le gt ge")
def _compare(y: Site, x: Tensor, other: Operand) -> Tensor:
    need(torch.bfloat16 not in y.given.values() or y.autocast, "bfloat16")
    if isinstance(other, int):
        need_room(y.given["self"], other)
    elif isinstance(other, Tensor) and len(dtypes := {y.given["self"], y.given["other"]}) > 1:
        need(not dtypes & NARROW or (x.ndim() and other.ndim()), "a value that may wrap")
    if isinstance(other, float) or (isinstance(other, Tensor) and other.dtype == float32):
        x = x if x.dtype == float32 else x.as_type(float32)
    if isinstance(other, Tensor) and other.dtype != x.dtype:
        other = other.as_type(float32)
    return y.cast(getattr(operator, y.name)(x, other))  # type: ignore[no-any-return]


@translates(
    """logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor __and__ __or__
    __xor__"""
)
def _logical(y: Site, x: Tensor, other: Tensor) -> Tensor:
    need(y.dtype == torch.bool, "bits")
    return getattr(autograd, "_" + y.name.strip("_").split("_")[-1])(x, other)  # type: ignore[no-any-return]


@translates("logical_not bitwise_not")
def _not(y: Site, x: Tensor) -> Tensor:
    need(y.dtype == torch.bool, "bits")
    return x == 0


@translates("isnan")
def _isnan(y: Site, x: Tensor) -> Tensor:
    return (x == x) == 0


@translates("isinf")
def _isinf(y: Site, x: Tensor) -> Tensor:
    return (x == math.inf) + (x == -math.inf)


def _select(y: Site, condition: Tensor, *sides: Operand) -> Tensor:
    a, b = (y.cast(x) if isinstance(x, Tensor) else y.full(x, ()) for x in sides)
    return autograd.where(a, b, condition)


@translates("where")
def _where(y: Site, condition: Tensor, self: Operand, other: Operand) -> Tensor:
    return _select(y, condition, self, other)


@translates("masked_fill")
def _masked_fill(y: Site, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return _select(y, mask, y.full(value, ()), x)


@translates("nan_to_num")
def _nan_to_num(
    y: Site, x: Tensor, nan: float | None, posinf: float | None, neginf: float | None
) -> Tensor:
    largest = torch.finfo(y.dtype).max
    result = _select(y, _isnan(y, x), nan or 0, x)
    result = _select(y, x == math.inf, largest if posinf is None else posinf, result)
    return _select(y, x == -math.inf, -largest if neginf is None else neginf, result)


@translates("threshold")
def _threshold(y: Site, x: Tensor, threshold: float, value: float) -> Tensor:
    return _select(y, x <= threshold, value, x)


def _drawn(y: Site, distribution: str, a: float, b: float, generator: Any = None) -> Tensor:
    need(generator is None and y.dtype.is_floating_point, "its own generator, or integers")
    return Tensor._constant(draw(Random(y.shape, distribution, a, b), y.device, per_sample=True))


@translates("rand rand_like uniform")
def _uniform(y: Site, like: Any, generator: Any = None, to: float = 1, **low: float) -> Tensor:
    return _drawn(y, "uniform", low.get("from", 0), to, generator)


@translates("randn randn_like")
def _normal(y: Site, like: Any, generator: Any = None) -> Tensor:
    return _drawn(y, "gaussian", 0, 1, generator)


@translates("bernoulli")
def _bernoulli(y: Site, x: Tensor, generator: Any, p: Operand | None = None) -> Tensor:
    """Chances in a tensor stay in PyTorch, which checks them."""
    need(isinstance(p, int | float) and 0 <= p <= 1, "a tensor of chances")
    return _drawn(y._replace(dtype=torch.float32), "bernoulli", p, 1, generator)  # type: ignore[arg-type]


@translates("dropout")
def _dropout(y: Site, x: Tensor, p: float, train: bool) -> Tensor:
    return autograd.dropout(x, p) if train and p else x
