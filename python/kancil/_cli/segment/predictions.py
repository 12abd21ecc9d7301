"""The masks that `kancil predict` writes: each in its image's orientation, and marked as ours."""

import gzip
import io
import zlib

import numpy as np

from kancil._cli.segment.files import COLOUR, Array, Image, read_mask, turns_of
from kancil._extras import require
from kancil.data import _decode

_MARK = "kancil predict"


def _mark(keys: Array) -> str:
    """Editors keep a file's notes, so it has a checksum of the labels."""
    crc = 0
    for part in np.array_split(keys, 8):
        crc = zlib.crc32(np.ascontiguousarray(part, "<i4").data, crc)
    return f"{_MARK} {crc:08x}"


def encoded(keys: Array, like: Image, palette: Array | None) -> bytes:
    """The bytes of a mask file for that image."""
    coloured, out, mark = keys.dtype == np.int32, io.BytesIO(), _mark(keys)
    if coloured:
        rgb = np.stack([(keys >> n).astype(np.uint8) for n in (16, 8, 0)], -1)
        keys = np.where((keys < COLOUR)[..., None], rgb[..., 2:], rgb)
    if like.nifti:
        nibabel, nifti = require("nibabel", "scans"), like.nifti
        back = nibabel.orientations.ornt_transform([[0, 1], [1, 1], [2, 1]], turns_of(nifti))
        values = nibabel.apply_orientation(keys.T, back).reshape(nifti.shape[:3])
        mask = type(nifti)(values, nifti.affine, nifti.header, dtype=values.dtype)
        mask.header.extensions.clear()
        mask.header["descrip"], mask.header["cal_min"], mask.header["cal_max"] = mark, 0, 0
        return gzip.compress(mask.to_bytes(), 1, mtime=0)
    if like.suffix == ".tif":
        kind = "rgb" if coloured else "minisblack"
        require("tifffile", "images").imwrite(
            out, keys, photometric=kind, software=mark, compression="zlib"
        )
        return out.getvalue()
    picture, notes = (
        _decode.pillow().fromarray(keys),
        require("PIL.PngImagePlugin", "images").PngInfo(),
    )
    if palette is not None:
        picture.putpalette(palette.tobytes())
    notes.add_text("Software", mark)
    picture.save(out, "PNG", pnginfo=notes)
    return out.getvalue()


def is_ours(path: str) -> bool:
    """Whether `encoded` made it, and nobody has corrected it since."""
    with open(path, "rb") as file:
        start = file.read(4096)
    try:
        start = zlib.decompressobj(31).decompress(start, 4096) if path.endswith(".gz") else start
        return _MARK.encode() in start and _mark(read_mask(path).values[0]).encode() in start
    except (zlib.error, ValueError):
        return False
