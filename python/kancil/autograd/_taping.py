"""A backward pass whose own ops go on the tape, for second derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kancil._engine.ir import Backward, Gradients, Op, Value, float32, no_second_derivative
from kancil._engine.mode import current
from kancil._engine.tape import Edge, Node
from kancil._ops.shape import Reshape
from kancil.device import Device
from kancil.tensor import Tensor
from kancil.tensor._base import OpNode


class Taping:
    """Stands in for the thread's Scope, and knows the place on the tape of each Value."""

    def __init__(self) -> None:
        self._scope = current.scope
        self._places: dict[Value, Edge | None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scope, name)

    def apply(self, op: Op, xs: Sequence[Value], device: Device) -> list[Value]:
        ys = self._scope.apply(op, xs, device)
        edges = [self._places.get(x) for x in xs]
        if any(edges) and ys[0].spec.dtype == float32:
            node = OpNode(op, xs, ys, Tensor)
            node._link(edges, len(ys))
            node._weighted = any(edge and edge.parameter is not None for edge in edges)
            node._input_ids, node._output_ids = [*map(id, xs)], [*map(id, ys)]
            self._places.update((y, Edge(node, i)) for i, y in enumerate(ys))
        return ys

    def place(self, value: Value, edge: Edge | None) -> Value:
        """A tensor and its `.data` have one Value, but two places, so the second gets a copy."""
        if _key(self._places.setdefault(value, edge)) == _key(edge):
            return value
        return self.place(self._copy(value), edge)

    def own(self, t: Tensor) -> Value:
        """The tensor's numbers, as a Value that no rule has saved."""
        return self.place(self._copy(t._value), t._edge())

    def _copy(self, value: Value) -> Value:
        return self._scope.apply(Reshape(value.shape), [value], value.device)[0]

    def pull(self, node: Node, dys: Sequence[Value | None], needs: Sequence[bool]) -> Gradients:
        if not isinstance(node, OpNode):
            raise no_second_derivative(f"the Operator {type(node).__name__}")
        outputs = [Edge(node, i) for i in range(node._output_count)]
        values = [
            self.place(value, edge if value.spec.dtype == float32 else None)
            for value, edge in zip(node._operands(), [*node._edges, *outputs], strict=True)
        ]
        count = len(needs)
        return node._op.gradient(Backward(values[:count], values[count:], dys, needs, taped=True))

    def tensor(self, value: Value) -> Tensor:
        (own,) = self.apply(Reshape(value.shape), [value], value.device)
        result = Tensor._of(own)
        if edge := self._places.get(own):
            result._creator = edge.node
        return result


def _key(edge: Edge | None) -> object:
    return edge and edge[:2]
