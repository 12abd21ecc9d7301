"""Carries the layouts that readers needed back to the kernels that could have written them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from kancil import _core
from kancil._engine.ir import Op, Value, float32
from kancil._graph.graph import Node
from kancil._graph.passes import views
from kancil._graph.passes.forms import Forms
from kancil._ops.expression import Pointwise
from kancil._ops.pointwise import Binary, Unary

Wishes = Mapping[Value, _core.Layout]


def _wide(layout: _core.Layout) -> _core.Layout:
    return layout.stored_as(_core.Storage.float32)


def _followed(node: Node) -> list[Value]:
    """The operands of a pointwise node that share a layout with its result."""
    if not isinstance(node.op, Unary | Binary | Pointwise):
        return []
    return [x for x in node.inputs if x.spec == node.outputs[0].spec and x.spec.dtype == float32]


def _passed_on(forms: Forms, node: Node, wish: _core.Layout | None) -> Wishes:
    """The layouts of the inputs that would give the result as wished, with no copy."""
    if views.joins(node):
        parts = views.movable(node, wish or _wide(forms.first(node.outputs[0]).layout))
        return {node.inputs[i]: layout for i, layout in parts.items()}
    if not wish:
        return {}
    if views.takes_apart(node):
        whole = _core.viewed(views.request_of(node), node.inputs[0].shape, wish)
        return {node.inputs[0]: whole} if whole else {}
    return dict.fromkeys(_followed(node), wish.settled())


def wishes_after(forms: Forms, nodes: list[Node], constants: Collection[Value]) -> Wishes:
    """From a first lowering. Gaps are wished only for values whose readers all take them."""
    wishes, dense = dict(forms.missed), {*forms.graph.results, *constants}
    for node in reversed(nodes):
        for y in node.outputs:
            if y in wishes and (y.spec.dtype != float32 or (wishes[y].gaps and y in dense)):
                del wishes[y]
        if not isinstance(node.op, Op):
            dense.update(node.inputs)
            continue
        wishes.update(_passed_on(forms, node, wishes.get(node.outputs[0])))
        if not (
            views.joins(node) or views.takes_apart(node) or views.request_of(node).takes_strides
        ):
            dense.update(node.inputs)
    return wishes


def _cheapest(forms: Forms, operands: Wishes, wish: _core.Layout | None) -> _core.Layout | None:
    """The layout that takes the fewest copies, if the operands and the reader differ."""
    wished = [wish.settled()] if wish else []
    given = sorted(map(_wide, operands.values()), key=lambda layout: layout.name == "plain")
    if len({*given, *wished}) < 2 or any(layout != layout.settled() for layout in given):
        return None

    def copies(layout: _core.Layout) -> int:
        lacking = sum(all(_wide(f.layout) != layout for f in forms.of[x]) for x in operands)
        return lacking + sum(wish != layout for wish in wished)

    return min(given + wished, key=copies)


def agreed(forms: Forms, node: Node, wishes: Wishes) -> Wishes:
    """The layouts to offer a pointwise node, whose result takes that of its operands."""
    offers = {x: forms.offered(x) for x in _followed(node)}
    if offers and (best := _cheapest(forms, offers, wishes.get(node.outputs[0]))):
        offers = {x: best.stored_as(own.storage) for x, own in offers.items()}
    # Rows with gaps between them may be read where they lie.
    spaced = {x: view for x in offers if (view := forms.offered(x, strides=True)).gaps}
    return offers | {x: view for x, view in spaced.items() if view.settled() == offers[x]}
