"""Image files as arrays of a given shape."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil.data._dataset import Dataset, Indices
from kancil.data._decode import Decoded, FilePath, decode, pillow
from kancil.data._deep import check_size
from kancil.data._window import CENTRE, Shape, Window, checked_shape

LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in Pillow's conversion to grey


def read_image(path: FilePath, image_shape: Sequence[int]) -> NDArray[Any]:
    """An image file as pixels from 0 to 255, of `image_shape`, which is (1 or 3, height, width).

    They are uint8, or float32 if the file has more than 8 bits a sample. The image is turned
    upright, laid over white, and made grey or RGB. Its largest central part of the right
    proportions is then resized, bilinearly. A file that is damaged, or has more than 80 million
    pixels, raises `ValueError`.
    """
    shape = checked_shape("read_image", image_shape)
    return fitted(decode(path), shape)


def centre_cropped(
    path: FilePath, shape: Shape, share: float, interpolation: str, squashes: bool
) -> NDArray[Any]:
    """As ImageNet's classifiers are scored: resized until the square is that `share` of it."""
    image, side = decode(path), shape[1]
    size, short = image.layers[0].size, math.floor(side / share)
    wide, high = (short if squashes else int(short * n / min(size)) for n in size)
    left, top = (round((n - side) / 2) for n in (wide, high))
    method, box = pillow().Resampling[interpolation.upper()], (left, top, left + side, top + side)
    check_size(wide * high)
    layers = [layer.resize((wide, high), method).crop(box) for layer in image.layers]
    return fitted(image._replace(layers=layers), shape)


class ImageDataset(Dataset):
    """Image files with a class index or float targets each, decoded when a batch needs them.

    Each is read as by `read_image(path, image_shape)`.
    """

    def __init__(
        self,
        paths: Iterable[FilePath],
        labels: ArrayLike,
        classes: Sequence[str] | None = None,
        *,
        image_shape: Sequence[int],
    ) -> None:
        if isinstance(paths, str | os.PathLike):
            raise TypeError(
                f"ImageDataset: needs a list of files; for a folder use load({paths!r})"
            )
        self._paths = [os.fspath(path) for path in paths]
        if not self._paths:
            raise ValueError("ImageDataset: needs at least one file")
        shape = checked_shape("ImageDataset", image_shape)
        super().__init__(len(self._paths), labels, classes, shape)
        self._narrow = False

    def _read(
        self, indices: Indices, windows: Sequence[Window] | None, shape: Shape
    ) -> NDArray[Any]:
        images = []
        for row, index in enumerate(indices):
            window = windows[row] if windows else None
            # A random crop need not match another program's, so a large JPEG may be read coarsely.
            least_side = window and math.ceil(2 * max(shape[1:]) / window.zoom)
            image = decode(self._paths[index], least_side, self._narrow)
            images.append(fitted(image, shape, window or CENTRE))
        return np.stack(images)

    def _is_ready(self, shape: Shape) -> bool:
        return False


def fitted(image: Decoded, shape: Shape, window: Window = CENTRE) -> NDArray[Any]:
    layers = image.layers
    if shape[0] == 1 and not image.deep:
        layers = [layers[0].convert("L")]
    box = window.box(layers[0].height, layers[0].width, shape)
    layers = [x.resize((shape[2], shape[1]), pillow().Resampling.BILINEAR, box) for x in layers]
    values = image._replace(layers=layers).values()
    if values.shape[2] > shape[0]:
        values = (values * LUMA).sum(axis=2, keepdims=True)
    return np.broadcast_to(values.transpose(2, 0, 1), shape).copy()
