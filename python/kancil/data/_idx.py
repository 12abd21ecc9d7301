"""IDX, the file format of MNIST and its relatives.

A file is two zero bytes, a type code, the number of axes, a 32-bit size for each axis and then
the values in row-major order, all big-endian.
"""

import gzip
import io
import math
import os
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil.data._dataset import ArrayDataset, with_classes_of

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_AXES = 8
_MAX_GIB = 8


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in one IDX file, plain or gzipped, of at most 8 axes and 8 GiB.

    A file that is damaged, or longer or shorter than its header says, raises `ValueError` before
    memory is taken for it.
    """
    with open(path, "rb") as file:
        # The suffix proves nothing: browsers unpack a download and leave it named ".gz".
        gzipped = file.peek(2).startswith(_GZIP_MAGIC)
        try:
            return _read_array(gzip.GzipFile(fileobj=file) if gzipped else file)
        except EOFError:
            raise ValueError(f"{path}: truncated: the gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: damaged gzip data: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def load_idx(folder: str | os.PathLike[str]) -> tuple[ArrayDataset, ArrayDataset]:
    """The training and test sets in a folder of four IDX files named as MNIST's are.

    Those are `train-images-idx3-ubyte`, `train-labels-idx1-ubyte` and the same with `t10k` or
    `test`. A name may have any letter case, a prefix, a dot before `idx`, and `.gz` at its end.
    """
    folder = Path(folder)
    paths = [
        (_find(folder, split, "images", "idx3"), _find(folder, split, "labels", "idx1"))
        for split in (("train",), ("t10k", "test"))
    ]
    train, test = (read_pair(*pair) for pair in paths)
    if train.image_shape != test.image_shape:
        raise ValueError(
            f"{folder}: training images have shape {train.image_shape}, "
            f"but test images {test.image_shape}"
        )
    if test.num_classes > train.num_classes:
        raise ValueError(
            f"{folder}: the test set has label {test.num_classes - 1}, "
            f"but training labels end at {train.num_classes - 1}"
        )
    return train, with_classes_of(train, test)


def is_in(folder: Path) -> bool:
    """Whether the folder has a file named as one of the four."""
    name = re.compile(r"(?!\.).*[-_.]idx[13][-_.]ubyte(\.gz)?", re.IGNORECASE)
    return any(name.fullmatch(entry) for entry in os.listdir(folder))


def read_pair(images_path: Path, labels_path: Path) -> ArrayDataset:
    """The one-channel data set in an image file and its label file."""
    images = _read_bytes(images_path, ("images", "height", "width"))
    labels = _read_bytes(labels_path, ("labels",))
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels"
        )
    return ArrayDataset(images[:, None], labels)


def _read_bytes(path: Path, axes: tuple[str, ...]) -> NDArray[np.uint8]:
    array = read_idx(path)
    if array.dtype != np.uint8 or array.ndim != len(axes) or array.size == 0:
        raise ValueError(
            f"{path}: expected a non-empty uint8 array of shape ({', '.join(axes)}), "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array


def _find(folder: Path, splits: tuple[str, ...], content: str, idx: str) -> Path:
    # Hidden files are passed over: macOS leaves a "._name" beside each file it copies.
    name = re.compile(
        rf"(?!\.)(.*[-_.])?({'|'.join(splits)})[-_.]{content}[-_.]{idx}[-_.]ubyte(\.gz)?",
        re.IGNORECASE,
    )
    found = sorted(p for p in folder.iterdir() if name.fullmatch(p.name) and not p.is_dir())
    if not found:
        raise FileNotFoundError(
            f"{folder}: no IDX file named like {splits[0]}-{content}-{idx}-ubyte, plain or .gz"
        )
    # An archive beside its unpacked copy is one set; different prefixes are several.
    if len({p.name.lower().rpartition(content)[0] for p in found}) > 1:
        raise ValueError(
            f"{folder}: holds several data sets ({', '.join(p.name for p in found)}); "
            "give each its own folder"
        )
    return found[0]


def _read_array(stream: io.BufferedIOBase) -> NDArray[Any]:
    dtype, shape = _read_header(stream)
    start, size = stream.tell(), math.prod(shape) * dtype.itemsize
    # Probing around the last byte checks the length, and a gzip's checksum, in constant memory.
    stream.seek(start + size - 1)
    tail = len(stream.read(2))
    if tail != 1:
        promise = f"the header promises shape {shape} in {size:,} bytes"
        if tail > 1:
            raise ValueError(f"too long: {promise}, but more follow")
        raise ValueError(
            f"truncated: {promise}, but {stream.seek(0, io.SEEK_END) - start:,} follow"
        )
    stream.seek(start)
    return np.frombuffer(stream.read(size), dtype).astype(dtype.newbyteorder("=")).reshape(shape)


def _read_header(stream: io.BufferedIOBase) -> tuple[np.dtype[Any], tuple[int, ...]]:
    def take(count: int) -> bytes:
        field = stream.read(count)
        if len(field) < count:
            raise ValueError(f"truncated: the header ends after {stream.tell()} bytes")
        return field

    magic = take(4)
    zero, code, axes = struct.unpack(">HBB", magic)
    if zero != 0 or code not in _DTYPES:
        raise ValueError(f"not an IDX file: it starts with {magic!r}")
    if not 1 <= axes <= _MAX_AXES:
        raise ValueError(f"the header gives {axes} axes, but 1 to {_MAX_AXES} are allowed")
    dtype, shape = np.dtype(_DTYPES[code]), struct.unpack(f">{axes}I", take(4 * axes))
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > _MAX_GIB << 30:
        raise ValueError(f"the header's shape {shape} is past the limit of {_MAX_GIB} GiB")
    return dtype, shape
