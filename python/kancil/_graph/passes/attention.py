"""Recognizes attention that is written out, so that its scores are never all stored.

A match is a chain from the product of q and kᵀ through softmax to the product with v, and in
training the chain of their gradients. Nothing else may read a value inside either.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kancil import _core
from kancil._engine.ir import Op, Value, float32
from kancil._graph.graph import Graph, Node
from kancil._graph.passes.nan_guards import move_nan_guards
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.attention import Attention, RandomKey, worth_keeping
from kancil._ops.create import Fill, Random
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import Binary, Sum
from kancil._ops.shape import Reshape, Transpose
from kancil._ops.softmax import Softmax, SoftmaxBackward

_KINDS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mul_or_zero": "&"}
_LEFT_TURNED, _RIGHT_TURNED = Matmul(True, False), Matmul(False, True)


class _Step(NamedTuple):
    """Arithmetic on a tensor that keeps its shape. One that multiplies is its own gradient."""

    kind: str
    operand: Value

    @property
    def scales(self) -> bool:
        return self.kind in "*/" and self.operand.spec.size == 1


def _step(node: Node, x: Value) -> _Step | None:
    if not isinstance(node.op, Binary) or node.outputs[0].spec != (x.shape, float32):
        return None
    kind, (a, b) = _KINDS.get(node.op.function), node.inputs
    if not kind or a is b or (b is x and kind not in "+*"):
        return None
    return _Step(kind, b if a is x else a)


class _Chain:
    """The nodes found so far. Each search takes in the node that it finds, and gives its result."""

    def __init__(self, edit: Rewriter, *nodes: Node) -> None:
        self.edit, self.nodes = edit, list(nodes)

    def reader(self, x: Value | None, fits: Callable[[Node], object]) -> Value | None:
        node = next((n for n in self.edit.readers[x] if n and fits(n)), None) if x else None
        self.nodes += [node] if node else []
        return node.outputs[0] if node else None

    def result(self, op: Op, *inputs: Value | None) -> Value | None:
        ops = (op, replace(op, folds=True)) if isinstance(op, Matmul) else (op,)
        return self.reader(inputs[0], lambda node: node.op in ops and node.inputs == [*inputs])

    def copied(self, x: Value) -> Value:
        """`x` after any copies, such as dropout makes in eval mode."""
        copy = self.result(Reshape(x.shape), x)
        return self.copied(copy) if copy else x

    def stepped(self, x: Value | None, step: _Step) -> Value | None:
        return self.reader(x, lambda node: x and _step(node, x) == step)

    def any_step(self, x: Value) -> tuple[_Step | None, Value]:
        y = self.reader(x, lambda node: _step(node, x))
        return (_step(self.nodes[-1], x), self.copied(y)) if y else (None, x)


class _Forward(NamedTuple):
    nodes: list[Node]  # from one product to the other
    steps: list[_Step]
    probabilities: Value
    dropout: _Step | None


def _forward(edit: Rewriter, first: Node) -> _Forward | None:
    chain, steps = _Chain(edit, first), []
    step, x = chain.any_step(chain.copied(first.outputs[0]))
    while step:
        steps.append(step)
        step, x = chain.any_step(x)
    p = chain.result(Softmax(len(x.shape) - 1, len(x.shape)), x)
    if not p:
        return None
    dropout, x = chain.any_step(chain.copied(p))
    y = chain.reader(x, lambda node: node.op == Matmul() and node.inputs[:-1] == [x])
    fits = y and y.shape[:-1] == x.shape[:-1]
    return _Forward(chain.nodes, steps, p, dropout) if fits else None


class _Backward(NamedTuple):
    nodes: list[Node]
    dy: Value
    gradients: list[Value | None]  # of q, kᵀ, v and one step's operand
    learned: int  # which step, or -1


def _dy(edit: Rewriter, f: _Forward) -> Value | None:
    """What meets the weights for v's gradient, or v for theirs."""
    (weights, v), y = f.nodes[-1].inputs, f.nodes[-1].outputs[0]
    for node in filter(None, edit.readers[weights]):
        if isinstance(node.op, Matmul) and node.op.transpose_a and node.inputs[1].spec == y.spec:
            return node.inputs[1]
    turned = [n.inputs[0] for n in edit.readers[v] if n and n.op == _RIGHT_TURNED]
    return turned[0] if turned and turned[0].spec == y.spec else None


