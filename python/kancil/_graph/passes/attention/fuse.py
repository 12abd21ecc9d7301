"""Puts one kernel each way in the place of a match, if nothing else reads a value inside it."""

from __future__ import annotations

import math
from dataclasses import replace

from kancil import _core
from kancil._engine.ir import Shape, Value, float32
from kancil._graph.graph import Graph, Node
from kancil._graph.passes.attention.match import (
    Backward,
    Forward,
    Step,
    find_backward,
    find_forward,
    step_of,
)
from kancil._graph.passes.attention.nan_guards import move_nan_guards
from kancil._graph.passes.rewrite import NewNodes, Rewriter, work_of
from kancil._ops.attention import Attention, RandomKey, worth_keeping
from kancil._ops.create import Fill, Random
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import Binary, Sum
from kancil._ops.shape import Reshape, Transpose

_WIDE = 256  # from this width on, a tile's keys outgrow the cache, and whole products are quicker


def _batch(x: Value) -> Shape:
    return x.shape[:-2]


class _Fusion:
    """The nodes that take the place of a match."""

    def __init__(self, edit: Rewriter, f: Forward, b: Backward | None) -> None:
        self.edit, self.f, self.b = edit, f, b
        self.device = f.nodes[0].device
        self.old_forward, self.old_backward = list(f.nodes), list(b.nodes) if b else []
        self.gradients: list[Value | None] = list(b.gradients) if b else [None] * 4
        self.sides, self.masks = list(f.nodes[0].inputs), list(f.steps)  # the sides are q and kᵀ
        self.factors: list[Step] = []
        while self.masks and self.masks[0].scales:
            self.factors.append(self.masks.pop(0))
        self.draw = edit.producers.get(f.dropout.operand) if f.dropout else None
        self.new = NewNodes(self.device)
        # The scores' batch may be reshaped on the way. The kernel takes the masks' view of it.
        self.ends = _batch(f.nodes[0].outputs[0]), _batch(f.nodes[-1].outputs[0])
        self.batches = {s.shape[:-2] for s in f.steps if math.prod(_batch(s.operand)) > 1}
        self.batch = min(self.batches, default=self.ends[0])

    def shares_one_batch(self) -> bool:
        """An operand that is broadcast over the batch cannot be reshaped with it."""
        operands = zip([*self.sides, self.f.nodes[-1].inputs[1]], (0, 0, 1), strict=True)
        return len(self.batches) < 2 and all(
            self.ends[end] in (self.batch, _batch(x)) for x, end in operands
        )

    def is_worthwhile(self) -> bool:
        """Wide heads stay apart for as long as their scores are no larger than q, k, v and y."""
        (width, keys), value_width = self.sides[1].shape[-2:], self.f.nodes[-1].inputs[1].shape[-1]
        return max(width, value_width) < _WIDE or keys > 2 * (width + value_width)

    def only_within(self, x: Value) -> bool:
        return set(self.edit.readers[x]) <= {*self.old_forward, *self.old_backward}

    def is_possible(self) -> bool:
        old, y = self.old_forward + self.old_backward, self.f.nodes[-1].outputs[0]
        inner = {node.outputs[0] for node in old} - {y, *self.gradients}
        outer = {*self.sides, self.f.nodes[-1].inputs[1], *(step.operand for step in self.f.steps)}
        if step := self.f.dropout:
            op = self.draw and self.draw.op
            drawn = isinstance(op, Random) and (op.distribution, op.shape)
            if step.kind != "*" or drawn != ("bernoulli", step.shape):
                return False
            inner.add(step.operand)
        return (
            all(self.edit.is_free(node) and node.device is self.device for node in old)
            and self.shares_one_batch()
            and all(map(self.only_within, inner))
            and inner.isdisjoint([*outer, self.b and self.b.dy])
            and all(x.spec.size for x in outer)
            and all(self.edit.is_ready(y, node) for node in self.old_backward)
        )

    def absorb_scale(self, side: int) -> None:
        """Takes in a number that q or kᵀ was multiplied or divided by."""
        x, gradient = self.sides[side], self.gradients[side]
        node = self.edit.producers.get(x)
        step = node and self.edit.is_free(node) and step_of(node, node.inputs[0])
        uses = [self.sides[not side], self.f.nodes[-1].inputs[1], *(m.operand for m in self.masks)]
        uses += [self.b.dy] if self.b else []
        if not (node and step and step.scales and self.only_within(x) and x not in uses):
            return
        if gradient:
            back = self.edit.only_reader(gradient)
            if not back or step_of(back, gradient) != step:
                return
            self.gradients[side] = back.outputs[0]
            self.old_backward.append(back)
        self.sides[side] = node.inputs[0]
        self.old_forward.append(node)
        self.factors.append(step)

    def turned(self, x: Value) -> Value:
        *leading, row, column = range(len(x.shape))
        return self.new.run(Transpose((*leading, column, row)), x)

    def rebatched(self, x: Value, batch: Shape) -> Value:
        """`x`, which met the scores while they had that batch, as the kernel takes it."""
        if batch == self.batch:
            return x
        leading = self.batch if math.prod(_batch(x)) > 1 else (1,) * len(self.batch)
        return self.new.run(Reshape((*leading, *x.shape[-2:])), x)

    def scale(self) -> Value:
        if [step.kind for step in self.factors] == ["*"]:
            return self.factors[0].operand
        scale = self.new.run(Fill((), float32, 1))
        for kind, operand, _ in self.factors:
            scale = self.new.run(Binary("mul" if kind == "*" else "div"), scale, operand)
        return scale

    def key(self, draw: Node, op: Random) -> Value:
        """It is drawn where the mask was, so that the draws keep their order."""
        node = Node.of(RandomKey(stream=op.stream), draw.inputs, draw.device)
        node.outputs[1] = draw.outputs[1]
        self.edit.replace(draw, [], node)
        return node.outputs[0]

    def finish(self, at: Node, old: list[Node], main: Node) -> None:
        main.work = work_of(sorted(old, key=self.edit.order.__getitem__))
        self.edit.replace(at, old, *self.new)
        self.new.clear()

    def apply(self) -> None:
        last, (before, after) = self.f.nodes[-1], self.ends
        q, k = (self.rebatched(x, before) for x in (self.sides[0], self.turned(self.sides[1])))
        masks = [self.rebatched(mask.operand, mask.shape[:-2]) for mask in self.masks]
        inputs = [q, k, self.rebatched(last.inputs[1], after), self.scale(), *masks]
        keeps = self.b is not None and worth_keeping(inputs[1].shape, inputs[2].shape)
        op = Attention("".join(mask.kind for mask in self.masks), keeps_weights=keeps, strict=True)
        if self.draw and isinstance(random := self.draw.op, Random):
            op = replace(op, dropout=(random.a, random.b))
            inputs.append(self.key(self.draw, random))
        y = self.new.run(op, *inputs)
        forward = self.new[-1]
        self.new.run(Reshape(last.outputs[0].shape), y, result=last.outputs[0])
        self.finish(last, self.old_forward, forward)
        if self.b:
            dy = self.rebatched(self.b.dy, after)
            self.apply_backward(op, [*inputs, *forward.outputs, dy], self.b.learned)

    def apply_backward(self, op: Attention, inputs: list[Value], step: int) -> None:
        learned = step - (len(self.f.steps) - len(self.masks)) if step >= 0 else -1
        self.new.run(op.backward([g is not None for g in self.gradients[:3]], learned), *inputs)
        backward = self.new[-1]
        for i, (x, gradient) in enumerate(zip(backward.outputs, self.gradients, strict=True)):
            if gradient:
                x = self.turned(x) if i == 1 else x
                if x.spec.size > gradient.spec.size:  # its product folded the batch
                    x = self.new.run(Sum(tuple(range(len(x.shape) - 2))), x)
                self.new.run(Reshape(gradient.shape), x, result=gradient)
        earliest = min(self.old_backward, key=self.edit.order.__getitem__)
        self.finish(earliest, self.old_backward, backward)


def fuse_attention(graph: Graph) -> None:
    """oneDNN's products stay where they were asked for, and where they have AMX."""
    move_nan_guards(graph)
    edit = Rewriter(graph)
    for node in graph.nodes:
        if node.op != Matmul() or len(node.inputs) > 2 or node.device.kernels == "onednn":
            continue
        if node.device.precision == "bfloat16" and _core.has_amx():
            continue
        if f := find_forward(edit, node):
            fusion = _Fusion(edit, f, find_backward(edit, f))
            if fusion.is_worthwhile() and fusion.is_possible():
                fusion.absorb_scale(0)
                fusion.absorb_scale(1)
                fusion.apply()
    edit.finish()
