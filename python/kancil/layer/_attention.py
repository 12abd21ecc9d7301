"""Attention with its projections."""

from __future__ import annotations

from typing import Any

from kancil import autograd
from kancil._engine import checks
from kancil._engine.hints import with_hints
from kancil.autograd._index import TensorLike
from kancil.layer._base import Layer, check_rank
from kancil.layer._dense import Linear
from kancil.tensor import Tensor


class MultiHeadAttention(Layer):
    """`autograd.attention` between the Linear layers `query`, `key`, `value` and `out`.

    It is called with (N, tokens, width), and for cross-attention with keys too, and values if they
    differ. `mask` broadcasts to (N, heads, queries, keys).
    """

    @with_hints
    def __init__(
        self, heads: int, *, dropout: float = 0, bias: bool = True, causal: bool = False
    ) -> None:
        op = "MultiHeadAttention"
        self.heads = checks.integer(op, "heads", heads)
        self.dropout = checks.real(op, "dropout", dropout, 0, 1)
        self.bias, self.causal = checks.flag(op, "bias", bias), checks.flag(op, "causal", causal)

    def initialize(self, x: Tensor, *others: Any, **options: Any) -> None:
        check_rank(self, x, 3)
        if (width := x.shape[2]) % self.heads:
            raise ValueError(
                f"MultiHeadAttention: heads={self.heads} must divide the width of input {x.shape}"
            )
        self.query, self.key, self.value, self.out = (Linear(width, bias=self.bias) for _ in "qkvo")

    def _by_heads(self, project: Linear, x: Tensor) -> Any:
        check_rank(self, x, 3)
        y = project(x)
        return y.reshape(*y.shape[:2], self.heads, y.shape[2] // self.heads).swapaxes(1, 2)

    def forward(
        self,
        x: Tensor,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        *,
        mask: TensorLike | None = None,
        causal: bool | None = None,
    ) -> Any:
        keys = x if keys is None else keys
        y = autograd.attention(
            self._by_heads(self.query, x),
            self._by_heads(self.key, keys),
            self._by_heads(self.value, keys if values is None else values),
            mask=mask,
            causal=self.causal if causal is None else causal,
            dropout=self.dropout,
        )
        return self.out(y.swapaxes(1, 2).flatten(2))
