"""Objects whose attributes a recorded step may have baked in."""

from __future__ import annotations

from typing import Any

from kancil._ir import Changes
from kancil._mode import current

_MISSING = object()


class Watched:
    """Counts the changes to its public attributes, so that recorded steps can notice them."""

    _version = 0
    _used_unseen = False  # whether a step may use its attributes without a call that says so

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name, _MISSING)
        object.__setattr__(self, name, value)
        plain = isinstance(value, int | float | str) and type(old) is type(value)
        if not (name[0] == "_" or old is value or (plain and old == value)):
            self._changed(name)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        self._changed(name)

    def _changed(self, name: str) -> None:
        # What a body assigns while it is recorded, such as a counter, is part of that recording.
        if not current.scope.records:
            self._version += 1
            Changes.note()
