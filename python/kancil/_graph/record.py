"""The Scope that appends ops to a graph instead of running them."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from kancil._dispatch import IMMEDIATE, HostFunction, Scope, download, immediately, note_written
from kancil._graph.graph import Graph, Host, Node, Store
from kancil._graph.guards import Guards
from kancil._ir import Op, Slot, Specs, Value
from kancil._mode import setting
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

    def fetch(self, slot: Slot) -> NDArray[Any]:
        return download(self.read(slot))

    def write(self, slot: Slot, value: Value) -> None:
        self._refuse(slot, self._used)
        slot.value = value


class Recording(Scope):
    """Tensors that existed before stay untouched: their new values live here until a replay."""

    records = True

    def __init__(self) -> None:
        self.graph = Graph()
        self.guards = Guards()
        self.refreshers: dict[Callable[[], None], None] = {}
        # The Values that eager runs, made for the sake of users' Operators, have computed.
        self.known: dict[Value, Value] = {}
        # Their results, which the first replay takes so that no Operator runs twice for one call.
        self.ahead: dict[HostFunction, list[Value]] = {}
        self.used: set[Slot] = set()
        self.writes: Counter[Slot] = Counter()
        self.committed = 0  # nodes
        self._token = object()
        self._temporaries: weakref.WeakSet[Slot] = weakref.WeakSet()
        self._latest: dict[Slot, Value] = {}
        self._uncommitted: dict[Slot, None] = {}
        self._undo: list[tuple[object, str, object]] = []
        self._defined: set[Value] = set()

    def argument(self, actual: Value) -> Value:
        value = Value(actual.spec, actual.device)
        self.graph.arguments.append(value)
        self._defined.add(value)
        self.known[value] = actual
        return value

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
        fence, ahead = _Fenced(self.used, set(self.writes)), self.ahead

        def call(values: Sequence[Value]) -> list[Value]:
            with setting("scope", fence):
                return ahead.pop(call) if call in ahead else function(values)

        device = xs[0].device
        if ys:
            outputs = [Value(y, device) for y in ys]
        else:
            # Only running the code, on real inputs, can tell the shapes of its results.
            results = ahead[call] = call(self._evaluate(xs))
            outputs = [Value(y.spec, device) for y in results]
            self.known.update(zip(outputs, results, strict=True))
        return self._append(Node(Host(call), list(xs), outputs, device))

    def _evaluate(self, values: Sequence[Value]) -> list[Value]:
        wanted, chosen = set(values), []
        for node in reversed(self.graph.nodes):
            hosted = isinstance(node.op, Host)
            if any((hosted or y in wanted) and y not in self.known for y in node.outputs):
                wanted.update(node.inputs)
                chosen.append(node)
        for node in reversed(chosen):
            xs = [self.known.get(x, x) for x in node.inputs]
            assert not isinstance(node.op, Store)
            if isinstance(node.op, Host):
                ys = self.ahead[node.op.function] = node.op.function(xs)
            else:
                ys = IMMEDIATE.apply(node.op, xs, node.device)
            self.known.update(zip(node.outputs, ys, strict=True))
        return [self.known.get(value, value) for value in values]

    def new_slot(self, value: Value) -> Slot:
        slot = Slot(value, self._token)
        self._temporaries.add(slot)
        return slot

    def read(self, slot: Slot, holder: object = None) -> Value:
        if slot.owner is self._token:
            return slot.value
        if holder is not None:
            self.guards.watch_tensor(holder)
        if slot not in self._latest:
            slot.value.memory()
            self.graph.sources[slot.value] = slot
            self._latest[slot] = slot.value
            self.used.add(slot)
        return self._latest[slot]

    def fetch(self, slot: Slot) -> NDArray[Any]:
        if slot.owner is not self._token:
            raise RuntimeError(Value.absence)
        return super().fetch(slot)

    def write(self, slot: Slot, value: Value) -> None:
        if slot.owner is self._token:
            slot.value = value
            return
        old = self.read(slot)
        if value.spec != old.spec:
            raise RuntimeError(
                f"a recorded step cannot change the shape or dtype of a tensor that outlives it, "
                f"here from {old.spec} to {value.spec}"
            )
        self._latest[slot] = self.use(value)
        self._uncommitted[slot] = None
        self.writes[slot] += 1
        note_written((slot,))

    def assign(self, slot: Slot, holder: object, name: str, value: object) -> None:
        if slot.owner is not self._token:
            self._undo.append((holder, name, getattr(holder, name)))
        setattr(holder, name, value)

    def update(self, op: Op, slots: Sequence[Slot], others: Sequence[Value]) -> None:
        self.update_by_copy(op, slots, others)

    def commit(self) -> None:
        for slot in self._uncommitted:
            self._append(Node(Store(slot), [self._latest[slot]], [], slot.value.device))
        self._uncommitted.clear()
        self.committed = len(self.graph.nodes)

    def watch(self, holder: object) -> None:
        self.guards.watch(holder)

    def refresh(self, function: Callable[[], None]) -> None:
        self.refreshers[function] = None
        with immediately():
            before = {slot: slot.value for slot in self._latest}
            function()
        # A slot that was read already keeps one Value in the graph.
        for slot, value in before.items():
            if slot.value is not value:
                value.array, slot.value = slot.value.array, value

    def ask(self, question: Callable[[], T]) -> T:
        return self.guards.ask(question)

    def decide(self, slot: Slot, question: Callable[[int], T]) -> T:
        ahead = self.writes[slot]
        return self.guards.ask(lambda: IMMEDIATE.decide(slot, lambda n: question(n + ahead)))

    def forget_tape(self) -> None:
        while self._undo:
            setattr(*self._undo.pop())

    def escaped(self) -> list[Slot]:
        """The step's temporaries that something still holds, and that a replay must compute."""
        if any(slot.value.array is None for slot in self._temporaries):
            gc.collect()
        for slot in self._temporaries:
            if slot.value in self.graph.sources:
                self.graph.sources[slot.value] = slot
        return [slot for slot in self._temporaries if slot.value.array is None]
