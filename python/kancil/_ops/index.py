"""Reading and writing along an axis at the places that a tensor names, and finding extremes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import run, upload
from kancil._engine.ir import Backward, Gradients, Kept, Op, Shape, Spec, Specs, Value, int32
from kancil._ops.create import filled
from kancil._ops.pointwise import MASK, Binary, Expand
from kancil._ops.shape import with_extent


@dataclass(frozen=True)
class Gather(Op):
    """Takes (x, indices) to NumPy's `take`, or with `elements`, to ONNX's GatherElements.

    Indices are whole numbers of either dtype, and count from the end if negative.
    """

    kernel = "gather"
    axis: int
    elements: bool = False

    def _named_shape(self, x: Shape, indices: Shape) -> Shape:
        if not self.elements:
            return (*x[: self.axis], *indices, *x[self.axis + 1 :])
        if len(x) != len(indices) or any(indices[i] > n for i, n in enumerate(x) if i != self.axis):
            raise ValueError(
                f"{self.kernel}_elements: indices {indices} must have as many axes as the input "
                f"{x}, and be no longer except along axis {self.axis}"
            )
        return indices

    def infer(self, xs: Specs) -> Specs:
        return (Spec(self._named_shape(xs[0].shape, xs[1].shape), xs[0].dtype),)

    def keeps(self) -> Kept:
        return (1,), ()

    def gradient(self, c: Backward) -> Gradients:
        zeros = filled(c.x[0].spec, 0, c.dy.device)
        return [run(Scatter(self.axis, self.elements, adds=True), zeros, c.x[1], c.dy)]


@dataclass(frozen=True)
class Scatter(Gather):
    """Takes (x, indices, updates) to x with the updates where Gather would read them.

    They are added if `adds`. Otherwise, which needs `elements`, the last for each place is kept.
    """

    kernel = "scatter"
    adds: bool = False

    def infer(self, xs: Specs) -> Specs:
        x, indices, updates = xs
        if updates.dtype != x.dtype:
            raise TypeError("scatter_elements: the input and updates mix float32 and int32")
        if updates.shape != self._named_shape(x.shape, indices.shape):
            raise ValueError(
                f"scatter_elements: updates {updates.shape} must have the shape of the indices, "
                f"{indices.shape}"
            )
        return (x,)

    def gradient(self, c: Backward) -> Gradients:
        _, indices, updates = c.x
        dx, dupdates = c.dy, run(Gather(self.axis, self.elements), c.dy, indices)
        if not self.adds:
            dx = run(self, dx, indices, filled(updates.spec, 0, dx.device))
            dupdates = run(MASK, dupdates, self._survivors(dx.shape, indices))
        return [dx, None, dupdates]

    def _survivors(self, shape: Shape, indices: Value) -> Value:
        """1 for each update that no later one replaces: it reads back its own serial number."""
        count, device = indices.shape[self.axis], indices.device
        trailing = [1] * (len(shape) - self.axis - 1)
        serials = upload(np.arange(count, dtype=np.int32).reshape(count, *trailing), device)
        serials = run(Expand(indices.shape), serials, serials)
        written = run(self, filled(Spec(shape, int32), 0, device), indices, serials)
        return run(Binary("equal"), run(Gather(self.axis, True), written, indices), serials)


@dataclass(frozen=True)
class ArgExtreme(Op):
    """The index of the first NaN, or else the first extreme, along `axis`, which stays as 1."""

    kernel = "arg_extreme"
    axis: int
    largest: bool

    def infer(self, xs: Specs) -> Specs:
        shape, name = xs[0].shape, "argmax" if self.largest else "argmin"
        checks.integer(name, f"the length of axis {self.axis} of {shape}", shape[self.axis])
        return (Spec((*shape[: self.axis], 1, *shape[self.axis + 1 :]), int32),)


@dataclass(frozen=True)
class Ranking(Op):
    """The indices of the first `count` elements along `axis`, in order. NaN is the largest."""

    kernel = "ranking"

    axis: int
    count: int
    descending: bool

    def infer(self, xs: Specs) -> Specs:
        checks.integer("sort", f"the length of axis {self.axis}", xs[0].shape[self.axis], 0)
        return (with_extent(Spec(xs[0].shape, int32), self.axis, self.count),)


@dataclass(frozen=True)
class Labels(Op):
    """Checks class indices of either dtype, and gives them as int32, with -1 for ignored ones."""

    kernel = "labels"

    loss: str
    classes: int
    ignore_index: tuple[int, ...]

    def infer(self, xs: Specs) -> Specs:
        return (Spec(xs[0].shape, int32),)
