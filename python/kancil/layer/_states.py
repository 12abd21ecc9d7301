"""Listing the state of a tree of layers by name, and matching given values with it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import transaction
from kancil._engine.hints import F, keywords_of
from kancil._engine.mode import current, setting
from kancil._engine.tree import Names, Tree
from kancil.layer._owner import Method, stepped
from kancil.tensor import Tensor

if TYPE_CHECKING:
    from kancil.layer._base import Layer


def naming(method: Method) -> Method:
    """Within the method, a tensor's `name` is its key among the states."""

    @functools.wraps(method)
    def wrapper(self: Layer, /, *args: Any, **kwargs: Any) -> Any:
        outer = current.names
        if outer and not self._is_model and outer.prefix(self) is not None:
            return method(self, *args, **kwargs)
        start = "" if self._is_model else self._prefix()
        with setting("names", Names(self, start, bool(outer and outer.checked))):
            return method(self, *args, **kwargs)

    return wrapper


def overrides(layer: Layer, method: str) -> bool:
    return not getattr(type(layer), method).__module__.startswith("kancil.layer._base")


def has_changed(layer: Layer, key: str, t: Tensor) -> bool:
    """Whether a call has written to a member, or put another like it in its place."""
    first, spec = layer._first_tensors.get(key, (None, None))
    return t._slot in stepped or (spec == t._slot.value.spec and first and first() is not t._slot)  # type: ignore[return-value]


def as_tensors(named: Mapping[str, Any]) -> dict[str, Tensor]:
    return {k: t if isinstance(t, Tensor) else Tensor(data=t) for k, t in named.items()}


def collect(layer: Layer, method: str) -> dict[str, Tensor]:
    """The result of `get_params` or `get_states`, from those of the layer's members."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()
    prefix, buffers = layer._prefix(), set(layer._buffers)
    for key, member in layer._adopt().items():
        named = {}
        if isinstance(member, Tree):
            # A subclass's own method may name tensors that do not exist yet.
            early = member._awaits_input()  # type: ignore[attr-defined]
            listing = naming(collect)(member, method) if early else getattr(member, method)()
            own = member._prefix()
            for name, t in as_tensors(listing).items():
                clashes = found.get(name, t) is not t and not name.startswith(own)
                named[own + name if member._is_model or clashes else name] = t
        elif member._is_parameter or (
            method == "get_states" and (key in buffers or has_changed(layer, key, member))
        ):
            named[prefix + key] = member
        for name, t in named.items():
            if id(t) not in seen and found.setdefault(name, t) is not t:
                raise ValueError(f"{method}: two tensors of {type(layer).__name__} are both {name}")
            seen.add(id(t))
    return found


def undeclared(layer: Layer, states: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors in a tree that `states` leaves out, by path."""
    listed = {t._slot for t in states.values()}
    tensors = layer._held_tensors("" if layer._is_model else layer._prefix())
    return {k: t for k, t in tensors.items() if t._slot not in listed and k not in states}


def optional(layer: Layer, states: Mapping[str, Tensor]) -> set[str]:
    """The states that are so only because a call has changed them. A fresh model lacks them."""
    unregistered = {
        id(t)
        for _, x, members in layer._walk_layers()
        for key in members.keys() - x._buffers
        if isinstance(t := members[key], Tensor) and not t._is_parameter and has_changed(x, key, t)
    }
    return {name for name, t in states.items() if id(t) in unregistered}


def _check_names(op: str, layer: Layer, targets: Mapping[str, Tensor], given: Any) -> None:
    if given and targets.keys().isdisjoint(given) and (targets or not layer._initialized):
        raise KeyError(
            f"{op}: none of the names {list(given)[:3]} is among {list(targets)[:3]}; "
            "parameters exist only after the first call or compile()"
        )
    missing = [name for name in targets if name not in given]
    if missing:
        # A subclass's own set_states may have taken out what its get_states adds.
        held = {id(t) for t in layer._held_tensors().values()}
        spared = optional(layer, targets)
        missing = [name for name in missing if id(targets[name]) in held and name not in spared]
    visited = {name.rpartition(layer.sep)[0] for name in targets if name in given}
    for name in missing:
        if name.rpartition(layer.sep)[0] in visited:
            raise KeyError(f"{op}: {name} is missing, though others of its layer are given")
    if unknown := [name for name in given if name not in targets]:
        # A layer may be handed all its owner's states, and a whole model a checkpoint's aux states.
        outer = layer if layer._is_model else layer._naming_root()
        with setting("names", None):
            known = outer.get_states()
        aux = layer._is_model and not missing
        unknown = [k for k in unknown if k not in known and not (aux and layer.sep not in str(k))]
    if unknown:
        hint = f"; {missing[:3]} are not given" if missing else ""
        raise KeyError(
            f"{op}: {type(layer).__name__} has no {unknown[:3]}{hint}. "
            "Correct those names, or leave them out"
        )


