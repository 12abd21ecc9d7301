"""The bounds on a step's arena: the user's, and the memory that the process has left."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NamedTuple

from kancil import _core
from kancil._graph.passes.fit import fit
from kancil._graph.passes.memory import Arena
from kancil._graph.passes.steps import Block
from kancil._server.launch import launch
from kancil.device import Device

_SMALL = 2**24  # bytes, which the pool too takes without asking
_SHARE = 0.9  # of the free memory; the rest is for the next batch, and all else that grows


class Budget(NamedTuple):
    """The bytes that an arena must keep within, and the part of its full size that it should."""

    limit: int | None = None
    part: float = 1


FREE = Budget()


def _shares(device: Device, wanted: int, beside: int) -> tuple[int, int]:
    """What an arena should keep within, and the most that it can have."""

    def read() -> tuple[int, int]:
        free = _core.available_memory()
        # Ranks plan at the same moment, and the caller holds one call's results during the next.
        share = int(_SHARE * free / launch(os.environ).local_size) - 2 * beside
        return share, free - beside

    if wanted < _SMALL:
        return wanted, wanted
    if (shares := read())[0] >= wanted:
        return shares
    device._native.trim()  # the pool's free pages count as used
    return read()


def within_limits(
    full: Arena, outside: Collection[Block], budget: Budget, device: Device, beside: int
) -> Arena:
    """`beside` is the bytes that the step will take outside its arena, such as its results."""
    wanted = min(full.bytes, budget.limit or full.bytes)
    share, most = _shares(device, wanted, beside)
    share = min(share, int(budget.part * full.bytes))
    if full.bytes <= min(wanted, share):
        return full
    arena = fit(full, outside, min(wanted, share))
    least = f"the least that would do is {arena.bytes} bytes"
    if arena.bytes > wanted:
        raise MemoryError(f"the step does not fit its memory_limit, even by recomputing: {least}")
    if arena.bytes > most:
        raise MemoryError(
            f"the step does not fit in the {max(most, 0) >> 20} MiB of memory that is available on "
            f"this machine and in this cgroup, even by recomputing: {least}"
        )
    return arena
