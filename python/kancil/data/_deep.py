"""The samples of the files that Pillow would narrow to 8 bits, or misread."""

import math
import operator
import re
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._extras import require

MOST_PIXELS = 80_000_000
TOO_LARGE = f"is past the limit of {MOST_PIXELS:,} pixels"
RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".kdc"),
    *(".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2"),
    *(".srf", ".srw", ".x3f"),
)

_RAW = "is a camera's raw file: develop it into a TIFF, PNG or JPEG"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2
# Of each picture in an AVIF: the third byte of its av1C box, and two flags in that.
_AV1_FLAGS = re.compile(rb"av1C\x81.(.)", re.DOTALL)
_HIGH_DEPTH, _TWELVE_BITS = 0x40, 0x20


class Unsuitable(ValueError):
    """The file is whole, but is not to be taken for a picture."""


class Samples(NamedTuple):
    values: NDArray[Any]  # (height, width, channels): grey or RGB, then perhaps alpha
    white: int
    premultiplied: bool = False


def check_size(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise Unsuitable(TOO_LARGE)


def check_range(values: NDArray[Any], low: int, high: int) -> None:
    if not (values.min() >= low and values.max() <= high):
        raise Unsuitable(
            f"has {values.dtype.name} values that are not within {low} to {high}, so its white is "
            "unknown: scale them, or save the images as NumPy arrays"
        )


def of_pillow(image: Any) -> Samples:
    """Of a loaded grey image in one of the modes I and F."""
    values, white = np.atleast_3d(image), 1 if image.mode == "F" else 65535
    check_range(values, 0, white)
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Samples(values, white)


def read_beside(image: Any, file: BinaryIO) -> Samples | None:
    """Of a file that Pillow has opened, unless Pillow itself reads it rightly."""
    if image.format == "AVIF":
        return _read_avif(file, image.n_frames)
    if image.format not in ("PNG", "PPM"):
        return None
    codec, _, offset, how = image.tile[0]
    if image.format == "PNG":
        keyed = how in ("1", "L;2", "L;4") and "transparency" in image.info
        if keyed or how in ("RGB;16B", "RGBA;16B", "LA;16B"):
            image.load()  # EXIF may follow the pixels
            file.seek(0)
            values = require("imagecodecs", "images").png_decode(file.read())
            return Samples(np.atleast_3d(values), np.iinfo(values.dtype).max)
    elif image.mode == "RGB" and codec != "raw" and how[-1] > 255:
        if codec != "ppm":
            raise Unsuitable("is a plain-text PPM of more than 8 bits: save it as a binary one")
        file.seek(offset)
        values = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        return Samples(values.reshape(image.height, image.width, 3), how[-1])
    return None


def _read_avif(file: BinaryIO, frames: int) -> Samples | None:
    file.seek(0)
    content = file.read()
    flags = [ord(x) for x in _AV1_FLAGS.findall(content)]
    if not (whites := {4095 if x & _TWELVE_BITS else 1023 for x in flags if x & _HIGH_DEPTH}):
        return None
    if frames > 1 or len(whites) > 1:  # asked for one frame, imagecodecs writes past its array
        raise Unsuitable("has several pictures of more than 8 bits: save one alone")
    values = np.atleast_3d(require("imagecodecs", "images").avif_decode(content))
    white = 255 if values.dtype == np.uint8 else whites.pop()  # only its thumbnail may be deep
    check_range(values, 0, white)
    return Samples(values, white)


def read_tiff(file: BinaryIO, suffix: str) -> tuple[Samples, Any] | None:
    """With its orientation. None is for what is no TIFF, and for palettes, inks and few bits."""
    start = file.read(10)
    file.seek(0)
    if not start.startswith(_TIFF_STARTS):
        return None
    if suffix in RAW_SUFFIXES or start[8:] == b"CR":
        raise Unsuitable(_RAW)
    require("imagecodecs", "images")  # most of tifffile's codecs
    with require("tifffile", "images").TiffFile(file) as tiff:
        page = tiff.pages[0]
        if page.is_dng:
            raise Unsuitable(_RAW)
        others = [*(page.pages or ()), *(tiff.pages[1:] if page.is_reduced else ())]
        if any(other.size > page.size for other in others) or (page.is_reduced and page.subifds):
            raise Unsuitable("starts with a preview, not with the image itself")
        if (tiff.is_imagej or tiff.is_ome or tiff.is_shaped) and tiff.series[0].size > page.size:
            raise _no_picture(tiff.series[0].shape)
        check_size(page.imagewidth * page.imagelength * page.imagedepth)
        if page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and page.bitspersample >= 8:
            return _samples(page), page.tags.valueof("Orientation")
        if page.bitspersample > 8:
            raise Unsuitable(f"has {page.bitspersample} bits a sample, but is neither grey nor RGB")
    file.seek(0)
    return None


def _no_picture(shape: tuple[int, ...]) -> Unsuitable:
    return Unsuitable(
        f"has shape {shape}, which is neither a grey nor an RGB picture: "
        "save the images as NumPy arrays"
    )


def check_pieces(page: Any) -> None:
    """tifffile takes memory for whatever a header claims, and fills a missing piece with zeros."""
    check_size(page.tilewidth * page.tilelength * page.tiledepth)
    size, offsets, counts = page.parent.filehandle.size, page.dataoffsets, page.databytecounts
    whole = len(offsets) == len(counts) >= math.prod(page.chunked)
    # Some decoders pass over a piece that is cut short.
    whole &= page.compression == 1 or max(map(operator.add, offsets, counts), default=0) <= size
    if not (whole and all(0 < n < size for n in (*offsets, *counts))):
        raise ValueError("some of its strips or tiles are missing")


def _samples(page: Any) -> Samples:
    colours = 3 if page.photometric == _RGB else 1
    spare = page.samplesperpixel - colours
    first = page.extrasamples[0] if page.extrasamples else _ALPHA
    alpha = spare > 0 and first in (_PREMULTIPLIED, _ALPHA)
    # One more sample beside RGB is padding. More are the bands of a satellite or a microscope.
    if spare > (alpha or colours == 3) or page.imagedepth > 1:
        raise _no_picture(page.shape)
    check_pieces(page)
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # planes, height, width, samples
    values = (values[0] if len(values) == 1 else values[..., 0].transpose(1, 2, 0)).copy()
    values = values[..., : colours + alpha]
    if values.dtype.kind not in "iuf":
        raise Unsuitable(f"has {values.dtype} values")
    white = 1 if values.dtype.kind == "f" else 2 ** min(page.bitspersample, 16) - 1
    check_range(values, -white if values.dtype.kind == "i" else 0, white)
    if page.tags.valueof("PhotometricInterpretation") == _WHITE_IS_ZERO:
        values = values.astype(np.int32) if values.dtype.kind == "i" else values
        values[..., 0] = white - values[..., 0]
    return Samples(values, white, alpha and first == _PREMULTIPLIED)
