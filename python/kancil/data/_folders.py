"""Folders of image files, with a subfolder for each class."""

import hashlib
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from kancil.data._batches import default_workers
from kancil.data._dataset import Indices
from kancil.data._images import ImageDataset, inspect
from kancil.data._source import Source, listed

_SMALLEST_SIDE, LARGEST_SIDE = 8, 224

_TRAIN = re.compile("train(ing)?")
_HELD = ("val", "valid", "validation", "test", "testing")  # by preference
_CLUTTER = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found")
# Some of these cannot be read, which their owner should be told.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
_CHUNK = 256

Files = dict[str, dict[str, bytes]]  # by class, the digest of each path
_T = TypeVar("_T")


def read_folder(folder: Path) -> Source:
    """Decodes every image once, so that the counts are final before training is planned."""
    check = _Check()
    parts = [check.readable(part) for part in _parts(_unwrapped(folder))]
    classes = sorted(parts[0])
    if not classes:
        raise ValueError(
            f"{folder}: has no IDX files, no .npy files, and no subfolder with readable images: "
            "put each class's images in a subfolder of its own"
        )
    if unknown := sorted(parts[-1].keys() - set(classes)):
        raise ValueError(f"{folder}: has held-out but no training images of {listed(unknown)}")
    side = int(np.median(check.sides))
    shape = (1 if check.grey else 3, *[min(max(side, _SMALLEST_SIDE), LARGEST_SIDE)] * 2)
    train, *held = (
        ImageDataset(
            [path for name in classes for path in part.get(name, ())],
            np.repeat(np.arange(len(classes)), [len(part.get(name, ())) for name in classes]),
            classes,
            image_shape=shape,
        )
        for part in parts
        if part
    )
    _warn_of_copies(parts[0], parts[1] if held else {})
    originals = _originals([parts[0][name] for name in classes])
    return Source(train, held[0] if held else None, side, check.skipped, originals)


def _originals(classes: Sequence[dict[str, bytes]]) -> Indices:
    """For each file, the index of the first in its class that has the same bytes."""
    indices: list[int] = []
    for files in classes:
        first: dict[bytes, int] = {}
        indices += [first.setdefault(d, i) for i, d in enumerate(files.values(), len(indices))]
    return np.array(indices, np.intp)


def _warn_of_copies(train: Files, held: Files) -> None:
    def warn(problem: str, pairs: list[tuple[str, str]]) -> None:
        if pairs:
            _warn(f"{problem}: {len(pairs):,}, such as {pairs[0][0]}, a copy of {pairs[0][1]}")

    known: dict[bytes, str] = {}

    def copies(files: dict[str, bytes]) -> list[tuple[str, str]]:
        return [(path, known[digest]) for path, digest in files.items() if digest in known]

    disputed = []
    for files in train.values():
        disputed += copies(files)
        known |= {digest: path for path, digest in files.items()}
    warn("images that are in two classes", disputed)
    leaked = [pair for files in held.values() for pair in copies(files)]
    warn("held-out images that are also training images", leaked)


def has_classes(folder: Path) -> bool:
    return len(_subfolders(folder)) > 1


def image_files(folder: Path, inside: frozenset[str] = frozenset()) -> Iterator[str]:
    """Those at any depth, in an order that is the same on every file system."""
    real = os.path.realpath(folder)
    if real in inside:  # a link that leads back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from image_files(Path(entry), inside | {real})
        elif _is_image(entry):
            yield entry.path


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    return sorted(visible, key=lambda entry: (_text(entry.name), entry.name))


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.rstrip().lower().endswith(_SUFFIXES) and not entry.is_dir()


