"""The one gate that every op and every change of a tensor passes through.

The thread's Scope decides what that means: act at once, act so that it can be undone, or record.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kancil import _core
from kancil._engine import checks
from kancil._engine.claims import Writer
from kancil._engine.ir import Op, Slot, Spec, Specs, Value, float32, int32
from kancil._engine.mode import Mode, current, setting
from kancil.device import Device
from kancil.profiler import Profile

T = TypeVar("T")
HostFunction = Callable[[Sequence[Value]], list[Value]]
Update = tuple[Op, list[Value]]
Timings = list[tuple[_core.Kernel, float, float]]

MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_size(op: str, spec: Spec) -> None:
    if len(spec.shape) > checks.MOST_AXES:
        raise ValueError(f"{op}: shape {spec.shape} passes the limit of {checks.MOST_AXES} axes")
    # Zeros are left out, so that an empty tensor's other extents cannot overflow either.
    size = 4 * Spec(tuple(filter(None, spec.shape))).size
    if size > MEMORY:
        raise MemoryError(
            f"{op}: a tensor of shape {spec.shape} takes {size >> 20} MiB, "
            f"but this machine has {MEMORY >> 20} MiB of memory"
        )


def plain_layout(spec: Spec) -> _core.Layout:
    return _core.Layout(spec.shape, spec.dtype == int32)


@functools.lru_cache(maxsize=2048)
def describe(op: Op, xs: Specs) -> tuple[Specs, _core.Request]:
    """The op's outputs, and its request for a kernel."""
    ys = op.infer(xs)
    for y in ys:
        check_size(op.kernel, y)
    return ys, _core.Request(op.kernel, op.attributes(), [plain_layout(y) for y in ys])


def profiles(device: Device) -> tuple[Profile, ...]:
    if device._verbose and device._profile:
        return (*current.profiles, device._profile)
    return current.profiles


def _report(op: Op, device: Device, timings: Timings) -> None:
    for profile in profiles(device):
        for i, timing in enumerate(timings, 1):
            profile._add(op.kernel if i == len(timings) else "reorder", *timing)


@contextmanager
def changing(values: Sequence[Value]) -> Iterator[None]:
    """Raises the versions afterwards too, since another thread may have read in between."""
    for value in values:
        value.touch()
    try:
        yield
    finally:
        for value in values:
            value.touch()


def _update_in_place(updates: Sequence[Update], undo: list[Any]) -> None:
    calls, written = [], []
    for op, xs in updates:
        ys, request = describe(op, tuple(x.spec for x in xs))
        written += xs[: len(ys)]
        timings: Timings | None = [] if profiles(xs[0].device) else None
        calls.append((xs[0].device._native, request, [x.memory() for x in xs], timings))
    with changing(written):
        _core.update(calls, undo)
    for (op, xs), call in zip(updates, calls, strict=True):
        if call[3]:
            _report(op, xs[0].device, call[3])


def note_written(slots: Collection[Slot]) -> None:
    if current.written is not None:
        current.written.update(slots)


class Scope:
    """Runs each op, and makes each change, at once."""

    records = False

    def apply(self, op: Op, xs: Sequence[Value], device: Device) -> list[Value]:
        ys, request = describe(op, tuple([x.spec for x in xs]))
        timings: Timings | None = [] if device._verbose or current.profiles else None
        arrays = _core.execute(device._native, request, [x.memory() for x in xs], timings)
        if timings:
            _report(op, device, timings)
        return [Value(y, device, array) for y, array in zip(ys, arrays, strict=True)]

    def host(self, function: HostFunction, xs: Sequence[Value], ys: Specs = ()) -> list[Value]:
        """Calls users' code on real values. `ys` describes its results, where that is known."""
        return function(xs)

    def afresh(self, holder: object, function: HostFunction, supplied: Set[str]) -> HostFunction:
        """`function`, such that each replay finds a `holder` that the step made as the first call
        did, but for the attributes that are `supplied` anew.
        """
        return function

    def initializing(self) -> AbstractContextManager[None]:
        """`immediately()`, for a layer that makes its parameters."""
        return immediately()

    def new_slot(self, value: Value) -> Slot:
        return Slot(value)

    def read(self, slot: Slot, holder: object = None) -> Value:
        return slot.value

    def has_read(self, slot: Slot) -> bool:
        """Whether the step has read a slot that was there before it."""
        return False

    def fetch(self, slot: Slot) -> NDArray[Any]:
        """A copy of the value, on the host."""
        return download(self.read(slot))

    def write(self, slot: Slot, value: Value) -> None:
        note_written((slot,))
        slot.value = value

    def move(self, slot: Slot, moved: Callable[[], Value]) -> None:
        """Writes what `moved` gives: the same numbers on another device."""
        with setting("written", None):
            self.write(slot, moved())

    def assign(self, slot: Slot, holder: object, name: str, value: object) -> None:
        """Sets an attribute of the tensor that holds `slot`, along with a write to the slot."""
        setattr(holder, name, value)

    def overwrite(self, slot: Slot, value: Value) -> None:
        """A write that the tape does not follow, so it must no longer use the old value."""
        self.read(slot).touch()
        self.write(slot, value)

    def update(self, op: Op, slots: Sequence[Slot], others: Sequence[Value]) -> None:
        """Replaces the slots' values with op(their values, others)."""
        note_written(slots)
        _update_in_place([(op, [*(slot.value for slot in slots), *others])], [])

    def update_by_copy(self, op: Op, slots: Sequence[Slot], others: Sequence[Value]) -> None:
        results = apply(op, *map(self.read, slots), *others)
        for slot, result in zip(slots, results, strict=True):
            self.overwrite(slot, result)

    def defer_updates(self) -> None:
        """Promises that nothing reads an updated slot before the next commit."""

    def commit(self) -> None:
        """Makes the changes so far permanent."""

    def roll_back(self) -> None:
        """Undoes the changes since the last commit, if they can be."""

    def claim(self, slots: Collection[Slot]) -> None:
        """Keeps other threads' model calls off these slots until the next commit."""

    def repeat(self, reads: bool = False) -> None:
        """Notes an effect on Python's side, which a replay would lack. It may need values."""

    def assigned(self, holder: object, name: str, old: object) -> None:
        """Notes that an attribute of a layer or optimizer has a new value."""

    def watch(self, holder: object) -> None:
        """Notes that what is computed depends on the attributes of a layer or optimizer."""

    def refresh(self, function: Callable[[], None]) -> None:
        """Brings a tensor up to date with the host: now, and before each replay."""
        function()

    def ask(self, question: Callable[[], T]) -> T:
        """The answer now. A recorded step is replayed only while it stays the same."""
        return question()

    def decide(self, slot: Slot, question: Callable[[int], T]) -> T:
        """Answers a question on the host about a counter that each write raises by one."""
        return question(int(self.fetch(slot).item()))


