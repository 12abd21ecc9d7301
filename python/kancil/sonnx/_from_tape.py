"""SINGA's way to export: after the fact, from the tape behind the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import ModelProto

from kancil._engine.ir import Value
from kancil._engine.tape import Edge
from kancil._graph.graph import Graph, Node
from kancil._ops.norm import Norm
from kancil.sonnx._merge import merge
from kancil.sonnx._write_ops import write
from kancil.tensor import Tensor
from kancil.tensor._base import Dummy, OpNode, check_tensors

_INSTEAD = "use sonnx.export(net, inputs, path)"


class _Rebuilder:
    """Makes the graph that recording would have made."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.graph, self.names = Graph(), dict[Value, str]()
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
        kept = step._values[i] if step._values else None
        if edge and edge.parameter is not None:
            return self._stored(edge.parameter)
        for key in (edge and edge[:2], kept):
            if key in self._made:
                return self._made[key]
        if i in step._fixed:
            return self._stored(step._fixed[i])
        if kept is not None and kept.array is not None and isinstance(step._op, Norm) and i > 2:
            return kept  # running statistics
        shape = "" if kept is None else f" of shape {kept.shape}"
        raise ValueError(
            f"to_onnx: {getattr(step._op, 'function', step._op.kernel)} read a tensor{shape} that "
            "is neither among the inputs nor a parameter or buffer, and the tape does not tell how "
            "it was made. The file would hold it as a constant, even if it is an input, comes from "
            "one or is dropout's mask: list it among the inputs, give a constant to a layer's "
            f"register_buffer, or {_INSTEAD}"
        )

    def _stored(self, t: Any) -> Value:
        value: Value = t._value
        if t._is_parameter:
            self.names[value] = "weight" if t.is_dummy() else t.name
        return value


def to_onnx(inputs: Sequence[Any], y: Sequence[Tensor], model_name: str = "sonnx") -> ModelProto:
    """The ops that led from `inputs` to the tensors `y`, with all shapes fixed.

    It reads the tape, so `y` must come from training mode or `autograd.enable_grad()`. Entries of
    `inputs` that are unused, parameters or not Tensors are left out.
    """
    if not (isinstance(inputs, list | tuple) and isinstance(y, list | tuple) and y):
        raise TypeError("to_onnx: needs a list of inputs and a list of outputs")
    check_tensors("to_onnx", *y)
    rebuilder = _Rebuilder([t for t in inputs if isinstance(t, Tensor)])
    return merge({(): write(rebuilder.build(y), rebuilder.names)}, model_name)


class SingaFrontend:
    """SINGA's name for the exporter."""

    singa_to_onnx_model = staticmethod(to_onnx)
