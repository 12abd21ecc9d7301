"""Scaled dot-product attention."""

from __future__ import annotations

import numpy as np

from kancil._engine import checks
from kancil._engine.ir import float32, int32
from kancil._engine.mode import is_training, saves_gradients
from kancil._ops.attention import Attention, RandomKey, scores_shape, worth_keeping
from kancil._ops.create import draw, scalar
from kancil.autograd._index import TensorLike
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, check_tensors
from kancil.tensor._convert import by_value
from kancil.tensor._indexing import constant

_LARGEST = float(np.finfo(np.float32).max)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: TensorLike | None = None,
    causal: bool = False,
    dropout: float = 0,
    scale: float | None = None,
) -> Tensor:
    """softmax(q kᵀ * scale + mask) v, for (N, heads, tokens, width), in linear memory.

    A float mask is added. An int32 or bool one keeps the keys where it is 1. With `causal`, query
    i sees the keys up to i. The scale is 1 / sqrt(width) by default.
    """
    check_tensors("attention", q, k, v)
    scores_shape(q.shape, k.shape, v.shape)
    causal = checks.flag("attention", "causal", causal)
    ratio = checks.real("attention", "dropout", dropout, 0, 1) * is_training()
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scale = checks.real("attention", "scale", scale, -_LARGEST, _LARGEST)
    if mask is not None and not isinstance(mask, Tensor):
        array = np.asarray(mask)
        if not array.ndim:
            raise TypeError(f"attention: mask must be a tensor or an array, not {mask!r}")
        array = by_value("attention", array, int32 if array.dtype == bool else None)
        mask = constant("attention", array, q)
    masks = [] if mask is None else [mask]
    op = Attention(
        "".join("+" if m.dtype == float32 else "?" for m in masks),
        causal,
        (1 - ratio, 1 / (1 - ratio) if ratio < 1 else 0) if ratio else (),
        keeps_weights=saves_gradients() and not causal and worth_keeping(k.shape, v.shape),
        checks_mask=any(not (m._is_parameter or m._follows_parameters()) for m in masks),
    )
    inputs = [q, k, v, Tensor._constant(scalar(scale, q.device)), *masks]
    if ratio:
        op.infer(tuple(x._value.spec for x in inputs))  # a refused call must not use up a draw
        inputs.append(Tensor._constant(draw(RandomKey(), q.device, per_sample=True)))
    return as_one_op(call(op, *inputs), q, k, v, *masks)
