"""ONNX nodes as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper

from kancil._engine.ir import Shape, Spec, Value, int32
from kancil.sonnx._node import Array


class Written(NamedTuple):
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Extents(NamedTuple):
    """An int64 vector that may follow the inputs' sizes."""

    values: tuple[int, ...]
    inferable: bool  # whether -1 may stand for one of them


def onnx_dtype(dtype: int) -> int:
    return TensorProto.INT32 if dtype == int32 else TensorProto.FLOAT


class Writer:
    """A graph for one size of inputs. `model` has the nodes for a larger one, to settle ties."""

    def __init__(self, model: Sequence[Written] = ()) -> None:
        self.model = model
        self.nodes: list[Written] = []
        self.constants: dict[str, Value | Array | Extents] = {}
        self.inputs: dict[str, Spec] = {}
        self.outputs: dict[str, Spec] = {}
        self.shapes: dict[str, Shape] = {}  # of the inputs, and of each op's results
        self._names: set[str] = set()

    def name(self, wish: str, *, numbered: bool = False) -> str:
        """A name that nothing else has."""
        name = f"{wish}_{len(self._names)}" if numbered else wish
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def several(self, op_type: str, count: int, *inputs: str, **attributes: Any) -> tuple[str, ...]:
        outputs = tuple(self.name(op_type.lower(), numbered=True) for _ in range(count))
        self.nodes.append(Written(op_type, inputs, outputs, attributes))
        return outputs

    def __call__(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.several(op_type, 1, *inputs, **attributes)[0]

    def maker(self, name: str) -> Written | None:
        return next((node for node in reversed(self.nodes) if name in node.outputs), None)

    def rename(self, names: dict[str, str]) -> None:
        self.shapes = {names.get(name, name): shape for name, shape in self.shapes.items()}
        for i, node in enumerate(self.nodes):
            inputs, outputs = (tuple(names.get(x, x) for x in side) for side in node[1:3])
            self.nodes[i] = node._replace(inputs=inputs, outputs=outputs)

    def store(self, value: Value | Array | Extents, name: str | None = None) -> str:
        name = self.name(name or "constant", numbered=not name)
        self.constants[name] = value
        return name

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def floats(self, values: ArrayLike) -> str:
        return self.store(np.asarray(values, np.float32))

    def ints(self, values: Sequence[int]) -> str:
        return self.store(Extents(tuple(values), False))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        empty = {"allowzero": 1} if 0 in shape else {}
        return self("Reshape", x, self.store(Extents(tuple(shape), not empty)), **empty)
