"""What an optimizer keeps for each parameter. It goes by the parameter's storage, not its name."""

from __future__ import annotations

import itertools
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kancil._engine import checks
from kancil._engine.dispatch import immediately
from kancil._engine.ir import Slot
from kancil._engine.tree import Tree, all_names, home
from kancil.tensor import Tensor

States = dict[str, Tensor]  # by kind
Label = tuple[str, int]  # a name, and which of the parameters that have it

_OTHER = "other/"  # marks a name that the model being saved has for a parameter of its own
_clock = itertools.count()
_ledgers: weakref.WeakValueDictionary[int, Ledger] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Entry:
    parameter: Tensor
    name: str
    states: States = field(default_factory=dict)
    aliases: list[str] = field(default_factory=list)  # its paths from each layer above it
    root: weakref.ref[Tree] | None = None  # the outermost of those
    used: bool = False
    claimed: int | None = None  # when the optimizer began to update it
    chosen: bool = False  # whether the user named it, in `params` or to `apply`
    loaded: bool = False
    bound_at: int | None = None  # the step of its model's checkpoint, if one gave it its state

    def is_discarded(self) -> bool:
        """Whether another parameter or layer has taken its place."""
        root, layer = None if self.root is None else self.root(), home(self.parameter)
        return root is not None and (
            layer is None or not (layer._is_within(root) or layer._nearest_models())
        )


def is_trained(slot: Slot) -> bool:
    ledgers = [ref() for ref in _ledgers.valuerefs()]
    return any(x and slot in x.entries and x.entries[slot].used for x in ledgers)


def _name(p: Tensor) -> str:
    """The serial number of an unnamed tensor differs from run to run."""
    return "Dummy" if p.is_dummy() else p.name


def _parsed(text: str) -> Label:
    name, number = re.fullmatch(r"(.*?)(?:#(\d{1,9}))?", text, re.DOTALL).groups("1")  # type: ignore[union-attr]
    return name.removeprefix(_OTHER), int(number)


