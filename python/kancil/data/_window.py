"""The part of an image that a network sees."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._engine import checks

Shape = tuple[int, ...]
MOST_SIDE = 8192


class Window(NamedTuple):
    """A box with the proportions of the output. The default is the largest one, centred."""

    zoom: float = 1.0  # its side, as a share of the largest one's
    x: float = 0.5  # the share of the spare width that lies to its left
    y: float = 0.5

    def box(self, height: int, width: int, shape: Shape) -> tuple[float, float, float, float]:
        """Left, top, right and bottom, for an output of `shape`."""
        ratio = shape[2] / shape[1]
        wide, high = self.zoom * min(width, height * ratio), self.zoom * min(height, width / ratio)
        left, top = (width - wide) * self.x, (height - high) * self.y
        return left, top, min(left + wide, width), min(top + high, height)


CENTRE = Window()


def resampled(image: NDArray[Any], window: Window, shape: Shape) -> NDArray[np.float32]:
    """The window of a (C, H, W) array as `shape`, by Pillow's bilinear filter but not rounded."""
    _, height, width = image.shape
    left, top, right, bottom = window.box(height, width, shape)
    rows = filtered(image, 1, top, bottom, shape[1])
    return np.broadcast_to(filtered(rows, 2, left, right, shape[2]), shape)


def filtered(
    array: NDArray[Any], axis: int, start: float, end: float, count: int
) -> NDArray[np.float32]:
    """`count` values from `start` to `end` of an axis. The triangle widens to shrink."""
    step = (end - start) / count
    reach = max(step, 1.0)
    centres = start + step * (np.arange(count) + 0.5) - 0.5
    taps = np.floor(centres - reach).astype(np.intp) + 1 + np.arange(np.ceil(2 * reach))[:, None]
    weights = np.maximum(1 - np.abs(taps - centres) / reach, 0)
    weights *= (taps >= 0) & (taps < array.shape[axis])
    weights = (weights / weights.sum(axis=0)).astype(np.float32)
    result = np.zeros((*array.shape[:axis], count, *array.shape[axis + 1 :]), np.float32)
    for cells, shares in zip(taps.astype(np.intp), weights, strict=True):
        term = np.take(array, cells, axis, mode="clip").astype(np.float32, copy=False)
        term *= shares.reshape(-1, *[1] * (array.ndim - axis - 1))
        result += term
    return result


def checked_shape(op: str, value: Any) -> Shape:
    shape = checks.integers(op, "image_shape", value, 1, MOST_SIDE)
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(f"{op}: image_shape must be (1 or 3, height, width), not {value!r}")
    return shape
