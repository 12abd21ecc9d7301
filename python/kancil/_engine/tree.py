"""Which layer holds what, and the names that follow from that.

A layer may have several holders. The first that still holds it is its owner. Links upward are
weak, so a model is freed as soon as it is dropped.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from kancil._engine.ir import Slot
from kancil._engine.mode import current
from kancil._engine.watched import Watched
from kancil.tensor import Tensor


def _items(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name, 0)) for field in dataclasses.fields(value)]
    return ()


def flatten(
    key: str, value: object, sep: str, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Watched | Tensor]]:
    """The layers, tensors and optimizers in nested containers, with their paths."""
    if isinstance(value, Watched | Tensor):
        yield key, value
    elif id(value) not in above:
        for i, item in _items(value):
            if not isinstance(item, int | float | str):
                yield from flatten(f"{key}{sep}{i}", item, sep, (*above, id(value)))


def slots_within(root: object) -> set[Slot]:
    """Of the tensors in an object's attributes, at any depth and in objects of any kind."""
    slots, seen, pending = set(), {id(root)}, [root]
    while pending:
        value = pending.pop()
        inner: Iterable[object] = ()
        if isinstance(value, Tensor):
            slots.add(value._slot)
        elif isinstance(value, list | tuple | dict):
            inner = value.values() if isinstance(value, dict) else value
        elif not isinstance(value, type | ModuleType):
            inner = getattr(value, "__dict__", {}).values()
        for item in list(inner):
            if id(item) not in seen:
                seen.add(id(item))
                pending.append(item)
    return slots


def _optimizer(member: object) -> Any:
    return member if isinstance(member, Watched) and hasattr(member, "_held_by") else None


