"""Images, scans and masks, read in one orientation.

A scan's axes run upwards, forwards and to the patient's right. A picture is upright.
"""

import gzip
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._cli.segment.cases import NIFTI
from kancil._cli.text import dimensions
from kancil._extras import require
from kancil.data import _decode, _deep

MOST_VALUES = 1 << 30
COLOUR = 1 << 24  # added to a mask's 0xRRGGBB, to tell it from a grey value
_NIFTI_MM = {1: 1000, 3: 0.001}  # by the unit's code
_MICRON = 0.001  # a microscope's unit, however it is spelled
_TIFF_MM = {"pm": 1e-9, "Å": 1e-7, "nm": 1e-6, "nanometer": 1e-6, "mm": 1, "millimeter": 1}
_TIFF_MM |= {"cm": 10, "in": 25.4, "inch": 25.4, "m": 1000, "meter": 1000}
_MOST_DEFLATED = 1032  # times
_TIFF, _PHOTOMETRIC = (".tif", ".tiff"), 262

Array = NDArray[Any]


class Image(NamedTuple):
    values: Array  # (channels, spatial...)
    spacing: tuple[float, ...] | None = None
    nifti: Any = None  # nibabel's image, without its values
    palette: Array | None = None  # of a mask whose values index it

    @property
    def suffix(self) -> str:
        """That of its mask."""
        return mask_suffix(bool(self.nifti), self.values.ndim - 1)


def mask_suffix(nifti: bool, axes: int) -> str:
    return ".nii.gz" if nifti else ".png" if axes == 2 else ".tif"


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ModuleNotFoundError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # readers raise errors of every type
        problem = " ".join(str(error).removeprefix(f"{path}: ").split())
        unsuitable = isinstance(error, _deep.Unsuitable) or str(error).startswith(path)
        raise ValueError(f"{path}: {'cannot be read: ' * (not unsuitable)}{problem}") from None


def _check(shape: Sequence[int], dtype: Any) -> None:
    if not 0 < math.prod(shape) <= MOST_VALUES or min(shape) < 1:
        raise _deep.Unsuitable(
            f"its size, {dimensions(shape)}, is empty or past the limit of {MOST_VALUES:,} values"
        )
    if np.dtype(dtype).kind not in "biuf":
        raise _deep.Unsuitable(f"has {dtype} values, and not real numbers")


def turns_of(nifti: Any) -> Any:
    """How its axes become right, forwards and upwards."""
    turns = require("nibabel", "scans").io_orientation(nifti.affine)
    if np.isnan(turns).any():
        raise _deep.Unsuitable("its affine gives an axis no direction")
    return turns


def _read_nifti(path: str) -> Image:
    nibabel = require("nibabel", "scans")
    _decode.opened(path).close()
    nifti = nibabel.load(path, mmap=False)
    _check(shape := nifti.shape, nifti.get_data_dtype())
    turns, zipped = turns_of(nifti), path.lower().endswith(".gz")
    end = nifti.dataobj.offset + math.prod(shape) * nifti.get_data_dtype().itemsize
    if end > os.path.getsize(path) * (_MOST_DEFLATED if zipped else 1):
        raise ValueError(f"it is too short for its size, {dimensions(shape)}")
    values = np.asarray(nifti.dataobj).reshape((*(*shape, 1, 1)[:3], -1), order="F")
    if zipped:  # nibabel stops short of the checksum
        with gzip.open(path) as file:
            file.seek(end)
            file.read(1)
    unit = _NIFTI_MM.get(int(nifti.header["xyzt_units"]) % 8, 1)
    lengths = np.linalg.norm(nifti.affine[:3, :3], axis=0)[np.argsort(turns[:, 0])] * unit
    spacing = tuple(float(f"{x:.5g}") for x in lengths[::-1])
    return Image(nibabel.apply_orientation(values, turns).T, spacing, nifti)


def _read_stack(path: str) -> Image | None:
    """None for a TIFF that is an ordinary picture."""
    require("imagecodecs", "images")
    with _decode.opened(path) as file, require("tifffile", "images").TiffFile(file) as tiff:
        series, page = tiff.series[0], tiff.pages[0]
        axes, colours = series.axes, page.photometric > 1
        whole = series.dtype.kind in "bu" and series.dtype.itemsize <= 2
        if whole and (axes == "YX" or (colours and sorted(axes) == ["S", "X", "Y"])):
            return None
        if len(tiff.series) > 1 and not tiff.series[1].keyframe.is_reduced:
            if any(other.shape != series.shape for other in tiff.series):
                raise _deep.Unsuitable("its pages are of several sizes")
            axes = "Z" + axes
        parts = tiff.series if len(axes) > len(series.axes) else [series]
        _check(shape := (len(parts),) * (len(parts) > 1) + series.shape, series.dtype)
        for each in (each for part in parts for each in part.pages if each):
            _deep.check_pieces(each.aspage())
        values = np.stack([part.asarray(maxworkers=1) for part in parts]).reshape(shape)
        spacing = _ome_spacing(tiff) or _imagej_spacing(tiff)
    channels = [i for i, axis in enumerate(axes) if axis in "CS"]
    values = np.moveaxis(values, channels, range(len(channels)))
    values = values.reshape(-1, *values.shape[len(channels) :])
    if values.ndim > 4:
        raise _deep.Unsuitable(f"has the axes {axes}: save each volume alone")
    known = values.ndim == 4 and all(0 < x < math.inf for x in spacing)
    return Image(values, spacing if known else None)


def _ome_spacing(tiff: Any) -> tuple[float, ...] | None:
    if tiff.series[0].kind != "ome" or "Z" not in tiff.series[0].axes:
        return None
    images = require("tifffile", "images").xml2dict(tiff.ome_metadata)["OME"]["Image"]
    pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
    keys = [f"PhysicalSize{axis}" for axis in "ZYX"]
    if not all(key in pixels for key in keys):
        return None
    return tuple(float(pixels[x]) * _TIFF_MM.get(pixels.get(x + "Unit"), _MICRON) for x in keys)


