"""Exporting a model: its forward is recorded, as for a replay, at several sizes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from kancil._checkpoint.atomic import replacing
from kancil._engine.ir import Shape, Spec, Value
from kancil._graph.record import Recording
from kancil._graph.sketch import sketching
from kancil._graph.structure import map_leaves, put_tensors, take_tensors
from kancil.layer import Layer
from kancil.sonnx._free_axes import FreeAxes
from kancil.sonnx._merge import NotFree, Sizes, merge
from kancil.sonnx._origins import BUFFER
from kancil.sonnx._write_attention import check_masks
from kancil.sonnx._write_ops import write
from kancil.sonnx._writer import Writer
from kancil.tensor import Tensor, from_numpy

_MOST_KEPT = 1 << 28  # bytes, of what is computed on the way to attention's masks


def _outputs(result: object) -> list[Tensor]:
    """A tensor that is returned twice is two outputs."""
    leaves: list[object] = []
    map_leaves(result, leaves.append)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | None):
            raise ValueError(
                f"export: forward returns a {type(leaf).__name__}, which the file would lack. "
                "Return Tensors, alone or in lists, tuples and dicts"
            )
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _record(net: Layer, call: Any, tensors: list[Tensor], shapes: Sequence[Shape]) -> Recording:
    """Computes nothing. The inputs' stand-ins have these shapes."""
    scope = Recording(allowance=_MOST_KEPT)
    try:
        with sketching(scope):
            stand_ins = []
            for t, shape in zip(tensors, shapes, strict=True):
                actual = (
                    t._slot.value if shape == t.shape else Value(Spec(shape, t.dtype), t.device)
                )
                stand_ins.append(Tensor._of(scope.argument(actual)))
            outputs = _outputs(net.forward(*put_tensors(call, stand_ins)))
            scope.graph.results = [t._value for t in outputs]
    except RuntimeError as error:
        if Value.absence not in str(error):
            raise
        raise NotImplementedError(
            "export: forward reads a tensor's values on the host, or runs an Operator written in "
            "Python, and neither has an ONNX form"
        ) from error
    finally:
        scope.forget_tape()
    if not outputs:
        raise ValueError("export: forward returns no Tensor")
    if set(scope.writes) - {node.device._random for node in scope.graph.nodes}:
        raise NotImplementedError(
            "export: in eval mode forward changes a tensor that outlives it, which ONNX cannot"
        )
    readers = scope.graph.readers()
    for i, (t, argument) in enumerate(zip(tensors, scope.graph.arguments, strict=True)):
        if readers[t._slot.value] and not readers[argument]:
            raise ValueError(
                f"export: forward reads input {i} from elsewhere than its argument, so the file "
                "would hold it as a constant"
            )
    return scope


def export(
    net: Layer,
    inputs: Sequence[Any],
    path: str | os.PathLike[str] | None = None,
    *,
    dynamic_batch: bool = True,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> ModelProto:
    """Writes `net.forward(*inputs)`, in eval mode, to `path`, and returns the model.

    The inputs' values serve only to check attention's masks. With `dynamic_batch`, the file takes
    any first extent for the first input and those that share it; a forward that cannot is refused.
    `dynamic_axes` frees and names other axes, as {"input": {2: "length"}} does.
    `metadata` goes into the file's `metadata_props`.
    """
    if not isinstance(net, Layer):
        raise TypeError(f"export: needs a Model or a Layer, not {type(net).__name__}")
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"export: inputs must be a list, not {type(inputs).__name__}")
    for key, text in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(text, str)):
            raise TypeError(f"export: metadata must map str to str, not {key!r} to {text!r}")

    def own(leaf: Any) -> Any:
        """A tensor that is given twice is two inputs."""
        if isinstance(leaf, np.ndarray):
            return from_numpy(leaf)
        if isinstance(leaf, Tensor):
            return leaf.data
        if not take_tensors(leaf)[2]:
            raise TypeError(
                f"export: the file would hold what an input of type {type(leaf).__name__} has as "
                "constants. Give Tensors, alone or in lists, tuples and dicts"
            )
        return leaf

    call, tensors, _ = take_tensors(map_leaves(list(inputs), own))
    if not tensors:
        raise ValueError("export: inputs must hold at least one Tensor")
    scope = _record(net, call, tensors, [t.shape for t in tensors])
    states = net.get_states()
    names = {t._slot.value: name for name, t in states.items()}
    example = write(scope.graph, names)  # refuses what has no ONNX form, before a size is blamed
    check_masks(scope)
    free = FreeAxes(example, dynamic_batch, dynamic_axes or {})
    writers: dict[Sizes, Writer] = {}
    graphs = free.graphs(lambda shapes: _record(net, call, tensors, shapes).graph)
    for sizes, each in graphs.items():
        writers[sizes] = write(each, names, next(iter(writers.values()), Writer()).nodes)
    title = type(net).__name__.lstrip("_") or "model"
    model = merge(writers or {(): example}, title, free.labels)
    buffers = {name for name, t in states.items() if not t._is_parameter}
    for stored in model.graph.initializer:
        if stored.name in buffers:
            stored.doc_string = BUFFER
    helper.set_model_props(model, dict(metadata or {}))
    if path is not None:
        with replacing(path) as file:
            file.write(model.SerializeToString())
    return model


def freest(net: Layer, xs: list[Tensor]) -> tuple[ModelProto, bool]:
    """With as many free axes as it allows. Also whether the batch is one."""
    names = [f"input{i}" if xs[1:] else "input" for i in range(len(xs))]
    maps = {
        name: {i: f"size{i}" for i in range(2, x.ndim())} for name, x in zip(names, xs, strict=True)
    }
    tokens = {name: {1: "tokens"} for name, x in zip(names, xs, strict=True) if x.ndim() == 3}
    for axes in *filter(lambda axes: any(axes.values()), (maps, tokens)), {}:
        with contextlib.suppress(NotFree if not axes else ValueError):
            return export(net, xs, dynamic_axes=axes), True
    return export(net, xs, dynamic_batch=False), False
