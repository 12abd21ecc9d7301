"""Lowers the ops that rearrange elements to no kernel at all.

A reshape, transposition, slice or split gives views of its input's memory. A concat is the
reverse: its inputs move into the memory of its result, so that their kernels write them there.
"""

from __future__ import annotations

import math

from kancil import _core
from kancil._engine.dispatch import describe
from kancil._engine.ir import Op, Value
from kancil._graph.graph import Node
from kancil._graph.passes import options
from kancil._graph.passes.forms import Forms
from kancil._graph.passes.steps import ALIGNMENT, Block, Form
from kancil._ops.shape import Concat, Reshape, Split, Strided, Transpose

_FEW = 16


def request_of(node: Node) -> _core.Request:
    assert isinstance(node.op, Op)
    return describe(node.op, tuple(x.spec for x in node.inputs))[1]


def _is_open(node: Node) -> bool:
    return options.enabled("views") and all(v.spec.size for v in node.inputs + node.outputs)


def takes_apart(node: Node) -> bool:
    return type(node.op) in (Reshape, Transpose, Strided, Split) and _is_open(node)


def joins(node: Node) -> bool:
    """A few numbers, such as an optimizer's settings, are better joined by one kernel."""
    return isinstance(node.op, Concat) and _is_open(node) and node.outputs[0].spec.size > _FEW


def _is_sliver(part: Value, parts: int, whole: _core.Layout) -> bool:
    """Whether it is too small to be worth keeping the whole in memory for as long as it lives."""
    return part.spec.size * max(8, 2 * parts) < math.prod(whole.shape)


def _parts(node: Node, whole: Form) -> list[Form] | None:
    (x,), shapes = node.inputs, [y.shape for y in node.outputs]
    if isinstance(node.op, Reshape) and shapes == [x.shape]:
        return [whole]
    views = _core.views(request_of(node), whole.layout, shapes)
    if views is None:
        return None
    via = tuple(dict.fromkeys(whole.via + node.labels * (not isinstance(node.op, Reshape))))
    parts = []
    for y, (layout, offset) in zip(node.outputs, views, strict=True):
        block = whole.block if y.spec.size == x.spec.size else whole.block.part(layout, offset)
        loose = layout != layout.settled() or block.start() % ALIGNMENT != 0
        parts.append(Form(layout, block, loose, via))
    return parts


def view(forms: Forms, node: Node) -> bool:
    """Defines the outputs as views, of the input's form that leaves them easiest to read."""
    found = [parts for whole in forms.exact(node.inputs[0]) if (parts := _parts(node, whole))]
    if not found:
        return False
    parts = min(found, key=lambda parts: sum(p.loose * (2 - bool(p.layout.strides)) for p in parts))
    for y, part in zip(node.outputs, parts, strict=True):
        root = part.block.root()
        cut = y.spec.size < node.inputs[0].spec.size and forms.is_own(root)
        if cut and _is_sliver(y, len(parts), root.layout):
            part = forms.copy(part, part.settled(), node.device)
        forms.define(y, part)
    return True


def _places(node: Node, whole: _core.Layout) -> list[tuple[_core.Layout, int]]:
    """Each input's layout and offset in the result of a concat."""
    return _core.views(request_of(node), whole, [x.shape for x in node.inputs]) or []


def movable(node: Node, whole: _core.Layout) -> dict[int, _core.Layout]:
    """The inputs of a concat that may lie in its result, with the layout that takes.

    They must stay as aligned as their readers found them.
    """
    return {
        i: layout
        for i, (layout, offset) in enumerate(_places(node, whole))
        if offset % ALIGNMENT == 0 and not _is_sliver(node.inputs[i], len(node.inputs), whole)
    }


def join(forms: Forms, node: Node, layout: _core.Layout, fixed: list[bool]) -> bool:
    """Inputs that are `fixed`, or lie otherwise than the result needs, are copied."""
    places = _places(node, layout)
    if not places:
        return False
    whole, moves = Block(layout), movable(node, layout)
    for i, (part, offset) in enumerate(places):
        form = forms.first(node.inputs[i])
        free = forms.is_own(form.block) and not form.block.within and not fixed[i]
        if free and i in moves and form.layout == part:
            form.block.within, form.block.offset = whole, offset
            if form.block in forms.writer:
                forms.out.steps[forms.writer[form.block]].views += (*form.via, *node.labels)
        else:
            form = form._replace(via=form.via + node.labels)
            forms.copy(form, part, node.device, Block(part, whole, offset))
    forms.joined.add(whole)
    forms.define(node.outputs[0], Form(layout, whole, layout != layout.settled()))
    return True
