"""Gives each node its kernel. Layouts flow from kernel to kernel, and are copied where they clash.

A second lowering then wishes of each kernel the layout that its readers needed in the first.
"""

from __future__ import annotations

from collections.abc import Collection

from kancil import _core
from kancil._engine.dispatch import plain_layout
from kancil._engine.ir import Value
from kancil._graph.graph import Graph, Host, Node, Store
from kancil._graph.passes import options, samples, views
from kancil._graph.passes.forms import Forms
from kancil._graph.passes.steps import Block, Form, Lowered, Step
from kancil._graph.passes.stores import Stores
from kancil._graph.passes.wishes import Wishes, agreed, wishes_after
from kancil._ops.expression import Fused


class _Lowering:
    def __init__(self, forms: Forms, constants: Collection[Value], wishes: Wishes) -> None:
        self.forms, self.stores = forms, Stores(forms)
        self.constants, self.wishes = constants, wishes
        self.computed: list[Node] = []  # a node that ran unfused is followed by its parts

    def wished(self, node: Node) -> list[_core.Layout]:
        """What a kernel that takes strides is asked for."""
        wishes = [(y, self.wishes.get(y)) for y in node.outputs]
        return [wish if wish and wish.strides else plain_layout(y.spec) for y, wish in wishes]

    def prepare(self, node: Node) -> _core.Kernel:
        if isinstance(node.op, Host):
            layouts = [self.forms.offered(x) for x in node.inputs]
            return _core.Kernel(layouts, [plain_layout(y.spec) for y in node.outputs])
        if node.by_samples and (
            kernel := samples.kernel_for(node, [self.forms.offered(x) for x in node.inputs])
        ):
            return kernel
        request, shared = views.request_of(node), agreed(self.forms, node, self.wishes)
        strides = request.takes_strides
        if strides and any(y in self.wishes for y in node.outputs):
            request = request.wishing(self.wished(node))
        layouts = [shared.get(x) or self.forms.offered(x, strides) for x in node.inputs]
        return _core.prepare(node.device._native, request, layouts)

    def join(self, node: Node, usual: _core.Layout) -> bool:
        """Work on weights alone is hoisted, so it may not write into memory of the step's."""
        fixed = [x in self.constants for x in node.inputs]
        wish = self.wishes.get(node.outputs[0])
        layouts = [wish.stored_as(usual.storage), usual] if wish else [usual]
        return not all(fixed) and any(views.join(self.forms, node, c, fixed) for c in layouts)

    def compute(self, node: Node) -> None:
        assert not isinstance(node.op, Store)
        forms = self.forms
        self.computed.append(node)
        unread = [x not in forms.of for x in node.inputs]
        if views.takes_apart(node) and views.view(forms, node):
            return
        kernel = self.prepare(node)
        if views.joins(node) and self.join(node, kernel.outputs[0]):
            return
        left_out = isinstance(node.op, Fused) and node.op.epilogue and not kernel.has_epilogue
        if left_out or (node.parts and not kernel.outputs):
            for part in node.parts:
                self.compute(part)
            return
        if any(unread):
            self.stores.settle(node, kernel, unread)
        pairs = zip(node.inputs, kernel.inputs, strict=True)
        read = [forms.form(x, layout, node.device) for x, layout in pairs]
        # The copy that its kernel needed may allow a view after all.
        if not (views.takes_apart(node) and views.view(forms, node)):
            self.emit(node, kernel, read)

    def emit(self, node: Node, kernel: _core.Kernel, read: list[Form]) -> None:
        assert not isinstance(node.op, Store)
        forms, inputs = self.forms, [form.block for form in read]
        if transform := kernel.weight_transform:
            weights, inputs[1] = inputs[1], Block(transform.outputs[0])
            forms.emit(Step("weight_transform", transform, node.device, [weights], [inputs[1]]))
        outputs = inputs[:1] if kernel.is_view else [Block(layout) for layout in kernel.outputs]
        if not kernel.is_view:
            name, host = ("host", node) if isinstance(node.op, Host) else (node.op.kernel, None)
            via = tuple(label for form in read for label in form.via)
            forms.emit(Step(name, kernel, node.device, inputs, outputs, host, node.labels, via))
        for y, layout, block in zip(node.outputs, kernel.outputs, outputs, strict=True):
            granted = y in self.wishes and layout.strides == self.wishes[y].strides is not None
            loose = (granted or layout.gaps) and layout != layout.settled()
            forms.define(y, Form(layout, block, loose))

    def deliver(self, value: Value) -> None:
        """A result is fresh memory: never a tensor from outside, nor a view of another."""
        forms, results = self.forms, self.forms.out.results
        form = forms.first(value)
        if forms.graph.foreign:
            return results.append(forms.copy(form, plain_layout(value.spec), value.device))
        if form.loose:
            form = forms.form(value, form.settled(), value.device)
        shared = form.block.within or any(form.block is other.block for other in results)
        if shared or not forms.is_own(form.block):
            form = forms.copy(form, form.layout, value.device)
        results.append(form)

    def run(self) -> Lowered:
        for index, node in enumerate(self.forms.graph.nodes):
            if isinstance(node.op, Store):
                self.stores.store(node, node.op.slot, index)
            else:
                self.compute(node)
        for value in self.forms.graph.results:
            self.deliver(value)
        return self.forms.out


def _as_read(lowered: Lowered) -> list[_core.Layout]:
    """Each argument's layout, or that of its first copy if nothing but copies read it."""
    readers: dict[Block, list[Step]] = {block: [] for block in lowered.arguments}
    for step in lowered.steps:
        for block in step.inputs:
            readers.get(block.root(), []).append(step)

    def layout(block: Block, steps: list[Step]) -> _core.Layout:
        if not steps or any(step.name != "reorder" for step in steps):
            return block.layout
        (old,), (new,) = steps[0].kernel.inputs, steps[0].kernel.outputs
        fits = old == block.layout and new.storage == old.storage and not new.gaps
        return new if fits else block.layout

    return [layout(*pair) for pair in readers.items()]


def lower(graph: Graph, arguments: list[_core.Layout], constants: Collection[Value]) -> Lowered:
    """`constants` are the values that will be hoisted."""
    trial = _Lowering(Forms(graph, arguments), constants, {})
    first = trial.run()
    if graph.foreign and (arguments := _as_read(first)) != [x.layout for x in first.arguments]:
        trial = _Lowering(Forms(graph, arguments), constants, {})
        first = trial.run()
    if not (first.copied and options.enabled("wishes")):
        return first
    wishes = wishes_after(trial.forms, trial.computed, constants)
    second = _Lowering(Forms(graph, arguments), constants, wishes).run()
    return second if second.copied < first.copied else first
