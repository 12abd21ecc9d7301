"""Activations and dropout as layers."""

from __future__ import annotations

from typing import ClassVar

from kancil import autograd
from kancil._engine import checks
from kancil._engine.hints import with_hints
from kancil._engine.mode import is_training
from kancil.autograd._elementwise import dropped, relu6
from kancil.layer._base import Layer, check_rank, parameter
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors


class ReLU(Layer):
    """`autograd.relu`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.relu(x)


class Sigmoid(Layer):
    """`autograd.sigmoid`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.sigmoid(x)


class Tanh(Layer):
    """`autograd.tanh`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.tanh(x)


class GELU(Layer):
    """`autograd.gelu`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.gelu(x)


class SiLU(Layer):
    """`autograd.swish`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.swish(x)


class Hardswish(Layer):
    """`autograd.hardswish`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.hardswish(x)


class Mish(Layer):
    """`autograd.mish`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.mish(x)


class ReLU6(Layer):
    """x limited to [0, 6]."""

    def forward(self, x: Tensor) -> Tensor:
        return relu6(x)


class SoftMax(Layer):
    """`autograd.softmax`, over axis 1 and all later axes."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.softmax(x)


class LeakyReLU(Layer):
    """`autograd.leakyrelu`."""

    @with_hints
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = checks.real("LeakyReLU", "negative_slope", negative_slope)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.leakyrelu(x, self.negative_slope)


class PReLU(Layer):
    """A leaky ReLU whose slope `W` is learned: one for all, or one for each entry of axis 1."""

    @with_hints
    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = checks.integer("PReLU", "num_parameters", num_parameters)
        self.init = checks.real("PReLU", "init", init)

    def initialize(self, x: Tensor) -> None:
        check_tensors("PReLU", x)
        self.W = parameter(x, (self.num_parameters,)).set_value(self.init)

    def forward(self, x: Tensor) -> Tensor:
        check_tensors("PReLU", x)
        if (count := self.W.size()) > 1 and x.shape[1:2] != (count,):
            raise ValueError(f"PReLU: {count} slopes need that many on axis 1, not shape {x.shape}")
        return autograd.prelu(x, self.W.reshape((count, *[1] * (x.ndim() - 2))[: x.ndim()]))


class Dropout(Layer):
    """In training, zeroes each element with probability `ratio`, and scales the rest up."""

    @with_hints
    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = checks.real(type(self).__name__, "ratio", ratio, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.dropout(x, ratio=self.ratio)


class _WholeDropout(Dropout):
    _drawn: ClassVar[int] = 2  # the leading axes along which it draws
    _ranks: ClassVar[tuple[int, ...]]

    def forward(self, x: Tensor) -> Tensor:
        check_rank(self, x, *self._ranks)
        if not (
            ratio := checks.real(type(self).__name__, "ratio", self.ratio, 0, 1) * is_training()
        ):
            return x
        return dropped(x, ratio, x.shape[: self._drawn] + (1,) * (x.ndim() - self._drawn))


class DropPath(_WholeDropout):
    """`Dropout` of whole samples, for a residual branch: stochastic depth."""

    _drawn, _ranks = 1, tuple(range(1, checks.MOST_AXES + 1))


class Dropout1d(_WholeDropout):
    """`Dropout` of whole channels of (N, C, L)."""

    _ranks = (3,)


class Dropout2d(_WholeDropout):
    """`Dropout` of whole channels of (N, C, H, W)."""

    _ranks = (4,)


class Dropout3d(_WholeDropout):
    """`Dropout` of whole channels of (N, C, D, H, W)."""

    _ranks = (5,)
