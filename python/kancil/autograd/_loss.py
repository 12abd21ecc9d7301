"""Losses. A target that is not made of class indices is differentiated too.

With reduction="mean" or "sum" a loss has shape (1,), and with "none" that of its terms.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kancil._engine import checks
from kancil._engine.dispatch import run
from kancil._engine.ir import Value, float32
from kancil._ops.index import Labels
from kancil._ops.pointwise import MASK, MUL, ROWS, Binary, Row, Sum, Unary, broadcast_shapes, scaled
from kancil._ops.softmax import CrossEntropy
from kancil.autograd._elementwise import clip
from kancil.autograd._functions import exp, log, sigmoid, softplus
from kancil.autograd._index import TensorLike, gather_elements
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors, detached, mark, widened
from kancil.tensor._gaps import gaps_if_tracked
from kancil.tensor._indexing import constant
from kancil.tensor._math import unary

_REDUCTIONS = ("mean", "sum", "none")
_WEIGHT = (
    "the class weights of softmax_cross_entropy, which get no gradient. "
    "If they are meant as constants, give their `.data`"
)


def _as_one_loss(y: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """As in SINGA, `y.creator.backward` leaves out a target that is only data."""
    return as_one_op(y, x, t if t._follows_parameters() else None)


def _ignored(op: str, ignore_index: int | None) -> tuple[int, ...]:
    if ignore_index is None:
        return ()
    return (checks.integer(op, "ignore_index", ignore_index, -(2**31)),)


def _labels(op: str, x: Tensor, t: Tensor, ignore_index: int | None, classes: int = 0) -> Tensor:
    """Class indices for logits x, with a class axis of length 1, and -1 for those to ignore."""
    shape = (*x.shape[:1], 1, *x.shape[2:])
    if x.ndim() < 2 or t.shape not in (shape, shape[:1] + shape[2:]):
        raise ValueError(
            f"{op}: logits (N, C, spatial...) need a target of their shape, or labels without the "
            f"class axis, not {x.shape} and {t.shape}"
        )
    check = Labels(op, classes or x.shape[1], _ignored(op, ignore_index))
    return call(check, detached(t)).reshape(shape)


def _costs(x: Tensor, t: Tensor, weight: Tensor | None, smoothing: float) -> Tensor:
    """The cross-entropy at each position, for `_labels` or for distributions."""
    classes, cost = x.shape[1], -x.log_softmax(1)
    if weight is not None:
        cost = _weighed(cost, weight.reshape(classes, *[1] * (x.ndim() - 2)))
    if t.dtype == float32:
        total = t.sum(1, keepdims=True)
        counted = detached(total != 0)
        losses = _weighed(cost, t / (total + ~counted)).sum(1, keepdims=True)
    else:
        counted, losses = detached(t >= 0), gather_elements(cost, t, 1)
    if smoothing:
        losses = losses * (1 - smoothing) + cost.mean(1, keepdims=True) * smoothing
    return call(MASK, losses, counted).squeeze(1)


def softmax_cross_entropy(
    x: Tensor,
    t: Tensor,
    *,
    weight: Tensor | ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0,
    reduction: str = "mean",
) -> Tensor:
    """The mean cross-entropy of logits (N, C, spatial...). An empty batch gives 0.

    `t` holds class indices, shaped like `x` without its class axis, or distributions, shaped like
    `x`, which are divided by their sums. `weight` has a value per class; with indices the mean is
    weighted by it, and leaves out labels equal to `ignore_index`.
    """
    op = "softmax_cross_entropy"
    check_tensors(op, x, t)
    smoothing = checks.real(op, "label_smoothing", label_smoothing, 0, 1)
    soft = t.shape == x.shape and x.shape[1:2] != (1,)
    if t.shape == x.shape and t.dtype != float32:
        t = detached(t.as_type(float32))
    others = [t if soft else detached(t)]
    if weight is not None:
        others.append(Tensor((), x.device, float32, weight, requires_grad=False))
    kernel = CrossEntropy(_ignored(op, ignore_index), smoothing, soft and t._edge() is not None)
    if checks.choice(op, "reduction", reduction, _REDUCTIONS) == "mean":
        y = call(kernel, x, *others)
    else:
        kernel.infer(tuple(given._value.spec for given in (x, *others)))
        targets = t if soft else _labels(op, x, t, ignore_index)
        y = _costs(x, targets, others[1] if others[1:] else None, smoothing)
        y = as_one_op(_reduced(op, y, reduction), x)
    if isinstance(weight, Tensor):
        mark(y, gaps_if_tracked(_WEIGHT, weight))
    return _as_one_loss(y, x, t) if soft else y


def _target(op: str, x: Tensor, t: Tensor) -> Tensor:
    check_tensors(op, x, t)
    if x.shape != t.shape:
        raise ValueError(f"{op}: input {x.shape} and target {t.shape} must have the same shape")
    checks.floats(op, (x._value.spec,))
    return t if t.dtype == float32 else detached(t.as_type(float32))


def _against(op: str, function: str, x: Tensor, t: Tensor) -> Tensor:
    return call(Binary(function), x, _target(op, x, t))


def _reduced(op: str, x: Tensor, reduction: str, count: int = 0, term: str = "identity") -> Tensor:
    """The mean is over `count`, or else over the elements."""
    reduction = checks.choice(op, "reduction", reduction, _REDUCTIONS)
    if reduction == "none":
        return x if term == "identity" else unary(term, x)
    scale = 1 / (count or x.size() or 1) if reduction == "mean" else 1
    return call(Sum(tuple(range(x.ndim())), scale, term), x).reshape(1)


def _per_sample(op: str, x: Tensor, reduction: str) -> Tensor:
    return _reduced(op, x, reduction, x.shape[0] if x.shape else 1)


def mse_loss(x: Tensor, t: Tensor, *, reduction: str = "mean") -> Tensor:
    """The mean of (x - t)^2 over all elements."""
    op = "mse_loss"
    return _as_one_loss(_reduced(op, _against(op, "sub", x, t), reduction, term="square"), x, t)


def l1_loss(x: Tensor, t: Tensor, *, reduction: str = "mean") -> Tensor:
    """The mean of |x - t| over all elements."""
    op = "l1_loss"
    return _as_one_loss(_reduced(op, _against(op, "sub", x, t), reduction, term="abs"), x, t)


def huber_loss(x: Tensor, t: Tensor, delta: float = 1.0, *, reduction: str = "mean") -> Tensor:
    """The mean of d^2 / 2 for d = |x - t| up to `delta`, and of delta * (d - delta / 2) beyond."""
    op = "huber_loss"
    error, delta = _against(op, "sub", x, t), checks.real(op, "delta", delta, 0)
    near = clip(error, -delta, delta)
    return _as_one_loss(_reduced(op, near * (error - near * 0.5), reduction), x, t)


def _write_bce(w: Any, node: Any, x: str, t: str) -> Any:
    zero = w.floats(0)
    factor = w("Sub", w.cast(w("Greater", x, zero), "float32"), t)
    line = w("Where", w("Equal", factor, zero), zero, w("Mul", factor, x))
    return w("Add", line, w("Softplus", w("Neg", w("Abs", x))))


ROWS["bce"] = Row(
    onnx=_write_bce,
    slopes=(
        lambda x, t, y, dy: run(MUL, run(Binary("bce_slope"), x, t), dy),
        lambda x, t, y, dy: run(MUL, dy, scaled(x, -1)),
    ),
)


def _logit_slope(x: Value, t: Value, y: Value, dy: Value) -> Value:
    return run(Unary("sigmoid").backward(), run(Unary("sigmoid"), x), dy)


ROWS["bce_slope"] = Row(slopes=(_logit_slope, lambda x, t, y, dy: scaled(dy, -1)))


def bce_with_logits(
    x: Tensor, t: Tensor, *, pos_weight: TensorLike | None = None, reduction: str = "mean"
) -> Tensor:
    """The mean over all elements of the binary cross-entropy between sigmoid(x) and t.

    `pos_weight`, which broadcasts to them, multiplies the cost of missing a 1.
    """
    op = "bce_with_logits"
    if pos_weight is None:
        return _as_one_loss(_reduced(op, _against(op, "bce", x, t), reduction), x, t)
    target = _target(op, x, t)
    weight = pos_weight if isinstance(pos_weight, Tensor) else constant(op, pos_weight, x)
    if broadcast_shapes(op, x.shape, weight.shape) != x.shape:
        raise ValueError(f"{op}: pos_weight {weight.shape} must broadcast to input {x.shape}")
    losses = _weighed(softplus(-x), target * weight) + _weighed(softplus(x), 1 - target)
    return _as_one_loss(_reduced(op, losses, reduction), x, t)


def _weighed(cost: Tensor, weight: Tensor) -> Tensor:
    """A weight of 0 gives 0, even for an infinite cost."""
    return call(Binary("mul_or_zero"), cost, weight)


def focal_loss(
    x: Tensor, t: Tensor, *, alpha: float | None = None, gamma: float = 2.0, reduction: str = "mean"
) -> Tensor:
    """The mean of the cross-entropy of logits, times (1 - p)^gamma for the target's probability p.

    A `t` shaped like `x` means a sigmoid for each element, where `alpha` weighs the 1s and
    1 - alpha the 0s. Class indices mean a softmax over axis 1, where `alpha` weighs all.
    """
    op = "focal_loss"
    check_tensors(op, x, t)
    gamma = checks.real(op, "gamma", gamma, 0)
    weight: Tensor | float = 1 if alpha is None else checks.real(op, "alpha", alpha, 0, 1)
    if t.shape == x.shape:
        target = _target(op, x, t)
        losses = _against(op, "bce", x, target)
        miss = target * sigmoid(-x) + (1 - target) * sigmoid(x)
        weight = 1 if alpha is None else target * alpha + (1 - target) * (1 - alpha)
    else:
        losses = _costs(x, _labels(op, x, t, None), None, 0)
        miss = 1 - exp(-losses)
    # The slope of a power below 1 is infinite at 0.
    losses = losses * clip(miss, 1e-30) ** gamma * weight
    return _as_one_loss(_reduced(op, losses, reduction), x, t)


def dice_loss(
    x: Tensor,
    t: Tensor,
    *,
    smooth: float = 1e-5,
    background: bool = True,
    batch: bool = False,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean over samples and classes of 1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth).

    p is the softmax of logits (N, C, spatial...), or for one channel, the sigmoid. `t` has class
    indices, or is shaped like `x`. Without `background`, class 0 is left out. With `batch`, the
    sums run over the samples too.
    """
    op = "dice_loss"
    check_tensors(op, x, t)
    checks.floats(op, (x._value.spec,))
    checks.spatial_rank(op, x.shape, checks.MOST_AXES - 2)
    smooth, classes = checks.real(op, "smooth", smooth, 0), x.shape[1]
    p = sigmoid(widened(x)) if classes == 1 else widened(x).softmax(1)
    if t.shape == x.shape and (ignore_index is None or classes > 1):
        target = _target(op, x, t)
    else:
        labels = _labels(op, x, t, ignore_index, max(classes, 2))
        names = np.arange(classes).reshape(classes, *[1] * (x.ndim() - 2)) + (classes == 1)
        target = detached(labels == constant(op, names, x))
        p = p if ignore_index is None else p * detached(labels >= 0)
    axes = [0] * checks.flag(op, "batch", batch) + [*range(2, x.ndim())]
    losses = 1 - (2 * (p * target).sum(axes) + smooth) / (p.sum(axes) + target.sum(axes) + smooth)
    if not checks.flag(op, "background", background) and classes > 1:
        losses = losses[..., 1:]
    return _as_one_loss(_reduced(op, losses, reduction), x, t)


