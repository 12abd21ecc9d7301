"""Folders of image files, with a subfolder for each class."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kancil.data._batches import decoders, default_workers
from kancil.data._dataset import Indices
from kancil.data._decode import decode_opened, opened
from kancil.data._images import ImageDataset
from kancil.data._layout import Layout, Listing, class_name
from kancil.data._levels import Levels, bulk_reach, narrower_depth
from kancil.data._source import Part, Reading, Source, digest, digest_of_values, listed
from kancil.data._window import Shape

_SMALLEST_SIDE, LARGEST_SIDE = 8, 224
# A JPEG is surveyed coarsely, but with enough pixels to tell it from others.
_SURVEY_SIDE = 28
# A task for each small file would cost as much as decoding it.
_TASKS, _MOST_IN_TASK = 32, 16
_STRAYS_NAMED = 5

_T = TypeVar("_T")


class File(NamedTuple):
    path: str
    side: int
    grey: bool
    deep: bool
    low: float
    high: float
    bulk: float  # of a deep file, the `bulk_reach`
    of_values: int  # digests
    of_bytes: int


_Classes = dict[str, list[File]]


def read_folder(folder: Path, reading: Reading) -> Source:
    """Decodes every image once, so that the counts are final before training is planned."""
    listings = Layout(reading).parts(folder)
    found = [_readable(listing, reading) for listing in listings]
    classes = sorted(found[0])
    if not classes:
        raise ValueError(
            f"{folder}: has no IDX files, no .npy files, and no subfolder with readable images: "
            "put each class's images in a subfolder of its own"
        )
    if unknown := sorted(found[-1].keys() - set(classes)):
        raise ValueError(f"{folder}: has held-out but no training images of {listed(unknown)}")
    files = [file for part in found for members in part.values() for file in members]
    side, shape = side_and_shape(files)
    train, *held = (_part(part, classes, shape, reading.narrow) for part in found if part)
    if not reading.guess:
        names = [name for part in found for name, members in part.items() for _ in members]
        check_scales(folder, files, names, train, held)
    _warn_of_disputed(found[0])
    skipped = sum(len(x.strays) + sum(len(paths) for _, paths in x.classes) for x in listings)
    originals = _originals([found[0][name] for name in classes])
    return Source(train, held[0] if held else None, side, skipped - len(files), originals)


def side_and_shape(files: Sequence[File]) -> tuple[int, Shape]:
    side = int(np.median([file.side for file in files]))
    channels = 1 if all(file.grey for file in files) else 3
    return side, (channels, *[min(max(side, _SMALLEST_SIDE), LARGEST_SIDE)] * 2)


def _part(found: _Classes, classes: Sequence[str], shape: Shape, narrow: bool) -> Part:
    files = [file for name in classes for file in found.get(name, ())]
    labels = np.repeat(np.arange(len(classes)), [len(found.get(name, ())) for name in classes])
    return part_of(files, labels, classes, shape, narrow)


def part_of(
    files: Sequence[File], labels: Any, classes: Sequence[str], shape: Shape, narrow: bool = False
) -> Part:
    images = ImageDataset([file.path for file in files], labels, classes, image_shape=shape)
    images._narrow = narrow
    values, contents = np.array([(x.of_values, x.of_bytes) for x in files], np.int64).T
    levels = _levels(files)
    return Part(images, lambda: values, lambda: levels, contents)


def _levels(files: Sequence[File]) -> Levels:
    lows, highs = np.array([(file.low, file.high) for file in files]).T
    return Levels.of_files(lows, highs, all(file.deep for file in files))


def check_scales(
    folder: Path, files: Sequence[File], classes: Sequence[object], train: Part, held: list[Part]
) -> None:
    """`classes` has each file's."""
    deep, shallow = [x for x in files if x.deep], [x for x in files if not x.deep]
    if deep and shallow and not _levels(deep).agrees_with(_levels(shallow)):
        raise ValueError(
            f"{folder}: with white as 255, its 8-bit images, such as {shallow[0].path}, are from "
            f"{_levels(shallow)}, but its deeper ones, such as {deep[0].path}, from "
            f"{_levels(deep)}: save all on one scale"
        )
    if held and not train.levels.agrees_with(held[0].levels):
        raise ValueError(
            f"{folder}: with white as 255, the training images are from {train.levels}, but the "
            f"held-out ones from {held[0].levels}: save all on one scale"
        )
    _check_depths(folder, [(name, x) for name, x in zip(classes, files, strict=True) if x.deep])