def _backward(edit: Rewriter, f: _Forward, dy: Value) -> _Backward:
    chain, (q, kt), (weights, v) = _Chain(edit), f.nodes[0].inputs, f.nodes[-1].inputs
    rank = len(weights.shape)
    dv, dp = chain.result(_LEFT_TURNED, weights, dy), chain.result(_RIGHT_TURNED, dy, v)
    dp = chain.stepped(dp, f.dropout) if f.dropout else dp
    ds = chain.result(SoftmaxBackward(rank - 1, rank), f.probabilities, dp)
    slopes: dict[int, Value] = {}
    for i, step in reversed(list(enumerate(f.steps))):
        if step.kind in "*/&":
            ds = chain.stepped(ds, step)
        elif ds and step.kind == "+" and step.operand.shape[-1:] == ds.shape[-1:]:
            slopes[i] = ds
    dq, dkt = chain.result(_RIGHT_TURNED, ds, kt), chain.result(_LEFT_TURNED, q, ds)
    for i, slope in slopes.items():
        shape = (*[1] * rank, *f.steps[i].operand.shape)[-rank:]
        axes = tuple(axis for axis, n in enumerate(slope.shape) if n != shape[axis])
        dmask = chain.result(Sum(axes), slope) if axes else slope
        if dmask and not set(edit.readers[dmask]) <= set(chain.nodes):
            return _Backward(chain.nodes, dy, [dq, dkt, dv, dmask], i)
    return _Backward(chain.nodes, dy, [dq, dkt, dv, None], -1)


