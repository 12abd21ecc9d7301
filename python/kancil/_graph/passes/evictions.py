"""Runs through a step on paper within a budget, dropping tensors and repeating their kernels.

It works on lowered steps, so a kernel that runs again is the same one, on the same layouts, and
gives the same bits. Random numbers follow from a key that is an input like any other.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from kancil._graph.passes import memory
from kancil._graph.passes.steps import Block, Step

# A kernel's cost is counted in arithmetic operations.
_PER_BYTE, _PER_KERNEL = 16, 100_000
_LONGEST_RECIPE = 32  # kernels
_MOST_PARTS = 64  # of a concat that may be dropped
_MOST_LINKS = 16  # from one tensor to those made from it
_MOST_REPEATS = 4  # for each kernel, on average
_TINY = 64  # a tensor this many times smaller than another is simply kept for making it again
_STALE = 1.1  # by how much a price may have risen since it was ranked


@dataclass(eq=False)
class _Tensor:
    """A root in the arena. It has one part, unless it is a concat."""

    bytes: int
    parts: list[_Part] = field(default_factory=list)
    uses: list[int] = field(default_factory=list)
    neighbours: dict[_Tensor, None] = field(default_factory=dict)  # by their recipes
    stays: bool = False  # it is never dropped, and can be read after its last use


@dataclass(eq=False)
class _Part:
    """What one step writes."""

    tensor: _Tensor
    block: Block
    maker: int
    last: int
    cost: float | None = None  # of its recipe, if it has one


def _overlap(a: Block, b: Block) -> bool:
    return a.start() < b.start() + b.layout.bytes and b.start() < a.start() + a.layout.bytes


def _cost(step: Step) -> float:
    moved = sum(layout.bytes for layout in step.kernel.inputs + step.kernel.outputs)
    return step.kernel.flops + _PER_BYTE * moved + _PER_KERNEL


class Flow:
    """What each step reads and writes, and which of that can be made again."""

    def __init__(self, steps: Sequence[Step], outside: Collection[Block]) -> None:
        self.steps, self.outside = steps, outside
        self.tensors: dict[Block, _Tensor] = {}
        self.reads: list[list[_Part]] = []
        self.writes: list[list[_Part]] = []
        self.scratch = [step.kernel.scratch for step in steps]
        self.donors: list[list[tuple[_Tensor, _Tensor]]] = []
        self._parts: dict[Block, _Part] = {}
        self._changes: defaultdict[Block, list[int]] = defaultdict(list)
        for i, step in enumerate(steps):
            self._add(i, step)
        self._costs = [*map(_cost, steps)]
        self._deadlines = [*map(self._deadline, range(len(steps)))]
        for part in self._parts.values():
            self._find_recipe(part)

    def _parts_of(self, block: Block) -> list[_Part]:
        if block in self._parts:
            return [self._parts[block]]
        parts = self.tensors[block.root()].parts
        if len(parts) > _MOST_PARTS:
            return parts[:1]  # which keeps the whole alive
        return [part for part in parts if _overlap(part.block, block)] or parts

    def _add(self, i: int, step: Step) -> None:
        inputs = [block for block in step.inputs if block.root() not in self.outside]
        self.reads.append([*dict.fromkeys(p for block in inputs for p in self._parts_of(block))])
        self.writes.append([])
        for block in step.outputs:
            if (root := block.root()) in self.outside:
                self._changes[root].append(i)
                continue
            tensor = self.tensors.setdefault(root, _Tensor(memory.room(root.layout.bytes)))
            self._parts[block] = _Part(tensor, block, i, i)
            tensor.parts.append(self._parts[block])
            tensor.stays = len(tensor.parts) > _MOST_PARTS
            self.writes[i].append(self._parts[block])
        for part in self.reads[i] + self.writes[i]:
            part.last = i
            part.tensor.uses.append(i)
        pairs = memory.overwrites(step, self.outside)
        self.donors.append([(self.tensors[new], self.tensors[old]) for new, old in pairs])

    def _deadline(self, i: int) -> int:
        """The last step before which it can be repeated: an update changes what it has read."""
        step, deadline = self.steps[i], len(self.steps)
        for block in step.inputs:
            changes = self._changes.get(block.root(), [])
            if (k := bisect_left(changes, i)) < len(changes):
                deadline = min(deadline, changes[k])
        return i if step.host else deadline

    def _find_recipe(self, part: _Part) -> None:
        """The steps that make it from what outlives it. Each of those can then be had whenever it
        is needed, whether or not it has been dropped too.
        """
        makers, sources, tiny = [part.maker], list[_Tensor](), list[_Tensor]()
        for maker in makers:
            if len(makers) > _LONGEST_RECIPE or self._deadlines[maker] < part.last:
                return
            for x in self.reads[maker]:
                if x.last >= part.last:
                    sources.append(x.tensor)
                elif x.tensor.bytes <= max(memory.room(1), part.tensor.bytes // _TINY):
                    tiny.append(x.tensor)
                elif x.maker not in makers:
                    makers.append(x.maker)
        if part.last - part.maker < 2:
            return
        part.cost = sum(self._costs[maker] for maker in makers)
        for source in sources:
            if _TINY * source.bytes > part.tensor.bytes and len(source.neighbours) < _MOST_LINKS:
                source.neighbours[part.tensor] = part.tensor.neighbours[source] = None
        for tensor in tiny:
            tensor.stays = True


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
        self.order: list[tuple[int, list[_Tensor]]] = []  # with the tensors that each step begins
        self.now = self.used = 0
        self.held: dict[_Tensor, dict[_Part, None]] = {}
        self.awaited: Counter[_Part] = Counter()  # by the steps about to run
        self.dropped: dict[_Tensor, tuple[_Run, float]] = {}
        self.prices: list[tuple[float, int, _Tensor]] = []
        self.offers: dict[_Tensor, int] = {}  # each one's latest entry in that heap
        self.count = 0

    def has(self, part: _Part) -> bool:
        return part.tensor.stays or part in self.held.get(part.tensor, ())

    def runs_around(self, tensor: _Tensor) -> list[_Run]:
        near = (self.dropped[other][0] for other in tensor.neighbours if other in self.dropped)
        return [*dict.fromkeys(run.whole() for run in near)]

    def price(self, tensor: _Tensor) -> float | None:
        """What dropping it costs, for its bytes and for how long they are then free."""
        parts = self.held[tensor]
        if tensor.stays or any(part.cost is None for part in parts):
            return None
        if any(self.awaited[part] for part in tensor.parts):
            return None
        cost = sum(part.cost or 0 for part in parts) + sum(r.cost for r in self.runs_around(tensor))
        wait = tensor.uses[bisect_right(tensor.uses, self.now)] - self.now
        return cost / (tensor.bytes * wait)

    def offer(self, tensor: _Tensor) -> None:
        if (price := self.price(tensor)) is not None:
            self.offers[tensor] = self.count = self.count + 1
            heapq.heappush(self.prices, (price, self.count, tensor))

    def drop_cheapest(self) -> bool:
        """Prices mostly rise, so only that of the first in line is brought up to date."""
        while self.prices:
            old, entry, tensor = heapq.heappop(self.prices)
            if self.offers[tensor] != entry or tensor not in self.held:
                continue
            if (price := self.price(tensor)) is None:
                continue
            if price > _STALE * old:
                heapq.heappush(self.prices, (price, entry, tensor))
                continue
            run = _Run(cost := sum(part.cost or 0 for part in self.held.pop(tensor)))
            for other in self.runs_around(tensor):
                run.cost, other.joined = run.cost + other.cost, run
            self.dropped[tensor] = run, cost
            self.used -= tensor.bytes
            return True
        return False

    def is_spent(self, part: _Part) -> bool:
        return part.last <= self.now and not self.awaited[part]

    def perform(self, i: int) -> bool:
        reads, writes = self.flow.reads[i], self.flow.writes[i]
        begun = [*dict.fromkeys(p.tensor for p in writes if p.tensor not in self.held)]
        needed = self.flow.scratch[i] + sum(tensor.bytes for tensor in begun)
        givers: dict[_Tensor, _Tensor] = {}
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
        for tensor in begun:
            self.held[tensor] = {}
            self.used += tensor.bytes
            if tensor in self.dropped:
                run, cost = self.dropped.pop(tensor)
                run.whole().cost -= cost
        for part in writes:
            self.held[part.tensor][part] = None
        self.release(reads + writes)
        return True

    def release(self, parts: list[_Part]) -> None:
        for part in parts:
            self.awaited[part] -= 1
            if self.is_spent(part):
                self.held.get(part.tensor, {}).pop(part, None)
        for tensor in dict.fromkeys(part.tensor for part in parts):
            if self.held.get(tensor):
                self.offer(tensor)
            elif self.held.pop(tensor, None) is not None:
                self.used -= tensor.bytes

    def steps_for(self, i: int) -> list[int]:
        """It, after those that bring back what it lacks."""
        found, known = [i], {i}
        for step in found:
            for part in self.flow.reads[step]:
                if not self.has(part) and part.maker not in known:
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
        return True


class _Copies:
    """Each time that a tensor is made, it and its views get blocks of their own."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.blocks: dict[_Tensor, dict[Block, Block]] = {}

    def of(self, block: Block) -> Block:
        root = block.root()
        if root in self.flow.outside:
            return block
        blocks = self.blocks.setdefault(self.flow.tensors[root], {})
        if block not in blocks:
            blocks[block] = replace(block, within=block.within and self.of(block.within))
        return blocks[block]

    def step(self, i: int, again: bool, begun: Iterable[_Tensor]) -> Step:
        step, tensors = self.flow.steps[i], self.flow.tensors
        inputs = [*map(self.of, step.inputs)]
        whole = [tensors[block] for block in step.outputs if block in tensors]
        for tensor in (*begun, *whole):
            if not tensor.stays or tensor in whole:
                self.blocks[tensor] = {}
        # State and results are written once.
        outputs = [
            Block(layout) if again and block.root() in self.flow.outside else self.of(block)
            for block, layout in zip(step.outputs, step.kernel.outputs, strict=True)
        ]
        return replace(step, inputs=inputs, outputs=outputs, repeated=again)


Order = list[tuple[int, list[_Tensor]]]


def rehearse(flow: Flow, budget: int) -> Order | None:
    """An order of the steps, with repeats, in which about `budget` bytes at most are alive."""
    rehearsal = _Rehearsal(flow, budget)
    return rehearsal.order if rehearsal.run() else None


def steps_in(flow: Flow, order: Order) -> list[Step]:
    copies, steps, latest = _Copies(flow), [], -1
    for i, begun in order:
        steps.append(copies.step(i, i <= latest, begun))
        latest = max(latest, i)
    return steps
