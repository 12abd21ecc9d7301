"""Objects whose attributes a recorded step may have baked in."""

from __future__ import annotations

from typing import Any

import numpy as np

from kancil._engine.ir import Changes
from kancil._engine.mode import current

MISSING = object()


def same(old: object, new: object) -> bool:
    """Whether putting one in place of the other changes nothing."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple and isinstance(new, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, np.number) and isinstance(new, np.number):
        return old.tobytes() == new.tobytes()
    return type(old) in (int, float, str, bytes) and repr(old) == repr(new)


class Watched:
    """Counts the changes to its public attributes, so that recorded steps can notice them."""

    _version = 0
    _used_unseen = False  # whether a step may use its attributes without a call that says so

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name, MISSING)
        object.__setattr__(self, name, value)
        self._replaced(name, old, value)

    def __delattr__(self, name: str) -> None:
        old = vars(self).get(name, MISSING)
        object.__delattr__(self, name)
        self._replaced(name, old, MISSING)

    def _replaced(self, name: str, old: object, new: object) -> None:
        if not same(old, new):
            current.scope.assigned(self, name, old)
            if name[0] != "_" or name == "__class__":
                self._changed(name)
            Changes.note()

    def _changed(self, name: str) -> None:
        vars(self)["_version"] = self._version + 1
        Changes.note()
