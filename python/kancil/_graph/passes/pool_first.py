"""Moves a clip behind the max pool that reads it, where it has fewer values to work on."""

from __future__ import annotations

from kancil._engine.ir import Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.pointwise import Unary, UnaryBackward
from kancil._ops.pool import MaxPool, MaxPoolBackward


def _shrinks(pool: Node) -> bool:
    """Also false if a window might lie wholly in the padding, whose -inf must not be clipped."""
    op = pool.op
    return (
        type(op) is MaxPool
        and pool.outputs[0].spec.size < pool.inputs[0].spec.size
        and max(op.dilation) == 1
        and max(op.pad_begin + op.pad_end) < min(op.window)
    )


def _swap(edit: Rewriter, clip: Node, op: Unary) -> None:
    y = clip.outputs[0]
    pool, *later = edit.readers[y]
    if not pool or not edit.is_free(pool) or not _shrinks(pool) or len(later) > 1:
        return
    pooled, winners = pool.outputs
    # Among values that the clip makes equal, another wins, and only its own gradient hides that.
    if len(edit.readers[winners]) != len(later):
        return
    for back in later:
        if not back or back.op != UnaryBackward("clip", op.a, op.b) or back.inputs[0] is not y:
            return
        route = edit.producers.get(back.inputs[1])
        if not route or not isinstance(route.op, MaxPoolBackward) or route.inputs[1] is not winners:
            return
        if edit.only_reader(route.outputs[0]) is not back:
            return
        masked = Node.of(back.op, [pooled, route.inputs[0]], back.device)
        routed = Node(route.op, [masked.outputs[0], winners], back.outputs, route.device)
        edit.replace(back, [route], masked, routed)
    raw = Value(pooled.spec, pool.device)
    first = Node(pool.op, clip.inputs, [raw, winners], pool.device)
    edit.replace(pool, [clip], first, Node(op, [raw], [pooled], clip.device))


def pool_before_clipping(graph: Graph) -> None:
    edit = Rewriter(graph)
    for node in graph.nodes:
        op = node.op
        if type(op) is Unary and op.function == "clip" and edit.readers[node.outputs[0]]:
            _swap(edit, node, op)
    edit.finish()