class _Fusion:
    """The nodes that take the place of a match."""

    def __init__(self, edit: Rewriter, f: _Forward, b: _Backward | None) -> None:
        self.edit, self.f, self.b = edit, f, b
        self.device = f.nodes[0].device
        self.old_forward, self.old_backward = list(f.nodes), list(b.nodes) if b else []
        self.gradients: list[Value | None] = list(b.gradients) if b else [None] * 4
        self.sides, self.factors, self.masks = list(f.nodes[0].inputs), [], list(f.steps)
        while self.masks and self.masks[0].scales:
            self.factors.append(self.masks.pop(0))
        self.draw = edit.producers.get(f.dropout.operand) if f.dropout else None
        self.new: list[Node] = []

    def only_within(self, x: Value) -> bool:
        return set(self.edit.readers[x]) <= {*self.old_forward, *self.old_backward}

    def is_possible(self) -> bool:
        old, y = self.old_forward + self.old_backward, self.f.nodes[-1].outputs[0]
        inner = {node.outputs[0] for node in old} - {y, *self.gradients}
        outer = {*self.sides, self.f.nodes[-1].inputs[1], *(step.operand for step in self.f.steps)}
        if step := self.f.dropout:
            op = self.draw and self.draw.op
            drawn = isinstance(op, Random) and (op.distribution, op.shape)
            if step.kind != "*" or drawn != ("bernoulli", self.f.probabilities.shape):
                return False
            inner.add(step.operand)
        return (
            all(self.edit.is_free(node) and node.device is self.device for node in old)
            and all(map(self.only_within, inner))
            and inner.isdisjoint([*outer, self.b and self.b.dy])
            and all(x.spec.size for x in outer)
            and all(self.edit.is_ready(y, node) for node in self.old_backward)
        )

    def absorb_scale(self, side: int) -> None:
        """Takes in a number that q or kᵀ was multiplied or divided by."""
        x, gradient = self.sides[side], self.gradients[side]
        node = self.edit.producers.get(x)
        step = node and self.edit.is_free(node) and _step(node, node.inputs[0])
        uses = [self.sides[not side], self.f.nodes[-1].inputs[1], *(m.operand for m in self.masks)]
        if not (node and step and step.scales and self.only_within(x) and x not in uses):
            return
        if gradient:
            back = self.edit.only_reader(gradient)
            if not back or _step(back, gradient) != step:
                return
            self.gradients[side] = back.outputs[0]
            self.old_backward.append(back)
        self.sides[side] = node.inputs[0]
        self.old_forward.append(node)
        self.factors.append(step)

    def emit(self, op: Op, *inputs: Value) -> Value:
        self.new.append(Node.of(op, inputs, self.device))
        return self.new[-1].outputs[0]

    def turned(self, x: Value) -> Value:
        *leading, row, column = range(len(x.shape))
        return self.emit(Transpose((*leading, column, row)), x)

    def scale(self) -> Value:
        if [step.kind for step in self.factors] == ["*"]:
            return self.factors[0].operand
        scale = self.emit(Fill((), float32, 1))
        for kind, operand in self.factors:
            scale = self.emit(Binary("mul" if kind == "*" else "div"), scale, operand)
        return scale

    def key(self, draw: Node, op: Random) -> Value:
        """It is drawn where the mask was, so that the draws keep their order."""
        node = Node.of(RandomKey(stream=op.stream), draw.inputs, draw.device)
        node.outputs[1] = draw.outputs[1]
        self.edit.replace(draw, [], node)
        return node.outputs[0]

    def finish(self, at: Node, old: list[Node], main: Node) -> None:
        main.work = tuple(label for node in old for label in node.labels)
        self.edit.replace(at, old, *self.new)
        self.new = []

    def apply(self) -> None:
        last, masks = self.f.nodes[-1], [mask.operand for mask in self.masks]
        inputs = [self.sides[0], self.turned(self.sides[1]), last.inputs[1], self.scale(), *masks]
        keeps = bool(self.old_backward) and worth_keeping(inputs[1].shape, inputs[2].shape)
        op = Attention("".join(mask.kind for mask in self.masks), keeps_weights=keeps, strict=True)
        if self.draw and isinstance(random := self.draw.op, Random):
            op = replace(op, dropout=(random.a, random.b))
            inputs.append(self.key(self.draw, random))
        self.emit(op, *inputs)
        forward = self.new[-1]
        forward.outputs[0] = last.outputs[0]
        self.finish(last, self.old_forward, forward)
        if self.b and self.old_backward:
            self.apply_backward(op, [*inputs, *forward.outputs, self.b.dy], self.b.learned)

    def apply_backward(self, op: Attention, inputs: list[Value], step: int) -> None:
        learned = step - (len(self.f.steps) - len(self.masks)) if step >= 0 else -1
        self.emit(op.backward([g is not None for g in self.gradients[:3]], learned), *inputs)
        backward = self.new[-1]
        for i, (x, gradient) in enumerate(zip(backward.outputs, self.gradients, strict=True)):
            if gradient:
                x = self.turned(x) if i == 1 else x
                if x.spec.size > gradient.spec.size:
                    x = self.emit(Sum(tuple(range(len(x.shape) - 2))), x)
                self.new.append(Node(Reshape(gradient.shape), [x], [gradient], self.device))
        self.finish(
            min(self.old_backward, key=self.edit.order.__getitem__), self.old_backward, backward
        )


def fuse_attention(graph: Graph) -> None:
    """oneDNN's products stay where they were asked for, and where they have AMX."""
    move_nan_guards(graph)
    edit = Rewriter(graph)
    for node in graph.nodes:
        if node.op != Matmul() or len(node.inputs) > 2 or node.device.kernels == "onednn":
            continue
        if node.device.precision == "bfloat16" and _core.has_amx():
            continue
        if f := _forward(edit, node):
            dy = _dy(edit, f)
            fusion = _Fusion(edit, f, _backward(edit, f, dy) if dy else None)
            if fusion.is_possible():
                fusion.absorb_scale(0)
                fusion.absorb_scale(1)
                fusion.apply()
    edit.finish()
