"""Places a step's blocks in one arena, by their lifetimes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from kancil._graph import options
from kancil._graph.lower import Block, Step

# Some kernels read a little past a buffer. The odd gap also keeps large ones from lying a
# multiple of the page size apart, where the cache would make them compete.
_GAP = 192


class Lifetime(NamedTuple):
    first: int
    last: int
    bytes: int


def _last_uses(steps: Sequence[Step]) -> dict[Block, int]:
    return {b.root(): i for i, step in enumerate(steps) for b in step.inputs + step.outputs}


def merge_in_place(steps: Sequence[Step], outside: Collection[Block]) -> None:
    """Lets an output take the memory of an input that nothing reads afterwards."""
    last = _last_uses(steps)
    for i, step in enumerate(steps):
        for output, donor in step.kernel.may_overwrite:
            old, new = step.inputs[donor].root(), step.outputs[output]
            if new.merged_into or any(block.root() is old for block in step.outputs):
                continue
            once = sum(block.root() is old for block in step.inputs) == 1
            if once and last[old] == i and old not in outside and new not in outside:
                new.merged_into = old
                last[old] = last[new]


def lifetimes(steps: Sequence[Step], outside: Collection[Block]) -> dict[Block | Step, Lifetime]:
    """Of every block in the arena, and under its step, of each kernel's scratch memory."""
    last = _last_uses(steps)
    lives: dict[Block | Step, Lifetime] = {}
    for i, step in enumerate(steps):
        if step.kernel.scratch:
            lives[step] = Lifetime(i, i, step.kernel.scratch)
        for block in step.outputs:
            if block.root() is block and block not in outside:
                lives[block] = Lifetime(i, last[block], block.layout.bytes)
    return lives


def place(lives: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each one's offset, and the arena's size. The largest go first, into the lowest gap."""
    first, last, size = np.array(lives, np.int64).reshape(-1, 3).T
    size = (size + 63) // 64 * 64 + _GAP
    offsets = np.full(len(lives), -1)
    if not options.enabled("reuse"):
        offsets = np.cumsum(size) - size
    for i in np.argsort(-size, kind="stable"):
        if offsets[i] >= 0:
            continue
        rivals = np.flatnonzero((offsets >= 0) & (first <= last[i]) & (last >= first[i]))
        rivals = rivals[np.argsort(offsets[rivals])]
        free_from = np.append(0, np.maximum.accumulate(offsets[rivals] + size[rivals]))
        fits = np.append(offsets[rivals] - free_from[:-1] >= size[i], True)
        offsets[i] = free_from[fits.argmax()]
    return offsets.tolist(), int((offsets + size).max(initial=0))
