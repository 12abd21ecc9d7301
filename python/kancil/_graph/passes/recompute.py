"""Saves memory by normalizing again in the backward pass, where that is cheap beside its use."""

from __future__ import annotations

from dataclasses import replace

from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.conv import Conv, ConvBackward, ConvBackwardWeights
from kancil._ops.norm import Norm, NormBackward

# Multiply-adds for each input of a convolution, from which one more pass over that input costs a
# few percent of the convolution's three directions.
_COSTLY = 512


def _recompute(edit: Rewriter, node: Node, op: Norm) -> None:
    x, y = node.inputs[0], node.outputs[0]
    if len(edit.readers[y]) != 2:
        return
    conv, back = edit.readers[y]
    if not (conv and back and isinstance(conv.op, Conv)):
        return
    work = conv.outputs[0].spec.size * conv.inputs[1].spec.size // conv.inputs[1].shape[0]
    costly = isinstance(back.op, ConvBackwardWeights) and work >= _COSTLY * y.spec.size
    # In a chain neither y nor its copy leaves the cache, which is faster than keeping it.
    chained = isinstance(back.op, ConvBackward) and back.op.sliced
    kept_anyway = any(r and isinstance(r.op, NormBackward) for r in edit.readers[x])
    if not kept_anyway or not (costly or chained):
        return
    inputs = node.inputs if op.frozen else node.inputs + node.outputs[1:3]
    again = Node.of(replace(op, frozen=True, masks=False), inputs, node.device)
    again.work = tuple(f"{label} again" for label in node.labels)
    gradient = replace(back, inputs=[again.outputs[0] if v is y else v for v in back.inputs])
    edit.replace(back, [], again, gradient)


def recompute_norms(graph: Graph) -> None:
    """A batch norm's input is kept for its own gradient, so its output need not be kept too."""
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, Norm) and not (node.op.groups or node.op.adds or node.op.epilogue):
            _recompute(edit, node, node.op)
    edit.finish()
