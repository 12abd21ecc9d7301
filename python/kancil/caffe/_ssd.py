"""The two layers that SSD adds, which work on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kancil._engine.dispatch import check_size
from kancil._engine.ir import Spec
from kancil.autograd._boxes import suppressed
from kancil.tensor import Tensor, from_numpy
from kancil.tensor._indexing import constant


def prior_box(p: Any, x: Tensor, image: Tensor) -> Tensor:
    """(1, 2, 4 * boxes): their corners as fractions of the image, and their variances."""
    ratios = [1.0]
    if min((*p.min_size, *p.aspect_ratio, *p.max_size), default=0) <= 0 or not p.min_size:
        raise ValueError("needs a min_size, and sizes and ratios above 0")
    if len(p.max_size) not in (0, len(p.min_size)) or len(p.variance) not in (0, 1, 4):
        raise ValueError("needs a max_size for each min_size or none, and 0, 1 or 4 variances")
    for ratio in p.aspect_ratio:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if p.flip else [ratio]
    rows, columns = x.shape[2:]
    check_size("PriorBox", Spec((rows, columns, len(p.min_size), len(ratios) + 1, 64)))
    sides = []
    for i, least in enumerate(p.min_size):
        sides += [(least, least), *((math.sqrt(least * n),) * 2 for n in p.max_size[i : i + 1])]
        sides += [(least * math.sqrt(r), least / math.sqrt(r)) for r in ratios[1:]]
    width, height = p.img_w or p.img_size or image.shape[3], p.img_h or p.img_size or image.shape[2]
    steps = p.step_w or p.step or width / columns, p.step_h or p.step or height / rows
    centres = (np.indices((rows, columns))[::-1].reshape(2, 1, -1).T + p.offset) * steps
    halves = np.array(sides) / 2
    corners = np.concatenate([centres - halves, centres + halves], 2) / ((width, height) * 2)
    corners = corners.clip(0, 1) if p.clip else corners
    variances = np.broadcast_to(p.variance or 0.1, corners.shape)
    return constant("PriorBox", np.stack([corners, variances]).reshape(1, 2, -1), x)


def check_detection(p: Any, offsets: Tensor, scores: Tensor, priors: Tensor) -> None:
    if not p.share_location or p.nms_param.eta != 1:
        raise ValueError("share_location: false, and an eta other than 1, are not supported")
    count = priors.size() // 8 * len(offsets)
    if (offsets.size(), scores.size()) != (4 * count, p.num_classes * count) or priors.size() % 8:
        raise ValueError(
            f"{offsets.shape} and {scores.shape} are not the offsets and the {p.num_classes} "
            f"scores of the priors {priors.shape}"
        )


def detections(p: Any, offsets: Tensor, scores: Tensor, priors: Tensor) -> Tensor:
    """(1, 1, found, 7): the image, the class, the score and the corners."""
    corners, variances = priors.numpy().reshape(2, -1, 4)
    sides, rows = corners[:, 2:] - corners[:, :2], [np.zeros((0, 7))]
    moves = offsets.numpy().reshape(len(offsets), -1, 4)
    moves = moves if p.variance_encoded_in_target else moves * variances
    if p.code_type == "CENTER_SIZE":
        centres = corners[:, :2] + sides * (moves[..., :2] + 0.5)
        halves = sides * np.exp(moves[..., 2:]) / 2
        boxes = np.concatenate([centres - halves, centres + halves], 2)
    else:
        boxes = corners + moves * (np.tile(sides, 2) if p.code_type == "CORNER_SIZE" else 1)
    least = -np.inf if p.confidence_threshold is None else p.confidence_threshold
    for image, table in enumerate(scores.numpy().reshape(len(offsets), -1, p.num_classes)):
        found = rows[:1]
        for label in sorted(set(range(p.num_classes)) - {p.background_label_id}):
            own = np.flatnonzero(table[:, label] > least)
            own = own[np.argsort(-table[own, label], kind="stable")][: _most(p.nms_param.top_k)]
            own = own[suppressed(boxes[image, own], table[own, label], p.nms_param.nms_threshold)]
            found.append(
                np.c_[np.tile([image, label], (len(own), 1)), table[own, label], boxes[image, own]]
            )
        joined = np.concatenate(found)
        rows.append(
            joined[np.sort(np.argsort(-joined[:, 2], kind="stable")[: _most(p.keep_top_k)])]
        )
    return from_numpy(np.concatenate(rows)[None, None], offsets.device)


def _most(count: int) -> int | None:
    return None if count < 0 else count
