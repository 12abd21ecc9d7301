"""Saves memory by computing a value again for its late readers, where that is cheap."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

from kancil._engine.ir import Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes import terms
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.conv import Conv, ConvBackward, ConvBackwardWeights
from kancil._ops.expression import MOST_TERMS, Fused, anchor_of
from kancil._ops.matmul import Matmul
from kancil._ops.norm import LayerNorm, Norm, NormBackward
from kancil._ops.shape import Reshape, Transpose

# Multiply-adds for each input of a layer, from which one more pass over that input costs a few
# percent of the layer's three directions.
_COSTLY = 512
_MOST_NARROW = 32  # channels from which a chain makes a value faster than it stores and fetches it
_LONG = 4  # a value waits long if this many times its size is made meanwhile


def _copy(node: Node) -> Node:
    outputs = [Value(y.spec, y.device) for y in node.outputs]
    work = tuple(f"{label} again" for label in node.labels)
    return replace(node, outputs=outputs, work=work, parts=(), again=True)


def _is_costly(node: Node, x: Value) -> bool:
    """Whether it is a weight's gradient that spends much on each value of x."""
    op = node.op
    if isinstance(op, Matmul):
        return op.transpose_a and x is node.inputs[0] and node.outputs[0].shape[-1] >= _COSTLY
    if isinstance(op, ConvBackwardWeights):
        return node.inputs[1].spec.size * math.prod(op.shape[1:]) >= _COSTLY * x.spec.size > 0
    return False


class _Lives:
    """When each value's memory is read, by itself or through reshapes. None is the caller."""

    def __init__(self, graph: Graph, edit: Rewriter) -> None:
        self.edit = edit
        self.readers: dict[Value, list[Node | None]] = {}  # in order
        for node in [*graph.nodes, None]:
            for x in node.inputs if node else graph.results:
                readers = self.readers.setdefault(x, [])
                if node and isinstance(node.op, Reshape):
                    self.readers[node.outputs[0]] = readers
                else:
                    readers.append(node)
        sizes = (sum(y.spec.size for y in node.outputs) for node in graph.nodes)
        self._made = dict(zip(graph.nodes, accumulate(sizes), strict=True))
        self._waits: dict[int, tuple[int, Node | None]] = {}

    def position(self, node: Node | None) -> int:
        return self.edit.order[node] if node else len(self.edit.order)

    def end(self, value: Value) -> int:
        """The position of its last reader."""
        return self.position(self.readers[value][-1])

    def waits_for(self, value: Value, late: Node) -> bool:
        """Whether that reader ends its longest wait, and that is long.

        A value that was made again after a shorter wait would still be kept through this one.
        """
        readers = self.readers[value]
        if id(readers) not in self._waits:
            pairs = pairwise(readers if readers[-1] else ())
            waits = ((self._made[b] - self._made[a], b) for a, b in pairs if a and b)
            self._waits[id(readers)] = max(waits, key=lambda wait: wait[0], default=(0, None))
        length, reader = self._waits[id(readers)]
        return reader is late and length > _LONG * value.spec.size


class _Recipe:
    """The cheap `steps` that make a value from the earliest ones that are kept anyway, if any do,
    and the position where those `end`.
    """

    def __init__(self, lives: _Lives, value: Value, late: Node) -> None:
        self._lives, self._size, self._needed = lives, value.spec.size, lives.position(late)
        self._others = (Reshape, LayerNorm) if _is_costly(late, value) else (Reshape,)
        self._known: dict[Value, set[Node] | None] = {}
        self.steps = sorted(self._steps_to(value, 0) or (), key=lives.position)
        read = {x for step in self.steps for x in self._large_inputs(step)}
        self.end = max(map(lives.end, read - {s.outputs[0] for s in self.steps}), default=-1)

    def _large_inputs(self, node: Node) -> list[Value]:
        return [x for x in node.inputs if _LONG * x.spec.size > self._size]

    def _steps_to(self, y: Value, depth: int) -> set[Node] | None:
        node = self._lives.edit.producers.get(y)
        if not node or y is not node.outputs[0] or depth == terms.MOST_AGAIN:
            return None
        if not (terms.is_pointwise(node) or isinstance(node.op, self._others)):
            return None
        steps = {node}
        for x in self._large_inputs(node):
            if x not in self._known:
                self._known[x] = self._steps_to(x, depth + 1)
            if (earlier := self._known[x]) and len(steps | earlier) <= terms.MOST_AGAIN:
                steps |= earlier
            elif isinstance(node.op, Reshape) or self._lives.end(x) < self._needed:
                return None
        return steps