class Tree(Watched):
    """Users' subclasses share its private names, so those avoid plain words such as `_root`."""

    sep = "."
    _is_model = False
    _own_mode: bool | None = None  # from a layer's own `train` or `eval`, in place of its model's
    _keeps_names = False  # an optimizer had it before any holder did, so names start from it
    _holders: tuple[weakref.ref[Self], ...] = ()
    _member_keys: dict[int, str] = {}  # noqa: RUF012  # of its members, by id; replaced before a write

    def _replaced(self, name: str, old: object, new: object) -> None:
        super()._replaced(name, old, new)
        gone = [] if old is new else [member for _, member in flatten(name, old, self.sep)]
        for optimizer in filter(None, map(_optimizer, gone)):
            optimizer._retire()
        if any(id(member) in self._member_keys for member in gone):
            self._adopt()
        for key, member in flatten(name, new, self.sep):
            self._claim(key, member)

    def _claim(self, key: str, member: Watched | Tensor) -> None:
        if optimizer := _optimizer(member):
            optimizer._held_by(self)
            if not self._live_holders():
                self._keeps_names = True
            return
        if isinstance(member, Tensor):
            if home(member) is None:
                member._home = weakref.ref(self), key
        elif not isinstance(member, Tree):
            return
        elif id(self) not in map(id, holders := member._live_holders()):
            if self._is_within(member):
                return
            vars(member)["_holders"] = tuple(map(weakref.ref, [*holders, self]))
        vars(self).setdefault("_member_keys", {}).setdefault(id(member), key)

    def _members(self) -> Iterator[tuple[str, Watched | Tensor]]:
        # A member that is both an attribute and in a list goes by the attribute's name.
        attributes = sorted(vars(self).items(), key=lambda a: not isinstance(a[1], Tree | Tensor))
        for name, value in attributes:
            if name not in ("_member_keys", "_holders"):
                yield from flatten(name, value, self.sep)

    def _adopt(self) -> dict[str, Any]:
        """Its layers and tensors by key. A list may have changed since it was assigned."""
        members: dict[int, tuple[str, Any]] = {}
        for key, member in type(self)._members(self):  # an ensemble may have its own `_members`
            self._claim(key, member)
            if isinstance(member, Tensor | Tree) and id(member) in self._member_keys:
                members.setdefault(id(member), (key, member))
        vars(self)["_member_keys"] = {i: key for i, (key, _) in members.items()}
        return dict(members.values())

    def _live_holders(self) -> list[Self]:
        return [
            h for ref in self._holders if (h := ref()) is not None and id(self) in h._member_keys
        ]

    def _is_within(self, other: Tree) -> bool:
        return any(layer is other for layer in self._upward())

    def _upward(self, past_models: bool = True) -> Iterator[Self]:
        """Itself and each layer above it once, its owners first."""
        seen, waiting = set(), [self]
        while waiting:
            if id(layer := waiting.pop()) not in seen:
                seen.add(id(layer))
                yield layer
                if past_models or not layer._is_model:
                    waiting += reversed(layer._live_holders())

    def _nearest_models(self) -> list[Any]:
        """The nearest Model on each way up, starting with its owner's."""
        layer = self
        # Each call of a layer asks, and most have one holder.
        while not layer._is_model:
            holder = layer._holders[0]() if len(layer._holders) == 1 else None
            if holder is None or id(layer) not in holder._member_keys:
                return (
                    [x for x in layer._upward(past_models=False) if x._is_model]
                    if layer._holders
                    else []
                )
            layer = holder
        return [layer]

    def _naming_root(self) -> Self:
        holders = [] if self._keeps_names else self._live_holders()
        return holders[0]._naming_root() if holders else self

    def _prefix(self) -> str:
        """Its path and a dot: from the model that is running or listing, else from its root."""
        if current.names and (prefix := current.names.prefix(self)) is not None:
            return prefix  # type: ignore[no-any-return]
        holders = [] if self._keeps_names else self._live_holders()
        return (
            f"{holders[0]._prefix()}{holders[0]._member_keys[id(self)]}{self.sep}"
            if holders
            else ""
        )

    def _prefixes(self) -> Iterator[str]:
        """Its path and a dot from itself, and from each layer above it."""
        yield ""
        for holder in self._live_holders():
            yield from (f"{p}{holder._member_keys[id(self)]}{self.sep}" for p in holder._prefixes())

    def _walk_layers(self, prefix: str = "") -> Iterator[tuple[str, Self, dict[str, Any]]]:
        """Itself and each layer below it once, with its prefix and its members."""
        seen, waiting = set(), [(prefix, self)]
        while waiting:
            prefix, layer = waiting.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                yield prefix, layer, (members := layer._adopt())
                below = [(k, m) for k, m in members.items() if isinstance(m, Tree)]
                waiting += [(f"{prefix}{k}{layer.sep}", m) for k, m in reversed(below)]  # type: ignore[misc]

    def _descendants(self) -> Iterator[Self]:
        return (layer for _, layer, _ in self._walk_layers())

    def _held_tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Every tensor that it or a layer below it holds, state or not, by path."""
        return {
            path + key: member
            for path, _, members in self._walk_layers(prefix)
            for key, member in members.items()
            if isinstance(member, Tensor)
        }


def home(t: Tensor) -> Tree | None:
    """The layer that owns a tensor."""
    layer = t._home[0]() if t._home else None
    return layer if layer is not None and id(t) in layer._member_keys else None


def all_names(t: Tensor) -> list[str]:
    """Its path from each layer above it."""
    layer = home(t)
    return [] if layer is None else [p + layer._member_keys[id(t)] for p in layer._prefixes()]


class Names:
    """Paths from one layer, whoever else holds its members. A shared layer has its first."""

    def __init__(self, root: Tree, start: str = "", checked: bool = False) -> None:
        self.root, self._start = root, start
        self.checked = checked  # whether the states being set have been matched already
        self._prefixes = {id(root): (start, root)}

    def prefix(self, layer: Tree) -> str | None:
        if id(layer) not in self._prefixes and layer._is_within(self.root):
            self._prefixes = {
                id(x): (path, x) for path, x, _ in self.root._walk_layers(self._start)
            }
        return self._prefixes.get(id(layer), (None,))[0]
