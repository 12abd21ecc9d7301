"""What Python code names, read from its bytecode, and whose code it is."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Set
from typing import NamedTuple

# Their functions give the same results from the same arguments, or only print and log.
_PURE = frozenset(
    """abc argparse array ast bisect builtins cmath codecs collections contextlib copy dataclasses
    decimal enum fnmatch fractions functools heapq itertools json kancil logging math numbers numpy
    operator pprint re statistics string struct textwrap traceback types typing unicodedata warnings
    weakref""".split()  # noqa: SIM905
)
_IMPURE_NAMES = frozenset(
    """__import__ breakpoint eval exec fromfile genfromtxt globals input load loadtxt memmap open
    save savetxt savez savez_compressed""".split()  # noqa: SIM905
)
# Code that has one of these may use attributes that it does not name.
_REFLECTION = frozenset(
    """__dict__ __getattribute__ asdict astuple attrgetter delattr dir getattr hasattr methodcaller
    setattr vars""".split()  # noqa: SIM905
)
_GLOBAL = ("_GLOBAL", "_NAME")
_HEAP_TYPE = 1 << 9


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


def is_library(module: object) -> bool:
    """Whether the module of that name is Kancil, NumPy or Python's own, whose insides are left
    unwatched. `kancil.data` is not among them, since its batches have state.
    """
    package = str(module).partition(".")[0]
    if package == "kancil":
        return not str(module).startswith("kancil.data")
    return package == "numpy" or package in sys.stdlib_module_names


def is_library_class(kind: type) -> bool:
    # A class made by `exec` without a module's name claims to be a builtin.
    made_by_exec = kind.__module__ == "builtins" and kind.__flags__ & _HEAP_TYPE
    return is_library(kind.__module__) and not made_by_exec


def is_pure(module: object, name: str) -> bool:
    """For a library's function or class."""
    package = str(module).lstrip("_").partition(".")[0]
    if package in ("builtins", "numpy") and name in _IMPURE_NAMES:
        return False
    return package in _PURE and not str(module).startswith("numpy.random")


def hides_state(kind: type) -> bool:
    """Whether the class is written in C, so that `vars` does not show all of an instance."""
    if kind is object or kind is types.SimpleNamespace:
        return False
    made_in_c = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return made_in_c or not kind.__flags__ & _HEAP_TYPE


@functools.lru_cache(maxsize=1024)
def own_names(kind: type) -> frozenset[str]:
    """The attributes that one of Kancil's classes declares, or that its methods name."""
    names = set(vars(kind)) | set(inspect.get_annotations(kind))
    for member in vars(kind).values():
        function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
        if isinstance(function, types.FunctionType):
            names.update(name for code in family(function.__code__) for name in code.co_names)
    return frozenset(names)
