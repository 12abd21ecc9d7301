"""Takes the tensors out of a call's arguments or result, and puts others in their places."""

from __future__ import annotations

import enum
import numbers
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kancil._engine.watched import Watched
from kancil.device import Device
from kancil.tensor import Tensor

_PLAIN = (
    numbers.Number,
    str,
    bytes,
    types.NoneType,
    np.bool_,
    enum.Enum,
    range,
    types.FunctionType,
    type,
    Device,
    Watched,
)


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with `function` applied to all else."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(item, function) for item in tree])
    if isinstance(tree, tuple) and hasattr(kind, "_make"):
        return kind._make([map_leaves(item, function) for item in tree])
    if kind is dict or kind is OrderedDict:
        return kind([(key, map_leaves(item, function)) for key, item in tree.items()])
    return function(tree)


def is_number(leaf: object) -> bool:
    return type(leaf) in (int, float) or isinstance(leaf, np.integer | np.floating)


def signature(tree: Any) -> object:
    """Equal for two trees that differ only in the values of leaves that are numbers."""
    if isinstance(tree, dict):
        return type(tree), [(type(k), k) for k in tree], signature(list(tree.values()))
    if isinstance(tree, tuple | list):
        return type(tree), list(map(signature, tree))
    return type(tree), None if is_number(tree) else tree


def is_plain_data(tree: Any) -> bool:
    _, tensors, plain = take_tensors(tree)
    return plain and not tensors


@dataclass(frozen=True)
class Hole:
    index: int


def take_tensors(
    tree: Any, other: Callable[[Any], None] = lambda leaf: None
) -> tuple[Any, list[Tensor], bool]:
    """The tree with a hole for each distinct tensor, those tensors, and whether all else in it
    is a plain value that cannot change unnoticed. `other` is shown each of those.
    """
    holes: dict[int, Hole] = {}
    tensors: list[Tensor] = []
    plain = True

    def take(leaf: Any) -> Any:
        nonlocal plain
        if not isinstance(leaf, Tensor):
            plain &= isinstance(leaf, _PLAIN)
            other(leaf)
            return leaf
        if id(leaf) not in holes:
            holes[id(leaf)] = Hole(len(tensors))
            tensors.append(leaf)
        return holes[id(leaf)]

    return map_leaves(tree, take), tensors, plain


def put_tensors(tree: Any, tensors: list[Tensor]) -> Any:
    return map_leaves(tree, lambda leaf: tensors[leaf.index] if type(leaf) is Hole else leaf)
