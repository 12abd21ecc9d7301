"""The layers that give probabilities and boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kancil import autograd
from kancil._engine.ir import Shape
from kancil.darknet._cfg import MOST_MIB, Section
from kancil.darknet._layers import Stage
from kancil.data._text import read_text
from kancil.tensor import Tensor, _indexing, zeros

_LARGEST_LOG = 80


def constant(values: Any, like: Tensor) -> Tensor:
    return _indexing.constant("Darknet", values, like)


class Tree:
    """YOLO9000's classes. A line has a name and its parent's line, and siblings are neighbours."""

    def __init__(self, s: Section, classes: int) -> None:
        try:
            lines = read_text(Path(s.text("tree")), MOST_MIB, "replace").split("\n")
            parents = np.array([int(line.split()[1]) for line in lines if line.strip()], np.int32)
        except (OSError, ValueError, IndexError, OverflowError):
            raise s.refuse("is no file with a name and a parent on each line", "tree") from None
        if len(parents) != classes or not (parents.min() >= -1 and all(parents < range(classes))):
            raise s.refuse(f"must have {classes} classes, each after its parent", "tree")
        self._parents, self._groups = parents, np.cumsum(np.diff(parents, prepend=-2) != 0) - 1

    def probabilities(self, logits: Tensor) -> Tensor:
        """Each class's own, times those of its ancestors."""
        x, sizes = logits.reshape(-1, logits.shape[-1]), np.bincount(self._groups)
        groups = constant(self._groups, x)
        places = autograd.expand(groups, x.shape)

        def sums(values: Tensor) -> Tensor:
            empty = zeros((len(x), len(sizes)), x.device)
            total = autograd.scatter_elements(empty, places, values, 1, reduction="add")
            return autograd.gather(total, 1, groups)

        x = x - sums(x) / constant(np.float32(sizes[self._groups]), x)
        x = x.clip(-_LARGEST_LOG, _LARGEST_LOG).exp()
        x = autograd.pad(x / sums(x), "constant", [0, 1, 0, 0], 1.0)
        above = np.r_[0, self._parents + 1]
        while above.any():
            x, above = x * autograd.gather(x, 1, constant(above, x)), above[above]
        return x[:, 1:].reshape(logits.shape)


class Softmax(Stage):
    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.groups, self.temperature = s.count("groups"), s.number("temperature", 1, 1e-6)
        self.shape = (math.prod(self.shape), 1, 1)
        self.tree = Tree(s, self.shape[0]) if "tree" in s.options else None

    def forward(self, *xs: Tensor) -> Tensor:
        x = xs[0].reshape(len(xs[0]), 1 if self.tree else self.groups, -1)
        x = x if self.temperature == 1 else x / self.temperature
        y = self.tree.probabilities(x) if self.tree else x.softmax()
        return y.reshape(len(x), -1, 1, 1)


class Head(Stage):
    """It passes its input on. `decoded` gives (N, boxes, 5 + classes), cell by cell."""

    classes: int

    def decoded(self, x: Tensor, size: Shape) -> Tensor:
        raise NotImplementedError


class Anchored(Head):
    """[yolo], whose anchors are in pixels, and YOLOv2's [region], whose anchors are in cells."""

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.classes, count = s.count("classes", 20), s.count("num")
        self.in_cells, sides = s.kind == "region", s.numbers("anchors", 1e-6, False)
        if len(sides) < 2 * count:
            raise s.refuse(f"must have 2 numbers for each of num={count}", "anchors")
        self.anchors = tuple(sides[: 2 * count])
        self.mask = tuple(s.numbers("mask", 0) or range(count))
        if max(self.mask) >= count:
            raise s.refuse(f"must be below num={count}", "mask")
        if self.shape[0] != (channels := len(self.mask) * (5 + self.classes)):
            raise s.refuse(f"needs filters={channels} before it, not {self.shape[0]}", "classes")
        self.stretch, self.squashed = s.number("scale_x_y", 1), s.flag("new_coords")
        self.exclusive = self.in_cells and s.flag("softmax")
        self.tree = Tree(s, self.classes) if "tree" in s.options else None
        self.ignored_above = s.number("ignore_thresh", 0.6 if self.in_cells else 0.5)
        self.matched_above = s.number("iou_thresh", 1)

    def cells(self, x: Tensor) -> Tensor:
        """As (N, cells, anchors, 5 + classes)."""
        return x.permute(0, 2, 3, 1).reshape(len(x), -1, len(self.mask), 5 + self.classes)

    def shares(self, x: Tensor, size: Shape) -> Any:
        """Every anchor's width and height, as fractions of the input."""
        return np.reshape(self.anchors, (-1, 2)) / (x.shape[2:] if self.in_cells else size)[::-1]

    def boxes(self, raw: Tensor, corners: Tensor, x: Tensor, size: Shape) -> list[Tensor]:
        """The centres and the sides. `corners` has the cells' columns and rows."""
        centres, sides = raw[..., :2], raw[..., 2:4]
        centres = centres if self.squashed else centres.sigmoid()
        sides = sides * sides * 4 if self.squashed else sides.clip(max=_LARGEST_LOG).exp()
        centres = centres * self.stretch + (corners - (self.stretch - 1) / 2)
        anchors = self.shares(x, size)[list(self.mask)]
        return [centres / constant(np.array(x.shape[:1:-1], "f4"), x), sides * constant(anchors, x)]

    def decoded(self, x: Tensor, size: Shape) -> Tensor:
        raw, corners = self.cells(x), np.indices(x.shape[2:], np.float32)[::-1]
        parts = self.boxes(raw, constant(corners.reshape(2, 1, -1).T, x), x, size)
        if self.tree or self.exclusive:
            classes = self.tree.probabilities(raw[..., 5:]) if self.tree else raw[..., 5:].softmax()
            parts += [raw[..., 4:5].sigmoid(), classes]
        else:
            parts.append(raw[..., 4:] if self.squashed else raw[..., 4:].sigmoid())
        return autograd.cat(parts, 3).reshape(len(x), -1, 5 + self.classes)


class Detection(Head):
    """YOLOv1's. Its input has all cells' classes, then their confidences, then their boxes."""

    def read(self, s: Section, shapes: Sequence[Shape]) -> None:
        self.classes, self.side, self.each = s.count("classes"), s.count("side", 7), s.count("num")
        self.exclusive, self.roots = s.flag("softmax"), s.flag("sqrt")
        if math.prod(self.shape) != (count := self.side**2 * (self.classes + 5 * self.each)):
            raise s.refuse(f"needs {count} inputs, not {math.prod(self.shape)}")

    def decoded(self, x: Tensor, size: Shape) -> Tensor:
        cells, each = self.side**2, self.each
        sizes = [cells * self.classes, cells * each, cells * each * 4]
        parts = zip(autograd.split(x.flatten(1), 1, sizes), (1, each, each), strict=True)
        classes, sure, boxes = (part.reshape(len(x), cells, n, -1) for part, n in parts)
        corners = np.indices((self.side,) * 2, np.float32)[::-1].reshape(2, 1, -1).T
        centres, sides = (boxes[..., :2] + constant(corners, x)) / self.side, boxes[..., 2:]
        classes = autograd.tile(classes.softmax() if self.exclusive else classes, [1, 1, each, 1])
        joined = autograd.cat([centres, sides * sides if self.roots else sides, sure, classes], 3)
        return joined.reshape(len(x), -1, 5 + self.classes)
