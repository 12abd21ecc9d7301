"""Gives a sum of two gradients to the kernel that computes the later one."""

from __future__ import annotations

from dataclasses import replace

from kancil._graph.graph import Graph, Node
from kancil._graph.rewrite import Rewriter, has_kernel
from kancil._ops.conv import ConvBackwardData
from kancil._ops.norm import NormBackward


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
            edit.replace(node, [total], Node(op, inputs, outputs, node.device))
    edit.finish()
