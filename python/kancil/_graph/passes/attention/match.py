"""Finds the chain from the product of q and kᵀ through softmax to the product with v, and in
training the chain of their gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kancil._engine.ir import Op, Shape, Value, float32
from kancil._graph.graph import Node
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import Binary, Sum
from kancil._ops.shape import Reshape
from kancil._ops.softmax import Softmax, SoftmaxBackward

_KINDS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mul_or_zero": "&"}
_LEFT_TURNED, _RIGHT_TURNED = Matmul(True, False), Matmul(False, True)


class Step(NamedTuple):
    """Arithmetic on a tensor that keeps its shape. One that multiplies is its own gradient."""

    kind: str
    operand: Value
    shape: Shape

    @property
    def scales(self) -> bool:
        return self.kind in "*/" and self.operand.spec.size == 1


def step_of(node: Node, x: Value) -> Step | None:
    if not isinstance(node.op, Binary) or node.outputs[0].spec != (x.shape, float32):
        return None
    kind, (a, b) = _KINDS.get(node.op.function), node.inputs
    if not kind or a is b or (b is x and kind not in "+*"):
        return None
    return Step(kind, b if a is x else a, x.shape)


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
        """`x` after any reshapes of its batch, or copies, such as dropout makes in eval mode."""
        copy = self.reader(x, lambda n: type(n.op) is Reshape and n.op.shape[-2:] == x.shape[-2:])
        return self.copied(copy) if copy else x

    def shaped(self, x: Value | None, shape: Shape) -> Value | None:
        return x if x and x.shape == shape else self.result(Reshape(shape), x)

    def stepped(self, x: Value | None, step: Step) -> Value | None:
        x = self.shaped(x, step.shape)
        return self.reader(x, lambda node: x and step_of(node, x) == step)

    def any_step(self, x: Value) -> tuple[Step | None, Value]:
        y = self.reader(x, lambda node: step_of(node, x))
        return (step_of(self.nodes[-1], x), self.copied(y)) if y else (None, x)


class Forward(NamedTuple):
    nodes: list[Node]  # from one product to the other
    steps: list[Step]
    probabilities: Value
    dropout: Step | None


def find_forward(edit: Rewriter, first: Node) -> Forward | None:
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
    return Forward(chain.nodes, steps, p, dropout) if fits else None


class Backward(NamedTuple):
    nodes: list[Node]
    dy: Value
    gradients: list[Value | None]  # of q, kᵀ, v and one step's operand
    learned: int  # which step, or -1


def _weights_gradient(edit: Rewriter, f: Forward) -> Node | None:
    """The product of dy and vᵀ. Other attentions may share both, so it is found from softmax."""
    readers = filter(None, edit.readers[f.probabilities])
    slope = next((n.inputs[1] for n in readers if isinstance(n.op, SoftmaxBackward)), None)
    node = edit.producers.get(slope) if slope else None
    while node and isinstance(node.op, Reshape | Binary):
        node = edit.producers.get(node.inputs[0])
    fits = node and node.op == _RIGHT_TURNED and node.inputs[1:] == f.nodes[-1].inputs[1:]
    return node if fits else None


def _dy(edit: Rewriter, weights: Value) -> Value | None:
    """What meets the weights for v's gradient."""
    for node in filter(None, edit.readers[weights]):
        if isinstance(node.op, Matmul) and node.op.transpose_a:
            return node.inputs[1]
    return None


def find_backward(edit: Rewriter, f: Forward) -> Backward | None:
    (q, kt), weights = f.nodes[0].inputs, f.nodes[-1].inputs[0]
    product = _weights_gradient(edit, f)
    dy = product.inputs[0] if product else _dy(edit, weights)
    if not dy or dy.spec != f.nodes[-1].outputs[0].spec:
        return None
    chain, p = _Chain(edit, *filter(None, [product])), f.probabilities
    dv, dp = chain.result(_LEFT_TURNED, weights, dy), product.outputs[0] if product else None
    dp = chain.shaped(chain.stepped(dp, f.dropout) if f.dropout else dp, p.shape)
    ds = chain.result(SoftmaxBackward(len(p.shape) - 1, len(p.shape)), p, dp)
    slopes: dict[int, Value] = {}
    for i, step in reversed(list(enumerate(f.steps))):
        ds = chain.shaped(ds, step.shape)
        if step.kind in "*/&":
            ds = chain.stepped(ds, step)
        elif ds and step.kind == "+" and step.operand.shape[-1:] == ds.shape[-1:]:
            slopes[i] = ds
    ds = chain.shaped(ds, f.nodes[0].outputs[0].shape)
    dq, dkt = chain.result(_RIGHT_TURNED, ds, kt), chain.result(_LEFT_TURNED, q, ds)
    # The operand that takes a gradient is the one whose slope something else reads.
    for i, slope in slopes.items():
        rank = len(slope.shape)
        shape = (*[1] * rank, *f.steps[i].operand.shape)[-rank:]
        axes = tuple(axis for axis, n in enumerate(slope.shape) if n != shape[axis])
        dmask = chain.result(Sum(axes), slope) if axes else slope
        if dmask and not set(edit.readers[dmask]) <= set(chain.nodes):
            return Backward(chain.nodes, dy, [dq, dkt, dv, dmask], i)
    return Backward(chain.nodes, dy, [dq, dkt, dv, None], -1) if chain.nodes else None