IMMEDIATE = Mode.scope = Scope()


class Undoable(Scope):
    """Notes what it assigns, except to the temporaries, whose slots have its token."""

    def __init__(self) -> None:
        self._token = object()
        self._undo: list[tuple[object, str, object]] = []

    def assign(self, slot: Slot, holder: object, name: str, value: object) -> None:
        if slot.owner is not self._token:
            self._undo.append((holder, name, getattr(holder, name)))
        setattr(holder, name, value)

    def undo_assignments(self) -> None:
        while self._undo:
            setattr(*self._undo[-1])
            self._undo.pop()  # only now, so that an interrupted call can be repeated


class Transaction(Undoable):
    """Runs each op at once, and can undo the changes since the last commit."""

    def __init__(self) -> None:
        super().__init__()
        self._deferred: list[Update] | None = None
        self._writer = Writer()
        self._read: set[Slot] = set()

    def new_slot(self, value: Value) -> Slot:
        return Slot(value, self._token)

    def read(self, slot: Slot, holder: object = None) -> Value:
        if slot.owner is not self._token:
            self._read.add(slot)
        return slot.value

    def has_read(self, slot: Slot) -> bool:
        return slot in self._read

    def write(self, slot: Slot, value: Value) -> None:
        if slot.owner is not self._token:
            self.claim((slot,))
        self.assign(slot, slot, "value", value)

    def update(self, op: Op, slots: Sequence[Slot], others: Sequence[Value]) -> None:
        if self._deferred is None:
            self.update_by_copy(op, slots, others)
        else:
            self.claim(slots)
            self._deferred.append((op, [*(slot.value for slot in slots), *others]))

    def defer_updates(self) -> None:
        self._deferred = []

    def commit(self) -> None:
        updates, self._deferred = self._deferred, None
        if updates:
            _update_in_place(updates, self._undo)
        self._undo.clear()
        self._writer.release()

    def claim(self, slots: Collection[Slot]) -> None:
        self._writer.claim(slots)
        note_written(slots)

    def roll_back(self) -> None:
        self._deferred = None
        self.undo_assignments()
        self._writer.release()


def transaction(commit_nested: bool = True) -> AbstractContextManager[Scope]:
    """Commits when the block ends, or undoes it back to the last commit if it raises.

    Inside another transaction it joins that one, and commits only if `commit_nested`.
    """
    outermost = current.scope is IMMEDIATE
    scope = Transaction() if outermost else current.scope

    def end(failed: bool) -> None:
        if failed:
            scope.roll_back()
        elif commit_nested or outermost:
            scope.commit()

    return _core.Setting(current, "scope", scope, scope, end)


def immediately() -> AbstractContextManager[None]:
    """For making state that outlives the step: it is neither undone nor recorded."""
    return setting("scope", IMMEDIATE)


def apply(op: Op, *xs: Value) -> list[Value]:
    """An op runs on its first input's device."""
    return current.scope.apply(op, xs, xs[0].device)


def run(op: Op, *xs: Value) -> Value:
    return current.scope.apply(op, xs, xs[0].device)[0]


def upload(array: NDArray[Any], device: Device) -> Value:
    """A copy of a float32 or int32 array. An int8 one becomes float32 that is stored in bytes."""
    spec = Spec(array.shape, int32 if array.dtype == np.int32 else float32)
    return Value(
        spec, device, _core.upload(device._native, np.require(array, requirements=["C", "A"]))
    )


def download(value: Value) -> NDArray[Any]:
    return _core.download(value.device._native, value.memory())
