"""NumPy's files: one .npz, or a folder of .npy files, which are mapped instead of read."""

import re
import tokenize
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._dispatch import MEMORY
from kancil.data._dataset import ArrayDataset, with_classes_of
from kancil.data._source import Source, listed

MOST_CLASSES = 100_000

_IMAGES, _LABELS = ("x", "images", "data"), ("y", "labels", "targets")
_TRAIN, _HELD = ("train", ""), ("val", "valid", "validation", "test")

Array = NDArray[Any]


def npy_files(folder: Path) -> dict[str, Path]:
    """By name, if they include training images."""
    files = {p.stem: p for p in sorted(folder.iterdir()) if p.suffix.lower() == ".npy"}
    return files if any(_named(files, part, _IMAGES) for part in _TRAIN) else {}


def read_npy(path: Path) -> Source:
    """`path` is the folder, or one of its files."""
    files = npy_files(path if path.is_dir() else path.parent)
    with _naming(path):
        if not path.is_dir() and path.stem not in sum(_pairs(files or [path.stem]), ()):
            raise ValueError("is not one of the arrays of its folder's data set")
        return _source(files, lambda name: np.lib.format.open_memmap(files[name], mode="r"))


def read_npz(path: Path) -> Source:
    with _naming(path), zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MEMORY:
            raise ValueError(
                f"unpacks to {size >> 20:,} MiB, past this machine's memory: unzip it, and give "
                "the folder, whose .npy files are read as needed"
            )
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def read(name: str) -> Array:
            with archive.open(members[name]) as file:
                return np.lib.format.read_array(file, allow_pickle=False)

        return _source(members, read)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError) as error:
        raise ValueError(f"{path}: is damaged, or is not NumPy's: {error}") from None


def _named(names: Collection[str], part: str, kinds: tuple[str, ...]) -> list[str]:
    wanted = [{kind, part} - {""} for kind in kinds]
    return [name for name in names if set(re.split(r"[-_ ]", name.lower())) in wanted]


def _pairs(names: Collection[str]) -> list[tuple[str, ...]]:
    """The names of the training images and labels, then those of the held-out ones, if any."""
    pairs = []
    for parts in (_TRAIN, _HELD):
        for part in parts:
            images, labels = _named(names, part, _IMAGES), _named(names, part, _LABELS)
            if len(images) > 1 or len(labels) > 1:
                raise ValueError(f"cannot choose among the arrays {listed(images + labels)}")
            if images and labels:
                pairs.append((*images, *labels))
                break
        if not pairs:
            raise ValueError(
                "needs arrays named images and labels, or x_train and y_train, "
                f"but has {listed(list(names)) or 'none'}"
            )
    return pairs


def _source(names: Collection[str], read: Callable[[str], Array]) -> Source:
    pairs = _pairs(names)
    labels = [_one_per_image(name, read(name)) for _, name in pairs]
    classes = None
    if any(part.dtype.kind == "U" for part in labels):
        classes = sorted(set(labels[0].astype(str).tolist()))
        if unknown := sorted(set(labels[-1].astype(str).tolist()) - set(classes)):
            raise ValueError(f"has held-out but no training images of {listed(unknown)}")
        labels = [np.searchsorted(classes, part.astype(str)) for part in labels]
    train, *held = (
        ArrayDataset(_channels_first(name, read(name)), part, classes)
        for (name, _), part in zip(pairs, labels, strict=True)
    )
    if train.num_classes > MOST_CLASSES:
        raise ValueError(f"has {train.num_classes:,} classes, past the limit of {MOST_CLASSES:,}")
    for (name, _), part in zip(pairs, [train, *held], strict=True):
        _check_like(name, part, train)
    return Source(train, with_classes_of(train, held[0]) if held else None)


def _check_like(name: str, part: ArrayDataset, train: ArrayDataset) -> None:
    floats = part.images.dtype.kind == "f"
    if part.image_shape != train.image_shape or floats != (train.images.dtype.kind == "f"):
        raise ValueError(
            f"training images are {train.images.dtype} of shape {train.image_shape}, "
            f"but {name} has {part.images.dtype} of shape {part.image_shape}"
        )
    if part.num_classes > train.num_classes:
        raise ValueError(
            f"{name} has label {part.num_classes - 1}, "
            f"but training labels end at {train.num_classes - 1}"
        )
    if floats and not all(np.isfinite(c).all() for c in part._chunks(np.arange(len(part)))):
        raise ValueError(f"{name} has values that are NaN or infinite")


def _channels_first(name: str, images: Array) -> Array:
    if images.ndim == 3:
        return images[:, None]
    if images.ndim != 4:
        raise ValueError(
            f"{name} must have shape (N, H, W), (N, C, H, W) or (N, H, W, C), not {images.shape}"
        )
    return images.transpose(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images


def _one_per_image(name: str, labels: Array) -> Array:
    """Integers, or class names."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        texts = np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
        return np.array([unicodedata.normalize("NFC", text) for text in texts.tolist()], str)
    if labels.dtype.kind in "biuf":
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
        if labels.ndim == 1 and ((np.abs(labels) < 2**31) & (labels == np.floor(labels))).all():
            return labels.astype(np.int64)
    raise ValueError(
        f"{name} must hold a whole number, a name or a one-hot row for each image, "
        f"but is {labels.dtype} of shape {labels.shape}"
    )
