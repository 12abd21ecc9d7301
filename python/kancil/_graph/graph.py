"""A recorded step as data: nodes in program order, over Values that never change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kancil._engine.dispatch import HostFunction, describe
from kancil._engine.ir import Op, Slot, Value
from kancil.device import Device


@dataclass(frozen=True)
class Host:
    """Calls a user's Python code."""

    function: HostFunction


@dataclass(frozen=True)
class Store:
    """Makes its input the value of a slot that outlives the step. Stores come only at commits."""

    slot: Slot


@dataclass(eq=False)
class Node:
    op: Op | Host | Store
    inputs: list[Value]
    outputs: list[Value]
    device: Device
    work: tuple[str, ...] = ()  # the traced ops that it stands for, if a pass has made it
    parts: tuple[Node, ...] = ()  # its unfused form, for where no kernel does it whole
    again: bool = False  # it repeats an earlier node, to spare memory
    by_samples: bool = False  # it is to be a link of a chain of samples

    @property
    def labels(self) -> tuple[str, ...]:
        return self.work or (self.op.label if isinstance(self.op, Op) else "Python",)

    def reading(self, others: Mapping[Value, Value]) -> Node:
        """The same node, with those in place of its inputs."""
        if others.keys().isdisjoint(self.inputs):
            return self
        parts = tuple(part.reading(others) for part in self.parts)
        return replace(self, inputs=[others.get(x, x) for x in self.inputs], parts=parts)

    @classmethod
    def of(cls, op: Op, inputs: Sequence[Value], device: Device) -> Node:
        specs, _ = describe(op, tuple(x.spec for x in inputs))
        return cls(op, list(inputs), [Value(spec, device) for spec in specs], device)


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    # The Values that the step reads from outside, each with the slot where a replay finds it.
    sources: dict[Value, Slot] = field(default_factory=dict)
    arguments: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    # Its arguments are copies, which may take any layout. Its results are plain, and made last.
    foreign: bool = False

    def slots(self) -> list[Slot]:
        return list(dict.fromkeys(self.sources.values()))

    def hosts(self) -> list[HostFunction]:
        return [node.op.function for node in self.nodes if isinstance(node.op, Host)]

    def signature(self) -> object:
        """Equal for two graphs that differ only in their slots and their hosts' functions."""
        outputs = [y for node in self.nodes for y in node.outputs]
        values = {value: i for i, value in enumerate([*self.arguments, *self.sources, *outputs])}
        slots = {slot: i for i, slot in enumerate(self.slots())}

        def action(op: Op | Host | Store) -> object:
            return op if isinstance(op, Op) else slots[op.slot] if isinstance(op, Store) else None

        return (
            [(action(n.op), n.device, *map(values.get, n.inputs)) for n in self.nodes],
            [(value.spec, value.device) for value in values],
            [*map(slots.get, self.sources.values())],
            [*map(values.get, self.results)],
        )

    def producers(self) -> dict[Value, Node]:
        return {y: node for node in self.nodes for y in node.outputs}

    def readers(self) -> defaultdict[Value, list[Node | None]]:
        """None stands for the caller, who reads the results."""
        readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for x in node.inputs:
                readers[x].append(node)
        for result in self.results:
            readers[result].append(None)
        return readers
