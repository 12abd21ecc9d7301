"""Fuses normalization with the sum and the clip that follow it, forward and backward."""

from __future__ import annotations

from dataclasses import replace

from kancil._graph.graph import Graph, Node
from kancil._graph.rewrite import Rewriter
from kancil._ir import Spec, Value, int32
from kancil._ops.elementwise import Unary, UnaryBackward
from kancil._ops.norm import Norm, NormBackward

# For a clip's output: the normalization's input, and the mask that stands in for that output.
Masks = dict[Value, tuple[Value, Value]]


def _is_ours(node: Node) -> bool:
    assert isinstance(node.op, Norm | NormBackward)
    on_onednn = node.op.groups == 0 and (node.op.onednn or node.device.kernels == "onednn")
    return not on_onednn and node.inputs[0].spec.size > 0


def _fuse_forward(edit: Rewriter, node: Node, op: Norm, masks: Masks) -> None:
    inputs, (y, *statistics), absorbed = list(node.inputs), node.outputs, []
    if found := edit.following_sum(node, y):
        absorbed.append(found[0])
        inputs.append(found[1])
        op, y = replace(op, adds=True), found[0].outputs[0]
    clip = edit.only_reader(y)
    if clip and type(clip.op) is Unary and clip.op.function == "clip":
        absorbed.append(clip)
        op, y = replace(op, low=clip.op.a, high=clip.op.b), clip.outputs[0]
        gradient = UnaryBackward("clip", op.low, op.high)
        if any(reader and reader.op == gradient for reader in edit.readers[y]):
            masks[y] = node.inputs[0], Value(Spec((1,), int32), node.device)
            statistics.append(masks[y][1])
            op = replace(op, masks=True)
    if absorbed:
        edit.replace(node, absorbed, Node(op, inputs, [y, *statistics], node.device))


def _fuse_backward(edit: Rewriter, node: Node, op: NormBackward, masks: Masks) -> None:
    x, g, *parameters = node.inputs
    dy, extras, chain = g, [], []
    maker = edit.producers.get(dy)
    if maker and edit.is_free(maker) and isinstance(maker.op, UnaryBackward):
        source, mask = masks.get(maker.inputs[0], (None, None))
        # A mask's bits follow the pieces of one input under one grouping.
        if mask and source is x and _grouping(edit, maker.inputs[0]) == op.groups:
            chain.append(maker)
            extras.append(mask)
            op, dy = replace(op, masks=True), maker.inputs[1]
            maker = edit.producers.get(dy) if edit.only_reader(dy) else None
    if maker and edit.is_sum(maker):
        chain.append(maker)
        extras.append(maker.inputs[1])
        op, dy = replace(op, adds=True), maker.inputs[0]
    if not chain or not all(edit.is_ready(value, chain[0]) for value in (x, *parameters)):
        return
    shared = len(edit.readers[g]) > 1
    fused = Node(
        replace(op, keeps_gradient=shared),
        [x, dy, *parameters, *extras],
        [*node.outputs, *[g] * shared],
        node.device,
    )
    edit.replace(chain[0], [node, *chain[1:]], fused)


def _grouping(edit: Rewriter, y: Value) -> int:
    op = edit.producers[y].op
    assert isinstance(op, Norm)
    return op.groups


def fuse_norms(graph: Graph) -> None:
    masks: Masks = {}
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, Norm) and _is_ours(node):
            _fuse_forward(edit, node, node.op, masks)
    edit.finish()
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, NormBackward) and _is_ours(node):
            _fuse_backward(edit, node, node.op, masks)
    edit.finish()
