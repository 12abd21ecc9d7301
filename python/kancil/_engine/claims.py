"""Keeps a step that changes tensors apart from other threads' calls that read them.

A reader claims all its tensors at once, before it runs. A writer claims them as it goes, and waits
only for readers that are running, having ceased to be one. So no two threads wait for each other.
"""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterable, Set
from typing import TypeVar

from kancil import _core
from kancil._engine.ir import Slot
from kancil._engine.mode import current

T = TypeVar("T")


class _Claims:
    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.readers: dict[_Reader, None] = {}
        self.writers: dict[Writer, None] = {}
        self.sleepers: list[queue.SimpleQueue[None]] = []

    def wait(self, done: Callable[[], bool]) -> None:
        while True:
            with self.mutex:
                if done():
                    return
                bell: queue.SimpleQueue[None] = queue.SimpleQueue()
                self.sleepers.append(bell)
            bell.get()

    def wake(self) -> None:
        """Readers go first, or a training loop would never let them."""
        for reader in self.readers:
            reader.start()
        for bell in self.sleepers:
            bell.put(None)
        self.sleepers.clear()


_claims = _Claims()
# The threads that held claims are not in the child of a fork.
os.register_at_fork(after_in_child=lambda: _Claims.__init__(_claims))


class Writer:
    """Its claim lasts until `release`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.slots: set[Slot] = set()

    def claim(self, slots: Iterable[Slot]) -> None:
        with _claims.mutex:
            _claims.writers[self] = None
            self.slots.update(slots)
            if self._is_alone():
                return
        if current.reader:
            current.reader.release(False)
        _claims.wait(self._is_alone)

    def _is_alone(self) -> bool:
        return not any(reader.running and reader.meets(self) for reader in _claims.readers)

    def release(self) -> None:
        if self in _claims.writers:
            with _claims.mutex:
                _claims.writers.pop(self, None)
                _claims.wake()
                self.slots = set()


class _Reader:
    def __init__(self, find: Callable[[], Set[Slot]]) -> None:
        self.running = False
        self._thread = threading.get_ident()
        self._find = find
        self._slots: Set[Slot] | None = None

    def meets(self, writer: Writer) -> bool:
        if writer.thread == self._thread:
            return False
        if self._slots is None:
            self._slots = self._find()
        return not self._slots.isdisjoint(writer.slots)

    def start(self) -> bool:
        _claims.readers[self] = None
        self.running = self.running or not any(map(self.meets, _claims.writers))
        return self.running

    def release(self, failed: bool) -> None:
        with _claims.mutex:
            _claims.readers.pop(self, None)
            if _claims.sleepers:
                _claims.wake()


def serve(find: Callable[[], Set[Slot]], function: Callable[[], T]) -> T:
    """Calls `function` while no other thread is changing the slots that `find` gives.

    `find` is called only if some thread is changing something.
    """
    if current.reader:
        return function()
    reader = _Reader(find)
    with _core.Setting(current, "reader", reader, None, reader.release):
        _claims.wait(reader.start)
        return function()
