"""The gradients that an optimizer gathers between updates.

Beside each sum is a tensor that says whether a loss has reached it, since a replay runs no Python.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from kancil import autograd
from kancil._engine.dispatch import immediately
from kancil._engine.mode import current, setting
from kancil._ops.create import zeros_like
from kancil.opt._ledger import Entry
from kancil.opt._saving import REACHED, SUMS
from kancil.tensor import Tensor

if TYPE_CHECKING:
    from kancil.opt._base import Optimizer

Due = list[tuple[Entry, Tensor]]


def _written_flags(optimizer: Optimizer) -> dict[Entry, bool]:
    if not current.scope.records:
        return {}
    if optimizer._flags[0]() is not current.scope:
        optimizer._flags = weakref.ref(current.scope), {}
    return optimizer._flags[1]


def _flag(optimizer: Optimizer, entry: Entry, reached: bool) -> None:
    optimizer._state(entry, REACHED).set_value(reached)
    _written_flags(optimizer)[entry] = reached


def add(optimizer: Optimizer, due: Due, flag: bool = True) -> None:
    for entry, g in due:
        if g.shape != entry.parameter.shape:
            raise ValueError(
                f"{type(optimizer).__name__}.apply: a parameter of shape {entry.parameter.shape} "
                f"needs a gradient of that shape, not {g.shape}"
            )
        optimizer._state(entry, REACHED)
        with autograd.no_grad():
            total = optimizer._state(entry, SUMS)
            total += g
        if flag:
            _flag(optimizer, entry, True)


def take(optimizer: Optimizer, reached: set[Entry]) -> Due:
    """The sums of the parameters that some loss has reached since the last update."""
    due, written = [], _written_flags(optimizer)
    for entry in optimizer._ledger.entries.values():
        if SUMS not in entry.states:
            continue
        p, total, flag = entry.parameter, entry.states[SUMS], entry.states[REACHED]
        if entry in reached or (
            written[entry] if entry in written else current.scope.decide(flag._slot, bool)
        ):
            current.scope.read(p._slot, p)
            if p.stores_grad or not p._is_parameter:
                due.append((entry, total.deepcopy()))
            total._overwrite(zeros_like(total._value))
            _flag(optimizer, entry, False)
    # Clipping adds up in this order, which must not depend on when training was resumed.
    return sorted(due, key=lambda pair: pair[0].name)


def drop(optimizer: Optimizer) -> None:
    with immediately(), setting("written", None):
        optimizer._calls.set_value(0)
        for states in optimizer._ledger.all_states():
            for kind in states.keys() & {SUMS, REACHED}:
                states[kind].set_value(0)
