"""Ops that rearrange elements without changing them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kancil._engine.dispatch import apply, run
from kancil._engine.ir import Backward, Gradients, Op, Shape, Spec, Specs, Value
from kancil._engine.mode import current
from kancil._ops.create import filled


@dataclass(frozen=True)
class Reshape(Op):
    """Shares memory with its input where the layout allows; a later write makes its own copy."""

    kernel = "reshape"
    shape: Shape

    def infer(self, xs: Specs) -> Specs:
        if math.prod(self.shape) != xs[0].size:
            raise ValueError(
                f"reshape: {xs[0].shape} has {xs[0].size} elements and cannot become {self.shape}"
            )
        return (Spec(self.shape, xs[0].dtype),)

    def gradient(self, c: Backward) -> Gradients:
        return [reshape(c.dy, c.x[0].shape)]


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else run(Reshape(shape), x)


def alias(x: Value, shape: Shape | None = None) -> Value:
    """The same numbers as a Value of their own, fit for another slot."""
    if shape in (None, x.shape) and not current.scope.records:
        return Value(x.spec, x.device, x.memory().share())
    return run(Reshape(x.shape if shape is None else shape), x)


def inverse(order: Shape) -> Shape:
    """The permutation that undoes it."""
    return tuple(map(order.index, range(len(order))))


@dataclass(frozen=True)
class Transpose(Op):
    kernel = "transpose"
    order: Shape

    def infer(self, xs: Specs) -> Specs:
        return (Spec(tuple(xs[0].shape[i] for i in self.order), xs[0].dtype),)

    def gradient(self, c: Backward) -> Gradients:
        return [run(Transpose(inverse(self.order)), c.dy)]


def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True)
class Strided(Op):
    """Picks distinct elements: index i of the result is offset + sum(i * strides) of the input."""

    kernel = "strided_gather"
    shape: Shape
    strides: Shape
    offset: int = 0

    def infer(self, xs: Specs) -> Specs:
        return (Spec(self.shape, xs[0].dtype),)

    def gradient(self, c: Backward) -> Gradients:
        return [run(StridedBackward(c.x[0].shape, self.strides, self.offset), c.dy)]


@dataclass(frozen=True)
class StridedBackward(Strided):
    kernel = "strided_scatter"

    def gradient(self, c: Backward) -> Gradients:
        return [run(Strided(c.x[0].shape, self.strides, self.offset), c.dy)]


@dataclass(frozen=True)
class Pad(Op):
    """Extends each axis. Its `backward` form is its transpose."""

    kernel = "pad"

    shape: Shape  # of the result
    before: Shape
    mode: str  # "constant", "edge", "reflect" or "wrap"
    backward: bool = False
    value: float = 0

    def infer(self, xs: Specs) -> Specs:
        return (Spec(self.shape, xs[0].dtype),)

    def gradient(self, c: Backward) -> Gradients:
        return [run(Pad(c.x[0].shape, self.before, self.mode, not self.backward), c.dy)]


def with_extent(spec: Spec, axis: int, extent: int) -> Spec:
    return Spec((*spec.shape[:axis], extent, *spec.shape[axis + 1 :]), spec.dtype)


@dataclass(frozen=True)
class Concat(Op):
    kernel = "concat"
    axis: int

    def infer(self, xs: Specs) -> Specs:
        if len({x.dtype for x in xs}) > 1:
            raise TypeError("cat: the tensors mix the dtypes float32 and int32")
        if len({(len(x.shape), with_extent(x, self.axis, 0)) for x in xs}) > 1:
            shapes = ", ".join(str(x.shape) for x in xs)
            raise ValueError(f"cat: shapes {shapes} may differ only along axis {self.axis}")
        return (with_extent(xs[0], self.axis, sum(x.shape[self.axis] for x in xs)),)

    def gradient(self, c: Backward) -> Gradients:
        return apply(Split(self.axis, tuple(x.shape[self.axis] for x in c.x)), c.dy)


@dataclass(frozen=True)
class Split(Op):
    kernel = "split"
    axis: int
    parts: Shape

    def infer(self, xs: Specs) -> Specs:
        if sum(self.parts) != xs[0].shape[self.axis]:
            raise ValueError(
                f"split: parts {self.parts} do not add up to axis {self.axis} of {xs[0].shape}"
            )
        return tuple(with_extent(xs[0], self.axis, part) for part in self.parts)

    def gradient(self, c: Backward) -> Gradients:
        dys = [dy or filled(y.spec, 0, y.device) for dy, y in zip(c.dys, c.y, strict=True)]
        return [run(Concat(self.axis), *dys)]
