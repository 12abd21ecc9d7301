"""The Scope that appends ops to a graph instead of running them."""

from __future__ import annotations

import gc
import math
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray

from kancil._engine.dispatch import (
    IMMEDIATE,
    HostFunction,
    Scope,
    Undoable,
    download,
    immediately,
    note_written,
)
from kancil._engine.ir import Op, Slot, Specs, Value
from kancil._engine.mode import setting
from kancil._engine.watched import MISSING
from kancil._graph.graph import Graph, Host, Node, Store
from kancil._graph.reach import Reach
from kancil.device import Device

T = TypeVar("T")


class _Fenced(Scope):
    """Runs an Operator's code at once, away from the tensors that the step has in its hands."""

    def __init__(self, used: set[Slot], written: set[Slot]) -> None:
        self._used, self._written = used, written

    def _refuse(self, slot: Slot, taken: set[Slot]) -> None:
        if slot in taken:
            raise RuntimeError(
                "an Operator and the recorded step around it share a tensor, or the device's "
                "random state, that one of them changes: give the Operator the tensor, or the "
                "random numbers, as an input, or compile with use_graph=False"
            )

    def read(self, slot: Slot, holder: object = None) -> Value:
        self._refuse(slot, self._written)
        return slot.value

    def write(self, slot: Slot, value: Value) -> None:
        self._refuse(slot, self._used)
        super().write(slot, value)


@dataclass(eq=False)
class _Callback:
    """Not a closure, which would name itself, and so keep the model's tensors in a cycle."""

    function: HostFunction
    fence: _Fenced
    ahead: dict[HostFunction, list[Value]]

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        with setting("scope", self.fence):
            return self.ahead.pop(self) if self in self.ahead else self.function(values)


class _Refreshing(Scope):
    """Lets a slot that the graph has read already keep its one Value there."""

    def __init__(self, used: set[Slot]) -> None:
        self._used = used

    def write(self, slot: Slot, value: Value) -> None:
        if slot in self._used:
            slot.value.array = value.array
            slot.value.touch()
        else:
            slot.value = value


