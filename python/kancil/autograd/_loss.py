"""Losses. Each has shape (1,). A target that is not made of class indices is differentiated too."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from kancil._engine import checks
from kancil._engine.dispatch import run
from kancil._engine.ir import float32
from kancil._ops.pointwise import MUL, ROWS, Binary, Row, Sum, scaled
from kancil._ops.softmax import CrossEntropy
from kancil.autograd._elementwise import clip
from kancil.autograd._functions import log
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors, mark
from kancil.tensor._gaps import gaps_if_tracked

_WEIGHT = (
    "the class weights of softmax_cross_entropy, which get no gradient. "
    "If they are meant as constants, give their `.data`"
)


def _constant(t: Tensor) -> Tensor:
    return Tensor(device=t.device, data=t, requires_grad=False)


def _as_one_loss(y: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """As in SINGA, `y.creator.backward` leaves out a target that is only data."""
    return as_one_op(y, x, t if t._follows_parameters() else None)


def softmax_cross_entropy(
    x: Tensor,
    t: Tensor,
    *,
    weight: Tensor | ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0,
) -> Tensor:
    """The mean cross-entropy of logits (N, C, spatial...). An empty batch gives 0.

    `t` holds class indices, shaped like `x` without its class axis, or distributions, shaped like
    `x`, which are divided by their sums. `weight` has a value per class; with indices the mean is
    weighted by it, and leaves out labels equal to `ignore_index`.
    """
    op = "softmax_cross_entropy"
    check_tensors(op, x, t)
    ignored = []
    if ignore_index is not None:
        ignored.append(checks.integer(op, "ignore_index", ignore_index, -(2**31)))
    smoothing = checks.real(op, "label_smoothing", label_smoothing, 0, 1)
    soft = t.shape == x.shape and x.shape[1:2] != (1,)
    if t.shape == x.shape and t.dtype != float32:
        t = _constant(t.as_type(float32))
    others = [t if soft else _constant(t)]
    if weight is not None:
        others.append(Tensor((), x.device, float32, weight, requires_grad=False))
    y = call(CrossEntropy(tuple(ignored), smoothing, soft and t._edge() is not None), x, *others)
    if isinstance(weight, Tensor):
        mark(y, gaps_if_tracked(_WEIGHT, weight))
    return _as_one_loss(y, x, t) if soft else y


def _target(op: str, x: Tensor, t: Tensor) -> Tensor:
    check_tensors(op, x, t)
    if x.shape != t.shape:
        raise ValueError(f"{op}: input {x.shape} and target {t.shape} must have the same shape")
    checks.floats(op, (x._value.spec,))
    return t if t.dtype == float32 else _constant(t.as_type(float32))


def _against(op: str, function: str, x: Tensor, t: Tensor) -> Tensor:
    return call(Binary(function), x, _target(op, x, t))


def _total(x: Tensor, scale: float, term: str = "identity") -> Tensor:
    return call(Sum(tuple(range(x.ndim())), scale, term), x).reshape(1)


def _mean(x: Tensor, term: str = "identity") -> Tensor:
    return _total(x, 1 / max(x.size(), 1), term)


def _per_sample(x: Tensor, sign: int) -> Tensor:
    return _total(x, sign / max(x.shape[0] if x.shape else 1, 1))


def mse_loss(x: Tensor, t: Tensor) -> Tensor:
    """The mean of (x - t)^2 over all elements."""
    return _as_one_loss(_mean(_against("mse_loss", "sub", x, t), "square"), x, t)


def l1_loss(x: Tensor, t: Tensor) -> Tensor:
    """The mean of |x - t| over all elements."""
    return _as_one_loss(_mean(_against("l1_loss", "sub", x, t), "abs"), x, t)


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


def bce_with_logits(x: Tensor, t: Tensor) -> Tensor:
    """The mean over all elements of the binary cross-entropy between sigmoid(x) and t."""
    return _as_one_loss(_mean(_against("bce_with_logits", "bce", x, t)), x, t)


def cross_entropy(x: Tensor, t: Tensor) -> Tensor:
    """-sum(t * log(x)) / N, for probabilities `x`. Where `t` is 0, `x` may be too."""
    t = _target("cross_entropy", x, t)
    return _as_one_loss(
        _per_sample(t * log(x + (_constant(t) == 0) * (_constant(x) <= 0)), -1), x, t
    )


def binary_cross_entropy(x: Tensor, t: Tensor) -> Tensor:
    """-sum(t * log(x + 1e-4) + (1 - t) * log(1 - x + 1e-4)) / N, for probabilities `x`."""
    check_tensors("binary_cross_entropy", x, t)
    t = _target(
        "binary_cross_entropy", x, t.reshape(x.shape) if checks.alike(x.shape, t.shape) else t
    )
    return _as_one_loss(_per_sample(t * log(x + 1e-4) + (1 - t) * log(1 - x + 1e-4), -1), x, t)


def ranking_loss(pos: Tensor, neg: Tensor, M: float = 0.2) -> Tensor:
    """sum(max(0, M - pos + neg)) / N. Both scores get gradients."""
    check_tensors("ranking_loss", pos, neg)
    if pos.shape != neg.shape:
        raise ValueError(f"ranking_loss: pos {pos.shape} and neg {neg.shape} must have one shape")
    excess = clip(neg - pos + checks.real("ranking_loss", "M", M), 0)
    return as_one_op(_per_sample(excess, 1), pos, neg)
