"""Sequential, and the layers that wrap one function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from kancil import autograd
from kancil._engine import checks
from kancil.layer._arguments import with_hints
from kancil.layer._base import Layer
from kancil.tensor import Tensor


class Sequential(Layer):
    """Calls its layers in turn. They are named `0`, `1` and so on, and can be indexed."""

    def __init__(self, *layers: Layer) -> None:
        self.register_layers({str(i): layer for i, layer in enumerate(layers)})
        self._length = len(layers)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(i)) for i in range(self._length))

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class ReLU(Layer):
    """`autograd.relu`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.relu(x)


class Sigmoid(Layer):
    """`autograd.sigmoid`."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.sigmoid(x)


class SoftMax(Layer):
    """`autograd.softmax`, over axis 1 and all later axes."""

    def forward(self, x: Tensor) -> Tensor:
        return autograd.softmax(x)


class Flatten(Layer):
    """`autograd.flatten`."""

    @with_hints
    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.flatten(x, self.axis)


class Dropout(Layer):
    """In training, zeroes each element with probability `ratio`, and scales the rest up."""

    @with_hints
    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = checks.real("Dropout", "ratio", ratio, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.dropout(x, ratio=self.ratio)


class Add(Layer):
    """`autograd.add`: it is called with two tensors."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return autograd.add(a, b)


class Cat(Layer):
    """`autograd.cat`: it is called with a list."""

    @with_hints
    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, xs: Sequence[Tensor]) -> Tensor:
        return autograd.cat(xs, self.axis)


class Reshape(Layer):
    """`autograd.reshape`: it is called with a tensor and a shape."""

    def forward(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return autograd.reshape(x, shape)


class SoftMaxCrossEntropy(Layer):
    """`autograd.softmax_cross_entropy`, with the keywords given here."""

    @with_hints
    def __init__(
        self, *, weight: Any = None, ignore_index: int | None = None, label_smoothing: float = 0
    ) -> None:
        self.weight, self.ignore_index, self.label_smoothing = weight, ignore_index, label_smoothing

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.softmax_cross_entropy(
            x,
            t,
            weight=self.weight,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
        )


class CrossEntropy(Layer):
    """`autograd.cross_entropy`, which takes probabilities."""

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.cross_entropy(x, t)


class BinaryCrossEntropy(Layer):
    """`autograd.binary_cross_entropy`, which takes probabilities."""

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.binary_cross_entropy(x, t)


class MeanSquareError(Layer):
    """`autograd.mse_loss`."""

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return autograd.mse_loss(x, t)
