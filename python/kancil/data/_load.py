"""Telling the formats apart."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from kancil import _checks
from kancil.data import _arrays, _folders, _idx
from kancil.data._dataset import Dataset
from kancil.data._source import Source
from kancil.data._window import checked_shape


def load(
    path: str | os.PathLike[str], *, held_out: float = 0.2, image_shape: Sequence[int] | None = None
) -> tuple[Dataset, Dataset]:
    """The training and held-out sets in a folder of images, of IDX or .npy files, or in an .npz.

    If the data have no held-out part, that is the share `held_out` of each class, the same images
    every time. `image_shape` is (1 or 3, height, width). By default arrays keep theirs, and image
    files become squares of their median shorter side, from 8 to 224, and grey if all are grey.
    An image file that cannot be read is skipped, with a warning.
    """
    if not 0 < _checks.real("load", "held_out", held_out) < 1:
        raise ValueError(f"load: held_out must be above 0 and below 1, not {held_out}")
    shape = None if image_shape is None else checked_shape("load", image_shape)
    source = read_source(Path(path))
    warn_of_skipped(source.skipped)
    return (source.resized(shape) if shape else source).split(held_out)


def read_source(path: Path) -> Source:
    path.stat()
    if path.is_dir():
        if _idx.is_in(path):
            return Source(*_idx.load_idx(path))
        if not _arrays.npy_files(path):
            return _folders.read_folder(path)
        if _folders.has_classes(path):
            raise ValueError(
                f"{path}: has both .npy files and folders of images: move the .npy files away, "
                "or to use them, give one as the data"
            )
        return _arrays.read_npy(path)
    reader = {".npz": _arrays.read_npz, ".npy": _arrays.read_npy}.get(path.suffix.lower())
    if reader is None or not path.is_file():
        raise ValueError(f"{path}: is not a folder, an .npz file or an .npy file")
    return reader(path)


def warn_of_skipped(count: int) -> None:
    if count:
        warnings.warn(f"skipped {count:,} image{'s' * (count > 1)} in all", stacklevel=3)
