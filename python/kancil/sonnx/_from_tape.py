"""SINGA's way to export: after the fact, from the tape behind the outputs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from onnx import ModelProto

from kancil._graph.graph import Graph, Node
from kancil._ir import Value
from kancil._ops.norm import Norm
from kancil._tape import Edge
from kancil.sonnx._write_ops import write
from kancil.sonnx._writer import merge
from kancil.tensor import Tensor
from kancil.tensor._base import Dummy, OpNode, check_tensors

_INSTEAD = "use sonnx.export(net, inputs, path)"


class _Rebuilder:
    """Makes the graph that recording would have made."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.graph, self.names = Graph(), dict[Value, str]()
        self.doubts: set[str] = set()
        # For each input, the Value that stands for it, by its place on the tape and by its own.
        self._arguments = [Value(t._value.spec, t.device) for t in inputs]
        self._made: dict[object, Value] = {}
        for t, argument in zip(inputs, self._arguments, strict=True):
            if not t.stores_grad:
                self._made.setdefault((t.creator, t._output), argument)
                self._made.setdefault(t._value, argument)

    def build(self, outputs: Sequence[Tensor]) -> Graph:
        ends = [Edge(y.creator, y._output) for y in outputs]
        seen, stack = set(), list(ends)
        while stack:
            edge = stack.pop()
            if edge[:2] in self._made or edge.parameter is not None or edge.node in seen:
                continue
            if isinstance(edge.node, OpNode):
                seen.add(edge.node)
                stack += filter(None, edge.node._edges)
            elif edge in ends or not isinstance(edge.node, Dummy):
                raise ValueError(
                    "to_onnx: the tape does not lead from the inputs to the outputs. Compute them "
                    f"eagerly, of built-in ops, under autograd.enable_grad(), or {_INSTEAD}"
                )
        for step in sorted(seen, key=lambda step: step._serial):
            xs = [self._input(step, i) for i in range(len(step._edges))]
            node = Node.of(step._op, xs, xs[0].device)
            self.graph.nodes.append(node)
            for i, y in enumerate(node.outputs):
                self._made.setdefault((step, i), y)
        self.graph.results = [self._made[edge[:2]] for edge in ends]
        readers = self.graph.readers()
        self.graph.arguments = [x for x in self._arguments if readers[x]]
        return self.graph

    def _input(self, step: OpNode, i: int) -> Value:
        edge = step._edges[i]
        if edge and edge.parameter is not None:
            value: Value = edge.parameter._value
            self.names[value] = "weight" if edge.parameter.is_dummy() else edge.parameter.name
            return value
        kept = step._values[i] if step._values else None
        for key in (edge and edge[:2], kept):
            if key in self._made:
                return self._made[key]
        if kept is None or kept.array is None:
            raise ValueError(
                f"to_onnx: {step._op.kernel} read a tensor that is neither among the inputs nor a "
                f"parameter, and the tape does not have its value: {_INSTEAD}"
            )
        if (edge or kept.shape) and not (isinstance(step._op, Norm) and i > 2):
            self.doubts.add(f"an untracked tensor of shape {kept.shape} became a constant")
        return kept


def to_onnx(inputs: Sequence[Any], y: Sequence[Tensor], model_name: str = "sonnx") -> ModelProto:
    """The ops that led from `inputs` to the tensors `y`, with all shapes fixed.

    It reads the tape, so `y` must come from training mode or `autograd.enable_grad()`. Entries of
    `inputs` that are unused, parameters or not Tensors are left out.
    """
    if not (isinstance(inputs, list | tuple) and isinstance(y, list | tuple) and y):
        raise TypeError("to_onnx: needs a list of inputs and a list of outputs")
    check_tensors("to_onnx", *y)
    rebuilder = _Rebuilder([t for t in inputs if isinstance(t, Tensor)])
    model = merge({0: write(rebuilder.build(y), rebuilder.names)}, model_name)
    if rebuilder.doubts:
        doubts = "; ".join(sorted(rebuilder.doubts))
        warnings.warn(f"to_onnx: {doubts}. If that is not meant, {_INSTEAD}", stacklevel=2)
    return model


class SingaFrontend:
    """SINGA's name for the exporter."""

    singa_to_onnx_model = staticmethod(to_onnx)
