"""Parameter groups: settings for the parameters whose names match a glob."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from kancil import _checks

Groups = Mapping[str, Mapping[str, float]]
_KEYS = ("lr_scale", "weight_decay")


def checked(op: str, groups: object) -> dict[str, dict[str, float]]:
    """A copy of the `groups` argument."""
    if not isinstance(groups, Mapping) or not all(
        isinstance(glob, str) and isinstance(group, Mapping) for glob, group in groups.items()
    ):
        raise TypeError(
            f"{op}: groups must be a dict such as {{'*.b': {{'weight_decay': 0}}}}, not {groups!r}"
        )
    return {
        glob: {
            _checks.choice(op, f"a key of groups[{glob!r}]", key, _KEYS): _checks.real(
                op, f"{key} of groups[{glob!r}]", value, 0
            )
            for key, value in group.items()
        }
        for glob, group in groups.items()
    }


def settings_for(groups: Groups, name: str) -> tuple[float, float | None]:
    """The lr_scale and the weight_decay, if any. Each comes from the last match that has it."""
    merged: dict[str, float] = {}
    for glob, group in groups.items():
        if fnmatchcase(name, glob):
            merged |= group
    return merged.get("lr_scale", 1), merged.get("weight_decay")


def warn_of_unmatched(op: str, groups: Groups, names: Sequence[str]) -> None:
    if idle := [glob for glob in groups if not any(fnmatchcase(name, glob) for name in names)]:
        warnings.warn(
            f"{op}: the groups {idle} match none of the parameters being updated, "
            f"whose names are like {list(names[:4])}",
            RuntimeWarning,
            stacklevel=4,
        )
