"""Which kinds of Python object a guard can see into, and whose code is left unwatched."""

from __future__ import annotations

import enum
import functools
import gc
import inspect
import logging
import numbers
import operator
import re
import sys
import types
from collections import deque
from collections.abc import MappingView
from functools import partial
from typing import Any

import numpy as np

from kancil._graph.mentions import Mentions, family
from kancil.device import Device

# Their functions give the same results from the same arguments, or only print and log.
_PURE = frozenset(
    """abc annotationlib argparse array ast bisect builtins cmath codecs collections contextlib copy
    dataclasses decimal enum fnmatch fractions functools heapq itertools json kancil logging math
    numbers numpy operator pprint py_warnings re reprlib statistics string struct textwrap traceback
    types typing unicodedata warnings weakref""".split()  # noqa: SIM905
)
_IMPURE_NAMES = frozenset(
    """__import__ breakpoint eval exec fromfile genfromtxt globals input load loadtxt memmap open
    save savetxt savez savez_compressed""".split()  # noqa: SIM905
)
_HEAP_TYPE = 1 << 9
_LINK = "_lru_list_elem"
_TUPLE_FIELD = type(vars(Mentions)["globals"])  # of any named tuple


class Sealed:
    """What is computed with one never changes, whatever it caches."""


# Values that never change.
FIXED = (
    Sealed,
    *(numbers.Number, str, bytes, types.NoneType, range, slice, types.EllipsisType, re.Pattern),
    *(np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo, enum.Enum, logging.Logger, Device),
    *(types.GenericAlias, types.UnionType, types.WrapperDescriptorType, type(NotImplemented)),
    *(types.MethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.ClassMethodDescriptorType, operator.itemgetter, _TUPLE_FIELD),
)
MAPPINGS = dict, types.MappingProxyType
CONTAINERS = list, tuple, set, frozenset, deque, MappingView, *MAPPINGS
CACHE = type(functools.cache(len))
# Holders of other functions, and where they keep them.
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_GENERATORS = "Random", "RandomState", "Generator", "BitGenerator"


def cached(function: Any) -> list[object]:
    """What a `functools.lru_cache` holds, which only the collector is shown."""
    return [
        part
        for part in gc.get_referents(function)
        if part is not vars(function)
        # A bounded cache's index holds only links, whose keys and results come separately.
        and not (type(part) is dict and any(type(v).__name__ == _LINK for v in part.values()))
    ]


def is_function(value: object) -> bool:
    """NumPy and Cython have kinds of their own."""
    kind = type(value)
    compiled = kind.__module__.startswith(("numpy", "_cython")) and hasattr(value, "__name__")
    return (
        kind is types.FunctionType
        or kind is types.BuiltinFunctionType
        or (compiled and callable(value))
    )


def is_generator(value: object) -> bool:
    return any(
        kind.__name__ in _GENERATORS and kind.__module__.startswith(("random", "numpy.random"))
        for kind in type(value).__mro__
    )


def is_draw(value: object) -> bool:
    """Whether it is a method such as `np.random.beta`, whose use shows in its generator's state."""
    return (
        isinstance(value, types.MethodType)
        and is_generator(value.__self__)
        and is_library_class(type(value.__self__))
        and not value.__name__.endswith(("state", "seed"))
    )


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
