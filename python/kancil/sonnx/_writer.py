"""ONNX nodes as plain data, and making one model of those written for several batch sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, TensorProto, helper, numpy_helper

from kancil._engine.dispatch import download
from kancil._engine.ir import Spec, Value, int32
from kancil.sonnx._node import Array

OPSET, IR_VERSION, BATCH = 20, 9, "batch"


class Written(NamedTuple):
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Extents(NamedTuple):
    """An int64 vector that may follow the batch size."""

    values: tuple[int, ...]
    inferable: bool  # whether -1 may stand for one of them


def onnx_dtype(dtype: int) -> int:
    return TensorProto.INT32 if dtype == int32 else TensorProto.FLOAT


class Writer:
    """A graph for one batch size. `model` has the nodes for a larger one, to settle ties."""

    def __init__(self, model: Sequence[Written] = ()) -> None:
        self.model = model
        self.nodes: list[Written] = []
        self.constants: dict[str, Value | Array | Extents] = {}
        self.inputs: dict[str, Spec] = {}
        self.outputs: dict[str, Spec] = {}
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

    def rename(self, names: dict[str, str]) -> None:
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


class DependsOnBatch(ValueError):
    def __init__(self, how: str) -> None:
        super().__init__(
            f"export: the batch size cannot be left free, because {how}. "
            "Change forward, or give dynamic_batch=False to fix the size"
        )


def _line(samples: dict[int, Sequence[int]]) -> tuple[Array, Array] | None:
    """The slopes and offsets that give every sample from its batch size, if there are any."""
    (m, first), (n, last) = min(samples.items()), max(samples.items())
    if len({len(values) for values in samples.values()}) > 1:
        return None
    slope = (np.array(last, np.int64) - np.array(first, np.int64)) // max(n - m, 1)
    offset = np.array(first, np.int64) - m * slope
    fits = all(np.array_equal(slope * size + offset, values) for size, values in samples.items())
    return (slope, offset) if fits else None


def _array(constant: Value | Array | Extents) -> Array:
    return download(constant) if isinstance(constant, Value) else np.asarray(constant)


def _compare_nodes(writers: dict[int, Writer]) -> None:
    (size, main), *others = writers.items()
    for other_size, other in others:
        if other.nodes != main.nodes or list(other.constants) != list(main.constants):
            pairs = zip(main.nodes, other.nodes, strict=False)
            at = next((a.op_type for a, b in pairs if a != b), "the end")
            raise DependsOnBatch(
                f"forward runs different ops for batches of {size} and {other_size}, from {at} on"
            )


def _constants(writers: dict[int, Writer]) -> tuple[dict[str, Array], list[Written]]:
    """The initializers, and the nodes that compute those extents that follow the batch."""
    main = next(iter(writers.values()))
    prelude: list[Written] = []
    arrays: dict[str, Array] = {}
    for name, constant in main.constants.items():
        versions: dict[int, Any] = {size: w.constants[name] for size, w in writers.items()}
        if not isinstance(constant, Extents):
            arrays[name] = array = _array(constant)
            others = (_array(v) for v in versions.values() if v is not constant)
            if not all(np.array_equal(array, v, equal_nan=True) for v in others):
                raise DependsOnBatch(f"a constant that {_reader(main, name)} reads depends on it")
            continue
        line = _line({size: extents.values for size, extents in versions.items()})
        if line is None:
            raise DependsOnBatch(f"an extent for {_reader(main, name)} is not linear in it")
        slope, offset = line
        if np.count_nonzero(slope) <= constant.inferable:
            arrays[name] = np.where(slope, -1, offset)
            continue
        if not prelude:
            first = (next(iter(main.inputs)),)
            prelude.append(Written("Shape", first, (main.name(BATCH),), {"end": 1}))
        a, b, product = (main.name(f"{name}_{part}") for part in ("slope", "offset", "product"))
        arrays[a], arrays[b] = slope, offset
        prelude.append(Written("Mul", (prelude[0].outputs[0], a), (product,), {}))
        prelude.append(Written("Add", (product, b), (name,), {}))
    return arrays, prelude


def _reader(writer: Writer, name: str) -> str:
    return next(node.op_type for node in writer.nodes if name in node.inputs)


def _port(name: str, specs: dict[int, Spec]) -> onnx.ValueInfoProto:
    main = next(iter(specs.values()))
    shape: list[int | str | None] = []
    for axis, extent in enumerate(main.shape):
        extents = {size: spec.shape[axis] for size, spec in specs.items()}
        follows = BATCH if list(extents) == list(extents.values()) else None
        shape.append(extent if len(set(extents.values())) == 1 else follows)
    return helper.make_tensor_value_info(name, onnx_dtype(main.dtype), shape)


def merge(writers: dict[int, Writer], name: str) -> ModelProto:
    """The model that is each writer's graph at that writer's batch size."""
    _compare_nodes(writers)
    main = next(iter(writers.values()))
    arrays, prelude = _constants(writers)
    if (size := sum(array.nbytes for array in arrays.values())) > 2000 << 20:
        raise ValueError(f"export: {size >> 20} MiB of weights pass the limit of 2000 MiB")
    graph = helper.make_graph(
        [
            helper.make_node(op, inputs, outputs, outputs[0], **attributes)
            for op, inputs, outputs, attributes in (*prelude, *main.nodes)
        ],
        name,
        [_port(x, {size: w.inputs[x] for size, w in writers.items()}) for x in main.inputs],
        [_port(y, {size: w.outputs[y] for size, w in writers.items()}) for y in main.outputs],
        [numpy_helper.from_array(array, key) for key, array in arrays.items()],
    )
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="kancil",
    )
    onnx.checker.check_model(model)
    return model