def _check_depths(folder: Path, deep: Sequence[tuple[object, File]]) -> None:
    if not deep:
        return
    ends = np.array([(x.low, x.high, x.bulk) for _, x in deep]).T
    if mixed := narrower_depth(*ends, classes=np.array([name for name, _ in deep])):
        bits, dim, bright = mixed
        raise ValueError(
            f"{folder}: some images, such as {deep[dim][1].path}, seem to have {bits} bits in 16, "
            f"but others, such as {deep[bright][1].path}, go far past that: save all on one scale, "
            "or if they are, as NumPy arrays"
        )


def _originals(classes: Sequence[list[File]]) -> Indices:
    """For each file, the index of the first of its copies in its class."""
    indices: list[int] = []
    for files in classes:
        first: dict[int, int] = {}
        indices += [first.setdefault(x.of_values, i) for i, x in enumerate(files, len(indices))]
    return np.array(indices, np.intp)


def _warn_of_disputed(train: _Classes) -> None:
    known: dict[int, str] = {}
    pairs = []
    for files in train.values():
        pairs += [(file.path, known[file.of_values]) for file in files if file.of_values in known]
        known |= {file.of_values: file.path for file in files}
    if pairs:
        _warn(
            f"images that are in two classes: {len(pairs):,}, "
            f"such as {pairs[0][0]}, a copy of {pairs[0][1]}"
        )


def _readable(listing: Listing, reading: Reading) -> _Classes:
    """Names the files that cannot be read, and notes what the others are like."""
    paths = [path for _, paths in listing.classes for path in paths]
    results = iter(list(surveyed(paths, reading.narrow)))
    for problem in listing.strays[:_STRAYS_NAMED]:
        _warn(f"skipped {problem}")
    if (more := len(listing.strays) - _STRAYS_NAMED) > 0:
        _warn(f"skipped {more:,} more outside the class folders")
    found: _Classes = {}
    for folder, paths in listing.classes:
        mine = [next(results) for _ in paths]
        if files := [result for result in mine if isinstance(result, File)]:
            found.setdefault(class_name(folder), []).extend(files)
        elif not reading.guess:
            raise ValueError(
                f"{folder}: the class has no readable image; the first is {mine[0]}. "
                "Convert its files, or move the folder away"
            )
        for result in mine:
            if isinstance(result, str):
                _warn(f"skipped {result}")
    return found


def surveyed(paths: Sequence[str], narrow: bool) -> Iterator[File | str]:
    from tqdm import tqdm

    def survey(task: Sequence[str]) -> list[File | str]:
        return [attempt(partial(_survey, narrow=narrow), path) for path in task]

    size = min(len(paths) // _TASKS + 1, _MOST_IN_TASK)
    tasks = [paths[start : start + size] for start in range(0, len(paths), size)]
    with (
        decoders(default_workers()) as pool,
        tqdm(None, "Checking", len(paths), unit="img", leave=False, disable=None, delay=1) as bar,
    ):
        for start in range(0, len(tasks), _TASKS):
            for results in pool.map(survey, tasks[start : start + _TASKS]):
                yield from results
                bar.update(len(results))


def _survey(path: str, narrow: bool) -> File:
    """Only decoding shows that a file is whole."""
    with opened(path) as file:
        image = decode_opened(file, path, _SURVEY_SIDE, narrow)
        file.seek(0)
        of_bytes = digest(hashlib.file_digest(file, "sha256").digest())
    values = image.values()
    low, high = float(values.min()), float(values.max())
    bulk = bulk_reach(values) if image.deep else high
    of_values = of_bytes if narrow else digest_of_values(values)  # narrowing makes images equal
    return File(path, image.side, image.grey, image.deep, low, high, bulk, of_values, of_bytes)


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
