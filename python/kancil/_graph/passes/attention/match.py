"""Finds the chain from the product of q and kᵀ through softmax to the product with v, and in
training the chain of their gradients.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kancil._engine.ir import Op, Value, float32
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

    @property
    def scales(self) -> bool:
        return self.kind in "*/" and self.operand.spec.size == 1


def step_of(node: Node, x: Value) -> Step | None:
    if not isinstance(node.op, Binary) or node.outputs[0].spec != (x.shape, float32):
        return None
    kind, (a, b) = _KINDS.get(node.op.function), node.inputs
    if not kind or a is b or (b is x and kind not in "+*"):
        return None
    return Step(kind, b if a is x else a)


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

    def stepped(self, x: Value | None, step: Step) -> Value | None:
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


def _dy(edit: Rewriter, f: Forward) -> Value | None:
    """What meets the weights for v's gradient, or v for theirs."""
    (weights, v), y = f.nodes[-1].inputs, f.nodes[-1].outputs[0]
    for node in filter(None, edit.readers[weights]):
        if isinstance(node.op, Matmul) and node.op.transpose_a and node.inputs[1].spec == y.spec:
            return node.inputs[1]
    turned = [n.inputs[0] for n in edit.readers[v] if n and n.op == _RIGHT_TURNED]
    return turned[0] if turned and turned[0].spec == y.spec else None


def find_backward(edit: Rewriter, f: Forward) -> Backward | None:
    dy = _dy(edit, f)
    if not dy:
        return None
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
    # The operand that takes a gradient is the one whose slope something else reads.
    for i, slope in slopes.items():
        shape = (*[1] * rank, *f.steps[i].operand.shape)[-rank:]
        axes = tuple(axis for axis, n in enumerate(slope.shape) if n != shape[axis])
        dmask = chain.result(Sum(axes), slope) if axes else slope
        if dmask and not set(edit.readers[dmask]) <= set(chain.nodes):
            return Backward(chain.nodes, dy, [dq, dkt, dv, dmask], i)
    return Backward(chain.nodes, dy, [dq, dkt, dv, None], -1) if chain.nodes else None
