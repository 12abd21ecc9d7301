"""What Python code names, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Set
from typing import NamedTuple

# Code that has one of these may use attributes that it does not name.
_REFLECTION = frozenset(
    """__dict__ __getattribute__ asdict astuple attrgetter delattr dir getattr hasattr methodcaller
    setattr vars""".split()  # noqa: SIM905
)
_GLOBAL = ("_GLOBAL", "_NAME")


class Mentions(NamedTuple):
    attributes: Set[str]
    globals: Set[str]
    modules: Set[str]
    logs: Set[str]  # globals and free variables that it only appends to
    reflects: bool


def _nested(code: types.CodeType) -> list[types.CodeType]:
    return [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]


def family(code: types.CodeType) -> list[types.CodeType]:
    """The code, and all that is defined inside it."""
    return [code, *(member for inner in _nested(code) for member in family(inner))]


@functools.lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    attributes, variables, modules, appended, used = (set[str]() for _ in range(5))
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for this, following in itertools.pairwise(instructions):
        if this.opname == "IMPORT_NAME":
            modules |= {this.argval, this.argval.partition(".")[0]}
        elif this.opname.endswith((*_GLOBAL, "_DEREF")):
            appends = following.opcode in dis.hasname and following.argval == "append"
            (appended if appends else used).add(this.argval)
            if this.opname.endswith(_GLOBAL):
                variables.add(this.argval)
        elif this.opcode in dis.hasname:
            attributes.add(this.argval)
    used.update(name for inner in _nested(code) for name in inner.co_freevars)
    if any(i.opname == "MATCH_CLASS" for i in instructions):
        attributes.add("__dict__")
    reflects = not _REFLECTION.isdisjoint(attributes | variables)
    if reflects:
        attributes.update(text for text in code.co_consts if isinstance(text, str))
    return Mentions(attributes, variables, modules, appended - used, reflects)