def prepared(op: str, targets: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies of the given values, so that one may be a tensor that another overwrites."""
    copies = {}
    for name, target in targets.items():
        if name in given:
            if not checks.alike(shape := np.shape(given[name]), target.shape):
                raise ValueError(f"{op}: {name} has shape {target.shape}, not {shape}")
            copies[name] = Tensor._of(target._prepared_copy(f"{op}: {name}", given[name]))
    return copies


def under_prefix(
    op: str, targets: Mapping[str, Any], given: Mapping[str, Any], prefix: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The targets that `prefix` leaves, and the values that it leaves, under those names."""
    if not isinstance(prefix, str):
        raise TypeError(f"{op}: prefix must be a string such as 'backbone.', not {prefix!r}")
    start = prefix.removesuffix(".") + "." if prefix else ""
    inner = {name: t for name, t in targets.items() if name.startswith(start)}
    part = {name.removeprefix(start): x for name, x in given.items() if name.startswith(start)}
    if not (inner or part):
        raise ValueError(
            f"the prefix {prefix!r} starts none of the model's names, such as {list(targets)[:3]}, "
            f"nor of those given, such as {list(given)[:3]}"
        )
    return inner or {**targets}, {start * bool(inner) + k: x for k, x in (part or given).items()}


def matching(targets: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Any]:
    found = {
        name: given[name]
        for name, t in targets.items()
        if name in given and checks.alike(np.shape(given[name]), t.shape)
    }
    if not found:
        raise ValueError(
            f"nothing given, such as {list(given)[:3]}, has the name and shape of one of the "
            f"model's, such as {list(targets)[:3]}"
        )
    return found


def selecting(method: F) -> F:
    """Gives any class's `set_states` the keywords `strict` and `prefix`."""
    own = method.__module__.startswith("kancil.") or {"strict", "prefix"}.isdisjoint(
        keywords_of(method)
    )

    @functools.wraps(method)
    def wrapper(
        self: Layer, /, *args: Any, strict: bool = True, prefix: str = "", **kwargs: Any
    ) -> Any:
        if checks.flag("set_states", "strict", strict) and prefix == "":
            return method(self, *args, **kwargs)
        (given,), states = (*args, *kwargs.values()), as_tensors(self.get_states())
        try:
            targets, given = under_prefix("set_states", states, given, prefix)
            if strict:
                return method(self, {k: t for k, t in states.items() if k not in targets} | given)
            return method(self, states | matching(targets, given))
        except ValueError as error:
            raise ValueError(f"set_states: {str(error).removeprefix('set_states: ')}") from None

    return cast("F", wrapper) if own else method


def _self_setting(layer: Layer, op: str) -> Iterator[Layer]:
    """The topmost layers below `layer` that set their own states."""
    for member in layer._adopt().values():
        if isinstance(member, Tensor):
            continue
        if member._is_model or overrides(member, op) or overrides(member, "set_params"):
            yield from [] if member._awaits_input() else [member]
        else:
            yield from _self_setting(member, op)


def assign(layer: Layer, op: str, given: Mapping[str, Any]) -> None:
    """`set_params` or `set_states`, which calls those that sublayers have of their own."""
    getter = op.replace("set", "get")
    targets = as_tensors(getattr(layer, getter)())
    extra = {}
    if op == "set_states" and any(name not in targets for name in given):
        extra = {k: t for k, t in undeclared(layer, targets).items() if k in given}
    targets |= extra
    names = current.names
    if not names.checked:
        _check_names(op, layer, targets, given)
    values = prepared(op, targets, given)
    keys = {t._slot: name for name, t in targets.items()}
    calls = [(x, op, getter) for x in {id(x): x for x in _self_setting(layer, op)}.values()]
    if op == "set_states" and overrides(layer, "set_params"):
        calls.append((layer, "set_params", "get_params"))
    left = set(values)
    checked = Names(layer, layer._prefix(), checked=True)
    with transaction(commit_nested=False), setting("names", checked):
        for member, setter, lister in calls:
            own, part = member._prefix(), {}
            for name, t in as_tensors(getattr(member, lister)()).items():
                key = keys.get(t._slot) or (own + name if own + name in targets else name)
                if key in values:
                    part[name] = values[key].deepcopy()
                    left.discard(key)
            if part:
                getattr(member, setter)(part)
        for name in left:
            targets[name]._overwrite(values[name]._value)
    stepped.update(t._slot for t in extra.values())
