"""Sums, extremes and spreads over axes. Tensors have the last ones here as methods."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from kancil._engine import checks
from kancil._engine.ir import Shape, Spec, float32, int32
from kancil._ops.create import filled
from kancil._ops.index import ArgExtreme, Gather
from kancil._ops.integers import IntegerSum
from kancil._ops.pointwise import MASK, Sum
from kancil._ops.pool import GlobalAverage
from kancil._ops.softmax import Softmax
from kancil.tensor._base import as_one_op, call, check_tensors, detached, widened
from kancil.tensor._combine import floats
from kancil.tensor._math import unary
from kancil.tensor._rearrange import Axes, chosen_axes, without_axes

if TYPE_CHECKING:
    from kancil.tensor._tensor import Tensor


def _kept(op: str, y: Tensor, axes: Shape, keepdims: int) -> Tensor:
    return y if checks.flag(op, "keepdims", keepdims) and axes else without_axes(y, axes)


def summed(op: str, x: Tensor, axes: Axes, keepdims: int, *, mean: bool = False) -> Tensor:
    chosen, keepdims = chosen_axes(op, x, axes), checks.flag(op, "keepdims", keepdims)
    count = math.prod(x.shape[i] for i in chosen) if mean else 1
    whole = x.dtype == int32 and not mean
    y = call(IntegerSum(chosen) if whole else Sum(chosen, 1 / (count or 1)), x)
    return as_one_op(y if keepdims else without_axes(y, chosen), x)


def arg_extreme(op: str, x: Tensor, axis: int | None, keepdims: int) -> Tensor:
    """Without an axis, it counts in row-major order."""
    check_tensors(op, x)
    if axis is None:
        rank = x.ndim() * checks.flag(op, "keepdims", keepdims)
        return arg_extreme(op, x.reshape(x.size()), 0, True).reshape((1,) * rank)
    axis = checks.axis(op, axis, x.shape)
    return _kept(op, call(ArgExtreme(axis, op == "argmax"), detached(x)), (axis,), keepdims)


def extreme(op: str, x: Tensor, axes: Axes, keepdims: int) -> Tensor:
    """`op` ends in "max" or "min"."""
    chosen, y, kind = chosen_axes(op, x, axes), x, op[-3:]
    for axis in reversed(chosen):
        if y.shape[axis]:
            y = call(Gather(axis, True), y, arg_extreme(f"arg{kind}", y, axis, True))
        else:
            limits = (-math.inf, math.inf) if x.dtype == float32 else (-(2**31), 2**31 - 1)
            limit = filled(Spec((), x.dtype), limits[kind == "min"], x.device)
            y = summed(op, y, axis, True) + x._constant(limit)
    return as_one_op(_kept(op, y, chosen, keepdims), x)


def averaged(x: Tensor, axes: Shape) -> Tensor:
    """The axes stay. Over those of a feature map, the gradient comes in the map's layout."""
    if x.ndim() > 3 and axes == tuple(range(2, x.ndim())):
        return call(GlobalAverage.of(x.shape), x)
    return summed("mean", x, axes, True, mean=True)


def spread(x: Tensor, axes: Shape, freedom: float, root: bool) -> Tensor:
    """The sum of squares about the mean, over `freedom`. The axes stay."""
    if root:  # its slope would magnify the rounding of a constant's mean
        x = x - detached(x)[tuple(slice(1 if i in axes else None) for i in range(x.ndim()))]
    y = call(Sum(axes, 1 / freedom, "square"), x - averaged(x, axes))
    return unary("root", y) if root else y


def _spread(op: str, x: Tensor, axis: Axes, keepdims: bool, ddof: float) -> Tensor:
    axes = chosen_axes(op, x, axis)
    count = math.prod(x.shape[i] for i in axes)
    if count <= checks.real(op, "ddof", ddof, 0):
        raise ValueError(
            f"{op}: needs more than ddof={ddof} values, not {count} of shape {x.shape}"
        )
    y = spread(widened(floats(x)), axes, count - ddof, op == "std")
    return as_one_op(_kept(op, y, axes, keepdims), x)


def finite(peak: Tensor) -> Tensor:
    """A constant, with 0 for an infinity or NaN."""
    peak = detached(peak)
    return detached(call(MASK, peak, abs(peak) < math.inf))


def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over `axis`, or over all, which does not overflow."""
    op = "logsumexp"
    axes, x = chosen_axes(op, x, axis), floats(x)
    peak = finite(extreme("max", detached(x), axes, True))
    y = unary("log", summed(op, unary("exp", widened(x) - peak), axes, True)) + peak
    return as_one_op(_kept(op, y, axes, keepdims), x)


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """The logarithm of the softmax over `axis`, which stays finite where that is 0."""
    op = "log_softmax"
    axes = chosen_axes(op, x, axis)
    checks.floats(op, (x._value.spec,))
    below = widened(x) - extreme("max", x, axes, True)
    # The sum less 1, whose logarithm stays exact where a probability is nearly 1.
    tops = detached(below == 0)
    rest = summed(op, unary("exp", below) - tops, axes, True) + (summed(op, tops, axes, True) - 1)
    total = rest + 1
    return as_one_op(below - (unary("log", total) + (rest - (total - 1)) / total), x)


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x) over its sum along `axis` alone."""
    axis = checks.axis("softmax", axis, x.shape)
    return call(Softmax(axis, axis + 1), x)


def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, which may be several, or over all."""
    return summed("sum", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The float32 mean, with the arguments of `sum`. The mean of nothing is 0."""
    axes = chosen_axes("mean", x, axis)
    return as_one_op(_kept("mean", averaged(floats(x), axes), axes, keepdims), x)


def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The maximum, with the arguments of `sum`. The first of equals gets the gradient."""
    return extreme("max", x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """As `max`, for the minimum."""
    return extreme("min", x, axis, keepdims)


def var(x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The variance, over the count less `ddof`. As in NumPy, that is 0; PyTorch's is 1."""
    return _spread("var", x, axis, keepdims, ddof)


def std(x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    """The root of `var`. Where it is 0, so is its gradient."""
    return _spread("std", x, axis, keepdims, ddof)


def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int32 index of the first NaN or maximum along `axis`, or in the flattened tensor."""
    return arg_extreme("argmax", x, axis, keepdims)


def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """As `argmax`, for the minimum."""
    return arg_extreme("argmin", x, axis, keepdims)
