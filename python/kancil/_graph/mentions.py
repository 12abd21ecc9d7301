"""What Python code names, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import types
from collections.abc import Iterator, Set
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
    optional: Set[str]  # attributes that it looks for, and that may be absent
    logs: Set[str]  # globals and free variables that it only appends to
    reflects: bool


def _nested(code: types.CodeType) -> list[types.CodeType]:
    return [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]


def family(code: types.CodeType) -> list[types.CodeType]:
    """The code, and all that is defined inside it."""
    return [code, *(member for inner in _nested(code) for member in family(inner))]


def _literal_name(arguments: Iterator[dis.Instruction]) -> str | None:
    """The name in `hasattr(a.b, "name")` or `getattr(a.b, "name", 0)`, given what follows the
    function. None for anything less simple.
    """
    steps = list(itertools.takewhile(lambda i: i.opname not in ("PRECALL", "CALL"), arguments))
    shape = " ".join(step.opname.removeprefix("LOAD_") for step in steps)
    if not re.fullmatch(r"(FAST\w*|DEREF|GLOBAL)( ATTR)* CONST( CONST)?", shape):
        return None
    return str(next(step.argval for step in steps if step.opname == "LOAD_CONST"))


@functools.lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    attributes, variables, modules, optional, appended, used = (set[str]() for _ in range(6))
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for at, (this, following) in enumerate(itertools.pairwise(instructions), 1):
        looks = this.opname == "LOAD_GLOBAL" and this.argval in ("getattr", "hasattr")
        if looks and (name := _literal_name(itertools.islice(instructions, at, None))):
            optional.add(name)
        elif this.opname == "IMPORT_NAME":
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
    reflects = not _REFLECTION.isdisjoint(attributes | variables | optional)
    if reflects:
        optional.update(text for text in code.co_consts if isinstance(text, str))
    return Mentions(attributes | optional, variables, modules, optional, appended - used, reflects)
