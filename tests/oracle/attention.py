"""Scaled dot-product attention, with all its scores in memory."""

import numpy as np

from .bound import Result, terms


def attention(q, k, v, mask=None, *, causal=False, scale=None, keep=None, factors=1.0):
    """`mask` is added, `keep` is 0 where a key is hidden, and `factors` are dropout's."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.swapaxes(-1, -2) * scale + (0 if mask is None else mask)
    if keep is not None:
        scores = np.where(keep != 0, scores, -np.inf)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:]) != 0, scores, -np.inf)
    peak = scores.max(-1, keepdims=True)
    e = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    p = e / np.maximum(e.sum(-1, keepdims=True), 1)  # a sum is at least 1, or else 0

    def pullback(dy):
        dp = dy @ v.swapaxes(-1, -2) * factors
        ds = (dp - (dp * p).sum(-1)) * p
        return [
            (ds @ k * scale).sum_to(q.shape),
            (ds.swapaxes(-1, -2) @ q * scale).sum_to(k.shape),
            (terms(p * factors).swapaxes(-1, -2) @ dy).sum_to(v.shape),
            None if mask is None else ds.sum_to(mask.shape),
        ]

    return Result(terms(p * factors) @ v, pullback)
