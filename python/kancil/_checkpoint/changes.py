"""What a model's calls have changed, so that a checkpoint leaves none of it out unnoticed."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from kancil._engine.dispatch import IMMEDIATE
from kancil._engine.ir import Slot
from kancil._engine.mode import current
from kancil._engine.tree import Tree, flatten
from kancil.layer import Layer
from kancil.layer._owner import Written, stepped
from kancil.layer._states import has_changed, undeclared
from kancil.opt._ledger import is_trained
from kancil.tensor import Tensor

models: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()  # once called


class Changes:
    def __init__(self) -> None:
        self._written: set[weakref.ref[Slot]] = set()
        self._strays: weakref.WeakSet[Slot] = weakref.WeakSet()  # written, and not the model's
        self._visitors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # By layer and key: the tensors that a call has both read and replaced.
        self._carried: weakref.WeakValueDictionary[tuple[int, str], Any] = (
            weakref.WeakValueDictionary()
        )
        self._calls = 0
        self._sample: weakref.WeakKeyDictionary[Slot, tuple[int, str]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Changes, ()

    def _replaced_in_containers(self, net: Layer) -> list[tuple[Tree, str, Slot]]:
        """A list or dict reports no write, so it is compared across calls 2, 3, 5, 9 and so on."""
        self._calls += 1
        sampling = self._calls.bit_count() == 1
        if not sampling and not self._sample:
            return []
        before = {place: slot for slot, place in self._sample.items()}
        self._sample.clear()
        replaced: list[tuple[Tree, str, Slot]] = []
        for _, layer, members in net._walk_layers():
            for key, t in members.items():
                if isinstance(t, Tensor) and layer.sep in key and not t._is_parameter:
                    if (old := before.get((id(layer), key), t._slot)) is not t._slot:
                        replaced.append((layer, key, old))
                    if sampling:
                        self._sample[t._slot] = id(layer), key
        return replaced

    def note(self, net: Layer, written: Written, arguments: object) -> None:
        written.replaced += self._replaced_in_containers(net)
        for layer in written.visitors:
            self._visitors[id(layer)] = layer
        if self._written.issuperset(map(weakref.ref, written)) and not written.replaced:
            return
        given = {t._slot for _, t in flatten("", arguments, "") if isinstance(t, Tensor)}
        for layer, key, slot in written.replaced:
            if slot not in given and current.scope.has_read(slot):
                self._carried[id(layer), key] = layer
        new = {slot for slot in written - given if weakref.ref(slot) not in self._written}
        if not new:
            return
        held = {t._slot for t in net._held_tensors().values()}
        stepped.update(new & held)
        self._written = {ref for ref in self._written if ref()} | set(map(weakref.ref, new))
        # Only a transaction or a recording tells a step's temporaries from what outlives it.
        if current.scope is not IMMEDIATE:
            self._strays.update(s for s in new - held if s is not s.value.device._random)

    def check(self, op: str, net: Layer, saved: Iterable[object]) -> None:
        kept = {t._slot for t in saved if isinstance(t, Tensor)}
        for prefix, layer, members in net._walk_layers():
            for key, t in members.items() if self._carried else ():
                if (
                    (id(layer), key) in self._carried
                    and isinstance(t, Tensor)
                    and t._slot not in kept
                ):
                    raise ValueError(
                        f"{op}: the model carries {prefix}{key} from one call to the next, and a "
                        "checkpoint would lack it. Make it with register_buffer, in its final "
                        "shape or as None"
                    )
        visiting = (
            t._slot for x in list(self._visitors.values()) for t in x._held_tensors().values()
        )
        strays = {s for s in visiting if weakref.ref(s) in self._written or is_trained(s)}
        strays = (strays | set(self._strays)) - kept
        # Another model's tensors go in that model's checkpoint.
        for other in list(models.values()) if strays else ():
            strays -= {t._slot for t in other._held_tensors().values()}
        if shapes := sorted(slot.value.shape for slot in strays):
            raise ValueError(
                f"{op}: the model's step changes {len(shapes)} tensors that it does not hold, of "
                f"shapes {shapes[:4]}, and a checkpoint would lack them. Keep each layer in an "
                "attribute, or in a list or dict there, and give other tensors to register_buffer "
                "or in aux_states"
            )


def of(net: Layer) -> Changes:
    changes: Changes = vars(net).get("_call_changes") or vars(net).setdefault(
        "_call_changes", Changes()
    )
    return changes


def completed(net: Layer, states: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`states`, with the changed tensors that a subclass's own `get_states` has left out."""
    changed = {
        id(t)
        for _, layer, members in net._walk_layers()
        for key, t in members.items()
        if isinstance(t, Tensor) and has_changed(layer, key, t)
    }
    return {**states, **{k: t for k, t in undeclared(net, states).items() if id(t) in changed}}
