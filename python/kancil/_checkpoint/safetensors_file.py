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

_DTYPES = ["BOOL", "BF16", "F16", "F32", "F64", *(f"{k}{n}" for k in "IU" for n in (8, 16, 32, 64))]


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
        # A mapped file would end the process if another one cut it short meanwhile.
        with library.safe_open(file.name, "numpy", backend="pread") as opened:
            metadata = opened.metadata() or {}
            format.check_version(metadata.get(format.VERSION_KEY, "1"))
            arrays = {name: _array(opened, name) for name in sorted(opened.keys())}
    except library.SafetensorError as error:
        raise ValueError(f"truncated or damaged: {error}") from None
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != _checksum(arrays):
        raise ValueError(f"damaged: its arrays do not have the checksum in its {CHECKSUM_KEY}")
    return arrays


def _array(opened: Any, name: str) -> NDArray[Any]:
    if (dtype := opened.get_slice(name).get_dtype()) not in _DTYPES:
        raise ValueError(f"{name} has dtype {dtype}; Kancil reads {', '.join(_DTYPES)}")
    if dtype == "BF16":
        require("ml_dtypes", "pretrained")  # which gives NumPy that type
    array: NDArray[Any] = opened.get_tensor(name)
    return array.astype(np.float32) if dtype == "BF16" else array
