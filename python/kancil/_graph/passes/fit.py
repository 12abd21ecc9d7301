"""Chooses how much a step computes twice, so that its arena fits in a number of bytes."""

from __future__ import annotations

import functools
import itertools
from bisect import bisect_left
from collections.abc import Collection

from kancil._graph.passes import memory
from kancil._graph.passes.evictions import Plan, rehearse
from kancil._graph.passes.flow import Flow
from kancil._graph.passes.steps import Block

_RATIO = 0.97  # of each budget to the one before


def fit(full: memory.Arena, outside: Collection[Block], limit: int) -> memory.Arena:
    """The first plan that fits, or else the smallest.

    The plans are those of a ladder of budgets that does not depend on the limit. So the smallest
    one's size works as a limit, and nothing less does.
    """
    plain, prolonged = (Flow(full.steps, outside, prolongs) for prolongs in (False, True))

    @functools.cache
    def plan(budget: int) -> Plan | None:
        return rehearse(plain, budget) or (rehearse(prolonged, budget) if prolonged.ends else None)

    ladder = (int(full.bytes * _RATIO**k) for k in itertools.count(1))
    lowest = max((root.bytes for root in plain.roots.values()), default=full.bytes + 1)
    budgets = [*itertools.takewhile(lambda budget: budget >= lowest, ladder)]
    del budgets[bisect_left(budgets, True, key=lambda budget: plan(budget) is None) :]
    below = [budget for budget in budgets if budget <= limit]
    above = [budget for budget in reversed(budgets) if budget > limit]
    best = full
    for budget in below + above:
        if best.bytes <= max(limit, budget):
            break
        if found := plan(budget):
            arena = memory.arrange(found.steps(), outside)
            best = min(best, arena, key=lambda arena: arena.bytes)
    return best
