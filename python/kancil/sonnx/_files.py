"""Reading a model, and refusing one that cannot be run before anything is."""

from __future__ import annotations

import functools
import os
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, inliner, numpy_helper

from kancil.sonnx._dtypes import from_code
from kancil.sonnx._external import fill_in
from kancil.sonnx._node import Array
from kancil.sonnx._quantized import in_pairs
from kancil.sonnx._table import OPS

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_DOMAINS = ("", "ai.onnx")

Source = ModelProto | str | os.PathLike[str]


def load(f: Any, format: Any = None, load_external_data: bool = True) -> ModelProto:
    """`onnx.load`, whose errors name the file. External data must lie in the model's folder."""
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    try:
        model = onnx.load(f, format, load_external_data=False)
        if load_external_data and isinstance(path, str | os.PathLike):
            fill_in(_tensors(model), Path(path))
    except DecodeError:
        raise ValueError(f"{f} is not an ONNX model, or is cut short") from None
    except ValueError as error:
        raise ValueError(f"{f} cannot be read with its external data: {error}") from None
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError(f"{f} is not an ONNX model, or is cut short: it lacks a graph or opset")
    return model


def graphs(graph: Any) -> Iterator[Any]:
    """The graph or function, and the branches within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in (g for root in (model.graph, *model.functions) for g in graphs(root)):
        yield from getattr(graph, "initializer", ())
        yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))


def read_tensor(proto: TensorProto) -> Array:
    where = f"ONNX tensor {proto.name!r}"
    if proto.data_location == TensorProto.EXTERNAL:
        raise ValueError(f"{where} is in external data that is not loaded: give the model's path")
    from_code(where, proto.data_type)
    try:
        if min(proto.dims, default=0) < 0:
            raise ValueError("an extent is negative")
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise ValueError(f"{where} lacks the data for shape {tuple(proto.dims)}: {error}") from None


def _refusal(node: NodeProto, opset: int) -> str | None:
    name = node.op_type
    if node.domain not in _DOMAINS:
        return f"{node.domain}.{name}"
    if name not in OPS:
        return name
    if opset < OLDEST_OPSET and onnx.defs.has(name, OLDEST_OPSET):
        changed = onnx.defs.get_schema(name, OLDEST_OPSET).since_version
        if opset < changed:
            return f"{name} before opset {changed}"
    return None


def checked(source: Source) -> tuple[ModelProto, int]:
    """The model with its local functions inlined, and its opset."""
    if not isinstance(source, ModelProto | str | os.PathLike):
        raise TypeError(f"sonnx: needs an ONNX ModelProto or a path, not {type(source).__name__}")
    model = source if isinstance(source, ModelProto) else load(source)
    opset = next((o.version for o in model.opset_import if o.domain in _DOMAINS), 0)
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opset > newest or model.ir_version > onnx.IR_VERSION:
        raise NotImplementedError(
            f"the model has opset {opset} and IR version {model.ir_version}, newer than {newest} "
            f"and {onnx.IR_VERSION}: export it with an older opset, or update Kancil and onnx"
        )
    if model.functions:
        model = inliner.inline_local_functions(model)
    model = in_pairs(model, opset)
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    for node in nodes:
        # protobuf gives bytes for a string that is not UTF-8.
        texts = [node.name, node.op_type, node.domain, *node.input, *node.output]
        if odd := [t for t in (*texts, *(a.name for a in node.attribute)) if isinstance(t, bytes)]:
            raise ValueError(f"the ONNX model is damaged: the name {odd[0]!r} is not UTF-8")
    if refused := sorted(set(filter(None, (_refusal(node, opset) for node in nodes)))):
        raise NotImplementedError(f"the model has unsupported ONNX ops: {', '.join(refused)}")
    for value in (*model.graph.input, *model.graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise NotImplementedError(f"the model's {value.name!r} is not a dense tensor")
        if dtype := value.type.tensor_type.elem_type:
            from_code(f"the model's {value.name!r}", dtype)
    if not model.graph.output:
        raise ValueError("the ONNX model has no outputs")
    _check_graph(model.graph, opset, ChainMap({"": None}))
    return model, opset


@functools.cache
def _context(op: str, opset: int) -> Any:
    """Runtimes take an op that ONNX has withdrawn. It is checked as its nearest valid version."""
    opset = max(opset, 13) if op.endswith("uantizeLinear") else opset  # which brought their axis
    if onnx.defs.has(op, opset):
        versions = [v for v in range(1, onnx.defs.onnx_opset_version() + 1) if onnx.defs.has(op, v)]
        valid = [v for v in versions if not onnx.defs.get_schema(op, v).deprecated]
        opset = min(valid, key=lambda version: abs(version - opset), default=opset)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    return context


def _check_graph(graph: GraphProto, opset: int, outer: ChainMap[str, None]) -> None:
    """Unlike `onnx.checker.check_model`, it copies no weights, and needs no declared shapes."""
    own = dict.fromkeys([*(v.name for v in graph.input), *(t.name for t in graph.initializer)])
    known = outer.new_child(own)
    for node in graph.node:
        where = f"ONNX node {node.name or ', '.join(node.output)!r} ({node.op_type})"
        if missing := [name for name in node.input if name not in known]:
            raise ValueError(f"{where} reads {missing}, which nothing before it defines")
        if again := [name for name in node.output if name and name in known]:
            raise ValueError(f"{where} defines {again} a second time")
        branches = [a.g for a in node.attribute if a.HasField("g")]
        for branch in branches:
            _check_graph(branch, opset, known)
        try:
            # The checker would take a branch's use of outer values for a mistake.
            if not branches:
                onnx.checker.check_node(node, _context(node.op_type, opset))
        except onnx.checker.ValidationError as error:
            raise ValueError(f"{where} is not valid at opset {opset}: {error}") from None
        own.update(dict.fromkeys(node.output))
    if missing := [value.name for value in graph.output if value.name not in known]:
        raise ValueError(f"nothing in the ONNX model defines its outputs {missing}")
