"""Telling the formats apart."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from kancil._engine import checks
from kancil.data import _arrays, _folders, _idx, _layout, _table
from kancil.data._dataset import Dataset
from kancil.data._source import LABEL_KINDS, Part, Reading, Source, listed, without_copies
from kancil.data._window import checked_shape


def load(
    path: str | os.PathLike[str],
    *,
    held_out: float = 0.2,
    image_shape: Sequence[int] | None = None,
    channels: str | None = None,
    class_level: int | None = None,
    labels: str | Sequence[str] | None = None,
    label_kind: str | None = None,
) -> tuple[Dataset, Dataset]:
    """The training and held-out sets in a folder of images, IDX or .npy files, an .npz or a CSV.

    If the data have no held-out part, that is the share `held_out` of each class, the same images
    every time. `image_shape` is (1 or 3, height, width). By default arrays keep theirs, and image
    files become squares of their median shorter side, from 8 to 224, and grey if all are grey.
    An image file that cannot be read is skipped, with a warning.

    Ambiguous data raise `ValueError`, until `channels` says whether an array has them "first" or
    "last", or `class_level` how many folders down the classes are, or `labels` which columns of a
    CSV count, or `label_kind` whether they hold "classes", several labels ("multi") or "numbers".
    """
    if not 0 < checks.real("load", "held_out", held_out) < 1:
        raise ValueError(f"load: held_out must be above 0 and below 1, not {held_out}")
    shape = None if image_shape is None else checked_shape("load", image_shape)
    if channels not in (None, "first", "last"):
        raise ValueError(f'load: channels must be "first" or "last", not {channels!r}')
    if class_level is not None:
        class_level = checks.integer("load", "class_level", class_level)
    if label_kind is not None:
        label_kind = checks.choice("load", "label_kind", label_kind, LABEL_KINDS)
    columns = (labels,) if isinstance(labels, str) else tuple(labels or ())
    source = read_source(Path(path), Reading(channels, class_level, columns, label_kind))
    warn_of_skipped(source.skipped)
    train, held = (source.resized(shape) if shape else source).split(held_out)
    return train.images, (without_copies(held, train.digests) if source.side else held).images


def read_source(path: Path, reading: Reading) -> Source:
    path.stat()
    if path.is_dir():
        if _idx.is_in(path):
            return _read_idx(path, reading)
        if not _arrays.npy_files(path):
            if (tables := _table.tables_in(path)) and not _layout.has_classes(path):
                if len(tables) > 1:
                    raise ValueError(f"{path}: has {listed([x.name for x in tables])}: give one")
                return _table.read_table(tables[0], reading)
            return _folders.read_folder(path, reading)
        if _layout.has_classes(path):
            raise ValueError(
                f"{path}: has both .npy files and folders of images: move the .npy files away, "
                "or to use them, give one as the data"
            )
        return _arrays.read_npy(path, reading)
    readers = {".npz": _arrays.read_npz, ".npy": _arrays.read_npy}
    reader = (readers | dict.fromkeys(_table.SUFFIXES, _table.read_table)).get(path.suffix.lower())
    if reader is None or not path.is_file():
        raise ValueError(f"{path}: is not a folder, nor an .npz, .npy or .csv file")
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
