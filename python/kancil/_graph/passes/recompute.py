"""Saves memory by computing a value again for its late readers, where that is cheap."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace

from kancil._engine.ir import Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes import terms
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.conv import Conv, ConvBackward, ConvBackwardWeights
from kancil._ops.expression import MOST_TERMS, Fused, anchor_of
from kancil._ops.matmul import Matmul
from kancil._ops.norm import LayerNorm, Norm, NormBackward
from kancil._ops.shape import Reshape

# Multiply-adds for each input of a layer, from which one more pass over that input costs a few
# percent of the layer's three directions.
_COSTLY = 512
_LONG = 4  # a value waits long if this many times its size is made meanwhile


def _copy(node: Node) -> Node:
    outputs = [Value(y.spec, y.device) for y in node.outputs]
    work = tuple(f"{label} again" for label in node.labels)
    return replace(node, outputs=outputs, work=work, parts=(), again=True)


def _is_costly(node: Node, x: Value) -> bool:
    """Whether it is a weight's gradient that spends much on each value of x."""
    dw = node.outputs[0]
    if isinstance(node.op, Matmul):
        return node.op.transpose_a and x is node.inputs[0] and dw.shape[-1] >= _COSTLY
    if not isinstance(node.op, ConvBackwardWeights):
        return False
    return node.inputs[1].spec.size * dw.spec.size // dw.shape[0] >= _COSTLY * x.spec.size


class _Activations:
    def __init__(self, graph: Graph) -> None:
        self.edit = Rewriter(graph)
        sizes = (sum(y.spec.size for y in node.outputs) for node in graph.nodes)
        self.made = dict(zip(graph.nodes, itertools.accumulate(sizes), strict=True))
        self.copies: dict[Value, Value] = {}
        self.nodes: list[Node] = []
        self.delayed: dict[Node, list[Node]] = defaultdict(list)
        self.waiting_for: dict[Value, Node] = {}
        self._uses: dict[Value, list[Node | None]] = {}

    def uses(self, value: Value) -> list[Node | None]:
        """Its readers and those of its views, which keep the same memory, in order."""
        while (node := self.edit.producers.get(value)) and isinstance(node.op, Reshape):
            value = node.inputs[0]
        if value not in self._uses:
            found, waiting = [], [value]
            while waiting:
                for reader in self.edit.readers[waiting.pop()]:
                    if reader and isinstance(reader.op, Reshape):
                        waiting += reader.outputs
                    else:
                        found.append(reader)
            self._uses[value] = sorted(found, key=self.position)
        return self._uses[value]

    def position(self, node: Node | None) -> int:
        return self.edit.order[node] if node else len(self.edit.order)

    def waits(self, value: Value, late: Node) -> bool:
        """Whether it was read, and is then kept for long until that node reads it."""
        uses = self.uses(value)
        index = bisect_left(uses, self.position(late), key=self.position)
        early = uses[index - 1] if index and uses[-1] else None
        return early is not None and self.made[late] - self.made[early] > _LONG * value.spec.size

    def recipe(self, value: Value, late: Node) -> tuple[list[Node], list[Node | None]]:
        """The cheap nodes that make it from the earliest values that are kept anyway, if any do,
        and the last reader of each of those.
        """
        found: set[Node] = set()
        keepers: list[Node | None] = []
        tried: set[Node] = set()
        others = Reshape | LayerNorm if _is_costly(late, value) else Reshape

        def follows(x: Value, may_be_kept: bool = True) -> bool:
            if _LONG * x.spec.size <= value.spec.size:
                return True
            node, counts = self.edit.producers.get(x), (set(found), len(keepers))
            if node in found:
                return True
            cheap = node and x is node.outputs[0]
            cheap = cheap and node and (terms.is_pointwise(node) or isinstance(node.op, others))
            if node and cheap and node not in tried and len(found) < MOST_TERMS // 3:
                found.add(node)
                tried.add(node)
                if all(follows(y, not isinstance(node.op, Reshape)) for y in node.inputs):
                    return True
                found.intersection_update(counts[0])
                del keepers[counts[1] :]
            keepers.append(last := self.uses(x)[-1])
            return may_be_kept and self.position(last) >= self.position(late)

        if not follows(value, False):
            return [], []
        return sorted(found, key=self.position), keepers

    def sharer(self, keepers: list[Node | None], late: Node) -> Node | None:
        """The nearby gradient in whose expression a function costs little to compute again."""
        last, edit = max(keepers, key=self.position, default=None), self.edit
        if not last:
            return None
        near = edit.order[last] - edit.order[late] <= MOST_TERMS
        return (
            last
            if terms.is_pointwise(last) and near and edit.epoch[last] == edit.epoch[late]
            else None
        )

    def add(self, node: Node) -> None:
        """A weight's gradient waits for the expression that makes its input again, if it can."""
        pointwise, at = terms.is_pointwise(node), node
        if isinstance(node.op, Reshape) and (after := self.waiting_for.get(node.inputs[0])):
            at = max(at, after, key=self.position)
        eligible = pointwise or isinstance(node.op, ConvBackwardWeights | Matmul)
        for value in node.inputs if eligible else ():
            if value in self.copies or not self.waits(value, node):
                continue
            recipe, keepers = self.recipe(value, node)
            last = None if pointwise else self.sharer(keepers, node)
            readers = (reader for y in node.outputs for reader in self.uses(y))
            if last and all(self.position(reader) > self.position(last) for reader in readers):
                at = max(at, last, key=self.position)
            for step in recipe if pointwise or last or _is_costly(node, value) else ():
                if step.outputs[0] not in self.copies:
                    self.nodes.append(_copy(step.reading(self.copies)))
                    self.copies[step.outputs[0]] = self.nodes[-1].outputs[0]
        if at is node:
            self.nodes += [node.reading(self.copies), *self.delayed.pop(node, [])]
        else:
            self.delayed[at].append(node.reading(self.copies))
            self.waiting_for.update(dict.fromkeys(node.outputs, at))


