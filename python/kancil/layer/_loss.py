"""Losses as layers."""

from __future__ import annotations

from typing import Any

from kancil import autograd
from kancil._engine.hints import with_hints
from kancil.layer._base import Layer
from kancil.tensor import Tensor


class _Loss(Layer):
    reduction = "mean"

    @with_hints
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction


class SoftMaxCrossEntropy(_Loss):
    """`autograd.softmax_cross_entropy`, with the keywords given here."""

    @with_hints
    def __init__(
        self,
        *,
        weight: Any = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.ignore_index, self.label_smoothing = weight, ignore_index, label_smoothing

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.softmax_cross_entropy(
            x,
            t,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


class CrossEntropy(_Loss):
    """`autograd.cross_entropy`, which takes probabilities."""

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.cross_entropy(x, t, reduction=self.reduction)


class BinaryCrossEntropy(_Loss):
    """`autograd.binary_cross_entropy`, which takes probabilities."""

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.binary_cross_entropy(x, t, reduction=self.reduction)


class MeanSquareError(_Loss):
    """`autograd.mse_loss`."""

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.mse_loss(x, t, reduction=self.reduction)
