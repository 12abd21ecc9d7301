"""Fuses convolutions with the norm, sum and activation after them, and their two gradients."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from kancil import _core
from kancil._dispatch import describe, plain_layout
from kancil._graph.graph import Graph, Node
from kancil._graph.rewrite import Rewriter
from kancil._ir import Op, Value
from kancil._ops.conv import Conv, ConvBackward, ConvBackwardData, ConvBackwardWeights
from kancil._ops.elementwise import ADD, MUL, Binary, Unary
from kancil._ops.norm import Norm
from kancil._ops.shape import Reshape


def _folded(conv: Node, norm: Node, eps: float) -> tuple[list[Node], list[Value]]:
    """Nodes that compute the folded weight and bias, and those two."""
    nodes = []

    def run(op: Op, *xs: Value) -> Value:
        nodes.append(Node.of(op, xs, conv.device))
        return nodes[-1].outputs[0]

    _, w, *b = conv.inputs
    _, scale, bias, mean, variance = norm.inputs
    gain = run(Binary("div"), scale, run(Unary("sqrt"), run(Unary("affine", 1, eps), variance)))
    offset = run(Binary("sub"), b[0], mean) if b else run(Unary("affine", -1), mean)
    per_filter = run(Reshape(w.shape[:1] + (1,) * (len(w.shape) - 1)), gain)
    return nodes, [run(MUL, w, per_filter), run(ADD, run(MUL, offset, gain), bias)]


def _has_kernel(op: Op, inputs: list[Value], node: Node) -> bool:
    specs = tuple(x.spec for x in inputs)
    try:
        _core.prepare(node.device._native, describe(op, specs)[1], list(map(plain_layout, specs)))
    except NotImplementedError:
        return False
    return True


def _fuse(edit: Rewriter, node: Node, op: Conv) -> None:
    inputs, y = list(node.inputs), node.outputs[0]
    op = replace(op, inference=True)
    before: list[Node] = []
    absorbed: list[Node] = []
    norm = edit.only_reader(y)
    if (
        norm
        and isinstance(norm.op, Norm)
        and norm.op.frozen
        and all(edit.is_ready(x, node) for x in norm.inputs[1:])
    ):
        before, inputs[1:] = _folded(node, norm, norm.op.eps)
        absorbed.append(norm)
        y = norm.outputs[0]
    found = edit.following_sum(node, y)
    if found and _has_kernel(replace(op, adds=True), [*inputs, found[1]], node):
        absorbed.append(found[0])
        inputs.append(found[1])
        op, y = replace(op, adds=True), found[0].outputs[0]
    reader = edit.only_reader(y)
    if reader and type(reader.op) is Unary:
        fused = replace(op, activation=reader.op.function, a=reader.op.a, b=reader.op.b)
        if _has_kernel(fused, inputs, node):
            absorbed.append(reader)
            op, y = fused, reader.outputs[0]
    edit.replace(node, absorbed, *before, Node(op, inputs, [y], node.device))


def fuse_gradients(graph: Graph) -> None:
    edit = Rewriter(graph)
    for first, second in pairwise(graph.nodes):
        op = first.op
        if not isinstance(op, ConvBackwardWeights) or op.groups == 1:
            continue
        x, dy = first.inputs
        if second.op == op.turned(ConvBackwardData, x.shape) and second.inputs[0] is dy:
            both, inputs = op.turned(ConvBackward, x.shape), [*second.inputs, x]
            same = inputs[1].shape == op.shape and edit.is_ready(inputs[1], first)
            if same and x.spec.size and _has_kernel(both, inputs, first):
                outputs = second.outputs + first.outputs
                edit.replace(first, [second], Node(both, inputs, outputs, first.device))
    edit.finish()


def fuse_convolutions(graph: Graph) -> None:
    """For inference only."""
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, Conv) and node.outputs[0].spec.size:
            _fuse(edit, node, node.op)
    edit.finish()
