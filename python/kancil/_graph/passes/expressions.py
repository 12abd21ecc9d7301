"""Grows expressions from pointwise ops: as the epilogue of an anchor, or alone with their sums."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from kancil._engine.ir import Op, Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes import terms
from kancil._graph.passes.rewrite import Rewriter, work_of
from kancil._ops.expression import MOST_TERMS, Fused, Pointwise, anchor_of
from kancil._ops.matmul import Matmul
from kancil._ops.shape import Reshape

# The kernels that an op may be moved ahead of, or an anchor behind. More would keep tensors long.
_NEAR = 6
_MOST_HELD = 2  # the operands that may be kept longer, for an expression to run later


@dataclass(eq=False)
class _Group:
    """Nodes that become one kernel, which runs where `place` stood."""

    place: Node
    run: list[Node]  # in program order
    anchor: Node | None = None

    @property
    def nodes(self) -> list[Node]:
        return [self.anchor, *self.run] if self.anchor else self.run

    @property
    def made(self) -> Value | None:
        return self.anchor.outputs[0] if self.anchor else None


class _Growth:
    def __init__(self, graph: Graph, constants: Collection[Value]) -> None:
        self.edit, self.constants = Rewriter(graph), constants
        heavy = (not terms.is_pointwise(n) and not isinstance(n.op, Reshape) for n in graph.nodes)
        self.time = dict(zip(graph.nodes, accumulate(map(int, heavy)), strict=True))
        self.groups: dict[Node, _Group] = {}

    def position(self, node: Node) -> int:
        return self.edit.order[self.groups[node].place if node in self.groups else node]

    def kind(self, node: Node) -> object:
        full = node.inputs[0] if terms.is_sum(node) else node.outputs[0]
        return full.spec, node.device, full in self.constants, self.edit.epoch[node]

    def neighbours(self, node: Node) -> Iterator[_Group]:
        """The groups that make its inputs, and those that read them only to spare memory."""
        for x in node.inputs:
            maker = self.edit.producers.get(x)
            if maker in self.groups and maker.outputs[0] is x and not terms.is_sum(maker):
                yield self.groups[maker]
            if x.spec == node.outputs[0].spec and x.spec.size > 1:
                readers = self.edit.readers[x][-MOST_TERMS:]
                yield from (self.groups[r] for r in readers if r in self.groups and r.again)

    def can_move(self, group: _Group, to: Node) -> bool:
        """Whether that keeps few tensors longer. A sum of many would else keep them all."""
        by, edit = self.time[to] - self.time[group.place], self.edit
        if abs(by) > _NEAR and (group.anchor or by < 0):
            return False
        size = group.nodes[0].outputs[0].spec.size
        held = (
            x in edit.producers
            and x.spec.size >= size
            and (last := edit.readers[x][-1]) is not None
            and self.position(last) < edit.order[to]
            for x in terms.operands_of(group.run, group.made)
        )
        return by <= 0 or sum(held) <= _MOST_HELD

    def place(self, group: _Group, parts: tuple[_Group, _Group]) -> Node | None:
        """Where one of its parts stands, if that is after all it reads and before its readers."""
        edit, inside = self.edit, set(group.nodes)
        makers = {edit.producers.get(x) for node in inside for x in node.inputs}
        first = max((self.position(n) for n in makers - inside if n), default=-1)
        for part in sorted(parts, key=lambda part: (not part.anchor, -edit.order[part.place])):
            at = edit.order[part.place]
            # They may be many, so they come last, and only up to the first that is in the way.
            readers = (r for node in group.nodes for y in node.outputs for r in edit.readers[y])
            if (
                first < at
                and all(self.can_move(other, part.place) for other in parts)
                and all(at < self.position(r) for r in readers if r and r not in inside)
            ):
                return part.place
        return None

    def can_be_one(self, group: _Group) -> bool:
        made = {group.made, *(n.outputs[0] for n in group.run if not terms.is_sum(n))}
        late = {y for node in group.nodes for y in node.outputs} - made
        if not late.isdisjoint(x for node in group.run for x in node.inputs):
            return False
        if group.anchor:
            # What is only summed stays with its sum, and so is never stored.
            summed = (all(map(terms.is_sum, self.edit.readers[n.outputs[0]])) for n in group.run)
            if any(map(terms.is_sum, group.run)) or any(summed):
                return False
            if not made.isdisjoint(group.anchor.inputs):
                return False
        return terms.fits(group.run)  # it may run alone, with the anchor's result as an operand

    def join(self, a: _Group, b: _Group) -> None:
        if a is b or (a.anchor and b.anchor) or self.kind(a.nodes[0]) != self.kind(b.nodes[0]):
            return
        run = sorted(a.run + b.run, key=self.edit.order.__getitem__)
        group = _Group(a.place, run, a.anchor or b.anchor)
        if self.can_be_one(group) and (place := self.place(group, (a, b))):
            group.place = place
            self.groups.update(dict.fromkeys(group.nodes, group))

    def add(self, node: Node) -> None:
        if getattr(anchor_of(node.op), "takes_epilogue", False):
            self.groups[node] = _Group(node, [], node)
        elif terms.is_pointwise(node) or terms.is_sum(node):
            order = self.edit.order
            others = sorted(self.neighbours(node), key=lambda g: (not g.anchor, -order[g.place]))
            self.groups[node] = _Group(node, [node])
            for other in others:
                self.join(self.groups[other.place], self.groups[node])

    def fuse(self, group: _Group) -> None:
        anchor, inside = group.anchor, set(group.nodes)
        values = [node.outputs[0] for node in group.nodes]
        results = [y for y in values if not inside.issuperset(self.edit.readers[y])]
        alone = _alone(group.run, [y for y in results if y is not group.made])
        if alone and anchor:
            self.edit.fuse(group.place, group.nodes, _around(anchor, group.run, results, alone))
        elif alone and len(group.run) > 1:
            self.edit.fuse(group.place, group.run, alone)


def _alone(run: list[Node], results: list[Value]) -> Node | None:
    if len(run) == 1 or not results:
        return run[0] if results else None
    expression, operands = terms.expression(run, results)
    op = Pointwise(expression, run[0].outputs[0].shape, tuple(y.spec for y in results))
    return Node(op, operands, results, run[0].device, work_of(run))


def _around(anchor: Node, run: list[Node], results: list[Value], alone: Node) -> Node:
    """The first result lies where the anchor wrote, so it is that value or the last one."""
    made = anchor.outputs[0]
    results = results if results[0] is made else [results[-1], *results[:-1]]
    epilogue, operands = terms.expression(run, results, made)
    assert isinstance(anchor.op, Op)
    op = replace(anchor.op if isinstance(anchor.op, Fused) else Fused(anchor.op), epilogue=epilogue)
    outputs = [results[0], *anchor.outputs[1:], *results[1:]]
    return Node(op, anchor.inputs + operands, outputs, anchor.device, parts=(anchor, alone))


def reshape_before_products(graph: Graph) -> None:
    """A product has its readers' leading axes if its left side has, and then they can join it."""
    edit = Rewriter(graph)
    for node in graph.nodes:
        if not isinstance(node.op, Matmul) or node.op.transpose_a or len(node.inputs[1].shape) > 2:
            continue
        (a, *others), y = node.inputs, node.outputs[0]
        view = edit.only_reader(y)
        if not view or not isinstance(view.op, Reshape) or not a.spec.size * y.spec.size:
            continue
        shape, readers = view.op.shape, edit.readers[view.outputs[0]]
        joins = any(reader and terms.is_pointwise(reader) for reader in readers)
        if joins and len(shape) > 1 and shape[-1] == y.shape[-1]:
            left = Node.of(Reshape((*shape[:-1], a.shape[-1])), [a], node.device)
            outputs = view.outputs + node.outputs[1:]
            product = replace(node, inputs=left.outputs + others, outputs=outputs)
            edit.replace(node, [view], left, product)
    edit.finish()


def grow_expressions(graph: Graph, constants: Collection[Value]) -> None:
    """Work on the `constants` alone has expressions of its own, so that it can be hoisted."""
    growth = _Growth(graph, constants)
    for node in graph.nodes:
        growth.add(node)
    for group in dict.fromkeys(growth.groups.values()):
        growth.fuse(group)
    growth.edit.finish()