class _Activations:
    def __init__(self, graph: Graph) -> None:
        self.old, self.edit = graph.nodes, Rewriter(graph)
        self.lives = _Lives(graph, self.edit)
        self.copies: dict[Value, Value] = {}
        self.nodes: list[Node] = []
        self.delayed: dict[int, list[Node]] = defaultdict(list)  # until after that position
        self.ready: dict[Value, int] = {}  # the same, for their results

    def can_wait(self, node: Node, position: int) -> bool:
        """Whether a weight's gradient can follow the nearby pointwise op that stands there."""
        if not 0 <= position < min(len(self.old), self.edit.order[node] + MOST_TERMS + 1):
            return False
        other, lives = self.old[position], self.lives
        firsts = (r for y in node.outputs for r in lives.readers.get(y, [])[:1])
        firsts = (r for r in firsts if not (r and isinstance(r.op, Transpose)))  # it can wait too
        return (
            terms.is_pointwise(other)
            and self.edit.epoch[other] == self.edit.epoch[node]
            and all(lives.position(reader) > position for reader in firsts)
        )

    def repeat(self, steps: list[Node]) -> None:
        for step in steps:
            if step.outputs[0] not in self.copies:
                self.nodes.append(_copy(step.reading(self.copies)))
                self.copies[step.outputs[0]] = self.nodes[-1].outputs[0]

    def add(self, node: Node) -> None:
        """A function costs little to repeat in the expression of its gradient, so a weight's
        gradient that reads the function's result waits for that expression, if it can.
        """
        pointwise, here = terms.is_pointwise(node), self.edit.order[node]
        at = max([here, *(self.ready.get(x, here) for x in node.inputs)])
        if pointwise or isinstance(node.op, ConvBackwardWeights | Matmul):
            for value in node.inputs:
                if value in self.copies or not self.lives.waits_for(value, node):
                    continue
                recipe = _Recipe(self.lives, value, node)
                if shares := not pointwise and self.can_wait(node, recipe.end):
                    at = max(at, recipe.end)
                if pointwise or shares or _is_costly(node, value):
                    self.repeat(recipe.steps)
        self.ready.update(dict.fromkeys(node.outputs, at))
        if at == here:
            self.nodes += [node.reading(self.copies), *self.delayed.pop(here, [])]
        else:
            self.delayed[at].append(node.reading(self.copies))


def recompute_activations(graph: Graph) -> None:
    """Of the values inside a pointwise function and its result, only its input need be kept."""
    activations = _Activations(graph)
    for node in graph.nodes:
        activations.add(node)
    graph.nodes = activations.nodes


def _frozen_copy(node: Node) -> Node:
    """A batch norm, with its epilogue if it has one, on the statistics that it has found."""
    if isinstance(node.op, Fused):
        norm, alone = node.parts
        first = _frozen_copy(norm)
        second = _copy(alone.reading({norm.outputs[0]: first.outputs[0]}))
        assert isinstance(first.op, Norm)
        return replace(
            _copy(node),
            op=replace(node.op, anchor=first.op),
            inputs=first.inputs + node.inputs[len(norm.inputs) :],
            outputs=second.outputs,
            parts=(first, second),
        )
    assert isinstance(node.op, Norm)
    copy, op = _copy(node), replace(node.op, frozen=True, keeps_affine=False)
    statistics = [] if node.op.frozen else node.outputs[1:3]
    return replace(copy, op=op, inputs=node.inputs + statistics, outputs=copy.outputs[:1])


def _normalize_again(edit: Rewriter, node: Node) -> None:
    x, y = node.inputs[0], node.outputs[0]
    if len(edit.readers[y]) != 2:
        return
    conv, back = edit.readers[y]
    if not (conv and back and edit.is_free(back) and isinstance(anchor_of(conv.op), Conv)):
        return
    # In a chain neither y nor its copy leaves the cache, so a clip is faster made again.
    terms_after = node.op.epilogue.terms if isinstance(node.op, Fused) and node.op.epilogue else ()
    compiled = [getattr(term.op, "function", "") for term in terms_after] in ([], ["clip"])
    both = anchor_of(back.op)
    sliced = compiled and isinstance(both, ConvBackward) and both.sliced
    chained = sliced or (node.by_samples and back.by_samples)
    kept_anyway = any(r and isinstance(anchor_of(r.op), NormBackward) for r in edit.readers[x])
    if kept_anyway and (_is_costly(back, y) or chained):
        again = _frozen_copy(node)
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
            _normalize_again(edit, node)
    edit.finish()


def _widen_again(edit: Rewriter, node: Node) -> None:
    readers = [r for y in node.outputs for r in edit.readers[y]]
    late = {r for r in readers if r and isinstance(anchor_of(r.op), ConvBackward)}
    early = [r for r in readers if r not in late]
    if len(late) != 1 or len(early) != 1 or not all(r and r.by_samples for r in readers):
        return
    if edit.is_free(back := late.pop()):
        fresh = {y: Value(y.spec, y.device) for part in (node, *node.parts) for y in part.outputs}

        def copied(old: Node) -> Node:
            outputs, parts = [fresh[y] for y in old.outputs], tuple(map(copied, old.parts))
            return replace(_copy(old.reading(fresh)), outputs=outputs, parts=parts)

        edit.replace(back, [], copied(node), back.reading(fresh))


def recompute_widenings(graph: Graph) -> None:
    """In chains of samples, what a thin 1x1 convolution gives a depthwise one is never stored."""
    edit = Rewriter(graph)
    for node in graph.nodes:
        op = anchor_of(node.op)
        if node.by_samples and isinstance(op, Conv) and op.groups == 1:
            small = all(2 * x.spec.size <= node.outputs[0].spec.size for x in node.inputs)
            if small and node.inputs[0].shape[1] <= _MOST_NARROW:
                _widen_again(edit, node)
    edit.finish()
