"""NumPy's files: one .npz, or a folder of .npy files, which are read as needed."""

import re
import tokenize
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._engine.dispatch import MEMORY
from kancil.data._dataset import ArrayDataset, with_classes_of
from kancil.data._npy import NpyDataset, NpyFile
from kancil.data._source import Part, Reading, Source, listed

MOST_CLASSES = 100_000

_IMAGES, _LABELS = ("x", "images", "data"), ("y", "labels", "targets")
_TRAIN, _HELD = ("train", ""), ("val", "valid", "validation", "test")
_SEEMS_HELD = re.compile(
    r"(?<![a-z])[xy]?(val(id(ation|ate)?)?|test(ing)?|dev|eval|h[eo]ld(out)?"
    r"|(tst|te|vld|va)(?![a-z]))([xy]|set|data|im[a-z]*|labels?)?(?![a-z])"
)
_MOST_USUAL_CHANNELS = 4

Array = NDArray[Any]


def npy_files(folder: Path) -> dict[str, Path]:
    """By name, if they include training images."""
    files = {p.stem: p for p in sorted(folder.iterdir()) if p.suffix.lower() == ".npy"}
    files = {name: path for name, path in files.items() if not name.startswith(".")}
    return files if _named(files, _TRAIN, _IMAGES) else {}


def read_npy(path: Path, reading: Reading) -> Source:
    """`path` is the folder, or one of its files."""
    files = npy_files(path if path.is_dir() else path.parent)
    with _naming(path):
        pairs = _pairs(files or [path.stem], reading)
        if not path.is_dir() and path.stem not in sum(pairs, ()):
            raise ValueError("is not one of the arrays of its folder's data set")
        return _source(pairs, lambda name: NpyFile(files[name]), reading)


def read_npz(path: Path, reading: Reading) -> Source:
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

        return _source(_pairs(members, reading), read, reading)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, tokenize.TokenError) as error:
        raise ValueError(f"{path}: is damaged, or is not NumPy's: {error}") from None


def _named(names: Collection[str], parts: Collection[str], kinds: tuple[str, ...]) -> list[str]:
    wanted = [{kind, part} - {""} for kind in kinds for part in parts]
    return [name for name in names if set(re.split(r"[-_ ]", name.lower())) in wanted]


def _pair(names: Collection[str], choices: list[tuple[str, ...]]) -> tuple[str, ...]:
    """The images and labels of the first choice of words that has both."""
    for parts in choices:
        images, labels = _named(names, parts, _IMAGES), _named(names, parts, _LABELS)
        if len(images) > 1 or len(labels) > 1:
            raise ValueError(f"cannot choose among the arrays {listed(images + labels)}")
        if images and labels:
            return *images, *labels
    return ()


def _pairs(names: Collection[str], reading: Reading) -> list[tuple[str, ...]]:
    """The names of the training images and labels, then those of the held-out ones, if any."""
    if not (train := _pair(names, [(word,) for word in _TRAIN])):
        raise ValueError(
            "needs arrays named images and labels, or x_train and y_train, "
            f"but has {listed(list(names)) or 'none'}"
        )
    choices: list[tuple[str, ...]] = [(word,) for word in _HELD]
    if not reading.guess:
        choices.insert(-1, _HELD[:-1])  # three spellings of one word
    if held := _pair(names, choices):
        return [train, held]
    words = {name: re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in names}
    if not reading.guess and (stray := [x for x in names if _SEEMS_HELD.search(words[x])]):
        raise ValueError(
            f"cannot make held-out images and labels of {listed(stray)}: name a pair x_val and "
            "y_val, or remove them to hold out a share of the training images"
        )
    return [train]


