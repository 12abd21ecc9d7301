"""Parameter groups: settings for the parameters whose names match a glob."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from kancil._engine import checks
from kancil._engine.mode import current
from kancil._engine.tree import Tree, all_names, home
from kancil.opt._ledger import Entry
from kancil.opt._params import Selection

Groups = Mapping[str, Mapping[str, float]]
KEYS = ("lr_scale", "weight_decay")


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
            checks.choice(op, f"a key of groups[{glob!r}]", key, KEYS): checks.real(
                op, f"{key} of groups[{glob!r}]", value, 0
            )
            for key, value in group.items()
        }
        for glob, group in groups.items()
    }


class Matcher:
    """Which globs match which parameters.

    A glob is matched with parameters' names. One that matches none of those is matched with their
    paths from every layer above them, so it holds whichever model is later built around them.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._aliases: set[str] = set()
        self._unmade: set[str] = set()  # the prefixes of layers that have no parameters yet
        self._by_name: dict[str, bool] = {}
        self._verified: set[str] = set()

    def survey(self, entry: Entry, again: bool = False) -> None:
        """Learns the names of a parameter, and of the others in its model, frozen or idle."""
        if entry.name in self._names and self._aliases.issuperset(entry.aliases) and not again:
            return
        self._names.add(entry.name)
        self._aliases.update(entry.aliases)
        self._by_name = {glob: True for glob, matches in self._by_name.items() if matches}
        if (layer := home(entry.parameter)) is None:
            return
        running: Tree | None = current.names and current.names.root
        root = (
            running if running is not None and layer._is_within(running) else layer._naming_root()
        )
        for _, below, members in root._walk_layers():
            if below._awaits_input():  # type: ignore[attr-defined]
                self._unmade.update(below._prefixes())
            for t in members.values():
                if not isinstance(t, Tree) and t._is_parameter:
                    self._names.add(t.name)
                    self._aliases.update(all_names(t))

    def matches(self, glob: str, entry: Entry) -> bool:
        if glob not in self._by_name:
            self._by_name[glob] = any(fnmatchcase(name, glob) for name in self._names)
        return any(
            fnmatchcase(x, glob) for x in ([entry.name] if self._by_name[glob] else entry.aliases)
        )

    def _is_idle(self, glob: str) -> bool:
        leaf = glob.rpartition(".")[2]
        leaves = [x for x in ("W", "b", "scale", "bias") if fnmatchcase(x, leaf)]
        later = [prefix + x for prefix in self._unmade for x in leaves]
        return not any(fnmatchcase(x, glob) for x in (*self._names, *self._aliases, *later))

    def verify(
        self, op: str, globs: Iterable[str], entries: list[Entry], params: Selection | None
    ) -> None:
        if not entries or not (new := [glob for glob in globs if glob not in self._verified]):
            return
        if any(map(self._is_idle, new)):
            for entry in {id(entry.root): entry for entry in entries}.values():
                self.survey(entry, again=True)
            if params is not None:
                self._aliases.update(params.keys.values())
                self._aliases.update(x for p in params.tensors() for x in (p.name, *all_names(p)))
        if idle := list(filter(self._is_idle, new)):
            raise ValueError(
                f"{op}: the groups {idle} match no parameter. Theirs are names like "
                f"{[entry.name for entry in entries[:4]]}, and a glob must match a whole one"
            )
        self._verified.update(new)