def recompute_activations(graph: Graph) -> None:
    """Of the values inside a pointwise function and its result, only its input need be kept."""
    activations = _Activations(graph)
    for node in graph.nodes:
        activations.add(node)
    graph.nodes = activations.nodes


def _normalize_again(edit: Rewriter, node: Node, op: Norm) -> None:
    x, y = node.inputs[0], node.outputs[0]
    if len(edit.readers[y]) != 2:
        return
    conv, back = edit.readers[y]
    if not (conv and back and isinstance(anchor_of(conv.op), Conv)):
        return
    # In a chain neither y nor its copy leaves the cache, so a clip is faster made again.
    terms_after = node.op.epilogue.terms if isinstance(node.op, Fused) and node.op.epilogue else ()
    compiled = [getattr(term.op, "function", "") for term in terms_after] in ([], ["clip"])
    chained = compiled and isinstance(back.op, ConvBackward) and back.op.sliced
    kept_anyway = any(r and isinstance(anchor_of(r.op), NormBackward) for r in edit.readers[x])
    if not kept_anyway or not (_is_costly(back, y) or chained):
        return
    own = 5 if op.frozen else 3
    statistics = [] if op.frozen else node.outputs[1:3]
    op = replace(op, frozen=True, keeps_affine=False)
    again = replace(
        _copy(node),
        op=replace(node.op, anchor=op) if isinstance(node.op, Fused) else op,
        inputs=[*node.inputs[:own], *statistics, *node.inputs[own:]],
    )
    del again.outputs[1:]
    edit.replace(back, [], again, back.reading({y: again.outputs[0]}))


def recompute_norms(graph: Graph) -> None:
    """A batch norm's input is kept for its own gradient, so its output need not be kept too."""
    edit = Rewriter(graph)
    for node in graph.nodes:
        op = anchor_of(node.op)
        if not isinstance(op, Norm) or op.groups:
            continue
        epilogue = node.op.epilogue if isinstance(node.op, Fused) else None
        operands = node.inputs[5 if op.frozen else 3 :]
        alone = all(x.spec.size == 1 for x in operands) and op.is_ours(node.device)
        if not epilogue or (alone and not epilogue.extras):
            _normalize_again(edit, node, op)
    edit.finish()
