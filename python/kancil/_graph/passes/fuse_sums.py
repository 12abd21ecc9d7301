"""Gives a sum to the backward kernel that computes its later term, or takes a fused one back."""

from __future__ import annotations

from dataclasses import replace

from kancil._engine.ir import Op
from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import Rewriter, has_kernel
from kancil._ops.conv import Conv, ConvBackwardData
from kancil._ops.norm import Norm, NormBackward
from kancil._ops.pointwise import ADD, Unary


def fuse_sums(graph: Graph) -> None:
    edit = Rewriter(graph)
    for node in graph.nodes:
        if not isinstance(node.op, ConvBackwardData | NormBackward):
            continue
        found = edit.following_sum(node, node.outputs[0])
        if not found or not all(x.spec.size for x in node.inputs):
            continue
        total, other = found
        op, inputs = replace(node.op, accumulates=True), [*node.inputs, other]
        if has_kernel(op, inputs, node):
            outputs = [*total.outputs, *node.outputs[1:]]
            edit.fuse(node, [total], Node(op, inputs, outputs, node.device))
    edit.finish()


def adds_last_input(op: Op) -> bool:
    if isinstance(op, Conv | Norm):
        return op.adds
    return isinstance(op, ConvBackwardData | NormBackward) and op.accumulates


def unfused(node: Node) -> list[Node]:
    """The nodes that a convolution with a fused sum stands for."""
    op, device = node.op, node.device
    if isinstance(op, Conv):
        alone: Op = replace(op, adds=False, activation="")
    else:
        assert isinstance(op, ConvBackwardData)
        alone = replace(op, accumulates=False)
    nodes = [Node.of(alone, node.inputs[:-1], device)]
    nodes.append(Node.of(ADD, [*nodes[0].outputs, node.inputs[-1]], device))
    if isinstance(op, Conv) and op.activation:
        nodes.append(Node.of(Unary(op.activation, op.a, op.b), nodes[1].outputs, device))
    nodes[-1].outputs = node.outputs
    return nodes
