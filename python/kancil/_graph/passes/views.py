"""Lowers the ops that rearrange elements to no kernel at all.

A reshape, transposition, slice or split gives views of its input's memory. A concat is the
reverse: its inputs move into the memory of its result, so that their kernels write them there.
"""

from __future__ import annotations

from kancil import _core
from kancil._engine.dispatch import describe
from kancil._engine.ir import Op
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


def _parts(node: Node, whole: Form) -> list[Form] | None:
    (x,), shapes = node.inputs, [y.shape for y in node.outputs]
    if isinstance(node.op, Reshape) and shapes == [x.shape]:
        return [whole]
    views = _core.views(request_of(node), whole.layout, shapes)
    if views is None:
        return None
    via = whole.via + node.labels * (not isinstance(node.op, Reshape))
    parts = []
    for y, (layout, offset) in zip(node.outputs, views, strict=True):
        block = whole.block if y.spec.size == x.spec.size else Block(layout, whole.block, offset)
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
        forms.define(y, part)
    return True


def places(node: Node, whole: _core.Layout) -> list[tuple[_core.Layout, int]] | None:
    """Each input's layout and offset in the result of a concat."""
    return _core.views(request_of(node), whole, [x.shape for x in node.inputs])


def _can_move(forms: Forms, form: Form, layout: _core.Layout, offset: int) -> bool:
    """Its block must be the step's own, and stay as aligned as its readers found it."""
    block = form.block
    own = forms.is_own(block) and not block.within
    return own and form.layout == layout and offset % ALIGNMENT == 0


def join(forms: Forms, node: Node, layout: _core.Layout, fixed: list[bool]) -> bool:
    """Inputs that are `fixed`, or lie otherwise than the result needs, are copied."""
    found = places(node, layout)
    if found is None:
        return False
    whole = Block(layout)
    for x, (part, offset), stays in zip(node.inputs, found, fixed, strict=True):
        form = forms.first(x)
        if not stays and _can_move(forms, form, part, offset):
            form.block.within, form.block.offset = whole, offset
            if form.block in forms.writer:
                forms.out.steps[forms.writer[form.block]].views += (*form.via, *node.labels)
        else:
            form = form._replace(via=form.via + node.labels)
            forms.copy(form, part, node.device, Block(part, whole, offset))
    forms.joined.add(whole)
    forms.define(node.outputs[0], Form(layout, whole, layout != layout.settled()))
    return True
