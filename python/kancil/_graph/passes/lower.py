"""Gives each node its kernel. Layouts flow from kernel to kernel, reordered where they clash."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from kancil import _core
from kancil._engine.dispatch import describe, plain_layout
from kancil._engine.ir import Slot, Value
from kancil._graph.graph import Graph, Host, Node, Store
from kancil._graph.passes import options
from kancil._ops.expression import Fused
from kancil.device import Device


@dataclass(eq=False)
class Block:
    """Some memory. Views of a tensor share its block, and so may outputs written in place."""

    layout: _core.Layout  # as first written
    merged_into: Block | None = None

    def root(self) -> Block:
        block = self
        while block.merged_into:
            block = block.merged_into
        return block


class Form(NamedTuple):
    """A Value in one layout."""

    layout: _core.Layout
    block: Block


@dataclass(eq=False)
class Step:
    name: str
    kernel: _core.Kernel
    device: Device
    inputs: list[Block]
    outputs: list[Block]
    host: Node | None = None
    work: tuple[str, ...] = ()  # as a Node's


@dataclass
class Lowered:
    steps: list[Step] = field(default_factory=list)
    arguments: list[Block] = field(default_factory=list)
    sources: dict[Slot, Block] = field(default_factory=dict)
    written: set[Block] = field(default_factory=set)
    results: list[Form] = field(default_factory=list)


def _narrow(layout: _core.Layout) -> bool:
    return layout.storage == _core.Storage.bfloat16


class _Lowering:
    def __init__(self, graph: Graph, arguments: list[_core.Layout]) -> None:
        self.graph, self.out = graph, Lowered()
        self.forms: dict[Value, list[Form]] = {}
        self.residents: dict[Block, list[Value]] = defaultdict(list)
        self.last_use = {x: i for i, node in enumerate(graph.nodes) for x in node.inputs}
        self.last_use.update(dict.fromkeys(graph.results, len(graph.nodes)))
        self.stored = {node.op.slot for node in graph.nodes if isinstance(node.op, Store)}
        self.writer: dict[Block, int] = {}
        self.last_reader: dict[Block, int] = {}
        self.last_fallible = -1
        for value, layout in zip(graph.arguments, arguments, strict=True):
            self.out.arguments.append(Block(layout))
            self.define(value, Form(layout, self.out.arguments[-1]))

    def define(self, value: Value, form: Form) -> None:
        self.forms.setdefault(value, []).append(form)
        self.residents[form.block.root()].append(value)

    def source(self, slot: Slot) -> Block:
        if slot not in self.out.sources:
            # A float32 layout can hold whatever is assigned to the slot later.
            self.out.sources[slot] = Block(slot.value.memory().layout.widened())
        return self.out.sources[slot]

    def first_form(self, value: Value) -> Form:
        if value not in self.forms:
            block = self.source(self.graph.sources[value])
            self.define(value, Form(block.layout, block))
        return self.forms[value][0]

    def emit(self, step: Step) -> None:
        index = len(self.out.steps)
        self.out.steps.append(step)
        self.last_reader.update(dict.fromkeys((block.root() for block in step.inputs), index))
        self.writer.update(dict.fromkeys(step.outputs, index))
        if step.kernel.fallible:
            self.last_fallible = index

    def copy(
        self, form: Form, layout: _core.Layout, device: Device, to: Block | None = None
    ) -> Form:
        to = to or Block(layout)
        kernel = _core.reorder(device._native, form.layout, layout)
        self.emit(
            Step("copy" if layout == form.layout else "reorder", kernel, device, [form.block], [to])
        )
        return Form(layout, to)

    def form(self, value: Value, layout: _core.Layout, device: Device) -> Form:
        first = self.first_form(value)
        for form in self.forms[value]:
            if form.layout == layout:
                return form
        converted = self.copy(first, layout, device)
        if options.enabled("shared_reorders"):
            self.define(value, converted)
        return converted

    def settle_state(self, node: Node, kernel: _core.Kernel, unread: list[bool]) -> None:
        """State that a step replaces lives in that step's layout, if nothing read it before."""
        for _, i in kernel.may_overwrite:
            value, layout = node.inputs[i], kernel.inputs[i]
            if unread[i] and self.graph.sources[value] in self.stored and not _narrow(layout):
                block = self.forms[value][0].block
                block.layout, self.forms[value] = layout, [Form(layout, block)]

    def compute(self, node: Node) -> None:
        assert not isinstance(node.op, Store)
        unread = [x not in self.forms for x in node.inputs]
        layouts = [self.first_form(x).layout for x in node.inputs]
        if isinstance(node.op, Host):
            name, kernel = (
                "host",
                _core.Kernel(layouts, [plain_layout(y.spec) for y in node.outputs]),
            )
        else:
            request = describe(node.op, tuple(x.spec for x in node.inputs))[1]
            name, kernel = node.op.kernel, _core.prepare(node.device._native, request, layouts)
            left_out = isinstance(node.op, Fused) and node.op.epilogue and not kernel.has_epilogue
            if left_out or (node.parts and not kernel.outputs):
                for part in node.parts:
                    self.compute(part)
                return
            if any(unread):
                self.settle_state(node, kernel, unread)
        inputs = [
            self.form(x, layout, node.device).block
            for x, layout in zip(node.inputs, kernel.inputs, strict=True)
        ]
        if transform := kernel.weight_transform:
            weights, inputs[1] = inputs[1], Block(transform.outputs[0])
            self.emit(Step("weight_transform", transform, node.device, [weights], [inputs[1]]))
        outputs = inputs[:1] if kernel.is_view else [Block(layout) for layout in kernel.outputs]
        if not kernel.is_view:
            host = node if isinstance(node.op, Host) else None
            self.emit(Step(name, kernel, node.device, inputs, outputs, host, node.labels))
        for y, layout, block in zip(node.outputs, kernel.outputs, outputs, strict=True):
            self.define(y, Form(layout, block))

    def store(self, node: Node, slot: Slot, index: int) -> None:
        home = self.source(slot)
        self.out.written.add(home)
        new = self.first_form(node.inputs[0])
        if new.block.root() is home and new.layout == home.layout:
            return
        self.evacuate(slot, home, index, node.device)
        new = self.first_form(node.inputs[0])
        if new.layout == home.layout and self.can_write_directly(new.block, home):
            new.block.merged_into = home
            self.residents[home] += self.residents.pop(new.block)
            self.last_reader[home] = max(self.last_reader.get(b, -1) for b in (home, new.block))
        else:
            self.copy(new, home.layout, node.device, home)

    def evacuate(self, slot: Slot, home: Block, index: int, device: Device) -> None:
        """Copies out whatever lives in the slot's memory and is needed from here on."""
        if slot.value in self.graph.sources:
            self.first_form(slot.value)
        for value in self.residents.pop(home, ()):
            if self.last_use.get(value, -1) >= index:
                self.forms[value] = [
                    self.copy(form, form.layout, device) if form.block.root() is home else form
                    for form in self.forms[value]
                ]

    def can_write_directly(self, block: Block, home: Block) -> bool:
        """Whether its step could overwrite the old value, with nothing left to fail or read it."""
        index = self.writer.get(block, -1)
        if block.merged_into or block in self.out.written or index <= self.last_fallible:
            return False
        step = self.out.steps[index]
        donors = [[i] for k, i in step.kernel.may_overwrite if step.outputs[k] is block]
        readers = [i for i, other in enumerate(step.inputs) if other.root() is home]
        last = self.last_reader.get(home)
        return options.enabled("in_place") and readers in donors and last == index


def lower(graph: Graph, arguments: list[_core.Layout]) -> Lowered:
    lowering = _Lowering(graph, arguments)
    for index, node in enumerate(graph.nodes):
        if isinstance(node.op, Store):
            lowering.store(node, node.op.slot, index)
        else:
            lowering.compute(node)
    out = lowering.out
    for value in graph.results:
        form = lowering.first_form(value)
        # A result is fresh memory: never a tensor from outside, nor a view of another result.
        outside = form.block not in lowering.writer or form.block.root() in out.written
        if outside or any(form.block is other.block for other in out.results):
            form = lowering.copy(form, form.layout, value.device)
        out.results.append(form)
    return out
