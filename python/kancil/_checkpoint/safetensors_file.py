"""The safetensors container, with the version in its metadata."""

from __future__ import annotations

from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from kancil._checkpoint import format
from kancil._checkpoint.format import Arrays
from kancil._extras import require

SUFFIX = ".safetensors"

_DTYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)
}


def write(file: BinaryIO, arrays: Arrays) -> None:
    library = require("safetensors.numpy", "pretrained")
    # It copies each array's bytes without regard to strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    file.write(library.save(dense, {format.VERSION_KEY: str(format.VERSION)}))


def read(file: BinaryIO, size: int) -> Arrays:
    library = require("safetensors", "pretrained")
    format.check_fits_memory(size)
    try:
        # This holds the header against the file's length, before any array is read.
        with library.safe_open(file.name, "numpy") as header:
            format.check_version((header.metadata() or {}).get(format.VERSION_KEY, "1"))
        entries = dict(library.deserialize(file.read()))
    except library.SafetensorError as error:
        raise ValueError(f"truncated or damaged: {error}") from None
    return {name: _array(name, **entries[name]) for name in sorted(entries)}


def _array(name: str, dtype: str, shape: list[int], data: bytes) -> NDArray[Any]:
    if dtype not in _DTYPES:
        raise ValueError(f"{name} has dtype {dtype}; Kancil reads {', '.join(_DTYPES)}")
    array = np.frombuffer(data, _DTYPES[dtype])
    if dtype == "BF16":  # the upper half of a float32, for which NumPy has no type
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(shape)
