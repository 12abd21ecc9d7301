"""Images and labels on another grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil.data._window import filtered

Array = NDArray[Any]


def _in_turn(old: Sequence[int], new: Sequence[int]) -> list[int]:
    """The axes that change, those that shrink first."""
    return sorted((i for i, n in enumerate(old) if n != new[i]), key=lambda i: new[i] / old[i])


def resized(values: Array, size: Sequence[int]) -> Array:
    """Of (channels, spatial...), linearly."""
    for i in _in_turn(values.shape[1:], size):
        values = filtered(values, i + 1, 0, values.shape[i + 1], size[i])
    return values


def resized_labels(labels: Array, size: Sequence[int]) -> Array:
    """Each place gets the label with the largest linear share. A label costs only its own box."""
    if labels.shape == tuple(size):
        return labels
    present = [
        np.array(
            [np.bincount(plane.ravel(), minlength=256) > 0 for plane in np.moveaxis(labels, i, 0)]
        )
        for i in range(labels.ndim)
    ]
    result, best = np.zeros(size, labels.dtype), np.zeros(size, np.float16)
    for label in np.flatnonzero(present[0].any(0)):
        sources, targets = [], []
        for found, old, new in zip(present, labels.shape, size, strict=True):
            first, last = np.flatnonzero(found[:, label])[[0, -1]].tolist()
            reach = 0 if old == new else math.ceil(old / new) + 1
            targets.append(
                slice(
                    max((first - reach) * new // old, 0),
                    min(-(-(last + 1 + reach) * new // old), new),
                )
            )
            sources.append(slice(max(first - 3 * reach, 0), last + 1 + 3 * reach))
        share: Array = labels[*sources] == label
        for i in _in_turn(labels.shape, size):
            box, step = targets[i], labels.shape[i] / size[i]
            start, end = (n * step - sources[i].start for n in (box.start, box.stop))
            share = filtered(share, i, start, end, box.stop - box.start)
        share = share.astype(np.float16)
        result[*targets][share > best[*targets]] = label
        np.maximum(best[*targets], share, out=best[*targets])
    return result


def warped(image: Array, labels: Array, places: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """Both at `places`, which are (2, height, width), in the plane of those spatial axes.

    The places must lie within the arrays. Labels are taken from the nearest one.
    """
    image, labels = (
        np.moveaxis(x, [a + x.ndim - labels.ndim for a in axes], (0, 1)) for x in (image, labels)
    )
    low = np.floor(places).astype(np.intp)
    shares = (places - low).astype(np.float32).reshape(*places.shape, *[1] * (image.ndim - 2))
    image = np.ascontiguousarray(image)

    def line(rows: Array) -> Array:
        left = image[rows, low[1]]
        return left + (image[rows, low[1] + 1] - left) * shares[1]  # type: ignore[no-any-return]

    top = line(low[0])
    top += (line(low[0] + 1) - top) * shares[0]
    nearest = labels[*np.rint(places).astype(np.intp)]
    return np.moveaxis(top, (0, 1), [a + 1 for a in axes]), np.moveaxis(nearest, (0, 1), axes)
