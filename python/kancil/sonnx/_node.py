"""What an imported op is given. A value is a Tensor, or an ndarray if the host knows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil import autograd
from kancil._engine import checks
from kancil.device import Device
from kancil.sonnx._dtypes import DType
from kancil.tensor import Tensor, float32

Array: TypeAlias = NDArray[Any]
Operand: TypeAlias = Tensor | Array


class Pieces(tuple[Operand, ...]):
    """An ONNX sequence."""


def as_tensor(value: Tensor | ArrayLike, device: Device) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return Tensor(device=device, data=value, requires_grad=False)


@dataclass(frozen=True)
class Call:
    """One run of one node."""

    op: str
    opset: int
    attributes: dict[str, Any]
    inputs: Sequence[Operand | Pieces | None]
    input_dtypes: Sequence[DType | None]
    dtype: DType | None  # of the first output, if the file tells
    wanted: Sequence[bool]  # for each output
    device: Device
    literal: bool  # whether the file, and not a model's mode, says what trains
    uploads: dict[int, Tensor | None]  # by id, so that the readers of a stored array share one
    memo: dict[str, Any]  # what the node keeps from run to run

    def given(self, i: int) -> Operand | None:
        value = self.inputs[i] if i < len(self.inputs) else None
        if isinstance(value, Pieces):
            raise TypeError(f"input {i} is a sequence")
        return value

    def pieces(self) -> Pieces:
        if not isinstance(self.inputs[0], Pieces):
            raise TypeError("input 0 is not a sequence")
        return self.inputs[0]

    def operand(self, i: int) -> Operand:
        value = self.given(i)
        if value is None:
            raise ValueError(f"input {i} is missing")
        return value

    def tensor(self, i: int = 0) -> Tensor:
        return self.constant(self.operand(i))

    def optional(self, i: int) -> Tensor | None:
        return None if self.given(i) is None else self.tensor(i)

    def tensors(self) -> list[Tensor]:
        return [self.tensor(i) for i in range(len(self.inputs))]

    def constant(self, value: Tensor | ArrayLike) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, np.ndarray) and value.size and 0 in value.strides:
            # An array that the host spread over the batch must not tie an export to that size.
            once = value[tuple(slice(None if stride else 1) for stride in value.strides)]
            t = autograd.expand(as_tensor(once, self.device), value.shape)
            t.requires_grad = False
        else:
            t = self.uploads.get(id(value)) or as_tensor(value, self.device)
            if id(value) in self.uploads:
                self.uploads[id(value)] = t
        t._is_literal = True
        return t

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def setting(self, i: int, name: str, default: Any = None) -> Any:
        """As Python numbers: input `i`, which older opsets have as the attribute `name`."""
        value = self.given(i)
        return self.get(name, default) if value is None else np.asarray(value).tolist()

    def scalar(self, i: int, name: str, default: Any = None) -> Any:
        return np.asarray(self.setting(i, name, default)).item()

    def axis(self, default: int | None = None) -> int:
        return checks.axis(self.op, self.get("axis", default), self.operand(0).shape)

    def wants(self, i: int) -> bool:
        return i < len(self.wanted) and self.wanted[i]

    @staticmethod
    def results(result: Result) -> Sequence[Any]:
        """One for each output."""
        return [result] if isinstance(result, Tensor | np.ndarray | Pieces) else result


Result: TypeAlias = Operand | Sequence[Operand | Pieces | None]
Function: TypeAlias = Callable[[Call], Result]


def floating(x: Tensor) -> Tensor:
    return x if x.dtype == float32 else x.as_type(float32)


def like(y: Tensor, x: Tensor) -> Tensor:
    """`y` with the dtype of `x`."""
    return y if y.dtype == x.dtype else y.as_type(x.dtype)
