"""The data that `--data` names."""

import argparse
import os
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from kancil import data
from kancil.data._load import read_source
from kancil.data._source import Part, Reading, Source, without_copies

_DIGITS_WHITE = 16
_VERSION_1_SAMPLE_BYTES = 4096


def reading(args: argparse.Namespace, version: int) -> Reading:
    """A run's data are read as its format's version had it."""
    columns, old = args.labels and tuple(map(str.strip, args.labels.split(","))), version == 1
    return Reading(args.channels, args.class_level, columns, args.label_kind, narrow=old, guess=old)


def read(path: Path | None, how: Reading) -> Source:
    if path is not None:
        return read_source(path, how)
    train, held = map(Part.of_arrays, data.load_digits())
    levels = train.levels._replace(scale=_DIGITS_WHITE / 255, exact=False)
    return Source(
        replace(train, find_levels=lambda: levels), replace(held, find_levels=lambda: levels)
    )


def apart(source: Source, train: Part, held: Part) -> tuple[Part, Part]:
    """With no image on both sides. Arrays that are all also in training are taken out of that."""
    if source.side is None and np.isin(held.digests, train.digests).all():
        others = ~np.isin(train.digests, held.digests)
        labels = train.images.labels
        if others.any() and (labels.dtype.kind == "f" or np.isin(labels, labels[others]).all()):
            return train.only(others), held
    return train, without_copies(held, train.digests)


def checksum(source: Source, version: int) -> int:
    """Of the training images and labels, then of the held-out ones."""
    crc = 0
    for part in filter(None, (source.train, source.held)):
        if version == 1:
            crc = _version_1_checksum(part.images, crc)
        else:
            crc = zlib.crc32(str(part.images.image_shape).encode(), crc)
            if part.files is None:  # digests are the same on either scale
                crc = zlib.crc32(np.array(part.levels[:5], "<f4").tobytes(), crc)
            crc = zlib.crc32((part.digests if part.files is None else part.files).tobytes(), crc)
        crc = zlib.crc32(part.images.labels.data, crc)
    return crc


def _version_1_checksum(images: data.Dataset, crc: int) -> int:
    if isinstance(images, data.ArrayDataset):
        for chunk in images._chunks():
            crc = zlib.crc32(chunk.tobytes(), crc)
    elif isinstance(images, data.ImageDataset):
        for path in images._paths:
            with open(path, "rb") as file:
                length = file.seek(0, os.SEEK_END)
                file.seek(length // 2)
                sample = file.read(_VERSION_1_SAMPLE_BYTES)
            crc = zlib.crc32(length.to_bytes(8, "little") + sample, crc)
    return crc
