"""Guards all that a body can read: what its code names, from the model, arguments and globals.

Each value is taken before the code that names it runs. So guards that fail as soon as the body has
finished show that it changed something, and that it must run at each call.
"""

from __future__ import annotations

import array
import builtins
import io
import operator
import pickle
import random
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kancil._engine.ir import Slot
from kancil._engine.tree import slots_within
from kancil._engine.watched import MISSING, Watched
from kancil._graph import kinds, mentions
from kancil._graph.guards import Guards
from kancil._graph.structure import is_plain_data
from kancil.tensor import Tensor

# Past these, running the body costs less than comparing what it could have read.
MOST_BYTES = 1 << 22
MOST_ITEMS = 1 << 16

_FLAGS = operator.attrgetter("stores_grad", "requires_grad")


def _contents(data: Any) -> object:
    view = np.asarray(data)
    return view.shape, view.dtype, view.tobytes()


def _misses(cache: Any) -> object:
    return cache.cache_info().misses


def _is_special(name: str) -> bool:
    return name.startswith("__") or name == "_abc_impl"


@dataclass
class _Namespace:
    """The attributes of one object, class or module."""

    live: Mapping[str, Any]
    foreign: bool  # a user's, and not a library's
    hidden: Callable[[str], bool] = lambda name: False  # from reflection
    implied: Set[str] = frozenset()  # what Python or a library may read, unnamed by the user
    before: dict[str, Any] = field(init=False)
    waiting: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self.before = dict(self.live)
        self.waiting = set(self.before)


