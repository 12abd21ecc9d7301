"""Fuses normalization with the sum and the clip that follow it, forward and backward."""

from __future__ import annotations

from dataclasses import replace

from kancil._engine.ir import Op, Spec, Value, int32
from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import Rewriter, drop_dead_nodes
from kancil._ops.norm import Norm, NormBackward
from kancil._ops.pointwise import Unary, UnaryBackward

# For the value that a clip's gradient reads: the normalization, and the mask that stands in for it.
Masks = dict[tuple[Op, Value], tuple[Node, Value]]


def is_ours(node: Node) -> bool:
    assert isinstance(node.op, Norm | NormBackward)
    on_onednn = node.op.groups == 0 and (node.op.onednn or node.device.kernels == "onednn")
    return not on_onednn and node.inputs[0].spec.size > 0


def _fuse_forward(edit: Rewriter, node: Node, op: Norm, masks: Masks) -> None:
    inputs, (y, *statistics), absorbed = list(node.inputs), node.outputs, []
    if found := edit.following_sum(node, y):
        absorbed.append(found[0])
        inputs.append(found[1])
        op, y = replace(op, adds=True), found[0].outputs[0]
    clip, *others = edit.readers[y] or [None]
    unfused: list[Node] = []
    if clip and edit.is_free(clip) and type(clip.op) is Unary and clip.op.function == "clip":
        gradient = clip.op.backward()
        kept = y if clip.op.closed else clip.outputs[0]
        if all(kept is y and reader and reader.op == gradient for reader in others):
            if others:
                # It stays only if the gradient that reads the clip's input cannot take the mask.
                spare = [Value(value.spec, value.device) for value in statistics]
                unfused.append(Node(op, inputs, [y, *spare], node.device))
            absorbed.append(clip)
            op, y = replace(op, low=clip.op.a, high=clip.op.b), clip.outputs[0]
            if any(reader and reader.op == gradient for reader in edit.readers[kept]):
                statistics.append(Value(Spec((1,), int32), node.device))
                masks[gradient, kept] = node, statistics[-1]
                op = replace(op, masks=True, gate=(gradient.a, gradient.b))
    if absorbed:
        edit.fuse(node, absorbed, *unfused, Node(op, inputs, [y, *statistics], node.device))


def _fuse_backward(edit: Rewriter, node: Node, op: NormBackward, masks: Masks) -> None:
    x, g, *parameters = node.inputs
    dy, extras, chain = g, [], []
    maker = edit.producers.get(dy)
    if maker and edit.is_free(maker) and isinstance(maker.op, UnaryBackward):
        norm, mask = masks.get((maker.op, maker.inputs[0]), (None, None))
        # A mask's bits follow the pieces of one input under one grouping.
        if norm and mask and norm.inputs[0] is x and _grouping(norm) == op.groups:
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
    edit.fuse(chain[0], [node, *chain[1:]], fused)


def _grouping(norm: Node) -> int:
    assert isinstance(norm.op, Norm)
    return norm.op.groups


def fuse_norms(graph: Graph) -> None:
    masks: Masks = {}
    before = graph.nodes
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, Norm) and is_ours(node) and not node.op.epilogue:
            _fuse_forward(edit, node, node.op, masks)
    edit.finish()
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, NormBackward) and is_ours(node) and not node.op.prologue:
            _fuse_backward(edit, node, node.op, masks)
    edit.finish()
    if any(isinstance(node.op, Unary) and node.op.closed for node in before):
        drop_dead_nodes(graph)
