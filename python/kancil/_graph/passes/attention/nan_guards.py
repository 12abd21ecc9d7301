"""Moves where(isnan(p), c, p) behind the product p @ v, so that attention is recognized.

PyTorch's exporters write it after the softmax for a boolean mask. A row of p is all NaN or free of
it, and its row of the product is NaN likewise, where c would have given c times the sums of v.
"""

from __future__ import annotations

from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import NewNodes, Rewriter
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import ADD, MASK, MUL, Binary, Sum
from kancil._ops.softmax import Softmax

_GUARD = [Binary("not_equal"), Binary("not_equal"), MASK, Binary("equal"), MASK, ADD, Matmul()]


def _move(edit: Rewriter, softmax: Node, nodes: list[Node]) -> None:
    p, (*guard, product) = softmax.outputs[0], nodes
    nan, bad, filled, good, kept, w = (node.outputs[0] for node in guard)
    numbers = guard[1].inputs[1], guard[2].inputs[0], guard[3].inputs[1]
    zero, c, other_zero = numbers
    v, y = product.inputs[1], product.outputs[0]
    wiring = [[p, p], [nan, zero], [c, bad], [nan, other_zero], [p, good], [filled, kept], [w, v]]
    inner = {p, nan, bad, filled, good, kept, w}
    if [node.inputs for node in nodes] != wiring or any(x.spec.size != 1 for x in numbers):
        return
    if w.spec != p.spec or v in inner or any(set(edit.readers[x]) - {*nodes} for x in inner):
        return
    new = NewNodes(product.device)
    moved = {p: new.run(Matmul(), p, v)}
    filling = new.run(MUL, c, new.run(Sum((len(v.shape) - 2,)), v))
    for node, op in zip(guard, _GUARD, strict=False):
        first, second = (moved.get(x, x) for x in node.inputs)
        moved[node.outputs[0]] = new.run(op, filling if node is guard[2] else first, second)
    new[-1].outputs = [y]
    edit.replace(product, guard, *new)


def move_nan_guards(graph: Graph) -> None:
    edit = Rewriter(graph)
    for i, node in enumerate(graph.nodes):
        if type(node.op) is Softmax and node.op.end == len(node.outputs[0].shape):
            following = graph.nodes[i + 1 : i + 1 + len(_GUARD)]
            if [other.op for other in following] == _GUARD:
                _move(edit, node, following)
    edit.finish()
