"""Folds a frozen norm into the convolution before it, and joins a convolution's gradients."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from kancil import _core
from kancil._engine.dispatch import describe, plain_layout
from kancil._engine.ir import Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes import terms
from kancil._graph.passes.rewrite import NewNodes, Rewriter
from kancil._ops.conv import Conv, ConvBackward, ConvBackwardData, ConvBackwardWeights
from kancil._ops.expression import MOST_TERMS
from kancil._ops.matmul import Matmul
from kancil._ops.norm import Norm
from kancil._ops.pointwise import ADD, MUL, Binary, Unary
from kancil._ops.shape import Reshape


def _folded(conv: Node, norm: Node, eps: float) -> tuple[list[Node], list[Value]]:
    """Nodes that compute the folded weight and bias, and those two."""
    nodes = NewNodes(conv.device)
    run = nodes.run
    _, w, *b = conv.inputs
    _, scale, bias, mean, variance = norm.inputs
    gain = run(Binary("div"), scale, run(Unary("sqrt"), run(Unary("affine", 1, eps), variance)))
    offset = run(Binary("sub"), b[0], mean) if b else run(Unary("affine", -1), mean)
    per_filter = run(Reshape(w.shape[:1] + (1,) * (len(w.shape) - 1)), gain)
    return nodes, [run(MUL, w, per_filter), run(ADD, run(MUL, offset, gain), bias)]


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
    edit.fuse(node, absorbed, *before, Node(op, inputs, [y], node.device))


def _after_norm(edit: Rewriter, x: Value, w: Value) -> Node | None:
    """The convolution of `x` and `w`, if a batch norm makes `x` and the two can form a chain."""
    norm = edit.producers.get(x)
    for _ in range(MOST_TERMS):
        if norm and terms.is_pointwise(norm):
            norm = edit.producers.get(max(norm.inputs, key=lambda value: value.spec.size))
    if not (norm and isinstance(norm.op, Norm) and not norm.op.groups and not norm.op.onednn):
        return None
    convs = (n for n in edit.readers[x] if n and edit.is_free(n) and isinstance(n.op, Conv))
    return next((conv for conv in convs if conv.inputs[:2] == [x, w]), None)


def _runs_by_slices(op: ConvBackward, inputs: list[Value]) -> bool:
    """That depends on the threads, and on whether a vector of channels fits the cache."""
    specs = tuple(x.spec for x in inputs)
    request, layouts = describe(replace(op, sliced=True), specs)[1], [*map(plain_layout, specs)]
    return _core.prepare(inputs[0].device._native, request, layouts).slices > 0


def fuse_gradients(graph: Graph, chains: bool) -> None:
    """With `chains`, a depthwise convolution after a norm is given kernels that can join it."""
    edit = Rewriter(graph)
    for first, second in pairwise(graph.nodes):
        op = first.op
        if (
            not isinstance(op, ConvBackwardWeights)
            or op.groups != op.shape[0]
            or op.shape[1] != 1
            or op.groups == 1
        ):
            continue
        x, dy = first.inputs
        if second.op != op.turned(ConvBackwardData, x.shape) or second.inputs[0] is not dy:
            continue
        inputs = [*second.inputs, x]
        if inputs[1].shape != op.shape or not edit.is_ready(inputs[1], first) or not x.spec.size:
            continue
        both = op.turned(ConvBackward, x.shape)
        conv = _after_norm(edit, x, inputs[1]) if chains else None
        if conv and isinstance(conv.op, Conv) and _runs_by_slices(both, inputs):
            both = replace(both, sliced=True)
            edit.replace(conv, [], replace(conv, op=replace(conv.op, sliced=True)))
        outputs, parts = second.outputs + first.outputs, (first, second)
        edit.fuse(first, [second], Node(both, inputs, outputs, first.device, parts=parts))
    edit.finish()


def fuse_convolutions(graph: Graph) -> None:
    """For inference only. It also marks the weights of matrix products for packing."""
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, Conv) and node.outputs[0].spec.size:
            _fuse(edit, node, node.op)
        elif isinstance(node.op, Matmul) and node.inputs[1] in graph.sources:
            edit.replace(node, [], replace(node, op=replace(node.op, packs=True)))
    edit.finish()
