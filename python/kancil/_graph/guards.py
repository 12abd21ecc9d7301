"""What must still be true for a recorded step to stand in for its Python body.

Every call checks these, so each kind is checked by one loop in C. They hold a model's attributes,
but never the model, which could then be freed only by the cycle collector.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, KeysView, Set
from itertools import chain
from typing import Any, TypeVar

from kancil._engine.ir import Changes
from kancil._engine.watched import same

T = TypeVar("T")
_NAMES: Any = type({}.keys())


def _unchanged(found: Iterable[object], expected: list[object]) -> bool:
    found = list(found)
    if all(map(operator.is_, found, expected)):
        return True
    return all(map(same, found, expected))


class Bindings:
    """Functions that must go on giving the same objects."""

    def __init__(self) -> None:
        self._probes: list[Callable[[], object]] = []
        self._expected: list[object] = []

    def add(self, probe: Callable[[], object], expected: object) -> None:
        self._probes.append(probe)
        self._expected.append(expected)

    def hold(self) -> bool:
        return _unchanged(map(operator.call, self._probes), self._expected)


class Guards:
    def __init__(self) -> None:
        self.bindings = Bindings()
        # These are many, and are asked again only after a change that `Changes` notes.
        self.noted = Bindings()
        self._noted_answers: list[tuple[Callable[[], object], object]] = []
        self._stamp: object = None
        self._answers: list[tuple[Callable[[], object], object]] = []
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._members: list[object] = []
        self._namespaces: list[KeysView[str]] = []
        self._absent: list[Set[str]] = []

    def ask(self, question: Callable[[], T], noted: bool = False) -> T:
        """The answer now, which must be equal at every replay."""
        answer = question()
        (self._noted_answers if noted else self._answers).append((question, answer))
        return answer

    def keep_members(self, container: Collection[Any]) -> list[object]:
        """The members now, which must stay, in their order."""
        members = list(container)
        self._containers.append(container)
        self._lengths.append(len(members))
        self._members += members
        return members

    def keep_out(self, namespace: KeysView[str], names: Set[str]) -> None:
        if names:
            self._namespaces.append(namespace)
            self._absent.append(names)

    def hold(self) -> bool:
        try:
            if (stamp := Changes.stamp) is not self._stamp:
                if not (self.noted.hold() and all(q() == a for q, a in self._noted_answers)):
                    return False
                self._stamp = stamp
            return (
                self.bindings.hold()
                and all(map(_NAMES.isdisjoint, self._namespaces, self._absent))
                and list(map(len, self._containers)) == self._lengths
                and _unchanged(chain.from_iterable(self._containers), self._members)
                and all(question() == answer for question, answer in self._answers)
            )
        except (ValueError, RuntimeError):  # a cell was emptied, or another thread grew a dict
            return False