def _imagej_spacing(tiff: Any) -> tuple[float, ...]:
    """With 0 for what the file does not say."""
    notes = tiff.imagej_metadata or {}
    depth = abs(notes.get("spacing", "unit" in notes))  # ImageJ leaves out a spacing of 1
    unit = _TIFF_MM.get(notes.get("unit", ""), _MICRON)
    return unit * depth, *(x and unit / x for x in tiff.pages[0].get_resolution()[::-1])


def _read_array(path: str) -> Image | None:
    if path.lower().endswith(NIFTI):
        return _read_nifti(path)
    return _read_stack(path) if path.lower().endswith(_TIFF) else None


def read_image(paths: Sequence[str]) -> Image:
    """The files' channels, in turn."""
    parts = []
    for path in paths:
        with _naming(path):
            image = _read_array(path) or Image(_decode.decode(path).values().transpose(2, 0, 1))
            if not np.isfinite([image.values.min(), image.values.max()]).all():
                raise _deep.Unsuitable("has values that are NaN or infinite")
        parts.append(image)
        check_alike(path, image, paths[0], parts[0])
    if len(parts) == 1:
        return parts[0]
    return parts[0]._replace(values=np.concatenate([part.values for part in parts]))


def check_alike(path: str, own: Image, other_path: str, other: Image) -> None:
    sizes = [x.nifti.shape[:3] if x.nifti else x.values.shape[:0:-1] for x in (own, other)]
    if own.values.shape[1:] != other.values.shape[1:] or bool(own.nifti) != bool(other.nifti):
        raise ValueError(
            f"{path}: its size is {dimensions(sizes[0])}, but that of {other_path} "
            f"{dimensions(sizes[1])}"
            + ", and only one is a NIfTI file"
            * (own.suffix != other.suffix)
        )
    if own.nifti:
        corners = np.array([[*np.multiply(x, (*sizes[0], 1)[:3]), 1] for x in np.ndindex(2, 2, 2)])
        gap = np.abs(corners @ (own.nifti.affine - other.nifti.affine).T).max()
        if not gap <= 0.1 * np.linalg.norm(own.nifti.affine[:3, :3], axis=0).min():
            raise ValueError(
                f"{path}: its affine is not that of {other_path}, and puts a corner {gap:.3g} "
                "away: resample one to the other's grid"
            )


def _picture_mask(path: str) -> Image:
    with _decode.opened(path) as file:
        picture = _decode.open_picture(file, path)
        if (deep := _decode.deep_channels(picture, file)) is not None:
            return _without_alpha(deep)
        picture.load()
        # Pillow inverts a TIFF that shows 0 as white, as ImageJ's and tifffile's masks often do.
        inverted = picture.format == "TIFF" and picture.tag_v2.get(_PHOTOMETRIC) == 0
        picture = _decode.upright(picture)
    if picture.mode in ("P", "PA"):
        colours = np.zeros((256, 3), np.uint8)
        listed = picture.getpalette()
        colours.flat[: len(listed)] = listed
        return Image(np.array(picture.getchannel(0))[None], palette=colours)
    if picture.mode[0] in "IF":
        return Image(np.array(picture)[None])
    if len(picture.getbands()) == 1:
        return Image(np.array(picture.convert("L"))[None] ^ np.uint8(255 * inverted))
    return _without_alpha(np.array(picture.convert("RGBA")).transpose(2, 0, 1))


def _without_alpha(values: Array) -> Image:
    if len(values) % 2:
        return Image(values)
    colours, alpha = values[:-1], values[-1:]
    if not np.ptp(colours, axis=(1, 2)).any() and np.ptp(alpha):
        return Image(alpha)  # it is drawn in its transparency alone
    return Image(colours * (alpha > 0))


def keys_of(colours: Array) -> Array:
    """A number for each RGB along the first axis: the value of a grey, and else above COLOUR."""
    r, g, b = colours.astype(np.int32)
    return np.asarray(np.where((r == g) & (g == b), r, COLOUR | r << 16 | g << 8 | b))


def _keys_of_deep(colours: Array) -> Array:
    """A grey keeps its 16 bits. A colour's key has room for 8 of each channel."""
    grey = (colours == colours[0]).all(0)
    if not grey.all() and (colours % 257).any():
        raise _deep.Unsuitable(
            "has 16-bit colours that 8 bits cannot hold: save it in 8 bits, or as grey indices"
        )
    return np.where(grey, colours[0], keys_of(colours >> 8))


def read_mask(path: str) -> Image:
    """With one channel, of whole numbers."""
    with _naming(path):
        mask = (array := _read_array(path)) or _picture_mask(path)
        values = mask.values
        if len(values) == 3 and values.dtype == np.uint8 and not mask.nifti:
            return mask._replace(values=keys_of(values)[None])
        if len(values) == 3 and not array:
            return Image(_keys_of_deep(values)[None])
        if len(values) > 1:
            raise _deep.Unsuitable(
                f"has {len(values)} channels, and a mask one label for each place"
            )
        low, high = float(values.min()), float(values.max())
        whole = np.rint(values) if values.dtype.kind == "f" else values
        if not 0 <= low <= high < 1 << 16 or (
            whole is not values and abs(whole - values).max() > 0.01
        ):
            raise _deep.Unsuitable(
                f"a mask needs whole numbers from 0 to 65535, but its {values.dtype} values are "
                f"from {low:g} to {high:g}"
            )
    return mask._replace(values=whole.astype(np.uint8 if high < 256 else np.uint16))
