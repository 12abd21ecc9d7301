"""A model, its optimizer and its devices' random states, to and from named arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from kancil import _checks
from kancil._checkpoint import files, format
from kancil._checkpoint.files import FilePath
from kancil._checkpoint.format import AUX, OPTIMIZER, RANDOM, Arrays
from kancil._dispatch import transaction, upload
from kancil._ir import int32
from kancil._mode import current
from kancil.device import Device, get_default_device
from kancil.layer import Layer
from kancil.tensor import Tensor
from kancil.tensor._convert import by_value

_MOST_LISTED = 20
_GRADIENT_SUMS = "accumulated"  # a kind of state that any optimizer may have or lack


def save(net: Layer, path: FilePath, aux: Mapping[str, Any] | None, optimizer: Any) -> None:
    op = "save_states"
    states, aux = made_states(op, net), {} if aux is None else aux
    if not isinstance(aux, Mapping):
        raise TypeError(f"{op}: aux_states must be a dict, not {type(aux).__name__}")
    for name in [*states, *aux]:
        if not isinstance(name, str):
            raise TypeError(f"{op}: names must be strings, not {name!r}")
        reserved = name.startswith((AUX, OPTIMIZER, RANDOM)) or name == "__metadata__"
        if reserved or not name.isprintable():
            raise ValueError(f"{op}: the name {name!r} is reserved, or is not printable")
        if name in states and name in aux:
            raise ValueError(f"{op}: {name} names both a state of the model and an aux state")
    values = states | {AUX + name: value for name, value in aux.items()}
    arrays = {k: by_value(f"{op}: {k.removeprefix(AUX)}", value) for k, value in values.items()}
    if optimizer is not None:
        _tell_apart(states)
        arrays |= _optimizer_arrays(_optimizer_states(op, optimizer))
        for i, device in enumerate(_devices(states)):
            arrays[f"{RANDOM}{i}"] = current.scope.fetch(device._random).view(np.uint64)
    files.write(path, arrays)


def load(net: Layer, path: FilePath, optimizer: Any) -> dict[str, Tensor]:
    op = "load_states"
    states = made_states(op, net)
    devices = _devices(states)
    with files.naming(op, path), transaction() as scope:
        arrays = files.read(path)
        saved = format.model_section(arrays)
        try:
            check_match(states, saved)
        except ValueError as error:
            unmade = [x.name for x in net._descendants() if x._awaits_input() and x.name]
            if not unmade:
                raise
            raise ValueError(
                f"{error}. compile() runs only forward, so these layers have no parameters until "
                f"they are first called: {_listed(unmade)}"
            ) from None
        aux = {k: Tensor(device=devices[0], data=a) for k, a in format.section(arrays, AUX).items()}
        net.set_states(saved)
        if optimizer is not None:
            _tell_apart(states)
            restored = _restored(
                format.section(arrays, OPTIMIZER), _optimizer_states(op, optimizer)
            )
            _check_parameters(restored, states)
            for i, device in enumerate(devices):
                if (words := arrays.get(f"{RANDOM}{i}")) is not None:
                    if words.dtype != np.uint64 or words.shape != (2,):
                        raise ValueError("damaged: a random state is not two uint64")
                    scope.write(device._random, upload(words.view(np.int32), device))
            # Last, because it commits the transaction.
            optimizer.set_states(restored)
    return aux


def made_states(op: str, net: Layer) -> dict[str, Tensor]:
    states = net.get_states()
    if not states and any(layer._awaits_input() for layer in net._descendants()):
        raise ValueError(f"{op}: the model has no parameters yet: call its compile([x]) first")
    return states


def check_match(states: Mapping[str, Any], saved: Arrays) -> None:
    """Lists every way in which a file's arrays differ from `states`, which are like Tensors."""
    shared = [(name, state, saved[name]) for name, state in states.items() if name in saved]
    faults = {
        "not in the file": [name for name in states if name not in saved],
        "not in the model": [name for name in saved if name not in states],
        "of another shape": [
            f"{name} {array.shape} for the model's {state.shape}"
            for name, state, array in shared
            if not _checks.alike(array.shape, state.shape)
        ],
        "of another dtype": [
            f"{name} {array.dtype} for the model's {'int32' if state.dtype == int32 else 'float32'}"
            for name, state, array in shared
            if (array.dtype.kind == "f") == (state.dtype == int32)
        ],
    }
    if found := [f"{fault}: {_listed(names)}" for fault, names in faults.items() if names]:
        raise ValueError(f"does not match the model; {'; '.join(found)}")


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _devices(states: Mapping[str, Tensor]) -> list[Device]:
    return list(dict.fromkeys(t.device for t in states.values())) or [get_default_device()]


