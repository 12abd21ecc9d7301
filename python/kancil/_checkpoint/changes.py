"""What a model's calls have written, so that a checkpoint leaves none of it out unnoticed."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from kancil._dispatch import IMMEDIATE
from kancil._ir import Slot
from kancil._mode import current
from kancil._tree import flatten
from kancil.layer import Layer
from kancil.layer._states import has_changed, stepped, undeclared
from kancil.tensor import Tensor

models: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()  # once called


def note(net: Layer, written: set[Slot], arguments: object) -> None:
    """Keeps on the model all that it has written, and what of that it did not hold."""
    known, strays = vars(net).setdefault("_written", (set(), set()))
    if known.issuperset(map(weakref.ref, written)):
        return
    given = {t._slot for _, t in flatten("", arguments, "") if isinstance(t, Tensor)}
    new = {slot for slot in written - given if weakref.ref(slot) not in known}
    if not new:
        return
    held = {t._slot for t in net._tensors().values()}
    stepped.update(new & held)
    known.difference_update([ref for ref in known if ref() is None])
    known.update(map(weakref.ref, new))
    # Only a transaction or a recording tells a step's temporaries from what outlives it.
    if current.scope is not IMMEDIATE:
        strays.update(weakref.ref(s) for s in new - held if s is not s.value.device._random)


def complete(op: str, net: Layer, states: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`states`, with the changed tensors that a subclass's own `get_states` has left out."""
    changed = {
        id(t)
        for _, layer, members in net._walk()
        for key, t in members.items()
        if isinstance(t, Tensor) and has_changed(layer, key, t)
    }
    states = {**states, **{k: t for k, t in undeclared(net, states).items() if id(t) in changed}}
    strays = {ref() for ref in vars(net).get("_written", ((), ()))[1]}
    strays -= {t._slot for t in states.values()}
    # Another model's tensors go in that model's checkpoint.
    for other in list(models.values()) if any(strays) else ():
        strays -= {t._slot for t in other._tensors().values()}
    if shapes := sorted(slot.value.shape for slot in strays if slot):
        raise ValueError(
            f"{op}: the model's step changes {len(shapes)} tensors that it does not hold, of "
            f"shapes {shapes[:4]}, and a checkpoint would lack them. Keep each layer in an "
            "attribute, or in a list or dict there, and give other tensors to register_buffer"
        )
    return dict(states)
