"""Inference's work on weights alone, such as folding and packing, and the memory of its results.

Recordings for other shapes mostly derive the same bytes from a weight, and then keep one copy.
"""

from __future__ import annotations

import itertools
import operator
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kancil import _core
from kancil._engine.ir import Changes, Slot, Value
from kancil._graph.bound import Bound
from kancil._graph.passes.steps import Block, Form, Step
from kancil.device import Device

# All of a model's recordings together keep what the largest needs, and this much more.
_SPARE_SHARE, _SPARE_BYTES = 1 / 16, 8 << 20
_VALUE, _VERSION = operator.attrgetter("value"), operator.attrgetter("version")
_clock = itertools.count()
_making = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _making.__setitem__(0, threading.RLock()))


def split_constants(steps: list[Step], constant: set[Block], results: set[Block]) -> list[Step]:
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


def _connected(steps: list[Step]) -> list[list[Step]]:
    """The groups that need nothing of one another: about one for each layer."""
    makers = {block: step for step in steps for block in step.outputs}
    leaders = {step: step for step in steps}

    def leader(step: Step) -> Step:
        while leaders[step] is not step:
            leaders[step] = leaders[leaders[step]]
            step = leaders[step]
        return step

    for step in steps:
        for maker in filter(None, (makers.get(block.root()) for block in step.inputs)):
            leaders[leader(maker)] = leader(step)
    groups: defaultdict[Step, list[Step]] = defaultdict(list)
    for step in steps:
        groups[leader(step)].append(step)
    return [*groups.values()]


@dataclass(eq=False)
class _Copy:
    """A result, for all that were seen to have its bytes. Any of them can make it again."""

    array: _core.Array | None
    bytes: int


class _Ready(NamedTuple):
    checked: object = None  # `Changes.contents`, when the weights were last compared
    slots: object = None
    made_from: object = None
    arrays: Sequence[_core.Array] = ()


_NOTHING = _Ready()


class _Group:
    def __init__(
        self, device: Device, steps: list[Step], sources: dict[Block, int], derived: set[Block]
    ) -> None:
        roots = (block.root() for step in steps for block in step.inputs)
        read = [block for block in dict.fromkeys(roots) if block in sources]
        self.results = [block for step in steps for block in step.outputs if block in derived]
        self.bound = Bound(device, steps, read, (), [Form(b.layout, b) for b in self.results])
        self.sources = [sources[block] for block in read]
        self.made_from: object = None
        self.copies: list[_Copy] = []

    def run(self, values: list[Value], weight: Slot, packed: Packed) -> int:
        """Returns the bytes that are held now and were not before."""
        arrays = self.bound.run([values[i].memory() for i in self.sources])
        if not self.made_from:
            self.copies = [packed.share(array, weight) for array in arrays]
        pairs = list(zip(self.copies, arrays, strict=True))
        for copy, array in pairs:
            copy.array = copy.array or array
        return sum(copy.bytes for copy, array in pairs if copy.array is array)


class Packed:
    """The results that a model's recordings hold."""

    def __init__(self) -> None:
        self.holders: weakref.WeakSet[Hoisted] = weakref.WeakSet()
        self._copies: weakref.WeakKeyDictionary[Slot, weakref.WeakSet[_Copy]] = (
            weakref.WeakKeyDictionary()
        )

    def share(self, array: _core.Array, weight: Slot) -> _Copy:
        known = self._copies.setdefault(weight, weakref.WeakSet())
        for copy in known:
            if copy.array and _core.identical(weight.value.device._native, copy.array, array):
                return copy
        known.add(copy := _Copy(array, array.layout.bytes))
        return copy

    def lacks(self, layout: _core.Layout, weight: Slot) -> int:
        """Its bytes, unless a copy that is held may be the same."""
        known = self._copies.get(weight, ())
        return 0 if any(c.array and c.array.layout == layout for c in known) else layout.bytes

    def room(self, asker: Hoisted) -> tuple[int, list[_Copy]]:
        """The bytes that may still be taken, and the copies that may go, the last first."""
        holders = sorted(self.holders, key=lambda h: (h is not asker, -h.used))
        held = dict.fromkeys(c for h in holders for c in h.copies() if c.array)
        largest = max(holder.bytes for holder in holders)
        limit = largest + max(int(largest * _SPARE_SHARE), _SPARE_BYTES)
        return limit - sum(copy.bytes for copy in held), [*held]


class Hoisted:
    """One program's part. `sources` are the weights, and `derived` what the rest of it reads."""

    def __init__(
        self,
        device: Device,
        steps: list[Step],
        sources: Sequence[Block],
        derived: Sequence[Block],
        packed: Packed,
    ) -> None:
        self.steps, self.used = steps, 0
        self.bytes = sum(block.layout.bytes for block in derived)
        places, wanted = {block: i for i, block in enumerate(sources)}, set(derived)
        self._groups = [_Group(device, group, places, wanted) for group in _connected(steps)]
        made = {b: i for i, b in enumerate(b for group in self._groups for b in group.results)}
        self._order = [made[block] for block in derived]
        self._packed, self._device = packed, device
        self._ready, self.held = _NOTHING, set[_Copy]()
        packed.holders.add(self)

    def copies(self) -> list[_Copy]:
        return [copy for group in self._groups for copy in group.copies]

    def results(self, slots: list[Slot]) -> Sequence[_core.Array]:
        self.used = next(_clock)
        if not slots:
            return []
        now, ready = Changes.contents, self._ready
        if ready.checked is now and ready.slots is slots:
            return ready.arrays
        values = list(map(_VALUE, slots))
        stamp = values, list(map(_VERSION, values))
        del ready
        with _making[0]:
            if stamp != self._ready.made_from:
                self._ready, self.held = _NOTHING, set()
                self._ready = _Ready(arrays=self._make(slots, values))
            self._ready = _Ready(now, slots, stamp, self._ready.arrays)
            return self._ready.arrays

    def _make(self, slots: list[Slot], values: list[Value]) -> list[_core.Array]:
        """Runs the groups whose weights have changed, or whose results had to go."""
        stamps = [[(values[i], values[i].version) for i in g.sources] for g in self._groups]
        for group, stamp in zip(self._groups, stamps, strict=True):
            if stamp != group.made_from:
                group.made_from, group.copies = None, []
        room, idle = self._packed.room(self)
        mine, shared = set(self.copies()), len(self._packed.holders) > 1

        def make_room(wanted: int) -> None:
            nonlocal room
            while room < wanted and idle:
                if (copy := idle.pop()) not in mine:
                    room, copy.array = room + copy.bytes, None
                    for holder in self._packed.holders:
                        if copy in holder.held:
                            holder._ready = _NOTHING

        for group, stamp in zip(self._groups, stamps, strict=True):
            if not (group.made_from and all(copy.array for copy in group.copies)):
                weight = slots[max(group.sources, key=lambda i: values[i].spec.size)]
                make_room(sum(self._packed.lacks(b.layout, weight) for b in group.results))
                if shared and sum(b.layout.bytes for b in group.results) > _SPARE_BYTES:
                    self._device._native.trim()
                room -= group.run(values, weight, self._packed)
                group.made_from = stamp
                mine.update(group.copies)
        make_room(0)
        if shared and self.bytes > _SPARE_BYTES:
            self._device._native.trim()  # of the doubles, and of what has made room
        copies, self.held = self.copies(), mine
        return [copies[i].array for i in self._order]  # type: ignore[misc]
