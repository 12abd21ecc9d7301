"""Saves memory by computing a value again for its late readers, where that is cheap."""

from __future__ import annotations

import itertools
from dataclasses import replace

from kancil._engine.ir import Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes import terms
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.conv import Conv, ConvBackward, ConvBackwardWeights
from kancil._ops.expression import MOST_TERMS, Fused, anchor_of
from kancil._ops.matmul import Matmul
from kancil._ops.norm import Norm, NormBackward
from kancil._ops.shape import Reshape

# Multiply-adds for each input of a convolution, from which one more pass over that input costs a
# few percent of the convolution's three directions.
_COSTLY = 512
_LONG = 4  # a value waits long if this many times its size is made meanwhile


def _copy(node: Node, inputs: list[Value]) -> Node:
    outputs = [Value(y.spec, y.device) for y in node.outputs]
    work = tuple(f"{label} again" for label in node.labels)
    return Node(node.op, inputs, outputs, node.device, work, again=True)


class _Activations:
    def __init__(self, graph: Graph) -> None:
        self.edit = Rewriter(graph)
        sizes = (sum(y.spec.size for y in node.outputs) for node in graph.nodes)
        self.made = dict(zip(graph.nodes, itertools.accumulate(sizes), strict=True))

    def uses(self, value: Value) -> list[Node | None]:
        """Its readers and those of its views, which keep the same memory."""
        while (node := self.edit.producers.get(value)) and isinstance(node.op, Reshape):
            value = node.inputs[0]
        found, waiting = [], [value]
        while waiting:
            for reader in self.edit.readers[waiting.pop()]:
                if reader and isinstance(reader.op, Reshape):
                    waiting += reader.outputs
                else:
                    found.append(reader)
        return found

    def waits(self, value: Value, late: Node) -> bool:
        """Whether it is kept, for long, for nothing but that node."""
        others = [use for use in self.uses(value) if use is not late]
        return bool(others) and all(
            use and self.made[late] - self.made[use] > _LONG * value.spec.size for use in others
        )

    def is_kept(self, value: Value, late: Node) -> bool:
        order = self.edit.order
        return any(not use or order[use] >= order[late] for use in self.uses(value))

    def recipe(self, value: Value, late: Node) -> list[Node]:
        """The pointwise nodes that make it from small values and those that are kept anyway."""
        found: set[Node] = set()
        waiting = [value]
        while waiting:
            node = self.edit.producers.get(waiting.pop())
            cheap = node and (terms.is_pointwise(node) or isinstance(node.op, Reshape))
            if not node or not cheap or len(found) == MOST_TERMS // 3:
                return []
            found.add(node)
            waiting += [
                x
                for x in node.inputs
                if (isinstance(node.op, Reshape) or not self.is_kept(x, late))
                and _LONG * x.spec.size > value.spec.size
                and self.edit.producers.get(x) not in found
            ]
        return sorted(found, key=self.edit.order.__getitem__)

    def spare(self, late: Node) -> None:
        copies: dict[Value, Value] = {}
        before = []
        for value in dict.fromkeys(late.inputs):
            for node in self.recipe(value, late) if self.waits(value, late) else []:
                before.append(_copy(node, [copies.get(x, x) for x in node.inputs]))
                copies[node.outputs[0]] = before[-1].outputs[0]
        if before:
            inputs = [copies.get(x, x) for x in late.inputs]
            self.edit.replace(late, [], *before, replace(late, inputs=inputs))


def recompute_activations(graph: Graph) -> None:
    """An activation is kept for a weight's gradient, and what it came from for its own."""
    activations = _Activations(graph)
    for node in graph.nodes:
        if isinstance(node.op, ConvBackwardWeights | Matmul):
            activations.spare(node)
    activations.edit.finish()


def _normalize_again(edit: Rewriter, node: Node, op: Norm) -> None:
    x, y = node.inputs[0], node.outputs[0]
    if len(edit.readers[y]) != 2:
        return
    conv, back = edit.readers[y]
    if not (conv and back and isinstance(anchor_of(conv.op), Conv)):
        return
    work = conv.outputs[0].spec.size * conv.inputs[1].spec.size // conv.inputs[1].shape[0]
    costly = isinstance(back.op, ConvBackwardWeights) and work >= _COSTLY * y.spec.size
    # In a chain neither y nor its copy leaves the cache, which is faster than keeping it.
    chained = isinstance(back.op, ConvBackward) and back.op.sliced
    kept_anyway = any(r and isinstance(anchor_of(r.op), NormBackward) for r in edit.readers[x])
    if not kept_anyway or not (costly or chained):
        return
    own = 5 if op.frozen else 3
    statistics = [] if op.frozen else node.outputs[1:3]
    again = _copy(node, [*node.inputs[:own], *statistics, *node.inputs[own:]])
    op = replace(op, frozen=True, keeps_affine=False)
    again.op = replace(node.op, anchor=op) if isinstance(node.op, Fused) else op
    del again.outputs[1:]
    inputs = [again.outputs[0] if v is y else v for v in back.inputs]
    parts = tuple(
        replace(part, inputs=[again.outputs[0] if v is y else v for v in part.inputs])
        for part in back.parts
    )
    edit.replace(back, [], again, replace(back, inputs=inputs, parts=parts))


def recompute_norms(graph: Graph) -> None:
    """A batch norm's input is kept for its own gradient, so its output need not be kept too."""
    edit = Rewriter(graph)
    for node in graph.nodes:
        op = anchor_of(node.op)
        if not isinstance(op, Norm) or op.groups:
            continue
        epilogue = node.op.epilogue if isinstance(node.op, Fused) else None
        if epilogue and (epilogue.extras or epilogue.operands or not op.is_ours(node.device)):
            continue
        _normalize_again(edit, node, op)
    edit.finish()
