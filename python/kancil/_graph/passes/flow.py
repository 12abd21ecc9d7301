"""What lowered steps read and write in the arena, and how each tensor can be made again."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kancil._graph.passes import memory
from kancil._graph.passes.steps import Block, Step

# A kernel's cost is counted in arithmetic operations.
_PER_BYTE, _PER_KERNEL = 16, 100_000
_LONG_RECIPE, _LONGEST_RECIPE = 16, 48  # kernels
_BRIEF = 1  # a life of so many steps has no wait in it
_MOST_PARTS = 64  # of a concat that may be dropped
_MOST_LINKS = 16  # from one tensor to those made from it
_TINY = 64  # a tensor this many times smaller than another is simply kept for making it again


@dataclass(eq=False)
class Root:
    """A tensor's memory. It has one part, unless it is a concat."""

    bytes: int
    parts: list[Part] = field(default_factory=list)
    uses: list[int] = field(default_factory=list)
    neighbours: dict[Root, None] = field(default_factory=dict)  # by their recipes
    stays: bool = False  # it is never dropped, and can be read after its last use


@dataclass(eq=False)
class Part:
    """What one step writes."""

    root: Root
    block: Block
    maker: int
    last: int
    cost: float | None = None  # of its recipe, if it has one


class _Recipe(NamedTuple):
    makers: list[int]
    sources: list[Root]
    tiny: list[Root]


def _overlap(a: Block, b: Block) -> bool:
    return a.start() < b.start() + b.layout.bytes and b.start() < a.start() + a.layout.bytes


def _cost(step: Step) -> float:
    moved = sum(layout.bytes for layout in step.kernel.inputs + step.kernel.outputs)
    return step.kernel.flops + _PER_BYTE * moved + _PER_KERNEL


class Flow:
    """What each step reads and writes, and which of that can be made again.

    If it `prolongs`, more can, but tensors are counted as alive that the plan may never read again.
    """

    def __init__(self, steps: Sequence[Step], outside: Collection[Block], prolongs: bool) -> None:
        self.steps, self.outside, self._prolongs = steps, outside, prolongs
        self.roots: dict[Block, Root] = {}
        self.reads: list[list[Part]] = []
        self.writes: list[list[Part]] = []
        self.scratch = [step.kernel.scratch for step in steps]
        self.donors: list[list[tuple[Root, Root]]] = []
        self.ends: defaultdict[int, list[Part]] = defaultdict(list)  # of prolonged lives
        self._parts: dict[Block, Part] = {}
        self._changes: defaultdict[Block, list[int]] = defaultdict(list)
        for i, step in enumerate(steps):
            self._add(i, step)
        self._costs = [*map(_cost, steps)]
        self.deadlines = [*map(self._deadline, range(len(steps)))]
        for part in self._parts.values():
            if part.last - part.maker > _BRIEF:
                self._find_recipe(part)

    def _parts_of(self, block: Block) -> list[Part]:
        if block in self._parts:
            return [self._parts[block]]
        parts = self.roots[block.root()].parts
        if len(parts) > _MOST_PARTS:
            return parts[:1]  # which keeps the whole alive
        return [part for part in parts if _overlap(part.block, block)] or parts

    def _add(self, i: int, step: Step) -> None:
        inputs = [block for block in step.inputs if block.root() not in self.outside]
        self.reads.append([*dict.fromkeys(p for block in inputs for p in self._parts_of(block))])
        self.writes.append([])
        for block in step.outputs:
            if (whole := block.root()) in self.outside:
                self._changes[whole].append(i)
                continue
            root = self.roots.setdefault(whole, Root(memory.room(whole.layout.bytes)))
            self._parts[block] = Part(root, block, i, i)
            root.parts.append(self._parts[block])
            root.stays = len(root.parts) > _MOST_PARTS
            self.writes[i].append(self._parts[block])
        for part in self.reads[i] + self.writes[i]:
            part.last = i
            part.root.uses.append(i)
        pairs = memory.overwrites(step, self.outside)
        self.donors.append([(self.roots[new], self.roots[old]) for new, old in pairs])

    def _deadline(self, i: int) -> int:
        """The last step before which it can be repeated: an update changes what it has read."""
        step, deadline = self.steps[i], len(self.steps)
        for block in step.inputs:
            changes = self._changes.get(block.root(), [])
            if (k := bisect_left(changes, i)) < len(changes):
                deadline = min(deadline, changes[k])
        return i if step.host else deadline

    def _recipe(self, part: Part, until: int) -> _Recipe | None:
        """None if it cannot be made again until that step. One that grows too long is cut short."""
        recipe, small = _Recipe([part.maker], [], []), part.root.bytes // _TINY
        for maker in recipe.makers:
            if self.deadlines[maker] < until:
                return None
            for x in self.reads[maker]:
                if x.last >= until:
                    recipe.sources.append(x.root)
                elif x.root.bytes <= max(small, memory.room(1)):
                    recipe.tiny.append(x.root)
                elif x.maker not in recipe.makers:
                    recipe.makers.append(x.maker)
                if len(recipe.makers) > _LONGEST_RECIPE:
                    return recipe
        return recipe

    def _adopt(self, part: Part, recipe: _Recipe) -> None:
        part.cost = sum(self._costs[maker] for maker in recipe.makers)
        for source in recipe.sources:
            if _TINY * source.bytes > part.root.bytes and len(source.neighbours) < _MOST_LINKS:
                source.neighbours[part.root] = part.root.neighbours[source] = None
        for root in recipe.tiny:
            root.stays = True

    def _find_recipe(self, part: Part) -> None:
        """Its sources outlive it, so each can be had when it is needed, dropped or not."""
        recipe = self._recipe(part, part.last)
        if self._prolongs and recipe and len(recipe.makers) > _LONG_RECIPE:
            for x in self.reads[part.maker]:
                self._prolong(x, part.last)
            recipe = self._recipe(part, part.last)
        if recipe and len(recipe.makers) <= _LONGEST_RECIPE:
            self._adopt(part, recipe)

    def _prolong(self, part: Part, until: int) -> None:
        """Makes a source of the end of a long line that nothing keeps, such as a residual sum."""
        recipe = self._recipe(part, until) if part.last < until else None
        if recipe and _LONG_RECIPE // 2 < len(recipe.makers) <= _LONGEST_RECIPE:
            self._adopt(part, recipe)
            part.last = until
            insort(part.root.uses, until)
            self.ends[until].append(part)
