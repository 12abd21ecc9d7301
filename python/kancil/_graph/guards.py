"""What must still be true for a recorded step to stand in for its Python body."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from kancil._ir import Changes, Slot
from kancil._watched import Watched
from kancil.tensor import Tensor

T = TypeVar("T")

_VERSION = operator.attrgetter("_version")
_FLAGS = operator.attrgetter("_stores_grad", "_requires_grad")
_KIND = operator.attrgetter("value.spec", "value.device")
_MODE = operator.attrgetter("_training")


def _identities(members: Any) -> list[int]:
    return list(map(id, members.values() if isinstance(members, dict) else members))


def _read_all(read: Callable[[Any], object], things: list[Any]) -> list[object]:
    return list(map(read, things))


def _public(holder: object) -> dict[str, object]:
    return {name: value for name, value in vars(holder).items() if name[0] != "_"}


class Guards:
    def __init__(self) -> None:
        self.body_assigned = False  # whether it gave a public attribute another value
        self._before: list[tuple[object, dict[str, object]]] = []
        self._objects: dict[int, Any] = {}
        self._tensors: dict[int, Any] = {}
        self._answers: list[tuple[Callable[[], object], object]] = []
        # These are many, and are asked again only after a change somewhere.
        self._noted: list[tuple[Callable[[], object], object]] = []
        self._stamp: object = None
        self._members: list[object] = []  # held, so that no other object takes their ids

    def watch(self, holder: object) -> None:
        if id(holder) not in self._objects:
            self._objects[id(holder)] = holder
            self._before.append((holder, _public(holder)))

    def watch_tensor(self, tensor: object) -> None:
        self._tensors[id(tensor)] = tensor

    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors.values() if tensor.stores_grad]

    def ask(self, question: Callable[[], T]) -> T:
        """The answer now, which must be the same at every replay."""
        answer = question()
        self._answers.append((question, answer))
        return answer

    def _explore(self, value: object, containers: list[Any]) -> bool:
        """Watches the layers within `value`, and tells whether it holds any layer or tensor."""
        if isinstance(value, Watched) and value._used_unseen and id(value) not in self._objects:
            self.watch(value)
            self._explore(tuple(vars(value).values()), containers)
        if not isinstance(value, list | tuple | dict):
            return isinstance(value, Watched | Tensor)
        items = value.values() if isinstance(value, dict) else value
        found = [self._explore(item, containers) for item in items]
        if not isinstance(value, tuple) and (any(found) or not found):
            containers.append(value)
        return any(found)

    def seal(self, slots: list[Slot]) -> None:
        """Takes the state after the body has run as the one to expect."""
        containers: list[Any] = []
        for holder in list(self._objects.values()):
            self._explore(tuple(vars(holder).values()), containers)
        self.body_assigned = any(
            _identities(_public(holder)) != _identities(old) for holder, old in self._before
        )
        self._before.clear()
        objects, tensors = list(self._objects.values()), list(self._tensors.values())
        models = [holder for holder in objects if hasattr(holder, "_training")]
        self._members = [container.copy() for container in containers]
        for read, things in (_MODE, models), (_identities, containers):
            self.ask(partial(_read_all, read, things))
        for read, things in (_VERSION, objects), (_FLAGS, tensors), (_KIND, slots):
            question = partial(_read_all, read, things)
            self._noted.append((question, question()))

    def hold(self) -> bool:
        if (stamp := Changes.stamp) is not self._stamp:
            if not all(question() == answer for question, answer in self._noted):
                return False
            self._stamp = stamp
        return all(question() == answer for question, answer in self._answers)
