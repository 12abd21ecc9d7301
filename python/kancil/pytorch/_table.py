"""The translations of ATen's ops, by name, and what they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from kancil._engine.ir import Shape, Spec, float32, int32
from kancil._ops.create import filled
from kancil.device import Device
from kancil.pytorch._nodes import Unsupported
from kancil.tensor import Tensor
from kancil.tensor._rearrange import expanded

F = TypeVar("F", bound=Callable[..., Any])

TABLE: dict[str, Callable[..., Any]] = {}
# A bool is a float32 0 or 1. The device, not the dtype, says what is stored in bfloat16.
DTYPES = dict.fromkeys((torch.float32, torch.bfloat16, torch.bool), float32) | dict.fromkeys(
    (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8), int32
)
NARROW = {torch.int16, torch.int8, torch.uint8}  # whose arithmetic would have to wrap


class Site(NamedTuple):
    """One call of an op: its first result, and the dtype of each argument that is a tensor."""

    op: Any
    name: str
    shape: Shape
    dtype: Any
    given: dict[str, Any]
    device: Device
    autocast: bool

    def cast(self, x: Any) -> Any:
        """A tensor in the result's dtype. Anything else is left as it is."""
        if not isinstance(x, Tensor) or x.dtype == DTYPES[self.dtype]:
            return x
        return x.as_type(DTYPES[self.dtype])

    def full(self, value: Any, shape: Shape | None = None) -> Tensor:
        if isinstance(value, Tensor):
            value = value != 0 if self.dtype == torch.bool else self.cast(value)
            return expanded(value, self.shape if shape is None else shape)
        need_room(self.dtype, value)
        value = bool(value) if self.dtype == torch.bool else value
        value = float(value) if DTYPES[self.dtype] == float32 else int(value)
        spec = Spec(self.shape if shape is None else shape, DTYPES[self.dtype])
        return Tensor._constant(filled(spec, value, self.device))


def translates(names: str) -> Callable[[F], F]:
    """The function takes a Site, the op's first argument, and the others by their names.

    An op stays in PyTorch if it has an argument that the function does not name.
    """

    def register(function: F) -> F:
        TABLE.update(dict.fromkeys(names.split(), function))
        return function

    return register


def need(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def need_room(dtype: Any, number: float) -> None:
    """PyTorch wraps a number that an integer dtype cannot hold, or raises."""
    if DTYPES.get(dtype) == int32:
        need(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max, f"{number} as {dtype}")


def times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def axes_of(x: Tensor, dim: Any) -> Shape:
    """None or an empty list means all."""
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim())
    return tuple(sorted(axis % x.ndim() for axis in given)) if x.ndim() else ()
