"""Runs through a step on paper within a budget, dropping tensors and repeating their kernels.

It works on lowered steps, so a kernel that runs again is the same one, on the same layouts, and
gives the same bits. Random numbers follow from a key that is an input like any other.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from kancil._graph.passes.flow import Flow, Part, Root
from kancil._graph.passes.steps import Block, Step

_MOST_REPEATS = 4  # for each kernel, on average
_STALE = 1.1  # by how much a price may have risen since it was ranked


@dataclass(eq=False)
class _Run:
    """Dropped tensors that are made from one another. A long run is slow to bring back."""

    cost: float
    joined: _Run | None = None

    def whole(self) -> _Run:
        run = self
        while run.joined:
            run.joined = run.joined.joined or run.joined
            run = run.joined
        return run


class _Rehearsal:
    def __init__(self, flow: Flow, budget: int) -> None:
        self.flow, self.budget = flow, budget
        self.order: list[tuple[int, list[Root]]] = []  # with the tensors that each step begins
        self.now = self.used = 0
        self.held: dict[Root, dict[Part, None]] = {}
        self.awaited: Counter[Part] = Counter()  # by the steps about to run
        self.dropped: dict[Root, tuple[_Run, float]] = {}
        self.prices: list[tuple[float, int, Root]] = []
        self.offers: dict[Root, int] = {}  # each one's latest entry in that heap
        self.count = 0

    def has(self, part: Part) -> bool:
        return part.root.stays or part in self.held.get(part.root, ())

    def runs_around(self, root: Root) -> list[_Run]:
        near = (self.dropped[other][0] for other in root.neighbours if other in self.dropped)
        return [*dict.fromkeys(run.whole() for run in near)]

    def price(self, root: Root) -> float | None:
        """What dropping it costs, for its bytes and for how long they are then free."""
        parts = self.held[root]
        if root.stays or any(part.cost is None for part in parts):
            return None
        if any(self.awaited[part] for part in root.parts):
            return None
        cost = sum(part.cost or 0 for part in parts) + sum(r.cost for r in self.runs_around(root))
        later = min(bisect_right(root.uses, self.now), len(root.uses) - 1)
        return cost / (root.bytes * max(root.uses[later] - self.now, 1))

    def offer(self, root: Root) -> None:
        if (price := self.price(root)) is not None:
            self.offers[root] = self.count = self.count + 1
            heapq.heappush(self.prices, (price, self.count, root))

    def drop_cheapest(self) -> bool:
        """Prices mostly rise, so only that of the first in line is brought up to date."""
        while self.prices:
            old, entry, root = heapq.heappop(self.prices)
            if self.offers[root] != entry or root not in self.held:
                continue
            if (price := self.price(root)) is None:
                continue
            if price > _STALE * old:
                heapq.heappush(self.prices, (price, entry, root))
                continue
            run = _Run(cost := sum(part.cost or 0 for part in self.held.pop(root)))
            for other in self.runs_around(root):
                run.cost, other.joined = run.cost + other.cost, run
            self.dropped[root] = run, cost
            self.used -= root.bytes
            return True
        return False

    def is_spent(self, part: Part) -> bool:
        return part.last <= self.now and not self.awaited[part]

    def perform(self, i: int) -> bool:
        reads, writes = self.flow.reads[i], self.flow.writes[i]
        begun = [*dict.fromkeys(p.root for p in writes if p.root not in self.held)]
        needed = self.flow.scratch[i] + sum(root.bytes for root in begun)
        givers: dict[Root, Root] = {}
        for new, old in self.flow.donors[i]:
            last = all(p.last <= self.now and self.awaited[p] < 2 for p in old.parts)
            if last and new in begun and old in self.held and new not in givers.values():
                givers.setdefault(old, new)
        needed -= sum(old.bytes for old in givers)
        self.awaited.update(writes)
        while self.used + needed > self.budget:
            if not self.drop_cheapest():
                return False
        self.order.append((i, begun))
        for root in begun:
            self.held[root] = {}
            self.used += root.bytes
            if root in self.dropped:
                run, cost = self.dropped.pop(root)
                run.whole().cost -= cost
        for part in writes:
            self.held[part.root][part] = None
        self.awaited.subtract(reads + writes)
        self.release(reads + writes)
        return True

    def release(self, parts: list[Part]) -> None:
        for part in parts:
            if self.is_spent(part):
                self.held.get(part.root, {}).pop(part, None)
        for root in dict.fromkeys(part.root for part in parts):
            if self.held.get(root):
                self.offer(root)
            elif self.held.pop(root, None) is not None:
                self.used -= root.bytes

    def steps_for(self, i: int) -> list[int]:
        """It, after those that bring back what it lacks."""
        found, known = [i], {i}
        for step in found:
            for part in self.flow.reads[step]:
                if not self.has(part) and part.maker not in known:
                    assert i <= self.flow.deadlines[part.maker]
                    found.append(part.maker)
                    known.add(part.maker)
        return sorted(found)

    def run(self) -> bool:
        count = len(self.flow.steps)
        for self.now in range(count):
            steps = self.steps_for(self.now)
            self.awaited.update(part for i in steps for part in self.flow.reads[i])
            if not all(map(self.perform, steps)) or len(self.order) > (1 + _MOST_REPEATS) * count:
                return False
            self.release(self.flow.ends.get(self.now, []))
        return True


class _Copies:
    """Each time that a tensor is made, it and its views get blocks of their own."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.blocks: dict[Root, dict[Block, Block]] = {}

    def of(self, block: Block) -> Block:
        if block.root() in self.flow.outside:
            return block
        blocks = self.blocks.setdefault(self.flow.roots[block.root()], {})
        if block not in blocks:
            blocks[block] = replace(block, within=block.within and self.of(block.within))
        return blocks[block]

    def step(self, i: int, again: bool, begun: Iterable[Root]) -> Step:
        step, roots = self.flow.steps[i], self.flow.roots
        inputs = [*map(self.of, step.inputs)]
        whole = [roots[block] for block in step.outputs if block in roots]
        for root in (*begun, *whole):
            if not root.stays or root in whole:
                self.blocks[root] = {}
        # State and results are written once.
        outputs = [
            Block(layout) if again and block.root() in self.flow.outside else self.of(block)
            for block, layout in zip(step.outputs, step.kernel.outputs, strict=True)
        ]
        return replace(step, inputs=inputs, outputs=outputs, repeated=again)


class Plan(NamedTuple):
    flow: Flow
    order: list[tuple[int, list[Root]]]

    def steps(self) -> list[Step]:
        copies, steps, latest = _Copies(self.flow), [], -1
        for i, begun in self.order:
            steps.append(copies.step(i, i <= latest, begun))
            latest = max(latest, i)
        return steps


def rehearse(flow: Flow, budget: int) -> Plan | None:
    """An order of the steps, with repeats, in which about `budget` bytes at most are alive."""
    rehearsal = _Rehearsal(flow, budget)
    return Plan(flow, rehearsal.order) if rehearsal.run() else None
