"""Translations of reductions and losses."""

from __future__ import annotations

import math
from typing import Any

import torch

from kancil import autograd
from kancil._engine.ir import float32, int32
from kancil._ops.pointwise import MASK, Sum
from kancil.pytorch._math_ops import larger
from kancil.pytorch._table import TABLE, Site, axes_of, need, translates
from kancil.tensor import Tensor
from kancil.tensor._base import call, detached, widened
from kancil.tensor._math import unary
from kancil.tensor._rearrange import shaped
from kancil.tensor._reduce import averaged, finite, spread, summed


def _count(x: Tensor, dim: Any) -> int:
    count = math.prod(x.shape[axis] for axis in axes_of(x, dim))
    need(count, "a reduction of nothing")
    return count


def average(x: Tensor, dim: Any) -> Tensor:
    """The axes stay, with length 1."""
    _count(x, dim)
    return averaged(x, axes_of(x, dim))


@translates("sum")
def _sum(y: Site, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    need(y.dtype != torch.bool, "bools")
    return shaped(summed("sum", y.cast(x), axes_of(x, dim), True), y.shape)


@translates("cumsum")
def _cumsum(y: Site, x: Tensor, dim: int) -> Tensor:
    return autograd.cumsum(y.cast(x), dim)


@translates("histc")
def _histogram(y: Site, x: Tensor, bins: int, min: float, max: float) -> Tensor:
    need(y.dtype == torch.float32 and -math.inf < min < max < math.inf, "this dtype or range")
    x = widened(detached(x).reshape(-1))
    inside = (x >= min) * (x <= max)
    places = autograd.clip(call(MASK, (x - min) * bins / (max - min), inside), 0, bins - 1)
    return autograd.scatter_elements(y.full(0), places.as_type(int32), inside, reduction="add")


@translates("mean")
def _mean(y: Site, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return shaped(average(y.cast(x), dim), y.shape)


@translates("any all")
def _any(y: Site, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    need(dim != [], "no axes")
    if y.name == "any":
        return shaped(call(Sum(axes_of(x, dim)), x != 0) > 0, y.shape)
    return shaped(call(Sum(axes_of(x, dim)), x == 0) == 0, y.shape)


@translates("var std var_mean std_mean")
def _variance(
    y: Site,
    x: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float | None = None,
) -> Tensor | list[Tensor]:
    freedom = _count(x, dim) - (unbiased if correction is None else correction)
    need(freedom > 0, "no degrees of freedom")
    result = shaped(spread(x, axes_of(x, dim), freedom, y.name.startswith("std")), y.shape)
    return [result, shaped(average(x, dim), y.shape)] if y.name.endswith("mean") else result


@translates("linalg_vector_norm norm")
def _length(
    y: Site, x: Tensor, dim: Any = None, keepdim: bool = False, ord: float = 2, p: Any = None
) -> Tensor:
    order = ord if p is None else p
    need(order in (1, 2), f"order {order}")
    total = call(Sum(axes_of(x, dim), term="abs" if order == 1 else "square"), x)
    return shaped(total if order == 1 else unary("root", total), y.shape)


def _peak(x: Tensor, dim: Any, largest: bool = True) -> Tensor:
    """A constant, whose axes stay."""
    _count(x, dim)
    reduce = autograd.reduce_max if largest else autograd.reduce_min
    return detached(reduce(detached(x), axes_of(x, dim)) if x.ndim() else x)


@translates("amax amin")
def _extreme(y: Site, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Equal values share the gradient."""
    peak = _peak(x, dim, "max" in y.name)
    if x.requires_grad and x.dtype == float32:
        ties = detached((x == peak) + ((x == x) == 0))
        count = detached(call(Sum(axes_of(x, dim)), ties))
        slope = call(MASK, x - finite(peak), ties)  # carries the gradient, and changes no peak
        peak = peak + call(Sum(axes_of(x, dim)), slope) / count
    return shaped(peak, y.shape)


@translates("max min")
def _max(
    y: Site, x: Tensor, other: Tensor | None = None, dim: int | None = None, keepdim: bool = False
) -> Tensor | list[Tensor]:
    if other is not None:
        return larger(y, x, other)
    if dim is None:
        return _extreme(y, x)
    index = getattr(autograd, f"arg{y.name}")(x, dim)
    return [shaped(autograd.gather_elements(x, index, dim), y.shape), shaped(index, y.shape)]


@translates("argmax argmin")
def _argmax(y: Site, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    found = getattr(autograd, y.name)(x.reshape(-1) if dim is None else x, dim or 0)
    return shaped(found, y.shape)


@translates("softmax _softmax")
def _softmax(y: Site, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return autograd.softmax(y.cast(x), dim, flatten=False)


@translates("log_softmax _log_softmax")
def _log_softmax(y: Site, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return autograd.log_softmax(y.cast(x), axes_of(x, dim))


@translates("logsumexp")
def _logsumexp(y: Site, x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return shaped(autograd.logsumexp(x, axes_of(x, dim)), y.shape)


def _reduced(x: Tensor, reduction: int) -> Tensor:
    """PyTorch numbers them: none, mean, sum."""
    if not reduction:
        return x
    return shaped(call(Sum(axes_of(x, None), 1 / _count(x, None) if reduction == 1 else 1), x), ())


@translates("mse_loss")
def _mse_loss(y: Site, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced((x - target) ** 2, reduction)


@translates("binary_cross_entropy_with_logits")
def _bce(
    y: Site,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: int,
) -> Tensor:
    positive = target if pos_weight is None else target * pos_weight
    losses = positive * autograd.softplus(-x) + (1 - target) * autograd.softplus(x)
    return _reduced(losses if weight is None else losses * weight, reduction)


@translates("nll_loss_nd nll_loss nll_loss2d")
def _nll_loss(
    y: Site, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Tensor:
    axis, counted = min(1, x.ndim() - 1), detached(target != ignore_index)
    labels = call(MASK, target, counted.as_type(int32))
    index = shaped(labels, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    losses = -shaped(TABLE["gather"](y, x, axis, index), target.shape)
    losses = call(MASK, losses, counted)
    if weight is not None:
        counted = detached(call(MASK, autograd.gather(weight, 0, labels), counted))
        losses = losses * counted
    return (
        _reduced(losses, 2) / _reduced(counted, 2)
        if reduction == 1
        else _reduced(losses, reduction)
    )