class Reach:
    def __init__(self, owner: object) -> None:
        self.guards, self._owner = Guards(), owner
        self.blind = False  # whether the body can reach something that no guard can see into
        self.slots: set[Slot] = set()
        self._names: set[str] = set()
        self._optional: set[str] = set()
        self._reflects = False
        self.asks_types = False  # whether code names `type`, which sees through a Varying
        self._pending: list[object] = []
        self._visited: dict[int, object] = {}  # held, so that their ids stay theirs
        self._explored: set[int] = set()
        self._namespaces: list[_Namespace] = []
        self._watched: list[Watched] = []
        self._ran: set[types.CodeType] = set()
        self._defined: set[types.CodeType] = set()  # inside code that has run
        self._functions: defaultdict[types.CodeType, list[Any]] = defaultdict(list)
        self._logs: list[tuple[list[Any], int]] = []
        self._generators: list[tuple[object, bytes]] = []
        self._bytes = self._items = 0

    def add(self, *values: object) -> None:
        self._pending += values
        while self._pending and not self.blind:
            value = self._pending.pop()
            if not self.knows(value) and not isinstance(value, kinds.FIXED):
                self._visited[id(value)] = value
                self._visit(value)

    def knows(self, value: object) -> bool:
        return id(value) in self._visited

    def enter(self, code: types.CodeType, variables: dict[str, Any]) -> None:
        """Guards what this code names, as it is about to run."""
        named = mentions.mentions(code)
        # A function that was reached by an unseen way has unguarded defaults and free variables.
        self.blind |= code not in self._functions and code not in self._defined
        self._optional |= named.optional
        self.asks_types |= "type" in named.globals
        self._ran.add(code)
        self._defined.update(mentions.family(code))
        for function in self._functions.pop(code, ()):
            self._open(function)
        for name in named.globals:
            value = variables.get(name, MISSING)
            self._bind(partial(variables.get, name, MISSING), value, name in named.logs)
            if value is MISSING:
                probe = partial(vars(builtins).get, name)
                self._bind(probe, probe())
        self.blind |= not sys.modules.keys() >= named.modules
        if not named.attributes <= self._names or named.reflects > self._reflects:
            self._names |= named.attributes
            self._reflects |= named.reflects
            for namespace in self._namespaces:
                self._bind_named(namespace)
        self.add(*map(sys.modules.get, named.modules))

    def undo_logs(self) -> None:
        for log, size in self._logs:
            del log[size:]

    def seal(self) -> bool:
        """After the body has run: whether a replay would do all that it did."""
        guards = self.guards
        for holder in self._watched:
            guards.noted.add(partial(vars(holder).get, "_version", 0), holder._version)
            if not holder._used_unseen:
                self.slots |= slots_within(holder)
        for namespace in self._namespaces:
            keys, before = namespace.live.keys(), namespace.before.keys()
            if not namespace.foreign:
                guards.ask(partial(keys.isdisjoint, self._names - before), noted=True)
                guards.keep_out(keys, self._optional - before)
                continue
            guards.keep_out(keys, (self._names | namespace.implied) - before)
            if self._reflects:
                self.blind |= not all(map(namespace.hidden, keys - before))
                guards.keep_members(keys)
        # Seeding again leaves a generator as the last call did.
        drew = any(pickle.dumps(g) != old or "seed" in self._names for g, old in self._generators)
        kept = any(
            len(log) != size and (self.knows(log) or not is_plain_data(log[size:]))
            for log, size in self._logs
        )
        return not (self.blind or drew or kept) and guards.hold()

    def _bind(self, probe: Callable[[], object], value: object, log: bool = False) -> None:
        if log and type(value) is list:
            self._logs.append((value, len(value)))
            return
        if value is self._owner:
            owner = weakref.ref(value)
            self.guards.bindings.add(lambda: probe() is owner(), True)
        else:
            self.guards.bindings.add(probe, value)
        self._pending.append(value)

    def _bind_named(self, namespace: _Namespace) -> None:
        names = namespace.waiting & self._names | namespace.waiting & namespace.implied
        if self._reflects and namespace.foreign:
            names.update(name for name in namespace.waiting if not namespace.hidden(name))
        namespace.waiting -= names
        for name in names:
            self._bind(partial(namespace.live.get, name, MISSING), namespace.before[name])

    def _add_namespace(self, namespace: _Namespace) -> None:
        self._namespaces.append(namespace)
        self._bind_named(namespace)

    def _open(self, function: Any) -> None:
        """Guards the free variables and defaults of a function whose code runs."""
        code = function.__code__
        logs = mentions.mentions(code).logs
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell == types.CellType():
                self.blind = True
            elif name != "__class__":
                self._bind(
                    partial(getattr, cell, "cell_contents"), cell.cell_contents, name in logs
                )
        self.guards.bindings.add(partial(getattr, function, "__code__"), code)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self._bind(partial(getattr, function, name), defaults)

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.slots.add(value._slot)
            self.guards.ask(partial(_FLAGS, value), noted=True)
            self._add_namespace(_Namespace(vars(value), False))
        elif isinstance(value, np.ndarray | bytearray | array.array):
            self._bytes += np.asarray(value).nbytes
            self.blind |= self._bytes > MOST_BYTES or np.asarray(value).dtype.hasobject
            if not self.blind:
                self.guards.ask(partial(_contents, value))
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif type(value) is kinds.CACHE:
            self.guards.ask(partial(_misses, value))
            self._pending += kinds.cached(value)
        elif kinds.is_draw(value):
            self._pending.append(value.__self__)
        elif parts := next((p for kind, p in kinds.PARTS.items() if isinstance(value, kind)), None):
            self._pending += [getattr(value, name) for name in parts]
        elif kinds.is_function(value):
            self._visit_function(value)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif kinds.is_generator(value):
            self.blind |= isinstance(value, random.SystemRandom)
            self._generators.append((value, b"" if self.blind else pickle.dumps(value)))
        elif isinstance(value, io.IOBase) or value is sys.stdout or value is sys.stderr:
            self.blind |= (
                value not in (sys.stdout, sys.stderr) and not value.closed and value.readable()
            )
        else:
            self._visit_instance(value)

    def _visit_module(self, module: types.ModuleType) -> None:
        foreign = not kinds.is_library(module.__name__)
        self._add_namespace(_Namespace(vars(module), foreign, _is_special))
        if module.__name__ in ("random", "numpy.random"):
            self._pending.append(module.random.__self__)

    def _visit_class(self, kind: type) -> None:
        if kinds.is_library_class(kind):
            self.blind |= not kinds.is_pure(kind.__module__, kind.__name__)
            if issubclass(kind, Watched):  # users set attributes and methods on these
                self._add_namespace(_Namespace(vars(kind), False))
                self._pending += kind.__bases__
            return
        self.blind |= kinds.hides_state(kind)
        bases = [base for base in kind.__mro__ if kinds.is_library_class(base)]
        # Python, or a base class, calls these without the user's code naming them.
        implied = {name for base in bases for name in vars(base) if not _is_special(name)}
        implied.update(n for n, member in vars(kind).items() if _is_special(n) and callable(member))
        self._add_namespace(_Namespace(vars(kind), True, _is_special, implied | {"__call__"}))
        self._pending += [b for b in kind.__bases__ if b not in bases or issubclass(b, Watched)]

    def _visit_function(self, function: Any) -> None:
        holder = getattr(function, "__self__", None)
        if holder is not None and not isinstance(holder, types.ModuleType):
            self._pending.append(holder)
            return
        module = getattr(function, "__globals__", {}).get("__name__", function.__module__)
        wraps = hasattr(function, "__wrapped__")
        if isinstance(function, types.FunctionType) and (wraps or not kinds.is_library(module)):
            self._add_namespace(_Namespace(vars(function), False))
        if kinds.is_library(module):
            self.blind |= not kinds.is_pure(module, function.__name__)
            self._pending.append(getattr(function, "__wrapped__", None))
        elif not isinstance(function, types.FunctionType):
            self.blind = True
        elif function.__code__ in self._ran:
            self._open(function)
        else:
            self._functions[function.__code__].append(function)

    def _visit_instance(self, value: Any) -> None:
        mro = type(value).__mro__
        if isinstance(value, kinds.CONTAINERS):
            self._items += len(value)
            self.blind |= self._items > MOST_ITEMS
            if not self.blind:
                self._pending += self._members(value)
        else:
            self.blind |= any(map(kinds.hides_state, mro))
            self.blind |= not all(
                kinds.is_pure(kind.__module__, "") for kind in filter(kinds.is_library_class, mro)
            )
        foreign = not kinds.is_library_class(mro[0])
        if foreign or isinstance(value, Watched):
            self._pending.append(mro[0])
        for kind in mro:
            if vars(kind).get("__slots__") and not kind.__module__.startswith("kancil."):
                for name, member in vars(kind).items():
                    if isinstance(member, types.MemberDescriptorType):
                        probe = partial(getattr, value, name, MISSING)
                        self._bind(probe, probe())
        if hasattr(value, "__dict__"):
            self._visit_attributes(value, foreign)

    def _visit_attributes(self, value: Any, foreign: bool) -> None:
        attributes = vars(value)
        bases = [k for k in type(value).__mro__ if kinds.is_library_class(k)]
        ours = {name for base in bases for name in kinds.own_names(base)}
        if not bases[0].__module__.startswith("kancil."):
            # Their methods are not observed, and may read any attribute that they name.
            self._add_namespace(_Namespace(attributes, True, implied=ours))
            return
        namespace = _Namespace(attributes, foreign, lambda name: name[0] == "_" and name in ours)
        self._add_namespace(namespace)
        if isinstance(value, Watched):
            self._visit_watched(value, ours if foreign else attributes.keys())

    def _visit_watched(self, holder: Watched, read: Set[str]) -> None:
        """Its version guards the attributes that our code may `read`, but not what they hold."""
        attributes = vars(holder)
        self._watched.append(holder)
        if (mode := getattr(holder, "_training", None)) is not None:
            default = getattr(type(holder), "_training", None)
            self.guards.bindings.add(partial(attributes.get, "_training", default), mode)
        for name, member in list(attributes.items()):
            if name[0] == "_":
                continue
            data = callable(member) or isinstance(member, (*kinds.CONTAINERS, np.ndarray, Tensor))
            if name in read and data and not isinstance(member, Watched):
                self._pending.append(member)
            else:
                self._explore(member)

    def _members(self, container: Any) -> list[object]:
        if isinstance(container, tuple | frozenset):
            return list(container)
        views = (
            (container.keys(), container.values())
            if isinstance(container, kinds.MAPPINGS)
            else [container]
        )
        return [member for view in views for member in self.guards.keep_members(view)]

    def _explore(self, value: object) -> bool:
        """Guards the layers and parameters within a value that no code has named, since a step may
        walk over them. Tells whether there are any.
        """
        if isinstance(value, Watched | Tensor):
            member = value._used_unseen if isinstance(value, Watched) else value._is_parameter
            if member:
                self._pending.append(value)
            return member
        if not isinstance(value, list | tuple | dict) or id(value) in self._explored:
            return False
        self._explored.add(id(value))
        items = value.values() if isinstance(value, dict) else value
        found = any([self._explore(item) for item in items])  # noqa: C419
        if found:
            self._members(value)
        return found
