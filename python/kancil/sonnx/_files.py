"""Reading a model, and refusing one that cannot be run before anything is."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, inliner, numpy_helper

from kancil.sonnx._node import Array
from kancil.sonnx._table import OPS

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_DOMAINS = ("", "ai.onnx")
_NUMBERS = ["BOOL", "FLOAT16", "FLOAT", "DOUBLE"]
_NUMBERS += [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_DTYPES = frozenset(map(TensorProto.DataType.Value, _NUMBERS))

Source = ModelProto | str | os.PathLike[str]


def load(f: Any, *args: Any, **kwargs: Any) -> ModelProto:
    """`onnx.load`, whose errors name the file. External data must lie in the model's folder."""
    try:
        model = onnx.load(f, *args, **kwargs)
    except DecodeError:
        raise ValueError(f"{f} is not an ONNX model, or is cut short") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"{f} cannot be read with its external data: {error}") from None
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError(f"{f} is not an ONNX model, or is cut short: it lacks a graph or opset")
    return model


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and the branches within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def read_tensor(proto: TensorProto) -> Array:
    where = f"ONNX tensor {proto.name!r}"
    if proto.data_location == TensorProto.EXTERNAL:
        raise ValueError(f"{where} is in external data that is not loaded: give the model's path")
    _check_dtype(where, proto.data_type)
    try:
        if min(proto.dims, default=0) < 0:
            raise ValueError("an extent is negative")
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise ValueError(f"{where} lacks the data for shape {tuple(proto.dims)}: {error}") from None


def _check_dtype(where: str, dtype: int) -> None:
    if dtype not in _DTYPES:
        name = {code: name for name, code in TensorProto.DataType.items()}.get(dtype, dtype)
        raise NotImplementedError(f"{where} has dtype {name}, not one of {', '.join(_NUMBERS)}")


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
            _check_dtype(f"the model's {value.name!r}", dtype)
    if not model.graph.output:
        raise ValueError("the ONNX model has no outputs")
    _check_graph(model.graph, opset, {""})
    return model, opset


def _check_graph(graph: GraphProto, opset: int, outer: set[str]) -> None:
    """Unlike `onnx.checker.check_model`, it copies no weights, and needs no declared shapes."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    known = outer | {v.name for v in graph.input} | {t.name for t in graph.initializer}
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
                onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise ValueError(f"{where} is not valid at opset {opset}: {error}") from None
        known.update(node.output)
    if missing := [value.name for value in graph.output if value.name not in known]:
        raise ValueError(f"nothing in the ONNX model defines its outputs {missing}")
