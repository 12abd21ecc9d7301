"""Places a step's blocks in one arena, by their lifetimes."""

from __future__ import annotations

import heapq
import operator
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from kancil._graph.passes import options
from kancil._graph.passes.steps import Block, Step

# Some kernels read a little past a buffer. The odd gap also keeps large ones from lying a
# multiple of the page size apart, where the cache would make them compete.
_GAP = 192
_MOST_SKIPS = 64  # ranges passed in search of a gap


class Lifetime(NamedTuple):
    first: int
    last: int
    bytes: int


class Arena(NamedTuple):
    """Lives and offsets are of roots, and under its step, of each kernel's scratch memory."""

    steps: Sequence[Step]
    lives: dict[Block | Step, Lifetime]
    offsets: dict[Block | Step, int]
    bytes: int


def room(size: int) -> int:
    """What that many bytes take of an arena."""
    return (size + 63) // 64 * 64 + _GAP


def overwrites(step: Step, outside: Collection[Block]) -> Iterator[tuple[Block, Block]]:
    """The roots of each output, and of an input that it may take if nothing reads that later."""
    if not options.enabled("in_place"):
        return
    for output, donor in step.kernel.may_overwrite:
        old, new = step.inputs[donor].root(), step.outputs[output]
        once = sum(block.root() is old for block in step.inputs + step.outputs) == 1
        whole = step.inputs[donor].is_whole() and new.is_whole() and not new.within
        if once and whole and old not in outside and new not in outside:
            yield new, old


def arrange(steps: Sequence[Step], outside: Collection[Block]) -> Arena:
    """Gives a place to every root that is not `outside`."""
    last = {b.root(): i for i, step in enumerate(steps) for b in step.inputs + step.outputs}
    lives: dict[Block | Step, Lifetime] = {}
    owners: dict[Block, Block] = {}  # whose memory each root has
    for i, step in enumerate(steps):
        if step.kernel.scratch:
            lives[step] = Lifetime(i, i, step.kernel.scratch)
        given: set[Block] = set()
        for new, old in overwrites(step, outside):
            if last[old] == i and new not in owners and old not in given:
                given.add(old)
                owner = owners[new] = owners[old]
                lives[owner] = lives[owner]._replace(last=last[new])
        for block in map(Block.root, step.outputs):
            if block not in owners and block not in outside:
                owners[block], lives[block] = block, Lifetime(i, last[block], block.layout.bytes)
    starts, size = place(list(lives.values()))
    offsets = dict(zip(lives, starts, strict=True))
    offsets.update((block, offsets[owner]) for block, owner in owners.items())
    return Arena(steps, lives, offsets, size)


def _mark(edges: list[int], start: int, end: int) -> None:
    """Adds a range to sorted ranges, kept as start, end, start, end; those that touch merge."""
    low, high = bisect_left(edges, start), bisect_right(edges, end)
    edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)


def _lowest_gap(taken: list[list[int]], size: int) -> int:
    """Of merged ranges. If they interleave too finely to search, it is the room above them all."""
    ranges = [(edges[0], 0, edges) for edges in taken]
    heapq.heapify(ranges)
    offset = 0
    for _ in range(_MOST_SKIPS):
        if not ranges or ranges[0][0] >= offset + size:
            return offset
        _, i, edges = ranges[0]
        offset = max(offset, edges[i + 1])
        if (i := bisect_right(edges, offset) & ~1) < len(edges):
            heapq.heapreplace(ranges, (edges[i], i, edges))
        else:
            heapq.heappop(ranges)
    return max(edges[-1] for edges in taken)


def _spanning(first: int, last: int) -> Iterator[int]:
    """The fewest nodes of a binary tree, numbered as a heap, that cover those leaves."""
    while first <= last:
        if first % 2:
            yield first
        if last % 2 == 0:
            yield last
        first, last = (first + 1) // 2, (last - 1) // 2


def place(lives: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each one's offset, and the arena's size. The largest go first, into the lowest gap.

    A block's rivals are alive at its first step, or start before its last. A tree over the steps
    holds the memory of both kinds as merged ranges, so that rivals are not visited one by one.
    """
    sizes = [room(life.bytes) for life in lives]
    if not options.enabled("reuse"):
        *offsets, total = accumulate(sizes, initial=0)
        return offsets, total
    depth = max((life.last for life in lives), default=0).bit_length()
    alive: defaultdict[int, list[int]] = defaultdict(list)
    starting: defaultdict[int, list[int]] = defaultdict(list)
    offsets = [0] * len(lives)
    for i in sorted(range(len(lives)), key=lambda i: -sizes[i]):
        first, last = lives[i].first + (1 << depth), lives[i].last + (1 << depth)
        above, across = [first >> k for k in range(depth + 1)], list(_spanning(first, last))
        taken = [*map(alive.get, above), *map(starting.get, across)]
        start = offsets[i] = _lowest_gap(list(filter(None, taken)), sizes[i])
        for edges in (*map(alive.__getitem__, across), *map(starting.__getitem__, above)):
            _mark(edges, start, start + sizes[i])
    return offsets, max(map(operator.add, offsets, sizes), default=0)
