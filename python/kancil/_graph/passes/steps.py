"""What lowering makes: kernels in order, and the blocks of memory that they read and write."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from kancil import _core
from kancil._engine.ir import Slot
from kancil._graph.graph import Node
from kancil.device import Device

ALIGNMENT = 64  # kernels count on it for every operand that has no gaps


@dataclass(eq=False)
class Block:
    """Some memory, which may lie within another block's. A view of all of a tensor has its block.

    Two blocks may overlap if they have the same root.
    """

    layout: _core.Layout  # as first written
    within: Block | None = None
    offset: int | None = None  # in bytes, if it is only a part of that block

    def root(self) -> Block:
        block = self
        while block.within:
            block = block.within
        return block

    def start(self) -> int:
        """Its offset in the root."""
        block, start = self, 0
        while block.within:
            block, start = block.within, start + (block.offset or 0)
        return start

    def part(self, layout: _core.Layout, offset: int) -> Block:
        """A part of a part lies beside it, so that a run of slices stays near its root."""
        if self.offset is None:
            return Block(layout, self, offset)
        return Block(layout, self.within, self.offset + offset)

    def is_whole(self) -> bool:
        """Whether its elements fill its root."""
        block = self
        while block.within and block.offset is None:
            block = block.within
        return not block.within and not block.layout.gaps


class Form(NamedTuple):
    """A Value in one layout."""

    layout: _core.Layout
    block: Block
    loose: bool = False  # a view that is not fit to be a tensor, so only some kernels can read it
    via: tuple[str, ...] = ()  # the ops that made it a view

    def settled(self) -> _core.Layout:
        return self.layout.settled() if self.loose else self.layout


@dataclass(eq=False)
class Step:
    name: str
    kernel: _core.Kernel
    device: Device
    inputs: list[Block]
    outputs: list[Block]
    host: Node | None = None
    work: tuple[str, ...] = ()  # as a Node's
    views: tuple[str, ...] = ()  # the ops that it reads or writes through, which move nothing
    repeated: bool = False  # it runs again, so that the step fits in memory


@dataclass
class Lowered:
    steps: list[Step] = field(default_factory=list)
    arguments: list[Block] = field(default_factory=list)
    sources: dict[Slot, Block] = field(default_factory=dict)
    written: set[Block] = field(default_factory=set)
    results: list[Form] = field(default_factory=list)
    copied: int = 0  # the bytes that its copies write
