"""What must still be true for a recorded step to stand in for its Python body."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from kancil._ir import Slot

T = TypeVar("T")

_VERSION = operator.attrgetter("_version")
_FLAGS = operator.attrgetter("_stores_grad", "requires_grad")
_KIND = operator.attrgetter("value.spec", "value.device")
_MODE = operator.attrgetter("_training")


def _identities(members: Any) -> list[int]:
    return list(map(id, members.values() if isinstance(members, dict) else members))


class Guards:
    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}
        self._tensors: dict[int, Any] = {}
        self._answers: list[tuple[Callable[[], object], object]] = []
        self._members: list[object] = []  # held, so that no other object takes their ids

    def watch(self, holder: object) -> None:
        self._objects[id(holder)] = holder

    def watch_tensor(self, tensor: object) -> None:
        self._tensors[id(tensor)] = tensor

    def ask(self, question: Callable[[], T]) -> T:
        """The answer now, which must be the same at every replay."""
        answer = question()
        self._answers.append((question, answer))
        return answer

    def seal(self, slots: list[Slot], is_member: Callable[[object], bool]) -> None:
        """Takes the state after the body has run as the one to expect."""
        objects, tensors = list(self._objects.values()), list(self._tensors.values())
        models = [holder for holder in objects if hasattr(holder, "_training")]
        containers = [
            value
            for holder in objects
            for value in vars(holder).values()
            if isinstance(value, list | dict)
            and any(map(is_member, value.values() if isinstance(value, dict) else value))
        ]
        self._members = [container.copy() for container in containers]
        watched: list[tuple[Callable[[Any], object], list[Any]]] = [
            (_MODE, models),
            (_VERSION, objects),
            (_FLAGS, tensors),
            (_KIND, slots),
            (_identities, containers),
        ]
        for read, things in watched:
            self.ask(lambda read=read, things=things: list(map(read, things)))  # type: ignore[misc]

    def hold(self) -> bool:
        return all(question() == answer for question, answer in self._answers)
