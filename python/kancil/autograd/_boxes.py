"""Boxes, as rows of left, top, right and bottom. They are worked on by the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._engine import checks
from kancil.autograd._index import _on_host
from kancil.tensor import Tensor, from_numpy

Array = NDArray[Any]


def corners_of(boxes: Array) -> Array:
    """Of rows that start with a centre and sides."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def overlaps(a: Array, b: Array, crowds: Any = False) -> Array:
    """The IoU of each of `a` with each of `b`. With a crowd, it is the share of `a` inside."""
    a, b = a.astype(float)[:, None], b.astype(float)
    sides = np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])
    shared, own, other = (
        x.clip(0).prod(-1) for x in (sides, a[..., 2:] - a[..., :2], b[:, 2:] - b[:, :2])
    )
    return np.asarray(shared / np.maximum(np.where(crowds, own, own + other - shared), 1e-300))


def suppressed(
    boxes: Array, scores: Array, iou: float, classes: Array | None = None, most: int | None = None
) -> Array:
    """The indices that remain."""
    left, kept = np.argsort(-scores, kind="stable"), list[int]()
    while len(left) and len(kept) != most:
        kept.append(best := left[0])
        apart = overlaps(boxes[best, None], boxes[left := left[1:]])[0] <= iou
        left = left[apart if classes is None else apart | (classes[left] != classes[best])]
    return np.array(kept, np.int32)


def nms(boxes: Tensor, scores: Tensor, iou: float = 0.45, classes: Tensor | None = None) -> Tensor:
    """The int32 indices, best first, of the boxes that no better kept one overlaps by over `iou`.

    `boxes` is (N, 4): left, top, right and bottom. With `classes`, only those of one class compete.
    """
    corners, values, *kinds = (
        _on_host("nms", x) for x in (boxes, scores, classes) if x is not None
    )
    if corners.shape[1:] != (4,) or any(x.shape != corners.shape[:1] for x in (values, *kinds)):
        shapes = [x.shape for x in (corners, values, *kinds)]
        raise ValueError(f"nms: needs boxes (N, 4), with N scores and classes, not {shapes}")
    if np.isnan(values).any() or not np.isfinite(corners).all():
        raise ValueError("nms: the boxes must be finite, and no score NaN")
    kept = suppressed(
        corners, values, checks.real("nms", "iou", iou, 0, 1), next(iter(kinds), None)
    )
    return from_numpy(kept, boxes.device)
