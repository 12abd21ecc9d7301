"""Rewriting a graph: dropping dead nodes, and the tool that the fusions share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from kancil._engine.ir import Op, Value
from kancil._graph.graph import Graph, Node, Store
from kancil._ops.attention import Attention
from kancil._ops.index import Gather, Labels
from kancil._ops.integers import can_fail
from kancil._ops.pointwise import Cast
from kancil._ops.softmax import CrossEntropy
from kancil.device import Device


def drop_dead_nodes(graph: Graph) -> None:
    """Nodes with effects stay, and so do those that check values, since eager mode would raise."""
    live, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        pure = isinstance(node.op, Op) and not isinstance(
            node.op, CrossEntropy | Cast | Gather | Labels
        )
        pure = pure and not can_fail(node.op, tuple(x.spec for x in node.inputs))
        pure = pure and not (isinstance(node.op, Attention) and node.op.checks_mask)
        if not pure or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


def constants_of(graph: Graph) -> set[Value]:
    """What follows from the weights alone."""
    stored = {node.op.slot for node in graph.nodes if isinstance(node.op, Store)}
    constants = {value for value, slot in graph.sources.items() if slot not in stored}
    for node in graph.nodes:
        if isinstance(node.op, Op) and node.inputs and constants.issuperset(node.inputs):
            constants.update(node.outputs)
    return constants


def work_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(label for node in nodes for label in node.labels)


class NewNodes(list[Node]):
    def __init__(self, device: Device, *nodes: Node) -> None:
        super().__init__(nodes)
        self.device = device

    def run(self, op: Op, *xs: Value, result: Value | None = None) -> Value:
        """Appends a node, and gives its first output, which may be a Value of the old graph."""
        self.append(node := Node.of(op, xs, self.device))
        node.outputs[0] = result or node.outputs[0]
        return node.outputs[0]


class Rewriter:
    """Looks at a graph as it was, and replaces chains of nodes when `finish` is called."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.producers, self.readers = graph.producers(), graph.readers()
        self.order = {node: i for i, node in enumerate(graph.nodes)}
        # Python code and stores may change what a node reads, so none moves from its epoch.
        effects = accumulate(int(not isinstance(node.op, Op)) for node in graph.nodes)
        self.epoch = dict(zip(graph.nodes, effects, strict=True))
        self._replacements: dict[Node, Sequence[Node]] = {}

    def is_free(self, node: Node | None) -> bool:
        return node is not None and node not in self._replacements

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and self.is_free(readers[0]) else None

    def is_ready(self, value: Value, at: Node) -> bool:
        return value not in self.producers or self.order[self.producers[value]] < self.order[at]

    def replace(self, at: Node, absorbed: Sequence[Node], *new: Node) -> None:
        self._replacements.update(dict.fromkeys(absorbed, ()))
        self._replacements[at] = new

    def fuse(self, at: Node, absorbed: Sequence[Node], *new: Node) -> None:
        """As `replace`, where the last new node does the work of all the old ones."""
        new[-1].work = work_of(sorted({at, *absorbed}, key=self.order.__getitem__))
        self.replace(at, absorbed, *new)

    def finish(self) -> None:
        nodes = self._graph.nodes
        self._graph.nodes = [new for node in nodes for new in self._replacements.get(node, [node])]
