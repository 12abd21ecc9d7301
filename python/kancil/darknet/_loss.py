"""YOLO's loss, in ops of fixed shapes, so that a recorded step holds it.

A true box belongs to the cell of its centre, and there to the anchor most like it, and to any that
passes `iou_thresh`. Those learn its place by CIoU, and its class and objectness by cross-entropy.
All others learn an objectness of 0, unless they overlap a true box by `ignore_thresh`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from kancil import autograd
from kancil._engine.dispatch import download
from kancil._engine.ir import Shape, Spec, Value
from kancil._engine.mode import current
from kancil._ops.create import filled
from kancil.darknet._heads import Anchored, constant
from kancil.tensor import Tensor, zeros

_BOX_WEIGHT, _TINY = 2, 1e-9
_NOTHING = Spec((1,))  # a host step must have a result
Box = list[Tensor]  # the centre's x and y, the width and the height


def _spans(a: Box, b: Box, axis: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the length that both cover, and that which covers both."""
    sides = a[axis + 2], b[axis + 2]
    mean, apart = (sides[0] + sides[1]) / 2, (a[axis] - b[axis]).abs()
    shared = autograd.min(*sides, mean - apart)
    return autograd.relu(shared), 2 * mean - shared


def _iou(a: Box, b: Box) -> Tensor:
    shared = _spans(a, b, 0)[0] * _spans(a, b, 1)[0]
    return shared / (a[2] * a[3] + b[2] * b[3] - shared + _TINY)


def _ciou_loss(a: Box, b: Box) -> Tensor:
    missed, diagonal = 1 - _iou(a, b), _spans(a, b, 0)[1] ** 2 + _spans(a, b, 1)[1] ** 2 + _TINY
    angles = [autograd.atan(box[2] / (box[3] + _TINY)) for box in (a, b)]
    unlike = (2 / math.pi * (angles[0] - angles[1])) ** 2
    weight = (unlike / (missed + unlike + _TINY)).detach()
    return missed + ((a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2) / diagonal + weight * unlike


def _matched(head: Anchored, anchors: Tensor, sides: Tensor) -> Tensor:
    """(N, true boxes, the head's anchors): 1 for those that must find the box."""
    least = autograd.min(sides, anchors)
    shared, *areas = (autograd.mul(*x.unbind(-1)) for x in (least, sides, anchors))
    alike = shared / (areas[0] + areas[1] - shared)
    chosen = autograd.max(alike >= alike.max(2, keepdims=True), alike > head.matched_above)
    return autograd.gather(chosen * (shared > 0), 2, constant(head.mask, sides))


def check_boxes(truth: Tensor, classes: int) -> None:
    """On the host, in a replay too, since the loss would learn from any numbers."""
    current.scope.host(functools.partial(_check, classes), [truth._value], (_NOTHING,))


def _check(classes: int, xs: Sequence[Value]) -> list[Value]:
    """A box may overhang the image."""
    rows = download(xs[0])
    good = np.isin(rows[..., 0], np.arange(classes))
    good &= ((rows[..., 1:] >= [-1, -1, 0, 0]) & (rows[..., 1:] <= 2)).all(2)
    if not good.all():
        image, row = np.argwhere(~good)[0]
        raise ValueError(
            f"Darknet: a box needs a class from 0 to {classes - 1}, and its centre and sides as "
            f"fractions of the image, but box {row} of image {image} is {rows[image, row]}"
        )
    return [filled(_NOTHING, 0, xs[0].device)]


def yolo_loss(head: Anchored, x: Tensor, decoded: Tensor, truth: Tensor, size: Shape) -> Tensor:
    """The sum over boxes, and the mean over images."""
    (batch, _, rows, columns), count, raw = x.shape, truth.shape[1], head.cells(x)
    true, grid = truth.detach().unsqueeze(2), constant(np.array([columns, rows], "f4"), x)
    matched = _matched(head, constant(head.shares(x, size), x), true[..., 3:])
    corners = autograd.min(autograd.floor(true[..., 1:3] * grid).clip(min=0), grid - 1)
    cells = (corners[..., 1:] * columns + corners[..., :1]).as_type("int")
    places = autograd.expand(cells, (batch, count, *raw.shape[2:]))
    own, true_box = autograd.gather_elements(raw, places, 1), [*true[..., 1:].unbind(3)]
    centres, sides = head.boxes(own, corners, x, size)
    placing = _ciou_loss([*centres.unbind(3), *sides.clip(max=4).unbind(3)], true_box)
    # CIoU has next to no gradient for a box that is far too large or too small.
    misfit = ((sides + _TINY).log() - (true[..., 3:] + _TINY).log()).abs()
    placing = placing + autograd.relu(misfit - 1).sum(3)

    def logits(t: Tensor) -> Tensor:
        return (t + 1e-12).log() - (1 - t + 1e-7).log() if head.squashed else t

    wanted = autograd.equal(true[..., :1], constant(np.arange(head.classes, dtype="f4"), x))
    given = logits(own[..., 5:])
    naming = -wanted * given.log_softmax() if head.exclusive else _entropy(given, wanted)
    with autograd.no_grad():
        found = zeros(raw.shape[:3], x.device)
        found = (
            autograd.scatter_elements(found, places.select(3, 0), matched, 1, reduction="add") > 0
        )
        boxes = [*decoded.detach()[..., :4].unsqueeze(1).unbind(3)]
        clear = _iou(boxes, true_box).max(1).reshape(found.shape) <= head.ignored_above
    finding = _entropy(logits(raw.select(3, 4)), found) * autograd.max(found, clear)
    return (((_BOX_WEIGHT * placing + naming.sum(3)) * matched).sum() + finding.sum()) / batch


def _entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    return autograd.softplus(logits) - logits * wanted
