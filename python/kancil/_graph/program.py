"""A graph, made ready to run: its passes in order."""

from __future__ import annotations

import operator
from contextlib import nullcontext
from typing import NamedTuple

from kancil import _core
from kancil._engine.dispatch import HostFunction, changing
from kancil._engine.ir import Slot, Value
from kancil._graph.bound import Bound
from kancil._graph.graph import Graph
from kancil._graph.hoisted import Hoisted, Packed, split_constants
from kancil._graph.limit import FREE, Budget
from kancil._graph.passes import options
from kancil._graph.passes.attention import fuse_attention
from kancil._graph.passes.chains import chain_steps
from kancil._graph.passes.expressions import grow_expressions, reshape_before_products
from kancil._graph.passes.fold_norms import fold_norms
from kancil._graph.passes.fuse_conv import fuse_convolutions, fuse_gradients
from kancil._graph.passes.int8 import run_on_codes
from kancil._graph.passes.lower import lower
from kancil._graph.passes.pool_first import pool_before_clipping
from kancil._graph.passes.prologues import give_prologues
from kancil._graph.passes.recompute import (
    recompute_activations,
    recompute_norms,
    recompute_widenings,
)
from kancil._graph.passes.rewrite import constants_of, drop_dead_nodes
from kancil._graph.passes.samples import mark_links, split_norms
from kancil._graph.passes.steps import Block, Step
from kancil.device import Device

_ARRAY = operator.attrgetter("array")
_VALUE = operator.attrgetter("value")


class Operands(NamedTuple):
    """What one graph gives a Program: the slots of hoisted work, of the rest, and those written."""

    early: list[Slot]
    late: list[Slot]
    written: list[Slot]
    hosts: list[HostFunction]


class Program:
    """It serves every graph with one signature.

    For `inference`, work on the weights alone is hoisted, and reruns only when they change.
    Programs with the same `packed` share that work's results. `budget` bounds the rest.
    """

    def __init__(
        self,
        graph: Graph,
        arguments: list[_core.Layout],
        device: Device,
        inference: bool,
        budget: Budget = FREE,
        packed: Packed | None = None,
    ) -> None:
        numbers = {slot: i for i, slot in enumerate(graph.slots())}
        hoists = inference and options.enabled("constants")
        if options.enabled("dead_nodes"):
            drop_dead_nodes(graph)
        self.quantized = inference and run_on_codes(graph)
        if options.enabled("attention"):
            fuse_attention(graph)
        if inference and options.enabled("inference"):
            fuse_convolutions(graph)
        if not inference and options.enabled("folded_norms"):
            fold_norms(graph)
        if options.enabled("fusion"):
            pool_before_clipping(graph)
            fuse_gradients(graph, options.enabled("chains"))
        if options.enabled("expressions"):
            give_prologues(graph)
        if options.enabled("recompute") and not inference:
            recompute_activations(graph)
        by_samples = not inference and options.enabled("chains") and options.enabled("samples")
        if by_samples:
            split_norms(graph)
        if options.enabled("expressions"):
            reshape_before_products(graph)
            grow_expressions(graph, constants_of(graph) if hoists else ())
        if by_samples:
            mark_links(graph)
        if options.enabled("recompute"):
            recompute_norms(graph)
            recompute_widenings(graph)
        lowered = lower(graph, arguments, constants_of(graph) if hoists else ())
        steps, written = lowered.steps, lowered.written
        hoisted = []
        if hoists:
            kept = written | {form.block for form in lowered.results}
            hoisted = split_constants(steps, set(lowered.sources.values()) - written, kept)
        if options.enabled("chains"):
            steps = chain_steps(steps, [form.block for form in lowered.results])

        def sources_of(part: list[Step]) -> dict[Slot, Block]:
            used = {block.root() for step in part for block in step.inputs + step.outputs}
            return {slot: block for slot, block in lowered.sources.items() if block in used}

        read = {block.root() for step in steps for block in step.inputs}
        derived = [b for step in hoisted for b in step.outputs if b in read]
        early, late = sources_of(hoisted), sources_of(steps)
        changed = [slot for slot, block in late.items() if block in written]
        self._numbers = [[numbers[slot] for slot in part] for part in (early, late, changed)]
        self.early = Hoisted(device, hoisted, [*early.values()], derived, packed or Packed())
        externals = [*lowered.arguments, *derived, *late.values()]
        self.main = Bound(device, steps, externals, written, lowered.results, budget, derived)
        self._results = [(value.spec, value.device) for value in graph.results]

    def operands(self, slots: list[Slot], hosts: list[HostFunction]) -> Operands:
        early, late, written = ([slots[i] for i in part] for part in self._numbers)
        return Operands(early, late, written, hosts)

    def run(self, arguments: list[_core.Array], operands: Operands) -> list[Value]:
        externals = [*arguments, *self.early.results(operands.early)]
        written = operands.written
        with changing([slot.value for slot in written]) if written else nullcontext():
            externals += map(_ARRAY, map(_VALUE, operands.late))
            arrays = self.main.run(externals, operands.hosts)
        return [Value(*kind, array) for kind, array in zip(self._results, arrays, strict=True)]
