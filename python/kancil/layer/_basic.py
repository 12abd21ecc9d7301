"""Sequential, and the layers that join and reshape tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kancil import autograd
from kancil._engine.hints import with_hints
from kancil.layer._base import Layer
from kancil.tensor import Tensor


class Sequential(Layer):
    """Calls its layers or functions in turn. They are named `0`, `1` and so on, and indexed."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for i, layer in enumerate(layers):
            if isinstance(layer, type):
                raise TypeError(
                    f"Sequential: needs a layer, not its class: write {layer.__name__}()"
                )
            if not callable(layer):
                raise TypeError(
                    f"Sequential: needs Layers or functions, not {type(layer).__name__}"
                )
            setattr(self, str(i), layer)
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


class Identity(Layer):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Layer):
    """`autograd.flatten`."""

    @with_hints
    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.flatten(x, self.axis)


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
