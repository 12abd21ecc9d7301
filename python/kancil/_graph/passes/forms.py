"""Where each Value lies while a graph is lowered, and the copies that give it other layouts."""

from __future__ import annotations

from collections import defaultdict

from kancil import _core
from kancil._engine.ir import Slot, Value
from kancil._graph.graph import Graph
from kancil._graph.passes import options
from kancil._graph.passes.steps import ALIGNMENT, Block, Form, Lowered, Step
from kancil.device import Device


class Forms:
    def __init__(self, graph: Graph, arguments: list[_core.Layout]) -> None:
        self.graph, self.out = graph, Lowered()
        self.of: dict[Value, list[Form]] = {}  # the first is the one that was computed
        self.missed: dict[Value, _core.Layout] = {}  # the first other order that a reader needed
        self.residents: dict[Block, list[Value]] = defaultdict(list)
        self.writer: dict[Block, int] = {}
        self.joined: set[Block] = set()  # those that are written part by part
        self.last_reader: dict[Block, int] = {}
        self.last_fallible = -1
        self._copies: dict[tuple[Block, _core.Layout, _core.Layout], Block] = {}
        for value, layout in zip(graph.arguments, arguments, strict=True):
            self.out.arguments.append(Block(layout))
            self.define(value, Form(layout, self.out.arguments[-1]))

    def define(self, value: Value, form: Form) -> None:
        self.of.setdefault(value, []).append(form)
        self.residents[form.block.root()].append(value)

    def source(self, slot: Slot) -> Block:
        if slot not in self.out.sources:
            # A float32 layout can hold whatever is assigned to the slot later.
            self.out.sources[slot] = Block(slot.value.memory().layout.widened())
        return self.out.sources[slot]

    def first(self, value: Value) -> Form:
        if value not in self.of:
            block = self.source(self.graph.sources[value])
            self.define(value, Form(block.layout, block))
        return self.of[value][0]

    def exact(self, value: Value) -> list[Form]:
        """Its forms in the precision that it was computed in."""
        storage = self.first(value).layout.storage
        return [form for form in self.of[value] if form.layout.storage == storage]

    def offered(self, value: Value, strides: bool = False) -> _core.Layout:
        """The layout that a kernel is told it has. One that takes `strides` may see a view."""
        first = self.first(value)
        if not first.loose:
            return first.layout
        if copies := [form.layout for form in self.exact(value) if not form.loose]:
            return copies[0]
        return first.layout if strides and first.layout.strides else first.settled()

    def is_own(self, block: Block) -> bool:
        """Whether the step makes it, and keeps it in no tensor from outside."""
        made = block in self.writer or block in self.joined
        return made and block.root() not in self.out.written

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
        name = "copy" if layout == form.layout else "reorder"
        self.emit(Step(name, kernel, device, [form.block], [to], work=form.via))
        self.out.copied += layout.flattened().settled().bytes
        return Form(layout, to, layout.gaps)

    def form(self, value: Value, layout: _core.Layout, device: Device) -> Form:
        """A copy serves all the readers of the value, and of its reshapings."""
        first = self.first(value)
        for form in self.of[value]:
            if form.layout == layout and (layout.gaps or form.block.start() % ALIGNMENT == 0):
                return form
        if layout.stored_as(first.layout.storage) != first.layout:
            self.missed.setdefault(value, layout.stored_as(_core.Storage.float32))
        if not options.enabled("shared_reorders"):
            return self.copy(first, layout, device)
        key = first.block, first.layout.flattened(), layout.flattened()
        if key not in self._copies:
            self._copies[key] = self.copy(first, layout, device).block
        self.define(value, Form(layout, self._copies[key], layout != layout.settled()))
        return self.of[value][-1]