def _text(name: str) -> str:
    """macOS stores an accent apart from its letter, and an old archive's names are not UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _subfolders(folder: Path) -> list[Path]:
    """Those with an image somewhere in them."""
    above = frozenset([os.path.realpath(folder)])
    folders = (Path(entry) for entry in _entries(folder) if entry.is_dir())
    return [path for path in folders if any(image_files(path, above))]


def _unwrapped(folder: Path) -> Path:
    """Unpacking `photos.zip` often gives `photos/photos`."""
    inner = _subfolders(folder)
    wraps = [path.name for path in inner] == [folder.name] and _subfolders(inner[0])
    return inner[0] if wraps and not any(map(_is_image, _entries(folder))) else folder


def _counterparts(train: Path, folders: Sequence[Path]) -> list[Path]:
    """Those named as its held-out part would be, such as `test_set` for `training_set`."""
    names = [_TRAIN.sub(word, train.name.lower()) for word in _HELD]
    return [path for name in names for path in folders if path.name.lower() == name]


def _parts(folder: Path) -> list[Path]:
    """The folder that has the training classes, then that of the held-out ones, if any."""
    subfolders = _subfolders(folder)
    train = [
        path
        for path in subfolders
        if (word := _TRAIN.search(path.name.lower()))
        and (word[0] == word.string or _counterparts(path, subfolders))
    ]
    if not train:
        _warn_if_a_level_too_high(folder, subfolders)
        return [folder]
    held = _counterparts(train[0], subfolders)
    if not _subfolders(train[0]):
        if held:
            raise ValueError(
                f"{folder}: {train[0].name} and {held[0].name} have no class folders: put each "
                "class's images in a subfolder of its own, or if these are classes, rename one"
            )
        return [folder]
    if len(train) > 1:
        raise ValueError(f"{folder}: has both {train[0].name} and {train[1].name}: rename one")
    if not held and len(subfolders) > 1:
        if any(map(_is_image, _entries(train[0]))):
            return [folder]  # trains, beside buses and cars
        raise ValueError(
            f"{folder}: {train[0].name} may be a class or the training set, since it has no "
            f"{_HELD[0]} beside it: rename it, or give {train[0]} as the data"
        )
    parts = [train[0], *[path for path in held if _subfolders(path)][:1]]
    if unused := [path.name for path in subfolders if path not in parts]:
        _warn(f"{folder}: {listed(unused)} left unused")
    return [_unwrapped(part) for part in parts]


def _warn_if_a_level_too_high(folder: Path, classes: Sequence[Path]) -> None:
    inner = [{path.name for path in _subfolders(outer)} for outer in classes]
    if len(inner) > 1 and len(shared := set.intersection(*inner)) > 1:
        _warn(
            f"{folder}: the classes are {listed([path.name for path in classes])}, "
            f"not the folders {listed(sorted(shared))} that each of them has"
        )


class _Check:
    """Sorts out the files that cannot be read, and notes what the others are like."""

    def __init__(self) -> None:
        self.sides: list[int] = []
        self.grey, self.skipped = True, 0

    def readable(self, folder: Path) -> Files:
        from tqdm import tqdm

        subfolders, above = _subfolders(folder), frozenset([os.path.realpath(folder)])
        loose = [entry.name for entry in _entries(folder) if _is_image(entry)]
        if loose and subfolders:
            _warn(f"{folder}: skipped {listed(loose)}: not in a class's subfolder")
            self.skipped += len(loose)
        found = [(_text(path.name), list(image_files(path, above))) for path in subfolders]
        total = sum(len(paths) for _, paths in found)
        files: Files = {}
        problems: list[str] = []
        with (
            ThreadPoolExecutor(default_workers()) as pool,
            tqdm(
                desc="Checking", total=total, unit="img", leave=False, disable=None, delay=1
            ) as bar,
        ):
            for name, paths in found:
                for start in range(0, len(paths), _CHUNK):
                    chunk = paths[start : start + _CHUNK]
                    if kept := self._sorted_out(chunk, pool, problems):
                        files.setdefault(name, {}).update(kept)
                    bar.update(len(chunk))
        for problem in problems:  # once the bar is out of the way
            _warn(f"skipped {problem}")
        self.skipped += len(problems)
        return files

    def _sorted_out(
        self, paths: Sequence[str], pool: ThreadPoolExecutor, problems: list[str]
    ) -> dict[str, bytes]:
        kept = {}
        for path, result in zip(paths, pool.map(partial(attempt, _survey), paths), strict=True):
            if isinstance(result, str):
                problems.append(result)
            else:
                side, grey, kept[path] = result
                self.sides.append(side)
                self.grey &= grey
        return kept


def _survey(path: str) -> tuple[int, bool, bytes]:
    side, grey = inspect(path)
    with open(path, "rb") as file:
        return side, grey, hashlib.file_digest(file, "blake2b").digest()[:12]


def attempt(read: Callable[[str], _T], path: str) -> _T | str:
    """What `read` makes of an image file, or else why the file cannot be read."""
    try:
        return read(path)
    except OSError as error:
        return f"{path}: {error.strerror}"
    except ValueError as error:
        return str(error)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
