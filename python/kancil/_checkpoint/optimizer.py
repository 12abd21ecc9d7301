"""An optimizer's state to and from named arrays, under the keys of the model beside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from kancil import _core
from kancil._checkpoint import format
from kancil._checkpoint.format import Arrays
from kancil._engine.mode import setting
from kancil._engine.tree import Names, Tree, flatten, home
from kancil.layer import Layer
from kancil.opt import EMA, Optimizer
from kancil.opt._saving import REACHED, SUMS, UPDATES
from kancil.tensor import Tensor

States = Mapping[str, Tensor]

_HELD_AS = "held_as."
_DECOUPLED = "decoupled"


def _keyed(optimizer: Any, keys: States) -> AbstractContextManager[Any]:
    """Within it, the optimizer's `get_states` and `set_states` know the model's tensors by key."""
    ledger = getattr(optimizer, "_ledger", None)
    return nullcontext() if ledger is None else _core.Setting(ledger, "keys", keys, None, None)


def _own_states(op: str, optimizer: Any) -> Mapping[str, Any]:
    if isinstance(optimizer, Layer) or not hasattr(optimizer, "get_states"):
        raise TypeError(f"{op}: optimizer must be one, such as net.optimizer, not {optimizer!r}")
    states: Mapping[str, Any] = optimizer.get_states()
    return states


def _places(net: Layer, optimizer: Any) -> dict[str, bool]:
    """Where the model holds optimizers, and which of them is this one."""
    ledger = getattr(optimizer, "_ledger", None)
    return {
        prefix + key: getattr(member, "_ledger") is ledger  # noqa: B009
        for prefix, layer, _ in net._walk_layers()
        for key, member in type(layer)._members(layer)
        if not isinstance(member, Tree | Tensor) and hasattr(member, "_ledger")
    }


def _decoupled(optimizer: Any) -> bool | None:
    """Adam and AdamW have the same kinds of state."""
    return (
        getattr(optimizer._form()[0][0], _DECOUPLED, None) if hasattr(optimizer, "_form") else None
    )


def _check_listed(optimizer: Any) -> None:
    if isinstance(optimizer, Optimizer) and type(optimizer).get_states is Optimizer.get_states:
        for name, value in vars(optimizer).items():
            held = [t for _, t in flatten(name, value, ".") if isinstance(t, Tensor)]
            if not isinstance(value, Tensor) and not all(t._is_parameter for t in held):
                raise ValueError(
                    f"save_states: {type(optimizer).__name__} keeps tensors in {name}, which a "
                    "checkpoint would lack: add them in its get_states, and take them in set_states"
                )


def _check_window(optimizer: Any) -> None:
    """The gradient gathered for a replaced layer counts in the next update's norm."""
    if isinstance(optimizer, Optimizer) and optimizer.clip_norm is not None:
        for entry in optimizer._ledger.discarded():
            if REACHED in entry.states and entry.states[REACHED].item():
                raise ValueError(
                    f"save_states: clip_norm will count the gradient gathered for the replaced "
                    f"{entry.name}, which a checkpoint would lack: save after the next update"
                )


def to_arrays(net: Layer, states: States, optimizer: Any) -> Arrays:
    """A number goes by its key, and a parameter's state by `kind/parameter`."""
    if isinstance(optimizer, EMA):
        return {name: np.asarray(t) for name, t in optimizer._averages().items()}
    _check_listed(inner := getattr(optimizer, "opt", optimizer))
    _check_window(inner)
    with _keyed(optimizer, states):
        own = _own_states("save_states", optimizer)
    arrays: Arrays = {}
    for key, value in own.items():
        if isinstance(value, Mapping):
            arrays |= {f"{key}/{name}": np.asarray(state) for name, state in value.items()}
        else:
            arrays[key] = np.asarray(value)
        if "/" in key:
            raise ValueError(f"save_states: the optimizer's key {key!r} has a slash")
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise TypeError(f"save_states: the optimizer's {name} is not made of numbers")
    if len(places := _places(net, optimizer)) > 1:
        held = [place for place, ours in places.items() if ours and "/" not in place]
        arrays |= {_HELD_AS + place: np.asarray(1) for place in held}
    if (decoupled := _decoupled(optimizer)) is not None:
        arrays[_DECOUPLED] = np.asarray(int(decoupled))
    return arrays