class Recording(Undoable):
    """Tensors that existed before stay untouched: their new values live here until a replay.

    Without a `reach`, nothing is guarded, and the graph serves only this call. Unless it
    `evaluates`, reading a value on the host raises; for None, even after `repeat` has asked. Of
    what it computes on the way to such a value, or to an Operator's inputs, it keeps the latest
    `allowance` bytes.
    """

    records = True

    def __init__(
        self, reach: Reach | None = None, evaluates: bool | None = None, allowance: float = math.inf
    ) -> None:
        super().__init__()
        self.graph = Graph()
        self.reach = reach
        self.repeats = False  # whether the body must run again at the next call
        self.fetched = False
        self.refreshers: dict[Callable[[], None], None] = {}
        # The Values that eager runs, made for the sake of users' Operators, have computed.
        self.known: dict[Value, Value] = {}
        # Their results, which the first replay takes so that no Operator runs twice for one call.
        self.ahead: dict[HostFunction, list[Value]] = {}
        self.arguments: set[Slot] = set()
        self.used: set[Slot] = set()  # the other lasting slots
        self.updated: set[Slot] = set()  # by an optimizer
        self.writes: Counter[Slot] = Counter()
        self.tensors: dict[int, Any] = {}
        self.assignments: dict[tuple[int, str], tuple[object, object, bool]] = {}
        self.committed = 0  # nodes
        self.committed_arguments: dict[Slot, Value] = {}  # those changed by then
        self._evaluates, self._allowance = evaluates, allowance
        self._spare: deque[Value] = deque()  # those of `known` that can be computed again
        # Not a WeakSet, whose callbacks would swallow a Ctrl-C.
        self._temporaries: list[weakref.ref[Slot]] = []
        self._latest: dict[Slot, Value] = {}
        self._uncommitted: dict[Slot, None] = {}
        self._defined: set[Value] = set()

    def argument(self, actual: Value) -> Value:
        value = Value(actual.spec, actual.device)
        self.graph.arguments.append(value)
        self._defined.add(value)
        self.known[value] = actual
        return value

    def take(self, slot: Slot) -> None:
        """Makes a slot of the caller's an argument, so that a replay may be given another."""
        self.arguments.add(slot)
        self._latest[slot] = self.argument(slot.value)

    def owns(self, slot: Slot) -> bool:
        return slot.owner is self._token

    def use(self, value: Value) -> Value:
        """A Value that no slot supplies is a constant."""
        if value not in self._defined and value not in self.graph.sources:
            value.memory()
            self.graph.sources[value] = Slot(value)
        return value

    def _append(self, node: Node) -> list[Value]:
        for x in node.inputs:
            self.use(x)
        self.graph.nodes.append(node)
        self._defined.update(node.outputs)
        return list(node.outputs)

    def apply(self, op: Op, xs: Sequence[Value], device: Device) -> list[Value]:
        return self._append(Node.of(op, xs, device))

    def host(self, function: HostFunction, xs: Sequence[Value], ys: Specs = ()) -> list[Value]:
        call = _Callback(function, _Fenced(self.used, set(self.writes)), self.ahead)
        device = xs[0].device
        if ys:
            outputs = [Value(y, device) for y in ys]
        else:
            # Only running the code, on real inputs, can tell the shapes of its results.
            results = self.ahead[call] = call(self._evaluate(xs))
            outputs = [Value(y.spec, device) for y in results]
            self.known.update(zip(outputs, results, strict=True))
        return self._append(Node(Host(call), list(xs), outputs, device))

    def afresh(self, holder: object, function: HostFunction, supplied: Set[str]) -> HostFunction:
        if not self.reach or self.reach.knows(holder):
            return function
        attributes, before = vars(holder), dict[str, Any]()
        contents = [
            (value, value.copy())
            for value in attributes.values()
            if type(value) in (list, dict, set) and not self.reach.knows(value)
        ]

        def call(values: Sequence[Value]) -> list[Value]:
            for name, old in before.items():
                attributes.pop(name, None) if old is MISSING else attributes.update({name: old})
            for container, items in contents:
                container.clear()
                container.extend(items) if type(container) is list else container.update(items)
            found = dict(attributes)
            results = function(values)
            for name, new in attributes.items():
                if new is not (old := found.get(name, MISSING)) and name not in supplied:
                    before.setdefault(name, old)
            return results

        return call

    def _evaluate(self, values: Sequence[Value]) -> list[Value]:
        wanted, chosen = set(values), []
        for node in reversed(self.graph.nodes):
            hosted = isinstance(node.op, Host)
            if any((hosted or y in wanted) and y not in self.known for y in node.outputs):
                wanted.update(node.inputs)
                chosen.append(node)
        at_hand = {x: self.known[x] for x in wanted if x in self.known}
        uses = Counter([*values, *(x for node in chosen for x in node.inputs)])
        for node in reversed(chosen):
            xs = [at_hand.get(x, x) for x in node.inputs]
            uses.subtract(node.inputs)
            assert not isinstance(node.op, Store)
            if isinstance(node.op, Host):
                ys = self.ahead[node.op.function] = node.op.function(xs)
                self.known.update(zip(node.outputs, ys, strict=True))
            else:
                ys = IMMEDIATE.apply(node.op, xs, node.device)
                self._keep(node.outputs, ys)
            at_hand.update(zip(node.outputs, ys, strict=True))
            for value in node.inputs + node.outputs:
                if not uses[value]:
                    at_hand.pop(value, None)
        return [at_hand.get(value, value) for value in values]

    def _keep(self, values: Sequence[Value], results: Sequence[Value]) -> None:
        for value, result in zip(values, results, strict=True):
            if value not in self.known:
                self.known[value] = result
                self._spare.append(value)
                self._allowance -= 4 * value.spec.size
        while self._allowance < 0:
            self._allowance += 4 * self.known.pop(self._spare.popleft()).spec.size

    @contextmanager
    def initializing(self) -> Iterator[None]:
        """An initializer draws its random numbers after those that the step has drawn so far."""
        before = {slot: slot.value for slot in self.writes if slot is slot.value.device._random}
        states = self._evaluate([self._latest[slot] for slot in before]) if before else []
        try:
            for slot, state in zip(before, states, strict=True):
                slot.value = state
            with immediately():
                yield
            for slot, state in zip(before, states, strict=True):
                if slot.value is not state:
                    self.write(slot, slot.value)
                    self.repeats = True
        finally:
            for slot, old in before.items():
                slot.value = old

    def new_slot(self, value: Value) -> Slot:
        slot = Slot(value, self._token)
        self._temporaries.append(weakref.ref(slot))
        return slot

    def read(self, slot: Slot, holder: object = None) -> Value:
        if slot.owner is self._token:
            return slot.value
        if holder is not None and slot not in self.arguments:
            self.tensors[id(holder)] = holder
        if slot not in self._latest:
            slot.value.memory()
            self.graph.sources[slot.value] = slot
            self._latest[slot] = slot.value
            self.used.add(slot)
        return self._latest[slot]

    def has_read(self, slot: Slot) -> bool:
        return slot in self.used

    def fetch(self, slot: Slot) -> NDArray[Any]:
        if self.owns(slot) and slot.value.array is not None:
            return super().fetch(slot)
        if not self._evaluates:
            raise RuntimeError(Value.absence)
        self.repeats = self.fetched = True
        return download(self._evaluate([self.read(slot)])[0])

    def write(self, slot: Slot, value: Value) -> None:
        if slot.owner is self._token:
            slot.value = value
            return
        old = self.read(slot)
        if slot in self.arguments and (value.spec, value.device) != (old.spec, old.device):
            self.assign(slot, slot, "value", value)  # where a tensor's shape and device are read
        elif value.spec != old.spec:
            raise RuntimeError(
                f"a recorded step cannot change the shape or dtype of a tensor that outlives it, "
                f"here from {old.spec} to {value.spec}"
            )
        self._latest[slot] = self.use(value)
        self._uncommitted[slot] = None
        self.writes[slot] += 1
        note_written((slot,))

    def move(self, slot: Slot, moved: Callable[[], Value]) -> None:
        """A tensor that outlives the step moves once, not at each replay."""
        if self.owns(slot) or slot in self.arguments:
            self.write(slot, moved())
        else:
            with immediately():
                IMMEDIATE.move(slot, moved)

    def update(self, op: Op, slots: Sequence[Slot], others: Sequence[Value]) -> None:
        self.updated.update(slots)
        self.update_by_copy(op, slots, others)

    def commit(self) -> None:
        for slot in self._uncommitted:
            if slot in self.arguments:
                self.committed_arguments[slot] = self._latest[slot]
            else:
                self._append(Node(Store(slot), [self._latest[slot]], [], slot.value.device))
        self._uncommitted.clear()
        self.committed = len(self.graph.nodes)

    def repeat(self, reads: bool = False) -> None:
        self.repeats = True
        if reads and self._evaluates is not None:
            self._evaluates = True

    def assigned(self, holder: object, name: str, old: object) -> None:
        lasting = self.reach is not None and self.reach.knows(holder)
        self.assignments.setdefault((id(holder), name), (holder, old, lasting))

    def watch(self, holder: object) -> None:
        if self.reach:
            self.reach.add(holder)

    def refresh(self, function: Callable[[], None]) -> None:
        self.refreshers[function] = None
        with setting("scope", _Refreshing(self.used)):
            function()

    def ask(self, question: Callable[[], T]) -> T:
        return self.reach.guards.ask(question) if self.reach else question()

    def decide(self, slot: Slot, question: Callable[[int], T]) -> T:
        ahead = self.writes[slot]
        return self.ask(lambda: IMMEDIATE.decide(slot, lambda n: question(n + ahead)))

    forget_tape = Undoable.undo_assignments

    def escaped(self) -> list[Slot]:
        """The step's temporaries that something still holds, and that its run must compute."""
        if self.reach and any(slot.value.array is None for slot in self._held()):
            gc.collect()
        for slot in self._held():
            if slot.value in self.graph.sources:
                self.graph.sources[slot.value] = slot
        return [slot for slot in self._held() if slot.value.array is None]

    def _held(self) -> list[Slot]:
        return [slot for reference in self._temporaries if (slot := reference())]