def _fitted(kind: str, name: str, state: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not checks.alike(state.shape, shape):
        raise ValueError(f"the optimizer's {kind} of {name} has shape {state.shape}, not {shape}")
    return state.data.reshape(shape).deepcopy()


class Ledger:
    """All kinds of state but those in `unshaped` have their parameter's shape."""

    def __init__(self, op: str, unshaped: tuple[str, ...]) -> None:
        self.op, self._unshaped = op, unshaped
        self.entries: dict[Slot, Entry] = {}
        self.keys: Mapping[str, Tensor] = {}  # the states of the model being saved or loaded
        self._waiting: dict[Label, States] = {}  # loaded, for parameters not yet seen
        self._seen: Counter[str] = Counter()
        self._unverified = False
        self._successors: dict[weakref.ref[Ledger], int] = {}
        self._enrol()

    def _enrol(self) -> None:
        self._born = next(_clock)
        _ledgers[self._born] = self

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy's parameters have other slots and other layers."""
        kept = [replace(e, root=None, claimed=None) for e in self._current()]
        return vars(self) | {"entries": kept, "_successors": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, entries={e.parameter._slot: e for e in state["entries"]})
        self._enrol()

    def _others(self, slot: Slot) -> list[tuple[Ledger, Entry]]:
        ledgers = [ref() for ref in _ledgers.valuerefs()]
        return [(x, x.entries[slot]) for x in ledgers if x and x is not self and slot in x.entries]

    def meet(self, p: Tensor, chosen: bool, name: str | None = None) -> Entry:
        """The entry of a parameter that is to be updated."""
        entry = self.entries.get(p._slot) or Entry(p, "")
        if entry.claimed is not None and (chosen or not entry.chosen):
            return entry
        rivals = [
            (other, theirs)
            for other, theirs in self._others(p._slot)
            if theirs.claimed is not None and not (chosen and theirs.chosen)
        ]
        for other, theirs in rivals:
            # One that was made, or loaded, after the other had begun is its successor.
            if self._born < (theirs.claimed or 0):
                raise ValueError(
                    f"{self.op}: the loss reaches {p.name}, which another optimizer ({other.op}) "
                    "updates. Give each optimizer its own params=, such as params=net.generator"
                )
        layer = home(p)
        if not entry.used:
            entry.name, entry.aliases = _name(p), [*filter(None, [name]), p.name, *all_names(p)]
            if entry.bound_at is None:
                self._take_waiting(entry)
            entry.used = True
        if layer is not None:
            root = layer._naming_root()
            entry.root, root._keeps_names = weakref.ref(root), True
        for other, theirs in rivals:
            theirs.claimed = None
            other._successors[weakref.ref(self)] = self._born
        entry.claimed, entry.chosen = next(_clock), chosen
        self.entries[p._slot] = entry
        return entry

    def _take_waiting(self, entry: Entry) -> None:
        label = entry.name, self._seen[entry.name] + 1
        if label not in self._waiting and entry.parameter.is_dummy():
            label = _parsed(entry.parameter.name)
        if label in self._waiting:
            with immediately():
                entry.states = self._fit(entry.parameter, entry.name, self._waiting[label])
            entry.loaded = True
            del self._waiting[label]
        self._seen[entry.name] += 1

    def _fit(self, p: Tensor, name: str, states: States) -> States:
        fitted = {
            kind: state if kind in self._unshaped else _fitted(kind, name, state, p.shape)
            for kind, state in states.items()
        }
        for state in fitted.values():
            state.requires_grad = False
            state.to_device(p.device)
        return fitted

    def successors(self) -> list[int]:
        """Those that have taken parameters from it, which a recorded step must meet again."""
        return [born for ref, born in self._successors.items() if ref()]

    def all_states(self) -> list[States]:
        return [*(entry.states for entry in self.entries.values()), *self._waiting.values()]

    def retire(self) -> None:
        for entry in self.entries.values():
            entry.claimed = None

    def verify(self, updated: Iterable[Entry]) -> None:
        """Raises if the first update after loading shows that the state was another's."""
        if not self._unverified or not (entries := list(updated)):
            return
        if not any(entry.loaded for entry in entries):
            own = [entry.name for entry in self.entries.values() if entry.loaded]
            others = (x for entry in entries for _, x in self._others(entry.parameter._slot))
            if not own or any(theirs.loaded for theirs in others):
                names = own or [name for name, _ in self._waiting]
                raise ValueError(
                    f"{self.op}: the state that it loaded is for {names[:3]}, but it updates "
                    f"{[entry.name for entry in entries[:3]]}: is that state another optimizer's?"
                )
        self._unverified = False

    def _current(self) -> list[Entry]:
        for root in {id(e.root): e.root() for e in self.entries.values() if e.root}.values():
            if root is not None:
                root._held_tensors()  # notices what has left a list
        return [e for e in self.entries.values() if (e.used or e.states) and not e.is_discarded()]

    def discarded(self) -> list[Entry]:
        current = set(self._current())
        return [entry for entry in self.entries.values() if entry not in current]

    def _numbered(self, entries: list[Entry]) -> tuple[dict[Label, Entry], Counter[str]]:
        """Labels for the entries that `keys` does not name."""
        keyed, counts, labels = {t._slot for t in self.keys.values()}, Counter[str](), {}
        for entry in entries:
            if entry.parameter._slot not in keyed:
                counts[entry.name] += 1
                labels[entry.name, counts[entry.name]] = entry
        return labels, counts

    def listing(self) -> dict[str, States]:
        """Each parameter's state, by its key or else its name."""
        labels, counts = self._numbered(self._current())
        others = {label: entry.states for label, entry in labels.items()} | {
            (name, counts[name] + number - self._seen[name]): states
            for (name, number), states in self._waiting.items()
        }
        keys = {t._slot: key for key, t in reversed(list(self.keys.items()))}
        return {keys[s]: e.states for s, e in self.entries.items() if s in keys} | {
            f"{_OTHER * (name in self.keys)}{name}{f'#{number}' * (number > 1)}": states
            for (name, number), states in others.items()
        }

    def match(
        self, given: Mapping[str, States], step: int, now: int
    ) -> tuple[list[tuple[Entry, States]], dict[Label, States], Counter[str]]:
        """The state for each parameter, and what must wait. It changes nothing."""
        rest = {_parsed(key): states for key, states in given.items() if key not in self.keys}
        matched: dict[Slot, tuple[Entry, States]] = {}
        for key, p in self.keys.items():
            if key in given or (
                p._slot not in matched and (p._is_parameter or p._slot in self.entries)
            ):
                entry = self.entries.get(p._slot) or Entry(p, _name(p))
                matched[p._slot] = entry, self._fit(p, key, given.get(key, {}))
        labels, counts = self._numbered(self._current())
        for label, entry in labels.items():
            states = rest.pop(label, {})
            # Where models share an optimizer, each one's own file knows best what is whose.
            if not (self.keys and entry.bound_at == step == now):
                matched[entry.parameter._slot] = entry, self._fit(entry.parameter, label[0], states)
        known = [entry.name for entry, _ in matched.values() if entry.used]
        if given and known and not any(e.used and states for e, states in matched.values()):
            raise ValueError(f"the optimizer's state is for {list(given)[:3]}, not for {known[:3]}")
        return list(matched.values()), rest, counts

    def settle(
        self,
        matched: list[tuple[Entry, States]],
        waiting: dict[Label, States],
        counts: Counter[str],
        step: int,
    ) -> None:
        """Records what `match` found, once the entries' tensors have their new values."""
        keyed = {t._slot for t in self.keys.values()}
        # What is left of replaced parameters, and of unused ones, is not of the state just loaded.
        self.entries = {entry.parameter._slot: entry for entry in self._current()}
        for entry, states in matched:
            entry.states, entry.loaded = states | entry.states, bool(states)
            entry.bound_at = step if entry.parameter._slot in keyed else None
            self.entries[entry.parameter._slot] = entry
        self._waiting, self._seen, self._born = waiting, counts, next(_clock)
        self._unverified = bool(waiting) or any(states for _, states in matched)
