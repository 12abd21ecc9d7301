"""Chooses how much a step computes twice, so that its arena fits in a number of bytes."""

from __future__ import annotations

import functools
import itertools
from bisect import bisect_left
from collections.abc import Collection

from kancil._graph.passes import evictions, memory
from kancil._graph.passes.steps import Block

_RATIO = 0.97  # of each budget to the one before


def fit(full: memory.Arena, outside: Collection[Block], limit: int) -> memory.Arena:
    """The first plan that fits, or else the smallest.

    The plans are those of a ladder of budgets that does not depend on the limit. So the smallest
    one's size works as a limit, and nothing less does.
    """
    flow = evictions.Flow(full.steps, outside)
    ladder = (int(full.bytes * _RATIO**k) for k in itertools.count(1))
    lowest = max((tensor.bytes for tensor in flow.tensors.values()), default=full.bytes + 1)
    budgets = [*itertools.takewhile(lambda budget: budget >= lowest, ladder)]
    order = functools.cache(functools.partial(evictions.rehearse, flow))
    del budgets[bisect_left(budgets, True, key=lambda budget: order(budget) is None) :]
    below = [budget for budget in budgets if budget <= limit]
    above = [budget for budget in reversed(budgets) if budget > limit]
    best = full
    for budget in below + above:
        if best.bytes <= max(limit, budget):
            break
        if found := order(budget):
            arena = memory.arrange(evictions.steps_in(flow, found), outside)
            best = min(best, arena, key=lambda arena: arena.bytes)
    return best
