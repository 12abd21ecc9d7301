"""Image files, decoded by Pillow."""

import math
import os
import stat
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._extras import require
from kancil.data._dataset import Dataset, Indices
from kancil.data._window import CENTRE, Shape, Window, checked_shape

FilePath = str | os.PathLike[str]

MOST_PIXELS = 80_000_000
_SAMPLE_BYTES = 4096
# Pillow knows others, but some of those it reads by running a program on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def read_image(path: FilePath, image_shape: Sequence[int]) -> NDArray[np.uint8]:
    """An image file as uint8 pixels of `image_shape`, which is (1 or 3, height, width).

    The image is turned upright, laid over white, and made grey or RGB. Its largest central part
    of the right proportions is then resized, bilinearly. A file that is damaged, or has more than
    80 million pixels, raises `ValueError`.
    """
    return _pixels(path, checked_shape("read_image", image_shape), None)


class ImageDataset(Dataset):
    """Image files with one class index each, which are decoded when a batch needs them.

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

    def _read(
        self, indices: Indices, windows: Sequence[Window] | None, shape: Shape
    ) -> NDArray[np.uint8]:
        images = np.empty((len(indices), *shape), np.uint8)
        for row, index in enumerate(indices):
            images[row] = _pixels(self._paths[index], shape, windows[row] if windows else None)
        return images

    def _checksum(self, indices: Indices, crc: int) -> int:
        for index in indices:
            with open(self._paths[index], "rb") as file:
                length = file.seek(0, os.SEEK_END)
                file.seek(length // 2)
                crc = zlib.crc32(length.to_bytes(8, "little") + file.read(_SAMPLE_BYTES), crc)
        return crc

    def _is_ready(self, shape: Shape) -> bool:
        return False


def inspect(path: FilePath) -> tuple[int, bool]:
    """The shorter side, and whether the image is grey. Only decoding shows that a file is whole."""
    image, side = _decoded(path, least_side=1)
    return side, image.mode == "L"


def _pixels(path: FilePath, shape: Shape, window: Window | None) -> NDArray[np.uint8]:
    # A random crop need not match any other program's pixels, so a large JPEG may be read coarsely.
    image, _ = _decoded(path, window and math.ceil(2 * max(shape[1:]) / window.zoom))
    if shape[0] == 1:
        image = image.convert("L")
    box = (window or CENTRE).box(image.height, image.width, shape)
    image = image.resize((shape[2], shape[1]), _pillow().Resampling.BILINEAR, box)
    planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return np.broadcast_to(planes, shape).copy()


def _decoded(path: FilePath, least_side: int | None) -> tuple[Any, int]:
    """The upright image in mode L or RGB, perhaps reduced to `least_side`, and its full side."""
    pillow = _pillow()
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ValueError(f"{path}: is not a regular file")
    with open(path, "rb") as file:
        try:
            image = pillow.open(file, formats=[name for name in _FORMATS if name in pillow.OPEN])
            side = min(image.size)
            if image.width * image.height > MOST_PIXELS:
                raise pillow.DecompressionBombError
            if least_side:
                image.draft(None, (least_side, least_side))
            image.load()
            # Pillow's exif_transpose also writes the tags anew, and fails on cameras' odd ones.
            turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION))
            image = _flattened(image)
            return image.transpose(pillow.Transpose[turn]) if turn else image, side
        except pillow.DecompressionBombError:
            problem = f"is past the limit of {MOST_PIXELS:,} pixels"
        except pillow.UnidentifiedImageError:
            problem = f"is not an image in a known format ({', '.join(_FORMATS)})"
        except MemoryError:
            raise
        except Exception as error:  # decoders raise errors of every type
            problem = f"cannot be decoded: {error}"
    raise ValueError(f"{path}: {problem}")


def _flattened(image: Any) -> Any:
    pillow = _pillow()
    if image.mode[0] in "IF":
        # Pillow's own conversion would clip these at 255.
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values are not within 0 to {white}")
        grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return pillow.fromarray(grey)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = pillow.alpha_composite(
            pillow.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image if image.mode == mode else image.convert(mode)


def _pillow() -> Any:
    pillow = require("PIL.Image", "images")
    pillow.init()
    return pillow