def _source(
    pairs: list[tuple[str, ...]], read: Callable[[str], Array | NpyFile], reading: Reading
) -> Source:
    def whole(name: str) -> Array:
        return array.whole() if isinstance(array := read(name), NpyFile) else array

    def dataset(name: str, labels: Array) -> ArrayDataset:
        array = read(name)
        arranged = _channels_first(name, array.shape, reading)
        if isinstance(array, NpyFile):
            return NpyDataset(array, arranged, labels, classes)
        return ArrayDataset(arranged(array), labels, classes)

    labels = [_one_per_image(name, whole(name), reading.label_kind) for _, name in pairs]
    if reading.label_kind is None and any(part.dtype.kind == "f" for part in labels):
        labels = [_one_per_image(name, whole(name), "numbers") for _, name in pairs]
    if labels[0].shape[1:] != labels[-1].shape[1:]:
        raise ValueError(f"has labels of shapes {labels[0].shape} and {labels[-1].shape}")
    classes = None
    if any(part.dtype.kind == "U" for part in labels):
        classes = sorted(set(labels[0].astype(str).tolist()))
        if unknown := sorted(set(labels[-1].astype(str).tolist()) - set(classes)):
            raise ValueError(f"has held-out but no training images of {listed(unknown)}")
        labels = [np.searchsorted(classes, part.astype(str)) for part in labels]
    sets = [dataset(name, part) for (name, _), part in zip(pairs, labels, strict=True)]
    if (count := sets[0].num_classes) > MOST_CLASSES:
        raise ValueError(f"has {count:,} classes, past the limit of {MOST_CLASSES:,}")
    train, *held = parts = list(map(Part.of_arrays, sets))
    for (name, _), images, part in zip(pairs, sets, parts, strict=True):
        _check_like(name, images, sets[0])
        if images.images.dtype.kind == "f" and not np.isfinite(part.levels[:2]).all():
            raise ValueError(f"{name} has values that are NaN or infinite")
    if not held:
        return Source(train, None)
    with_classes_of(sets[0], sets[1])
    if not (reading.guess or train.levels.agrees_with(held[0].levels)):
        raise ValueError(
            f"{pairs[0][0]} has values from {train.levels}, but {pairs[1][0]} from "
            f"{held[0].levels}: put both on one scale"
        )
    return Source(train, held[0])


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


def _channels_first(
    name: str, shape: tuple[int, ...], reading: Reading
) -> Callable[[Array], Array]:
    """What makes (N, C, H, W) of those images, or of some of them."""
    if len(shape) == 3:
        return partial(np.expand_dims, axis=1)
    if len(shape) != 4:
        raise ValueError(
            f"{name} must have shape (N, H, W), (N, C, H, W) or (N, H, W, C), not {shape}"
        )
    channels = reading.channels or ("last" if shape[3] < shape[1] else "first")
    if not (reading.channels or reading.guess or _shows_its_channels(*shape[1:])):
        raise ValueError(
            f"{name} of shape {shape} may have {shape[1]} channels or {shape[3]}: say which "
            'by --channels first or last, or in Python by channels="first" or "last"'
        )
    return partial(np.transpose, axes=(0, 3, 1, 2) if channels == "last" else (0, 1, 2, 3))


def _shows_its_channels(first: int, middle: int, last: int) -> bool:
    """Whether the shorter outer axis must be the channels: the other choice gives no square."""
    short, long = sorted((first, last))
    if short == 1 and (long == 1 or first == 1):
        return True
    return short not in (middle, long) and (short <= _MOST_USUAL_CHANNELS < long or long == middle)


def _one_per_image(name: str, labels: Array, kind: str | None) -> Array:
    """Integers, class names, or rows of floats."""
    given, of_classes = labels, kind in (None, "classes")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if of_classes and labels.ndim == 1 and labels.dtype.kind in "SU":
        texts = np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
        return np.array([unicodedata.normalize("NFC", text) for text in texts.tolist()], str)
    if of_classes and labels.dtype.kind in "biuf":
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
            labels = labels.argmax(axis=1)
        if labels.ndim == 1 and ((np.abs(labels) < 2**31) & (labels == np.floor(labels))).all():
            return labels.astype(np.int64)
    if kind != "classes" and given.dtype.kind in "biuf" and given.ndim in (1, 2):
        return given.reshape(len(given), -1).astype(np.float64)
    raise ValueError(
        f"{name} must hold a class's index, name or one-hot row, or else numbers, for each image, "
        f"but is {labels.dtype} of shape {labels.shape}"
    )
