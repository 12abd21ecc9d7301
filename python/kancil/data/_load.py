"""Telling the formats apart."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from kancil._engine import checks
from kancil.data import _arrays, _folders, _idx, _layout
from kancil.data._dataset import Dataset
from kancil.data._source import Part, Reading, Source, without_copies
from kancil.data._window import checked_shape


def load(
    path: str | os.PathLike[str],
    *,
    held_out: float = 0.2,
    image_shape: Sequence[int] | None = None,
    channels: str | None = None,
    class_level: int | None = None,
) -> tuple[Dataset, Dataset]:
    """The training and held-out sets in a folder of images, of IDX or .npy files, or in an .npz.

    If the data have no held-out part, that is the share `held_out` of each class, the same images
    every time. `image_shape` is (1 or 3, height, width). By default arrays keep theirs, and image
    files become squares of their median shorter side, from 8 to 224, and grey if all are grey.
    An image file that cannot be read is skipped, with a warning.

    Ambiguous data raise `ValueError`, until `channels` says whether an array has them "first" or
    "last", or `class_level` how many folders down the classes are.
    """
    if not 0 < checks.real("load", "held_out", held_out) < 1:
        raise ValueError(f"load: held_out must be above 0 and below 1, not {held_out}")
    shape = None if image_shape is None else checked_shape("load", image_shape)
    if channels not in (None, "first", "last"):
        raise ValueError(f'load: channels must be "first" or "last", not {channels!r}')
    if class_level is not None:
        class_level = checks.integer("load", "class_level", class_level)
    source = read_source(Path(path), Reading(channels, class_level))
    warn_of_skipped(source.skipped)
    train, held = (source.resized(shape) if shape else source).split(held_out)
    return train.images, (without_copies(held, train.digests) if source.side else held).images


def read_source(path: Path, reading: Reading) -> Source:
    path.stat()
    if path.is_dir():
        if _idx.is_in(path):
            return _read_idx(path, reading)
        if not _arrays.npy_files(path):
            return _folders.read_folder(path, reading)
        if _layout.has_classes(path):
            raise ValueError(
                f"{path}: has both .npy files and folders of images: move the .npy files away, "
                "or to use them, give one as the data"
            )
        return _arrays.read_npy(path, reading)
    reader = {".npz": _arrays.read_npz, ".npy": _arrays.read_npy}.get(path.suffix.lower())
    if reader is None or not path.is_file():
        raise ValueError(f"{path}: is not a folder, an .npz file or an .npy file")
    return reader(path, reading)


def _read_idx(folder: Path, reading: Reading) -> Source:
    train, held = map(Part.of_arrays, _idx.load_idx(folder))
    if not (reading.guess or train.levels.agrees_with(held.levels)):
        raise ValueError(
            f"{folder}: training images have values from {train.levels}, "
            f"but test images from {held.levels}: put both on one scale"
        )
    return Source(train, held)


def warn_of_skipped(count: int) -> None:
    if count:
        warnings.warn(f"skipped {count:,} image{'s' * (count > 1)} in all", stacklevel=3)
