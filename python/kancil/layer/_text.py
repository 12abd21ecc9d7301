"""A tree of layers as text."""

from __future__ import annotations

import inspect
import textwrap
from typing import TYPE_CHECKING

from kancil._engine.tree import Tree, flatten
from kancil.tensor import Tensor

if TYPE_CHECKING:
    from kancil.layer._base import Layer


def shapes_of(result: object) -> str:
    return ", ".join(str(t.shape) for _, t in flatten("", result, "") if isinstance(t, Tensor))


def _brief(value: object) -> object:
    """One number for a setting that is the same along every axis."""
    if not isinstance(value, list | tuple) or not value:
        return value
    items = tuple(map(_brief, value))
    return items[0] if len(set(map(repr, items))) == 1 else items


def _settings(layer: Layer) -> str:
    """The arguments of its constructors that it keeps under their names, unless at the default."""
    shown = {}
    for cls in type(layer).__mro__[:-1]:
        for name, parameter in inspect.signature(cls.__init__).parameters.items():  # type: ignore[misc]
            value = _brief(vars(layer).get(name))
            parts = [repr(value)] * isinstance(value, int | float | str | tuple)
            if parts and "Tensor(" not in parts[0] and parts[0] != repr(parameter.default):
                shown[name] = f"{name}={parts[0]}"
    return ", ".join(shown.values())


def tree(layer: Layer) -> str:
    members = {k: m for k, m in layer._adopt().items() if isinstance(m, Tree)}
    lines = []
    for key in dict.fromkeys([*vars(layer), *members]):
        if key in members:
            lines.append(f"{key}: {members[key]!r}")
        elif key.isdecimal():  # a function in a Sequential
            lines.append(f"{key}: {getattr(vars(layer)[key], '__name__', vars(layer)[key])}")
    head = f"{type(layer).__name__.lstrip('_')}({_settings(layer)}"
    return f"{head}\n{textwrap.indent(chr(10).join(lines), '  ')}\n)" if lines else f"{head})"


def _parameters(layer: Layer) -> list[Tensor]:
    return [*{t._slot: t for t in layer._held_tensors().values() if t._is_parameter}.values()]


def table(net: Layer) -> str:
    rows = [("Layer", "Type", "Output", "Parameters")]
    for name, layer in net.named_layers():
        count = sum(t.size() for t in _parameters(layer))
        kind = type(layer).__name__.lstrip("_")
        rows.append(
            (name, kind, layer._first_result, "?" if layer._awaits_input() else f"{count:,}")
        )
    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]) for row in rows]
    total = sum(t.size() for t in _parameters(net))
    trained = sum(t.size() for t in _parameters(net) if t.stores_grad)
    lines += ["", f"Parameters: {total:,}, of which {trained:,} are trained."]
    if any(row[-1] == "?" for row in rows):
        lines.append("Layers marked ? make theirs at the first call, or in compile().")
    return "\n".join(lines)
