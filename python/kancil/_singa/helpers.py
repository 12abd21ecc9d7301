"""SINGA's helpers in `autograd`, for those who write Operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from kancil._engine.tape import Node
from kancil._ops.pointwise import broadcast_shapes
from kancil.autograd._elementwise import across
from kancil.tensor import Tensor, to_numpy
from kancil.tensor._reduce import summed


def infer_dependency(op: Node) -> tuple[Counter[Node], Counter[int]]:
    """How often the ops behind `op` use each creator, and each tensor, which is given by its id."""
    creators: Counter[Node] = Counter()
    tensors: Counter[int] = Counter()
    waiting = [op]
    while waiting:
        for creator, key, _, _ in getattr(waiting.pop(), "src", ()):
            if creator not in creators:
                waiting.append(creator)
            creators[creator] += 1
            tensors[key] += 1
    return creators, tensors


def ctensor2numpy(x: Tensor) -> NDArray[Any]:
    """The same as `tensor.to_numpy`."""
    return to_numpy(x)


def axis_helper(y_shape: Sequence[int], x_shape: Sequence[int]) -> tuple[int, ...]:
    """The axes of `y_shape` along which `x_shape` is broadcast."""
    y, x = tuple(y_shape), tuple(x_shape)
    if broadcast_shapes("axis_helper", y, x) != y:
        raise ValueError(f"axis_helper: shape {x} does not broadcast to {y}")
    return tuple(i for i, n in enumerate((None,) * (len(y) - len(x)) + x) if n != y[i])


def back_broadcast(y_shape: Sequence[int], x_shape: Sequence[int], x: Tensor) -> Tensor:
    """Sums a gradient `x` of `y_shape` to `x_shape`."""
    return summed("back_broadcast", x, axis_helper(y_shape, x_shape), True).reshape(x_shape)


def add_all(*xs: Tensor) -> Tensor:
    """The same as `sum`."""
    return across("add_all", "add", xs)
