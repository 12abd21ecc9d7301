"""The Scope of `Model.compile`. It runs ops at once, but does not store attention's scores."""

from __future__ import annotations

from collections.abc import Sequence

from kancil._engine.dispatch import Transaction, describe
from kancil._engine.ir import Op, Spec, Value
from kancil._graph.graph import Graph, Node
from kancil._graph.program import Program
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import Binary
from kancil._ops.shape import Reshape
from kancil._ops.softmax import Softmax
from kancil.device import Device

_LARGE = 2**20  # elements
_MOST_PUT_OFF = 32  # ops behind one value


class _Later(Value):
    """It is computed when its array is first asked for, by the passes of a recorded step."""

    __slots__ = ("inputs", "op", "ops")

    def __init__(self, spec: Spec, device: Device, op: Op, inputs: Sequence[Value]) -> None:
        super().__init__(spec, device)
        del self.array
        self.op, self.inputs = op, inputs
        self.ops: int = 1 + sum(map(_ops_behind, inputs))

    def __getattr__(self, name: str) -> object:
        if name != "array":
            raise AttributeError(name)
        graph, seen = Graph(results=[self]), set[Value]()

        def add(x: Value) -> None:
            if x not in seen and isinstance(x, _Later) and x.ops:
                for operand in x.inputs:
                    add(operand)
                graph.nodes.append(Node(x.op, list(x.inputs), [x], x.device))
            elif x not in seen:
                graph.arguments.append(x)
            seen.add(x)

        add(self)
        arrays = [x.memory() for x in graph.arguments]
        program = Program(graph, [a.layout for a in arrays], self.device, inference=True)
        self.array = program.run(arrays, program.operands([], []))[0].array
        self.inputs, self.ops = (), 0
        return self.array


def _ops_behind(x: Value) -> int:
    return x.ops if isinstance(x, _Later) else 0


class DryRun(Transaction):
    """Puts off a product that dwarfs its operands, and what follows it up to the next product."""

    def apply(self, op: Op, xs: Sequence[Value], device: Device) -> list[Value]:
        if not isinstance(op, Matmul | Binary | Reshape | Softmax):
            return super().apply(op, xs, device)
        (spec,), _ = describe(op, tuple(x.spec for x in xs))
        y, multiplies = _Later(spec, device, op, xs), isinstance(op, Matmul)
        grows = multiplies and spec.size > max(_LARGE, 4 * sum(x.spec.size for x in xs))
        if y.ops == 1 and not grows:
            return super().apply(op, xs, device)
        if y.ops > _MOST_PUT_OFF or (multiplies and not grows):
            return [Value(spec, device, y.memory())]
        return [y]
