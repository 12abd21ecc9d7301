"""An optimizer's state to and from dicts of tensors by kind and by parameter name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kancil import tensor
from kancil._engine import checks
from kancil._engine.dispatch import immediately, transaction
from kancil._engine.tree import all_names
from kancil.opt._ledger import States
from kancil.tensor import Tensor

if TYPE_CHECKING:
    from kancil.opt._base import Optimizer

SUMS = "accumulated"
REACHED = "reached"  # whether the sum has gained a gradient since the last update
UPDATES = "updates"  # see AdamStep
MOST_STEPS = 2**48


def _split(count: int) -> list[float]:
    rounded = float(np.float32(count))
    return [rounded, count - rounded]


def update_counts(count: int) -> Tensor:
    return tensor.from_numpy([*_split(count), -1.0, 0.0])


def steps(optimizer: Optimizer) -> int:
    return int(optimizer.step_counter.item() + optimizer._step_rest.item())


def listed(optimizer: Optimizer) -> dict[str, Any]:
    step = steps(optimizer)
    result: dict[str, Any] = {"step_counter": step}
    if optimizer.accumulate > 1:
        result |= {"calls": optimizer._calls.item() % optimizer.accumulate, SUMS: {}}
    result |= {kind: {} for kind in optimizer._form()[0][1] if kind != UPDATES}
    for name, states in optimizer._ledger.listing().items():
        for kind, state in states.items():
            if kind == UPDATES:
                if (count := int(np.array(state, np.float64)[:2].sum())) != step:
                    result.setdefault(kind, {})[name] = count
            elif kind != REACHED and (kind != SUMS or states[REACHED].item()):
                result.setdefault(kind, {})[name] = state
    return result


def _count(name: str, value: Any) -> int:
    array = np.asarray(value)
    if array.size != 1:
        raise ValueError(f"set_states: {name} must be a number, not {array.size} elements")
    return int(checks.real("set_states", name, array.item(), 0, MOST_STEPS))


def _by_parameter(
    given: Mapping[str, Mapping[str, Any]], step: int, calls: int, counted: bool
) -> dict[str, States]:
    found: dict[str, States] = {}
    for kind, values in given.items():
        for name, value in values.items() if kind != UPDATES else ():
            array = np.asarray(value, np.float32)
            if kind != SUMS or calls or array.any():
                found.setdefault(name, {})[kind] = tensor.from_numpy(array)
    for name, states in found.items():
        if SUMS in states:
            states[REACHED] = tensor.from_numpy([1])
        if counted and "m" in states:
            count = given.get(UPDATES, {}).get(name, step)
            states[UPDATES] = update_counts(_count(f"the updates of {name}", count))
    return found


def restore(optimizer: Optimizer, states: Mapping[str, Any], own_listing: bool) -> None:
    """With `own_listing`, a subclass lists more kinds of state, and loads those itself."""
    ledger, kinds = optimizer._ledger, {*optimizer._kinds(), SUMS}
    step = _count("step_counter", states["step_counter"])
    calls = _count("calls", states.get("calls", 0))
    given = {kind: values for kind, values in states.items() if isinstance(values, Mapping)}
    if not own_listing and (odd := [kind for kind in given if kind not in kinds and given[kind]]):
        raise ValueError(f"set_states: {ledger.op} has no state {odd}: it is another optimizer's")
    if calls >= optimizer.accumulate:
        fault = "does not accumulate" if optimizer.accumulate == 1 else "updates sooner"
        raise ValueError(f"holds the gradients of {calls} calls, but this optimizer {fault}")
    given = {kind: values for kind, values in given.items() if kind in kinds}
    with immediately():
        found = _by_parameter(given, step, calls, UPDATES in kinds)
        matched, waiting, counts = ledger.match(found, step, steps(optimizer))
    if (selection := optimizer._selection) is not None:
        selection.forget()
        foreign = [e.name for e, loaded in matched if loaded and e.parameter not in selection]
        names = {x for p in selection.tensors() for x in (p.name, *all_names(p))} | {"Dummy"}
        if waiting and len(waiting) == len(found) and names.isdisjoint(x for x, _ in waiting):
            foreign = list(found)
        if foreign:
            raise ValueError(f"the optimizer's state is for {foreign[:3]}, not for its params")
    replaced = {*given, SUMS, REACHED, *[UPDATES] * ("m" in given)}
    with transaction():
        for t, value in zip(
            (optimizer.step_counter, optimizer._step_rest), _split(step), strict=True
        ):
            t.copy_from_numpy([value])
        optimizer._calls.copy_from_numpy([calls])
        for entry, loaded in matched:
            for kind in replaced & entry.states.keys():
                state = entry.states[kind]
                if kind in loaded or kind == UPDATES:
                    state.copy_from(loaded.get(kind) or update_counts(0))
                else:
                    state.set_value(0)
    if any(loaded.keys() - entry.states.keys() for entry, loaded in matched) or waiting:
        optimizer._changed("state")
    ledger.settle(matched, waiting, counts, step)