def _check_whose(net: Layer, optimizer: Any, numbers: dict[str, Any]) -> None:
    saved = {key.removeprefix(_HELD_AS) for key in numbers if key.startswith(_HELD_AS)}
    places = _places(net, optimizer)
    ours = [place for place in places if places[place]]
    if ours and saved.isdisjoint(ours) and saved & places.keys():
        raise ValueError(f"is of another optimizer: of {min(saved)}, and this one is {ours[0]}")
    decoupled = _decoupled(optimizer)
    if decoupled is not None and np.any(numbers.get(_DECOUPLED, decoupled) != decoupled):
        theirs, own = ("Adam", "AdamW") if decoupled else ("AdamW", "Adam")
        raise ValueError(f"is of another optimizer: of {theirs}, and this one is {own}")


def _paths(layer: Tree, net: Tree) -> Iterator[str]:
    if layer is net:
        yield ""
    for holder in layer._live_holders() if layer is not net else ():
        yield from (f"{p}{holder._member_keys[id(layer)]}{layer.sep}" for p in _paths(holder, net))


def _by_name(net: Layer, states: States, labels: set[str]) -> tuple[dict[str, str], States]:
    """Reads a file whose parameters go by `name`, and namesakes by the order of first updates.

    It gives the new label for each of the file's that changes, and the states that go by key.
    """
    renamed: dict[str, str] = {}
    outer = sorted(net._prefixes(), key=len, reverse=True)
    for key, t in states.items() if labels - states.keys() else ():
        layer = home(t)
        with setting("names", Names(net)):
            inner = [key, t.name]
        inner += (
            [p + t._home[1] for p in _paths(layer, net)] if layer is not None and t._home else []
        )
        for name in (prefix + path for prefix in outer for path in inner):
            if name in labels and name not in renamed and (name == key or name not in states):
                renamed[name] = key
                break
    lasts = {}
    for name in renamed:
        count = 1
        while f"{name}#{count + 1}" in labels:
            lasts[name] = f"{name}#{(count := count + 1)}"
    if len(lasts) < len(renamed) and {x.partition("#")[0] for x in labels} <= renamed.keys():
        # Only some layers have namesakes, so those were replaced, and the last one is the model's.
        dropped = {x: "" for x in labels if x.partition("#")[0] in lasts}
        return renamed | dropped | {last: renamed[name] for name, last in lasts.items()}, states
    # Models share the optimizer, which will meet the namesakes in the same order again.
    shared = {renamed.pop(name) for name in lasts}
    taken = set(renamed.values())
    others = {x: f"other/{x}" for x in labels - renamed.keys() if x in taken}
    return renamed | others, {key: t for key, t in states.items() if key not in shared}


def restore(net: Layer, states: States, optimizer: Any, arrays: Arrays) -> None:
    if isinstance(optimizer, EMA):
        averages = optimizer._averages()
        if odd := sorted(averages.keys() ^ arrays.keys()):
            raise ValueError(f"is not of this EMA: only one of the two has {odd[:3]}")
        return optimizer._assign("load_states", averages, arrays)
    own = _own_states("load_states", optimizer)
    if "step_counter" not in arrays:
        raise ValueError("has no optimizer state: it was saved without optimizer=")
    numbers = {key: a if a.ndim else a.item() for key, a in arrays.items() if "/" not in key}
    kinds = sorted({key.partition("/")[0] for key in arrays if "/" in key})
    ours = sorted(key for key, value in own.items() if isinstance(value, Mapping))
    lacking = set(ours) - set(kinds) if arrays["step_counter"].any() else set()
    if (lacking | set(kinds) - set(ours)) - {SUMS, UPDATES}:
        raise ValueError(f"is of another optimizer: it has the state {kinds}, and this one {ours}")
    _check_whose(net, optimizer, numbers)
    given = {kind: format.section(arrays, f"{kind}/") for kind in [*ours, *kinds]}
    # A subclass's own kinds of state keep the names that it gave them.
    built_in = {*optimizer._kinds(), SUMS} & given.keys() if hasattr(optimizer, "_kinds") else set()
    labels = {label for kind in built_in for label in given[kind]}
    renamed, keys = _by_name(net, states, labels)
    for kind in built_in:
        given[kind] = {renamed.get(label, label): a for label, a in given[kind].items()}
        given[kind].pop("", None)
    # Other names are fine beside the model's, since models may share an optimizer.
    foreign = labels and not renamed and len(keys) == len(states) and labels.isdisjoint(states)
    if foreign and optimizer.params is None:
        raise ValueError(
            f"the optimizer's state is for {sorted(labels)[:3]}, not for {list(states)[:3]}"
        )
    notes = [key for key in numbers if key == _DECOUPLED or key.startswith(_HELD_AS)]
    with _keyed(optimizer, keys):
        optimizer.set_states({k: v for k, v in numbers.items() if k not in notes} | given)
