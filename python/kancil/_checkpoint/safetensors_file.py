"""The safetensors container, with the version and a checksum in its metadata."""

from __future__ import annotations

import zlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from kancil._checkpoint import format
from kancil._checkpoint.format import Arrays
from kancil._extras import require

SUFFIX = ".safetensors"
CHECKSUM_KEY = "kancil_crc32"

_DTYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}


def _checksum(arrays: Arrays) -> str:
    crc = 0
    for name, array in sorted(arrays.items()):
        header = " ".join([name, array.dtype.name, *map(str, array.shape)])
        crc = zlib.crc32(array.reshape(-1).data, zlib.crc32(f"{header}\n".encode(), crc))
    return f"{crc:08x}"


def write(file: BinaryIO, arrays: Arrays) -> None:
    library = require("safetensors.numpy", "pretrained")
    # It copies each array's bytes without regard to strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {format.VERSION_KEY: str(format.VERSION), CHECKSUM_KEY: _checksum(dense)}
    file.write(library.save(dense, metadata))


def read(file: BinaryIO, size: int) -> Arrays:
    library = require("safetensors", "pretrained")
    format.check_fits_memory(size)
    try:
        # This holds the header against the file's length, before any array is read.
        with library.safe_open(file.name, "numpy") as header:
            metadata = header.metadata() or {}
        format.check_version(metadata.get(format.VERSION_KEY, "1"))
        entries = dict(library.deserialize(file.read()))
    except library.SafetensorError as error:
        raise ValueError(f"truncated or damaged: {error}") from None
    arrays = {name: _array(name, **entries[name]) for name in sorted(entries)}
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _checksum(arrays):
        raise ValueError(f"damaged: its arrays do not have the checksum in its {CHECKSUM_KEY}")
    return arrays


def _array(name: str, dtype: str, shape: list[int], data: bytes) -> NDArray[Any]:
    if dtype not in _DTYPES:
        raise ValueError(f"{name} has dtype {dtype}; Kancil reads {', '.join(_DTYPES)}")
    array = np.frombuffer(data, _DTYPES[dtype])
    if dtype == "BF16":  # the upper half of a float32, for which NumPy has no type
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(shape)