def cross_entropy(x: Tensor, t: Tensor, *, reduction: str = "mean") -> Tensor:
    """-sum(t * log(x)) / N, for probabilities `x`. Where `t` is 0, `x` may be too."""
    op = "cross_entropy"
    t = _target(op, x, t)
    losses = -(t * log(x + (detached(t) == 0) * (detached(x) <= 0)))
    return _as_one_loss(_per_sample(op, losses, reduction), x, t)


def binary_cross_entropy(x: Tensor, t: Tensor, *, reduction: str = "mean") -> Tensor:
    """-sum(t * log(x + 1e-4) + (1 - t) * log(1 - x + 1e-4)) / N, for probabilities `x`."""
    op = "binary_cross_entropy"
    check_tensors(op, x, t)
    t = _target(op, x, t.reshape(x.shape) if checks.alike(x.shape, t.shape) else t)
    losses = (t - 1) * log(1 - x + 1e-4) - t * log(x + 1e-4)
    return _as_one_loss(_per_sample(op, losses, reduction), x, t)


def ranking_loss(pos: Tensor, neg: Tensor, M: float = 0.2, *, reduction: str = "mean") -> Tensor:
    """sum(max(0, M - pos + neg)) / N. Both scores get gradients."""
    op = "ranking_loss"
    check_tensors(op, pos, neg)
    if pos.shape != neg.shape:
        raise ValueError(f"{op}: pos {pos.shape} and neg {neg.shape} must have one shape")
    excess = clip(neg - pos + checks.real(op, "M", M), 0)
    return as_one_op(_per_sample(op, excess, reduction), pos, neg)
