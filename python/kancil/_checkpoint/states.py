"""A model, its optimizer and its devices' random states, to and from named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from kancil._checkpoint import changes, files, format
from kancil._checkpoint import optimizer as optimizer_state
from kancil._checkpoint.files import FilePath
from kancil._checkpoint.format import AUX, OPTIMIZER, RANDOM, RESERVED, TEXT, Arrays
from kancil._engine import checks
from kancil._engine.dispatch import transaction, upload
from kancil._engine.ir import int32
from kancil._engine.mode import current
from kancil.device import Device, get_default_device
from kancil.layer import Layer
from kancil.layer._owner import stepped
from kancil.layer._states import as_tensors, matching, optional, undeclared, under_prefix
from kancil.tensor import Tensor
from kancil.tensor._convert import by_value

_MOST_LISTED = 20


def save(net: Layer, path: FilePath, aux: Mapping[str, Any] | None, optimizer: Any) -> None:
    op = "save_states"
    states, aux = changes.completed(net, made_states(op, net)), {} if aux is None else aux
    if not isinstance(aux, Mapping):
        raise TypeError(f"{op}: aux_states must be a dict, not {type(aux).__name__}")
    changes.of(net).check(op, net, [*states.values(), *aux.values()])
    for name in [*states, *aux]:
        if not isinstance(name, str):
            raise TypeError(f"{op}: names must be strings, not {name!r}")
        reserved = name.startswith(RESERVED) or name == "__metadata__"
        if reserved or not name.isprintable():
            raise ValueError(f"{op}: the name {name!r} is reserved, or is not printable")
        if name in states and name in aux:
            raise ValueError(f"{op}: {name} names both a state of the model and an aux state")
    texts = {name: value for name, value in aux.items() if isinstance(value, str)}
    values = states | {AUX + name: value for name, value in aux.items() if name not in texts}
    arrays = {k: by_value(f"{op}: {k.removeprefix(AUX)}", value) for k, value in values.items()}
    for name, text in texts.items():
        arrays[TEXT + name] = np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    files.write(path, arrays | _training_arrays(net, states, optimizer))


def _optimizers(optimizer: Any) -> dict[str, Any]:
    """Each with the start of its arrays' names."""
    if not isinstance(optimizer, Mapping):
        return {} if optimizer is None else {OPTIMIZER: optimizer}
    for key in optimizer:
        if not (isinstance(key, str) and key.isprintable() and "/" not in key):
            raise TypeError(f"optimizer: each key must be a name without a slash, not {key!r}")
    return {f"{OPTIMIZER}@{key}/": each for key, each in optimizer.items()}


def _training_arrays(net: Layer, states: Mapping[str, Tensor], optimizer: Any) -> Arrays:
    arrays: Arrays = {}
    for start, each in _optimizers(optimizer).items():
        arrays |= {start + k: a for k, a in optimizer_state.to_arrays(net, states, each).items()}
    for i, device in enumerate(_devices(states) if arrays else ()):
        arrays[f"{RANDOM}{i}"] = current.scope.fetch(device._random).view(np.uint64)
    return arrays


def _check_keys(optimizer: Any, arrays: Arrays) -> None:
    names = format.section(arrays, f"{OPTIMIZER}@")
    saved = sorted({name.partition("/")[0] for name in names})
    several = isinstance(optimizer, Mapping)
    if not {*optimizer} <= {*saved} if several else saved and optimizer is not None:
        held = f"the optimizers {saved}" if saved else "no dict of optimizers"
        raise ValueError(f"has {held}, but optimizer= is {[*optimizer] if several else 'just one'}")


def load(net: Layer, path: FilePath, optimizer: Any, strict: bool, prefix: str) -> dict[str, Any]:
    op = "load_states"
    states, several = made_states(op, net), len(_optimizers(optimizer)) > 1
    if optimizer is not None and (prefix or not strict):
        raise ValueError(f"{op}: optimizer= needs the whole model, so no prefix or strict=False")
    with files.naming(op, path):
        arrays = files.read(path)
        _check_keys(optimizer, arrays)
        texts = format.section(arrays, TEXT)
        aux = {name: a.tobytes().decode(errors="surrogatepass") for name, a in texts.items()}
        saved = format.model_section(arrays)
        if prefix or not strict:
            targets, saved = under_prefix(op, states, saved, prefix)
            kept = {k: np.asarray(t) for k, t in states.items() if not (strict and k in targets)}
            saved = kept | (saved if strict else matching(targets, saved))
        # Each optimizer commits what it has loaded, so a later one's fault needs undoing.
        before = {k: np.asarray(t) for k, t in states.items()} if several else {}
        before |= _training_arrays(net, states, optimizer) if several else {}
        try:
            return aux | _take(net, saved, arrays, optimizer)
        except BaseException:
            if several:
                _take(net, format.model_section(before), before, optimizer)
            raise


def _take(net: Layer, saved: Arrays, arrays: Arrays, optimizer: Any) -> dict[str, Tensor]:
    op = "load_states"
    with transaction() as scope:
        names = set(saved)
        for prefix, layer, _ in list(net._walk_layers()):
            layer._expect(prefix, names)
            _make_buffers(layer, prefix, saved)
        states = made_states(op, net)
        # What is state only once a step has changed it may be on one side alone.
        absent = optional(net, states) - saved.keys()
        states = {name: t for name, t in states.items() if name not in absent}
        extra = {name: t for name, t in undeclared(net, states).items() if name in saved}
        listed, states = list(states), states | extra
        devices = _devices(states)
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
        values = {k: Tensor(device=t.device, data=saved[k]) for k, t in states.items()}
        net.set_states({name: values[name] for name in listed})
        net._assign(op, extra, values)
        if optimizer is not None:
            for i, device in enumerate(devices):
                if (words := arrays.get(f"{RANDOM}{i}")) is not None:
                    if words.dtype != np.uint64 or words.shape != (2,):
                        raise ValueError("damaged: a random state is not two uint64")
                    scope.write(device._random, upload(words.view(np.int32), device))
            # Last, because it commits the transaction.
            for start, each in _optimizers(optimizer).items():
                optimizer_state.restore(net, states, each, format.section(arrays, start))
    stepped.update(t._slot for t in extra.values())
    return aux


def _make_buffers(layer: Layer, prefix: str, saved: Arrays) -> None:
    """A buffer that starts as None, or empty, takes the shape that it had come to have."""
    for name in layer._buffers:
        old = vars(layer).get(name, False)
        if prefix + name in saved and (old is None or (isinstance(old, Tensor) and not old.size())):
            device = next((t.device for t in layer._held_tensors().values()), get_default_device())
            new = Tensor(device=device, data=saved[prefix + name], requires_grad=False)
            current.scope.assign(device._random, layer, name, new)


def made_states(op: str, net: Layer) -> dict[str, Tensor]:
    states = as_tensors(net.get_states())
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
            if not checks.alike(array.shape, state.shape)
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
