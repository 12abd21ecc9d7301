"""Lowers writes to state. Where it is safe, the step that computes the value writes it there."""

from __future__ import annotations

from kancil import _core
from kancil._engine.ir import Slot
from kancil._graph.graph import Node, Store
from kancil._graph.passes import options
from kancil._graph.passes.forms import Forms
from kancil._graph.passes.steps import Block, Form
from kancil.device import Device


class Stores:
    def __init__(self, forms: Forms) -> None:
        self.forms, graph = forms, forms.graph
        self.last_use = {x: i for i, node in enumerate(graph.nodes) for x in node.inputs}
        self.last_use.update(dict.fromkeys(graph.results, len(graph.nodes)))
        self.stored = {node.op.slot for node in graph.nodes if isinstance(node.op, Store)}

    def settle(self, node: Node, kernel: _core.Kernel, unread: list[bool]) -> None:
        """State that a step replaces lives in that step's layout, if nothing read it before."""
        for _, i in kernel.may_overwrite:
            value, layout = node.inputs[i], kernel.inputs[i]
            fit = layout.storage != _core.Storage.bfloat16 and not layout.gaps
            if unread[i] and self.forms.graph.sources[value] in self.stored and fit:
                block = self.forms.first(value).block
                block.layout, self.forms.of[value] = layout, [Form(layout, block)]

    def store(self, node: Node, slot: Slot, index: int) -> None:
        forms = self.forms
        home = forms.source(slot)
        forms.out.written.add(home)
        new = forms.first(node.inputs[0])
        if new.block.root() is home and new.layout == home.layout:
            return
        self._evacuate(slot, home, index, node.device)
        new = forms.first(node.inputs[0])
        if new.layout == home.layout and self._can_write_directly(new.block, home):
            new.block.within = home
            forms.residents[home] += forms.residents.pop(new.block)
            forms.last_reader[home] = max(forms.last_reader.get(b, -1) for b in (home, new.block))
        else:
            forms.copy(new, home.layout, node.device, home)

    def _evacuate(self, slot: Slot, home: Block, index: int, device: Device) -> None:
        """Copies out whatever lives in the slot's memory and is needed from here on."""
        forms = self.forms
        if slot.value in forms.graph.sources:
            forms.first(slot.value)
        for value in forms.residents.pop(home, ()):
            if self.last_use.get(value, -1) >= index:
                forms.of[value] = [
                    forms.copy(form, form.settled(), device) if form.block.root() is home else form
                    for form in forms.of[value]
                ]

    def _can_write_directly(self, block: Block, home: Block) -> bool:
        """Whether its step could overwrite the old value, with nothing left to fail or read it."""
        forms = self.forms
        index = forms.writer.get(block, -1)
        if block.within or block in forms.out.written or index <= forms.last_fallible:
            return False
        step = forms.out.steps[index]
        donors = [[i] for k, i in step.kernel.may_overwrite if step.outputs[k] is block]
        readers = [i for i, other in enumerate(step.inputs) if other.root() is home]
        last = forms.last_reader.get(home)
        whole = block.is_whole() and all(step.inputs[i].is_whole() for i in readers)
        return options.enabled("in_place") and readers in donors and last == index and whole
