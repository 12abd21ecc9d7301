"""Average precision, as COCO defines it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._cli import loop
from kancil._cli.detect.examples import Example
from kancil._engine.ir import Shape
from kancil._ranks import World
from kancil.autograd._boxes import overlaps
from kancil.inference._detect import Detections, found_in, picture

_LEVELS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_LEAST_SCORE, _IOU, _MOST_FOUND, _BATCH = 0.005, 0.45, 100, 4
Array = NDArray[Any]


def _outcomes(found: Detections, example: Example) -> Array:
    """For each box and level: 1 if it finds a true one, -1 if it lies in a crowd, and else 0."""
    true = example.boxes * (example.size * 2)
    alike = overlaps(found.boxes, true, example.crowds) * (found.classes[:, None] == example.labels)
    free = np.tile(~example.crowds, (len(_LEVELS), 1))
    outcomes = np.zeros((len(alike), len(_LEVELS)))
    for i in np.flatnonzero((alike >= _LEVELS[0]).any(1)):
        offered = alike[i] * free
        best = len(true) - 1 - offered[:, ::-1].argmax(1)
        hits = offered.max(1) >= _LEVELS
        free[hits, best[hits]] = False
        outcomes[i] = np.where(hits, 1, -1 * ((alike[i] * example.crowds).max() >= _LEVELS))
    return outcomes


def precisions(found: Sequence[Detections], examples: Sequence[Example], classes: int) -> Array:
    """For each class: its true boxes, and its AP at 0.5 and over 0.5 to 0.95, or 0 without any."""
    outcomes = np.concatenate([*map(_outcomes, found, examples)])
    scores, labels = (np.concatenate([x[i] for x in found]) for i in (1, 2))
    order, table = np.argsort(-scores, kind="stable"), np.zeros((classes, 3), np.float32)
    true = np.concatenate([x.labels[~x.crowds] for x in examples])
    for label, count in zip(*np.unique(true, return_counts=True), strict=True):
        each = []
        for level in outcomes[order[labels[order] == label]].T:
            hits = np.cumsum(level[level >= 0])
            best = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
            each.append(np.r_[best, 0][np.searchsorted(hits / count, _RECALLS)].mean())
        table[label] = count, each[0], np.mean(each)
    return table


def scored(
    net: Any, shape: Shape, letterbox: bool, examples: Sequence[Example], classes: int, job: World
) -> Array:
    """`precisions` of a network. Each rank does its share."""
    rows = np.zeros((len(examples), _MOST_FOUND, 6), np.float32)
    starts = range(job.rank * _BATCH, len(examples), job.size * _BATCH)
    with loop.progress(starts, "Evaluating", job) as bar:
        for start in bar:
            images = [picture(x.path) for x in examples[start : start + _BATCH]]
            found = found_in(net, images, shape, letterbox, _LEAST_SCORE, _IOU, _MOST_FOUND)
            for padded, own in zip(rows[start:], found, strict=False):
                padded[: len(own.scores)] = np.column_stack(own)
    kept = (own[own[:, 4] > 0] for own in job.sum(rows, "the held-out boxes"))
    return precisions([Detections(x[:, :4], x[:, 4], x[:, 5]) for x in kept], examples, classes)


def means(table: Array) -> list[float]:
    """mAP at 0.5, and over 0.5 to 0.95, of the classes that have true boxes."""
    return [float(x) for x in table[:, 1:].sum(0) / max((table[:, 0] > 0).sum(), 1)]


def per_class(classes: Sequence[str], table: Array) -> list[dict[str, Any]]:
    return [
        {"class": name, "boxes": int(count)}
        | {
            k: round(x, 6) if count else None
            for k, x in zip(("ap_50", "ap_50_95"), aps, strict=True)
        }
        for name, (count, *aps) in zip(classes, table.tolist(), strict=True)
    ]


def lines(classes: Sequence[str], table: Array) -> Iterator[str]:
    yield from ("", "   Boxes  AP 0.5  0.5:0.95  Class")
    for name, (count, loose, strict) in zip(classes, table, strict=True):
        if count:
            yield f"{int(count):8,}  {loose:.4f}  {strict:8.4f}  {name}"
    yield from ("", "mAP: {:.4f} at 0.5, {:.4f} at 0.5:0.95".format(*means(table)))
