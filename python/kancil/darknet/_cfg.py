"""The sections of a `.cfg` file."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

MOST_MIB, _MOST_SECTIONS, _LARGEST = 4, 4096, 1 << 24
_SPELLINGS = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
    "local_avg": "local_avgpool",
}
# Only Darknet's own training, or its display, reads these.
_IDLE = re.compile(
    r"learning_rate|stopbackward|onlyforward|dont_update|burnin_update|train_only_bn|clip|smooth"
    r"|grad_centr|assisted_excitation|stream|wait_stream|dropblock\w*|noloss|jitter|resize|random"
    r"|max|max_delta|truth_thresh|\w+_normalizer|iou_loss|iou_thresh_kind|nms_kind|beta_nms"
    r"|objectness_smooth|label_smooth_eps|focal_loss|counters_per_class|show_details|map|rescore"
    r"|bias_match|absolute|thresh|classfix|forced|(object|noobject|class|coord|mask)_scale"
)
# These change the result unless they have this value.
_NEUTRAL = {
    **dict.fromkeys(["binary", "xnor", "bin_output", "flipped", "antialiasing", "coordconv"], "0"),
    **dict.fromkeys(["sway", "rotate", "stretch", "stretch_sway", "dontload", "reverse"], "0"),
    **dict.fromkeys(["dontloadscales", "maxpool_depth", "spatial", "flatten", "background"], "0"),
    **dict.fromkeys(["alpha", "beta"], "1"),
    **dict.fromkeys(["weights_type", "weights_normalization"], "none"),
    "coords": "4",
}


class Refusal(ValueError):
    """It has its line."""


class Section:
    def __init__(self, kind: str, line: int) -> None:
        self.kind, self.line = _SPELLINGS.get(kind, kind), line
        self.options: dict[str, str] = {}
        self.lines: dict[str, int] = {}
        self._read: set[str] = set()

    def refuse(self, problem: str, key: str | None = None) -> Refusal:
        what = f"{key}={self.options[key]} " if key in self.options else f"{key} " if key else ""
        line = self.lines.get(key or "", self.line)
        return Refusal(f"line {line}: [{self.kind}] {what}{problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except (ValueError, IndexError) as error:
            raise self.refuse(str(error)) from None

    def text(self, key: str, default: str = "") -> str:
        self._read.add(key)
        return self.options.get(key, default)

    def numbers(self, key: str, low: float = -_LARGEST, whole: bool = True) -> list[Any]:
        try:
            values = [float(x) for x in self.text(key).split(",") if x]
        except ValueError:
            values = [math.nan]
        if not all(low <= x <= _LARGEST and not (whole and x % 1) for x in values):
            noun = "whole numbers" if whole else "numbers"
            raise self.refuse(f"must have {noun} from {low} to {_LARGEST}", key)
        return [int(x) if whole else x for x in values]

    def number(self, key: str, default: float | None, low: float = 0, whole: bool = False) -> Any:
        values = self.numbers(key, low, whole) if key in self.options else [default]
        if len(values) != 1 or values[0] is None:
            raise self.refuse("must be one number", key)
        return values[0]

    def count(self, key: str, default: int | None = 1, low: int = 1) -> int:
        return int(self.number(key, default, low, True))

    def flag(self, key: str) -> bool:
        return bool(self.count(key, 0, 0))

    def check_all_read(self) -> None:
        for key, value in self.options.items():
            if not (key in self._read or _IDLE.fullmatch(key) or _NEUTRAL.get(key) == value):
                raise self.refuse("is not supported, and may change the result", key)


def parse(text: str) -> list[Section]:
    """As in Darknet, spaces count nowhere, and the first of two equal keys holds."""
    sections: list[Section] = []
    for number, whole in enumerate(text.split("\n"), 1):
        if not (line := "".join(re.split("[#;]", whole)[0].split())):
            continue
        key, equals, value = line.partition("=")
        if line[0] == "[" and line[-1] == "]":
            sections.append(Section(line[1:-1], number))
        elif not (equals and sections and key.isidentifier()):
            raise ValueError(f"line {number}: {line[:40]!r} is neither a [section] nor its option")
        elif key not in sections[-1].options:
            sections[-1].options[key], sections[-1].lines[key] = value, number
    if not (2 <= len(sections) <= _MOST_SECTIONS and sections[0].kind == "net"):
        raise ValueError(f"must have a [net] section, and then 1 to {_MOST_SECTIONS - 1} layers")
    return sections


def as_text(sections: Sequence[Section]) -> str:
    return "\n".join(
        f"[{x.kind}]\n" + "".join(f"{key}={value}\n" for key, value in x.options.items())
        for x in sections
    )
