"""A graph, made ready to run: its passes in order, and the call into C++."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from kancil import _core
from kancil._engine.dispatch import HostFunction, changing, plain_layout, profiles
from kancil._engine.ir import Changes, Slot, Value
from kancil._graph.graph import Graph
from kancil._graph.limit import Budget, within_limits
from kancil._graph.passes import memory, options
from kancil._graph.passes.attention import fuse_attention
from kancil._graph.passes.chains import chain_steps
from kancil._graph.passes.expressions import grow_expressions, reshape_before_products
from kancil._graph.passes.fold_norms import fold_norms
from kancil._graph.passes.fuse_conv import fuse_convolutions, fuse_gradients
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
from kancil._graph.passes.steps import Block, Form, Step
from kancil.device import Device

_FREE = Budget()
_ARRAY = operator.attrgetter("array")
_VALUE = operator.attrgetter("value")
_VERSION = operator.attrgetter("version")


class Bound:
    """Steps with a place for every block."""

    def __init__(
        self,
        device: Device,
        steps: list[Step],
        externals: Sequence[Block],
        written: Collection[Block],
        results: Sequence[Form],
        budget: Budget = _FREE,
        unmade: Collection[Block] = (),
    ) -> None:
        """`unmade` are the externals that have yet to take their memory."""
        outside = [*externals, *(form.block for form in results)]
        places: dict[Block | Step, tuple[int, int]] = {b: (i, 0) for i, b in enumerate(outside, 1)}
        arena = memory.arrange(steps, set(outside))
        self.unlimited = arena.bytes
        beside = sum(block.layout.bytes for block in (*unmade, *outside[len(externals) :]))
        arena = within_limits(arena, set(outside), budget, device, beside)
        self.device, self.steps, self.externals = device, arena.steps, externals
        self.lives, self.arena = arena.lives, arena.bytes
        places.update((holder, (0, offset)) for holder, offset in arena.offsets.items())

        def place(block: Block) -> tuple[int, int]:
            region, offset = places[block.root()]
            return region, offset + block.start()

        native = [
            _core.Step(
                step.device._native,
                step.kernel,
                [*map(place, step.inputs)],
                [*map(place, step.outputs)],
                places.get(step, (0, 0))[1],
            )
            for step in self.steps
        ]
        self._native = _core.Program(
            device._native,
            native,
            self.arena,
            [block.layout for block in externals],
            [block in written for block in externals],
            [form.layout for form in results],
        )

    def run(
        self, externals: list[_core.Array], hosts: Sequence[HostFunction] = ()
    ) -> list[_core.Array]:
        """`hosts` are the functions of the host steps, in order."""
        return self.replay(externals, functools.partial(self._call_host, iter(hosts)))

    def replay(
        self,
        externals: Sequence[_core.Array | None],
        host: Callable[[int, list[_core.Array]], list[_core.Array]],
        pause: _core.Pause | None = None,
    ) -> list[_core.Array]:
        watching, first = profiles(self.device), pause.step if pause else 0
        results, clock = self._native.replay(externals, host, bool(watching), pause)
        for profile in watching:
            for step, start, end in zip(self.steps[first:], clock, clock[1:], strict=False):
                profile._add(step.name, step.kernel, start, end)
        return results

    def _call_host(
        self, hosts: Iterator[HostFunction], index: int, arrays: list[_core.Array]
    ) -> list[_core.Array]:
        node = self.steps[index].host
        assert node
        ys = next(hosts)(
            [Value(x.spec, x.device, a) for x, a in zip(node.inputs, arrays, strict=True)]
        )
        if [y.spec for y in ys] != [y.spec for y in node.outputs]:
            raise RuntimeError(
                f"an Operator gave shapes {[y.shape for y in ys]}, but was recorded with "
                f"{[y.shape for y in node.outputs]}: shapes that depend on values need "
                "use_graph=False"
            )
        return [y.memory().arrange(y.device._native, plain_layout(y.spec)) for y in ys]


def _split_constants(steps: list[Step], constant: set[Block], results: set[Block]) -> list[Step]:
    """Removes and returns the steps that read only `constant` blocks, whose outputs join those."""
    hoisted = []
    for step in steps:
        private = all(b.root() is b and b not in results for b in step.outputs)
        reads = {block.root() for block in step.inputs}
        if reads and private and not step.host and reads <= constant:
            hoisted.append(step)
            constant.update(step.outputs)
    removed = set(hoisted)
    steps[:] = [step for step in steps if step not in removed]
    return hoisted


class Operands(NamedTuple):
    """What one graph gives a Program: the slots of hoisted work, of the rest, and those written."""

    early: list[Slot]
    late: list[Slot]
    written: list[Slot]
    hosts: list[HostFunction]


class Program:
    """It serves every graph with one signature.

    For `inference`, work on the weights alone is hoisted, and reruns only when they change.
    `budget` bounds the arena of the rest.
    """

    def __init__(
        self,
        graph: Graph,
        arguments: list[_core.Layout],
        device: Device,
        inference: bool,
        budget: Budget = _FREE,
    ) -> None:
        numbers = {slot: i for i, slot in enumerate(graph.slots())}
        hoists = inference and options.enabled("constants")
        if options.enabled("dead_nodes"):
            drop_dead_nodes(graph)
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
            hoisted = _split_constants(steps, set(lowered.sources.values()) - written, kept)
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
        self.early = Bound(
            device, hoisted, [*early.values()], (), [Form(b.layout, b) for b in derived]
        )
        externals = [*lowered.arguments, *derived, *late.values()]
        self.main = Bound(device, steps, externals, written, lowered.results, budget, derived)
        self._results = [(value.spec, value.device) for value in graph.results]
        self._derived: tuple[object, object, object, list[_core.Array]] = (None, None, None, [])

    def operands(self, slots: list[Slot], hosts: list[HostFunction]) -> Operands:
        early, late, written = ([slots[i] for i in part] for part in self._numbers)
        return Operands(early, late, written, hosts)

    def _constants(self, slots: list[Slot]) -> list[_core.Array]:
        seen, given, made_from, derived = self._derived
        if (now := Changes.contents) is not seen or slots is not given:
            values = list(map(_VALUE, slots))
            stamp = values, list(map(_VERSION, values))
            if stamp != made_from:
                derived = self.early.run(list(map(_ARRAY, values)))
            self._derived = now, slots, stamp, derived
        return derived

    def run(self, arguments: list[_core.Array], operands: Operands) -> list[Value]:
        externals = [*arguments, *self._constants(operands.early)]
        written = operands.written
        with changing([slot.value for slot in written]) if written else nullcontext():
            externals += map(_ARRAY, map(_VALUE, operands.late))
            arrays = self.main.run(externals, operands.hosts)
        return [Value(*kind, array) for kind, array in zip(self._results, arrays, strict=True)]
