"""The data that `--data` names."""

import zlib
from pathlib import Path

import numpy as np

from kancil import data
from kancil.data._load import read_source
from kancil.data._source import Source

_DIGITS_WHITE = 16
# Arrays that end a little above 1 are not very dark pixels from 0 to 255.
_LEAST_WHITE = 32


def read(path: Path | None) -> tuple[Source, float | None]:
    """The data, and their values' ratio to pixels of 0 to 255, if that is known."""
    if path is None:
        return Source(*data.load_digits()), _DIGITS_WHITE / 255
    source = read_source(path)
    if not isinstance(source.train, data.ArrayDataset) or source.train.images.dtype == np.uint8:
        return source, 1.0
    low, high = source.train.images.min(), source.train.images.max()
    if low >= 0 and high <= 1:
        return source, 1 / 255
    return source, 1.0 if low >= 0 and _LEAST_WHITE <= high <= 255 else None


def checksum(source: Source) -> int:
    """Of the training images and labels, then of the held-out ones."""
    crc = 0
    for part in (source.train, source.held):
        if part is not None:
            crc = zlib.crc32(part.labels.data, part._checksum(np.arange(len(part)), crc))
    return crc
