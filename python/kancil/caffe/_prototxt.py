"""A `.prototxt` file of either format, as plain values."""

from __future__ import annotations

import re
from collections.abc import Container
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from kancil._engine.ir import Shape
from kancil._extras import require
from kancil.caffe._schema import OLD_TYPES, PARAMETERS, net_class
from kancil.data._text import read_text

_MOST_MIB, _MOST_LAYERS = 8, 10_000
_DEPLOY = "is not supported. Of a net that reads data or has a loss, give the deploy file"


class Spec(NamedTuple):
    name: str
    type: str
    line: int
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    shared: tuple[str, ...]  # its blobs' names, or ""
    rates: tuple[float, ...]
    settings: Any  # its `NAME_param`, with None for what is neither given nor has a default

    def blob_name(self, i: int) -> str:
        return self.shared[i] if self.shared[i:] else ""

    def refuse(self, problem: object) -> ValueError:
        return ValueError(f"line {self.line}: layer {self.name!r} ({self.type}): {problem}")


def _plain(message: Any) -> SimpleNamespace:
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if hasattr(value, "extend"):
            value = tuple(_plain(x) if field.message_type else x for x in value)
        elif field.message_type:
            value = _plain(value)
        elif not (field.has_default_value or message.HasField(field.name)):
            value = None
        elif field.enum_type:
            value = field.enum_type.values_by_number[value].name
        values[field.name] = value
    return SimpleNamespace(**values)


def _applies(rule: Any, state: Any) -> bool:
    """In the test phase."""
    low = rule.min_level if rule.HasField("min_level") else state.level
    high = rule.max_level if rule.HasField("max_level") else state.level
    stages = set(state.stage)
    staged = stages.issuperset(rule.stage) and stages.isdisjoint(rule.not_stage)
    return not rule.phase and low <= state.level <= high and staged


def _settings(layer: Any, kind: str) -> Any:
    name = kind.lower().replace("normalize", "norm")
    name = "convolution" if "convolution" in name else name
    key = next((key for key in PARAMETERS if key.replace("_", "") == name), None)
    return key and _plain(getattr(layer, f"{key}_param"))


def _parsed(text: str, known: Container[str]) -> tuple[Any, list[int]]:
    """Also the line of each layer."""
    text_format, net = require("google.protobuf.text_format", "onnx"), net_class()()
    lines = [line.partition("#")[0] for line in text.split("\n")]
    starts = [
        i for i, x in enumerate(lines, 1) for _ in re.findall(r"\blayers?\b(?![\"'\w/.-])", x)
    ]
    try:
        return text_format.Parse(text, net), starts
    except text_format.ParseError as error:
        line = error.GetLine() or 1
        first = max((i for i in starts if i <= line), default=line)
        kind = re.search(r"\btype\s*:\s*[\"']?(\w+)", " ".join(lines[first - 1 : line]))
        if kind and OLD_TYPES.get(kind[1], kind[1]) not in known:
            raise ValueError(f"line {first}: the layer type {kind[1]} {_DEPLOY}") from None
        problem = str(error).partition(" : ")[2] or error
        raise ValueError(f"line {line}: {problem}"[:400]) from None


def read_prototxt(path: Path, known: Container[str]) -> tuple[dict[str, Shape], list[Spec]]:
    """The inputs' shapes, and the layers of the test phase."""
    net, starts = _parsed(read_text(path, _MOST_MIB, "replace"), known)
    if (net.layer and net.layers) or not 0 < len(layers := net.layer or net.layers) <= _MOST_LAYERS:
        raise ValueError(f"must have 1 to {_MOST_LAYERS:,} layers, all `layer` or all `layers`")
    names, shapes = list(net.input), [tuple(x.dim) for x in net.input_shape]
    shapes += [tuple(net.input_dim[i : i + 4]) for i in range(0, len(net.input_dim), 4)]
    specs = []
    for layer, line in zip(layers, starts + [0] * len(layers), strict=False):
        rules = [_applies(rule, net.state) for rule in layer.include or layer.exclude]
        if any(rules) != bool(layer.include):
            continue
        if net.layers:
            kind = ("NONE", *OLD_TYPES.values())[layer.type]
            shared, rates = tuple(layer.param), tuple(layer.blobs_lr)
        else:
            kind, shared = layer.type, tuple(x.name for x in layer.param)
            rates = tuple(x.lr_mult for x in layer.param)
        ends = tuple(layer.bottom), tuple(layer.top)
        spec = Spec(layer.name, kind, line, *ends, shared, rates, _settings(layer, kind))
        if kind == "Input":
            given = [x.dim for x in spec.settings.shape]
            names += spec.tops
            shapes += given * len(spec.tops) if len(given) == 1 else given
        elif kind not in known or layer.blobs:
            raise spec.refuse("has blobs in the text" if layer.blobs else _DEPLOY)
        elif kind in ("BatchNorm", "Dropout") and getattr(layer, "phase", False):
            raise spec.refuse("phase: TRAIN is not supported, and changes the result")
        else:
            specs.append(spec)
    if not (names and len(set(names)) == len(names) == len(shapes)):
        raise ValueError(f"needs inputs with a shape each, but has {names} and {shapes}")
    if min(min(shape, default=0) for shape in shapes) < 1:
        raise ValueError(f"its inputs' extents must be at least 1, not {shapes}")
    return dict(zip(names, shapes, strict=True)), specs
