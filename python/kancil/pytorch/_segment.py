"""A run of nodes as one program: forward, a pause, and the backward that our tape derives."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kancil import _core
from kancil._engine import tape
from kancil._engine.dispatch import immediately, plain_layout, upload
from kancil._engine.ir import Gradients, Shape, Spec, Value
from kancil._engine.mode import setting
from kancil._graph import graph as graphs
from kancil._graph.limit import Budget
from kancil._graph.program import Operands, Program
from kancil._graph.record import Recording
from kancil._ops.shape import inverse
from kancil.device import Device
from kancil.pytorch._nodes import Foreign, Node, example, memory_order
from kancil.pytorch._transfer import as_array, to_pytorch
from kancil.pytorch._translate import Translation, constant, spec_of
from kancil.tensor import Tensor


class Port(NamedTuple):
    """A tensor that crosses. It does so in the order of its memory, which a view undoes."""

    node: Node
    order: Shape  # or nothing, for row-major
    spec: Spec  # in that order
    dtype: Any
    differentiable: bool

    @classmethod
    def of(cls, node: Node) -> Port:
        t = example(node)
        order = memory_order(t)
        spec = spec_of(t.permute(order))
        order = order if list(order) != sorted(order) else ()
        return cls(node, order, spec, t.dtype, node.meta["differentiable"])


@dataclass
class Weights:
    """Copies of a graph's parameters and buffers, from which inference derives its constants."""

    tensors: dict[object, Tensor] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def refresh(self, key: object, port: Port, t: Foreign, device: Device) -> Tensor:
        """It compares the bytes, since a write through `.data` or NumPy leaves no other trace."""
        values, key = as_array(t, port.order), (key, port.spec, port.order, device)
        if (copy := self.tensors.get(key)) is None:
            copy = self.tensors[key] = Tensor._constant(upload(values, device))
        elif not _core.holds(device._native, copy._slot.value.memory(), values):
            copy._slot.value = upload(values, device)
        return copy


class _Seeds(tape.Node):
    """The root of a backward walk from several results."""

    def __init__(self, edges: Sequence[tape.Edge | None], dys: Sequence[Value]) -> None:
        self._link(edges, 1)
        self._dys = dys

    def _pull(self, dys: Sequence[Value | None], needs: Sequence[bool]) -> Gradients:
        return self._dys


class Planned(NamedTuple):
    program: Program
    operands: Operands
    reached: list[int]  # the inputs that get a gradient


@contextmanager
def _recording(gradients: bool) -> Iterator[Recording]:
    with setting("scope", scope := Recording()), setting("gradients", gradients):
        yield scope


class Segment:
    """It computes `outputs` from `inputs`, and has no other effect."""

    def __init__(
        self,
        nodes: list[Node],
        constants: Mapping[Node, Foreign],
        device: Device,
        budget: Budget,
    ) -> None:
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        self.nodes, self.device, self._budget = nodes, device, budget
        self.constants = {x: constants[x] for x in read if x in constants}
        self.inputs = [Port.of(x) for x in read if x not in constants]
        self.outputs = [Port.of(y) for y in nodes if not inside.issuperset(y.users)]
        self.differentiable = tuple(i for i, y in enumerate(self.outputs) if y.differentiable)
        self.draws = False  # known once it is planned
        self._planned: dict[Shape, Planned] = {}

    def _forward(self, scope: Recording, fixed: Mapping[int, Tensor]) -> tuple[list[Tensor], ...]:
        """Its inputs and outputs."""
        values = {x: constant(t, self.device) for x, t in self.constants.items()}
        xs = []
        for i, port in enumerate(self.inputs):
            if (x := fixed.get(i)) is None:
                x = Tensor._of(scope.argument(Value(port.spec, self.device)))
                x._requires_grad = port.differentiable
            xs.append(x)
            values[port.node] = x.transpose(inverse(port.order)) if port.order else x
        for node in self.nodes:
            values[node] = Translation(node, self.device)(values)
        ys = [
            values[y.node].transpose(y.order) if y.order else values[y.node] for y in self.outputs
        ]
        # Each call brings its own random state, as the argument after the inputs.
        state, graph = self.device._random.value, scope.graph
        if graph.sources.pop(state, None):
            self.draws = True
            graph.arguments.append(state)
        return xs, ys

    def _plan(self, scope: Recording, inference: bool, reached: list[int]) -> Planned:
        graph = scope.graph
        slots, layouts = graph.slots(), [plain_layout(x.spec) for x in graph.arguments]
        program = Program(graph, layouts, self.device, inference, self._budget)
        return Planned(program, program.operands(slots, []), reached)

    def for_gradients_of(self, results: Shape) -> Planned:
        """A result that has no gradient is left out, since even zeros could make a NaN."""
        if results not in self._planned:
            with _recording(True) as scope:
                xs, ys = self._forward(scope, {})
                specs = tuple(self.outputs[i].spec for i in results)
                dys = scope.host(list, [y._value for y in ys], specs)
                root = tape.Edge(_Seeds([ys[i]._edge() for i in results], dys), 0)
                leaves = {edge.node: i for i, x in enumerate(xs) if (edge := x._edge())}
                walk = tape.walk(root, dys[0], lambda edge: edge.node in leaves, False)
                found = {leaves[edge.node]: dx for edge, dx in walk}
                graph = scope.graph
                graph.nodes.append(graphs.Node(graphs.Host(list), [], [], self.device))
                graph.results, graph.foreign = list(found.values()), True
            self._planned[results] = self._plan(scope, False, list(found))
        return self._planned[results]

    def seed(self) -> int:
        """From PyTorch's generator, so that its seed and its saved states govern ours."""
        return int(torch.randint(2**62, (), device="cpu")) if self.draws else 0

    def arguments(
        self, program: Program, tensors: Mapping[int, Foreign], seed: int
    ) -> list[_core.Array]:
        native, blocks = self.device._native, program.main.externals
        arrays = [
            _core.upload(native, as_array(t, self.inputs[i].order)).arrange(native, block.layout)
            for (i, t), block in zip(tensors.items(), blocks, strict=False)
        ]
        return arrays + [self.device._random_state(seed).memory()] * self.draws

    def results(self, arrays: Sequence[_core.Array]) -> tuple[Foreign, ...]:
        pairs = zip(arrays, self.outputs, strict=True)
        return tuple(to_pytorch(array, self.device, y.dtype, y.order) for array, y in pairs)

    def infer(self, tensors: Sequence[Foreign], weights: Weights) -> tuple[Foreign, ...]:
        keys = [port.node.meta.get("weight") for port in self.inputs]
        with weights.lock, immediately():
            fixed = {
                i: weights.refresh(key, self.inputs[i], tensors[i], self.device)
                for i, key in enumerate(keys)
                if key is not None
            }
            if () not in self._planned:
                with _recording(False) as scope:
                    scope.graph.results += [
                        scope.use(y._value) for y in self._forward(scope, fixed)[1]
                    ]
                self._planned[()] = self._plan(scope, True, [])
            program, operands, _ = self._planned[()]
            given = {i: t for i, t in enumerate(tensors) if i not in fixed}
            values = program.run(self.arguments(program, given, self.seed()), operands)
        return self.results([value.memory() for value in values])
