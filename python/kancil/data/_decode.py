"""An image file as upright grey or RGB pixels from 0 to 255, at the depth that the file has."""

import io
import os
import stat
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._extras import require
from kancil.data import _deep

FilePath = str | os.PathLike[str]

# Pillow knows others, but it narrows some of those, and reads some by running a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "QOI", "PCX", "TGA")
_MOST_READ_AT_ONCE = 1 << 20  # which spares a small file many system calls
_BITS, _ORIENTATION = 0x0102, 0x0112
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class Decoded(NamedTuple):
    """Pillow's images: one in mode L or RGB, or beyond 8 bits, one in mode F for each channel."""

    layers: list[Any]
    side: int  # the shorter one, in the file

    @property
    def deep(self) -> bool:
        return bool(self.layers[0].mode == "F")

    @property
    def grey(self) -> bool:
        return len(self.layers) == 1 and self.layers[0].mode != "RGB"

    def values(self) -> NDArray[Any]:
        """As (height, width, channels)."""
        if len(self.layers) > 1:
            return np.dstack(self.layers)
        values = np.asarray(self.layers[0])
        return values if values.ndim == 3 else values[..., None]


class _Bounded(io.BufferedReader):
    """`read` takes memory for all that it is asked for, and a damaged file may ask for any."""

    def __init__(self, path: FilePath, size: int) -> None:
        super().__init__(io.FileIO(path))
        self._size = size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self._size))


def opened(path: FilePath) -> io.BytesIO | io.BufferedReader:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise ValueError(f"{path}: is not a regular file")
    if status.st_size > _MOST_READ_AT_ONCE:
        return _Bounded(path, status.st_size)
    with open(path, "rb", buffering=0) as file:
        return io.BytesIO(file.read())


def decode(path: FilePath, least_side: int | None = None, narrow: bool = False) -> Decoded:
    """A JPEG may be reduced, down to `least_side`. `narrow` is as in `Reading`."""
    with opened(path) as file:
        return decode_opened(file, path, least_side, narrow)


def decode_opened(file: BinaryIO, path: FilePath, least_side: int | None, narrow: bool) -> Decoded:
    library = pillow()
    suffix = os.path.splitext(os.fspath(path).rstrip())[1].lower()
    try:
        if not narrow and (tiff := _deep.read_tiff(file, suffix)):
            return _upright(_layers(tiff[0]), tiff[1], min(tiff[0].values.shape[:2]))
        image = open_picture(file, path)
        side = min(image.size)
        if least_side:
            image.draft(None, (least_side, least_side))
        if narrow:
            image.load()
            return _upright([_narrowed(image)], image.getexif().get(_ORIENTATION), side)
        return _upright(_loaded(image, file), _orientation(image), side)
    except library.DecompressionBombError:
        problem = _deep.TOO_LARGE
    except library.UnidentifiedImageError:
        problem = f"is not an image in a known format ({', '.join(_FORMATS)})"
    except _deep.Unsuitable as error:
        problem = str(error)
    # Neither is the file's fault, and skipping it would make the data depend on the machine.
    except MemoryError:
        raise MemoryError(f"{path}: there is too little memory to decode it") from None
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{path}: {error}", name=error.name) from None
    except Exception as error:  # decoders raise errors of every type
        problem = f"cannot be decoded: {error}"
    raise ValueError(f"{path}: {problem}")


def open_picture(file: BinaryIO, path: FilePath) -> Any:
    # TGA has no signature, so other files could pass for it.
    library, tga = pillow(), os.fspath(path).rstrip().lower().endswith(".tga")
    formats = [x for x in _FORMATS if x in library.OPEN and (x != "TGA" or tga)]
    image = library.open(file, formats=formats)
    _deep.check_size(image.width * image.height)
    return image


def upright(image: Any) -> Any:
    """Of a picture that is loaded."""
    return _upright([image], _orientation(image), 0).layers[0]


def deep_channels(image: Any, file: BinaryIO) -> NDArray[np.uint16] | None:
    """As they are stored, but upright, if Pillow would narrow those of this open picture."""
    if image.format == "TIFF":
        wide = len(image.getbands()) > 1 and max(image.tag_v2[_BITS]) > 8
        file.seek(0)
        samples, orientation = (wide and _deep.read_tiff(file, "")) or (None, None)
    else:
        samples, orientation = _deep.read_beside(image, file), _orientation(image)
    if not samples or samples.values.dtype == np.uint8:
        return None
    layers = [pillow().fromarray(x.astype(np.int32)) for x in samples.values.transpose(2, 0, 1)]
    return np.array(_upright(layers, orientation, 0).layers, np.uint16)


def has_signature(path: FilePath) -> bool:
    """Whether a file starts as an image does. One that cannot be opened may."""
    openers = pillow().OPEN
    try:
        with open(path, "rb") as file:
            start = file.read(16)
    except OSError:
        return True
    tests = (openers[name][1] for name in _FORMATS if name in openers)
    return len(start) == 16 and any(test(start) for test in tests if test)


def _loaded(image: Any, file: BinaryIO) -> list[Any]:
    if image.format == "TIFF":  # which Pillow turns as it loads
        image.info.pop("xmp", None)
    if samples := _deep.read_beside(image, file):
        return _layers(samples)
    image.load()
    if image.format == "TGA" and image.mode == "RGBA" and not image.getextrema()[3][1]:
        image = image.convert("RGB")  # its fourth bytes are padding
    return _layers(_deep.of_pillow(image)) if image.mode[0] in "IF" else [_flattened(image)]


def _orientation(image: Any) -> Any:
    """By EXIF alone, as viewers have it: XMP's copy is often stale. Damage there costs no image."""
    if not (blocks := {k: v for k, v in image.info.items() if str(k).endswith("exif")}):
        return None
    tags = pillow().Image()
    tags.info = blocks
    with suppress(Exception):
        return tags.getexif().get(_ORIENTATION)


def _upright(layers: list[Any], orientation: Any, side: int) -> Decoded:
    if turn := _UPRIGHT.get(orientation):
        layers = [layer.transpose(pillow().Transpose[turn]) for layer in layers]
    return Decoded(layers, side)


def _layers(samples: _deep.Samples) -> list[Any]:
    values, white, premultiplied = samples
    if values.dtype == np.uint8 and white == 255:
        if premultiplied:
            values = np.minimum(values[..., :-1], values[..., -1:]) + (255 - values[..., -1:])
        return [_flattened(pillow().fromarray(values[..., 0] if values.shape[2] == 1 else values))]
    planes = [plane.astype(np.float32) * 255 / white for plane in values.transpose(2, 0, 1)]
    if len(planes) in (2, 4):
        alpha = planes.pop()
        planes = [(x if premultiplied else x * (alpha / 255)) + (255 - alpha) for x in planes]
    return [pillow().fromarray(plane) for plane in planes]


def _narrowed(image: Any) -> Any:
    if image.mode[0] not in "IF":
        return _flattened(image)
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    _deep.check_range(values, 0, white)
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return pillow().fromarray(grey)


def _flattened(image: Any) -> Any:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        white = pillow().new("RGBA", image.size, "white")
        image = pillow().alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def pillow() -> Any:
    library = require("PIL.Image", "images")
    library.init()
    return library