def _tell_apart(states: Mapping[str, Tensor]) -> None:
    """Among namesakes, the order of their first updates would decide whose state is whose."""
    counts = Counter(t.name for t in states.values())
    for key, t in states.items():
        if counts[t.name] > 1:
            t._key = key


def _optimizer_states(op: str, optimizer: Any) -> Mapping[str, Any]:
    if isinstance(optimizer, Layer) or not hasattr(optimizer, "get_states"):
        raise TypeError(f"{op}: optimizer must be one, such as net.optimizer, not {optimizer!r}")
    states: Mapping[str, Any] = optimizer.get_states()
    return states


def _optimizer_arrays(states: Mapping[str, Any]) -> Arrays:
    """A number goes by its key, and a parameter's state by `kind/parameter`."""
    arrays: Arrays = {}
    for key, value in states.items():
        if isinstance(value, Mapping):
            arrays |= {f"{key}/{name}": np.asarray(state) for name, state in value.items()}
        else:
            arrays[key] = np.asarray(value)
        if "/" in key:
            raise ValueError(f"save_states: the optimizer's key {key!r} has a slash")
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise TypeError(f"save_states: the optimizer's {name} is not made of numbers")
    return {OPTIMIZER + name: array for name, array in arrays.items()}


def _restored(arrays: Arrays, own: Mapping[str, Any]) -> dict[str, Any]:
    """The argument of `set_states`, for the optimizer whose `get_states` gave `own`."""
    if "step_counter" not in arrays:
        raise ValueError("has no optimizer state: it was saved without optimizer=")
    numbers = {key: a if a.ndim else a.item() for key, a in arrays.items() if "/" not in key}
    kinds = sorted({key.partition("/")[0] for key in arrays if "/" in key})
    ours = sorted(key for key, value in own.items() if isinstance(value, Mapping))
    lacking = set(ours) - set(kinds) if arrays["step_counter"].any() else set()
    if (lacking | set(kinds) - set(ours)) - {_GRADIENT_SUMS}:
        raise ValueError(f"is of another optimizer: it has the state {kinds}, and this one {ours}")
    if np.any(numbers.get("calls", 0)) and "calls" not in own:
        raise ValueError("holds accumulated gradients, but this optimizer does not accumulate")
    return numbers | {kind: format.section(arrays, f"{kind}/") for kind in [*ours, *kinds]}


def _check_parameters(restored: Mapping[str, Any], states: Mapping[str, Tensor]) -> None:
    """An optimizer that has yet to see the parameters would take any state, and fail later."""
    shapes = {t._key or t.name: t.shape for t in states.values()}
    for kind, arrays in restored.items():
        if not (isinstance(arrays, dict) and arrays):
            continue
        # Other names are fine beside the model's, since models may share an optimizer.
        if shapes.keys().isdisjoint(arrays):
            raise ValueError(
                f"the optimizer's {kind} is for {list(arrays)[:3]}, not for {list(shapes)[:3]}"
            )
        for name in shapes.keys() & arrays.keys():
            namesakes = (a for key, a in arrays.items() if key.rpartition("#")[0] == name)
            if arrays[name].shape != shapes[name] and all(
                a.shape != shapes[name] for a in namesakes
            ):
                raise ValueError(
                    f"the optimizer's {kind} of {name} has shape {arrays[name].shape}, "
                    f"not {shapes[name]}"
                )
