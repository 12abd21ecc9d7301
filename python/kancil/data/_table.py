"""A CSV file of image names and labels."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np

from kancil._engine import hints
from kancil.data import _folders, _layout
from kancil.data._sheet import read_sheet
from kancil.data._source import Reading, Source, listed
from kancil.data._targets import Columns, likeliest, targets
from kancil.data._text import naming

SUFFIXES = (".csv", ".tsv")
_PROBED = 20
_OF_ROWS = re.compile(r"|id|index|unnamed: \d+|(image|file)[ _-]?(id|name|path)")
_OF_FILES = re.compile(r"id|name|path|(image|file)[ _-]?(id|name|path)?")
_PADDING = re.compile(r"^\+?0*(?=\d)")
_PARTS = {"train": 0, "training": 0, "test": 2, "testing": 2}
_PARTS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), 1)
_FLAGS = {"false": "train", "0": "train", "true": "val", "1": "val"}


def tables_in(folder: Path) -> list[Path]:
    return [Path(x) for x in _layout.entries_of(folder) if x.name.lower().endswith(SUFFIXES)]


class _Finder:
    """An image by its path from the table, or by its name or stem anywhere below that."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in _layout.image_files(self._folder):
            parts = _layout.name_as_text(os.path.relpath(path, self._folder)).lower().split("/")
            endings = ["/".join(parts[i:]) for i in range(len(parts))]
            for key in {*endings, *(os.path.splitext(ending)[0] for ending in endings)}:
                found[key].append(path)
        return found

    def direct(self, cell: str) -> list[str]:
        path = os.path.join(self._folder, cell.replace("\\", "/"))
        return [path] if os.path.isfile(path) else []

    def __call__(self, cell: str) -> list[str]:
        """A path from another machine is known by its longest ending that is here."""
        parts = PurePath(cell.replace("\\", "/").lower()).parts
        folder = os.path.dirname(cell.replace("\\", "/"))
        is_here = folder not in ("", ".") and (self._folder / folder).is_dir()
        starts = range(1 if is_here and not os.path.isabs(folder) else len(parts))
        endings = (self._by_ending.get("/".join(parts[i:])) for i in starts)
        return self.direct(cell) or next(filter(None, endings), [])

    def only(self, cell: str, line: int) -> str:
        """A missing file is named when it is read."""
        if not cell:
            raise ValueError(f"line {line} names no file")
        if len(found := self(cell)) > 1:
            raise ValueError(f"line {line}: {cell!r} may be {listed(found, 2)}")
        return os.path.normpath(found[0] if found else os.path.join(self._folder, cell))


def read_table(path: Path, reading: Reading) -> Source:
    with naming(path):
        return _source(path, reading)


def _parsed(path: Path, find: _Finder) -> tuple[list[str], Columns, list[int], bool]:
    """The images' names, the other columns by theirs, the rows' lines, and `targets`' commas."""
    cells, lines, delimiter = read_sheet(path)
    if len(cells) < 2:
        raise ValueError("needs a column of image files and one of labels")
    for lookup in find.direct, find:
        probes = (column[:: len(column) // _PROBED + 1] for column in cells)
        found = [len({file for cell in probe for file in lookup(cell)[:1]}) for probe in probes]
        if any(found):
            break
    else:
        raise ValueError(
            f"no column names an image in {path.parent}: {listed([x[-1] for x in cells])}"
        )
    # A column of row numbers may match files named 0.png and so on, too.
    best = max(
        range(len(cells)), key=lambda i: (found[i], bool(cells[i][0]), not cells[i][-1].isdigit())
    )
    files = cells.pop(best)
    names = [f"column {i + 1 + (i >= best)}" for i in range(len(cells))]
    if not (find(files[0]) or files[0].isdigit() or files[0].lower().endswith(_layout.SUFFIXES)):
        twice = len(files) > 1 and _OF_FILES.fullmatch(files[1].lower()) and not find(files[1])
        for _ in range(2 if twice else 1):  # the upper of two headers only groups the columns
            names = [column.pop(0) for column in cells]
            del files[0], lines[0]
    if len(set(names)) < len(names):
        raise ValueError(f"has two columns named {max(names, key=names.count)!r}")
    return files, dict(zip(names, cells, strict=True)), lines, delimiter == ";"


def _source(path: Path, reading: Reading) -> Source:
    find = _Finder(path.parent)
    names, given, lines, commas = _parsed(path, find)
    columns, sides = dict(given), [0] * len(names)
    for name, cells in given.items():
        words = {cell.lower() for cell in cells}
        if name.lower() == "is_valid" and name not in (reading.labels or ()):  # fastai's
            columns[name] = cells = [_FLAGS.get(cell.lower(), cell) for cell in cells]
            words = set(cells)
        if (
            words <= _PARTS.keys()
            and 0 in map(_PARTS.get, words)
            and name not in (reading.labels or ())
        ):
            sides = [_PARTS[cell.lower()] for cell in columns.pop(name)]
    held = min(filter(None, sides), default=0)
    if unused := sum(side > held for side in sides):
        warnings.warn(f"{path}: {unused:,} test rows left unused", stacklevel=2)
    named = {i: find.only(names[i], lines[i]) for i, side in enumerate(sides) if side <= held}
    # A total or a second header names no file, and must not shape the labels.
    missing = dict.fromkeys(file for file in named.values() if not os.path.exists(file))
    for gone in missing:
        warnings.warn(f"skipped {gone}: No such file or directory", stacklevel=2)
    if not (rows := [i for i, file in named.items() if file not in missing]):
        raise ValueError("has no readable image to train on")
    paths = [named[i] for i in rows]
    chosen = {k: [cells[i] for i in rows] for k, cells in _labelling(columns, reading).items()}
    labels, classes = targets(chosen, [lines[i] for i in rows], reading.label_kind, commas)
    _warn_of_twins(path, classes)
    surveys, first, kept = _folders.surveyed(paths, False), dict[str, int](), {}
    for at, (row, file) in enumerate(zip(rows, surveys, strict=True)):
        if (earlier := first.setdefault(paths[at], at)) != at:
            if not np.array_equal(labels[earlier], labels[at]):
                raise ValueError(
                    f"lines {lines[rows[earlier]]} and {lines[row]} give {names[row]!r} different "
                    "labels: put an image's labels in one row, as in cat;dog"
                )
        elif isinstance(file, str):
            warnings.warn(f"skipped {file}", stacklevel=2)
        else:
            kept[at] = file
    groups = [[at for at in kept if sides[rows[at]] == side] for side in sorted({0, held})]
    if not all(groups):
        raise ValueError("has no readable image to train on, or none among its held-out rows")
    side, shape = _folders.side_and_shape([*kept.values()])
    train, *rest = (
        _folders.part_of([kept[at] for at in group], labels[group], classes, shape)
        for group in groups
    )
    kinds = [labels[at].tobytes().hex() for at in kept]
    _folders.check_scales(path.parent, [*kept.values()], kinds, train, rest)
    _, starts, copies = np.unique(train.digests, return_index=True, return_inverse=True)
    skipped = len(missing) + len(first) - len(kept)
    return Source(train, rest[0] if rest else None, side, skipped, starts[copies])


def _warn_of_twins(path: Path, classes: list[str]) -> None:
    spellings = defaultdict(list)
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        spellings[_PADDING.sub("", plain)].append(name)
    if twins := next((names for names in spellings.values() if len(names) > 1), None):
        warnings.warn(f"{path}: {listed(twins)} count as different labels", stacklevel=2)


def _labelling(columns: Columns, reading: Reading) -> Columns:
    for name in reading.labels or ():
        if name not in columns:
            hint = hints.suggestion(name, columns) or f"; it has {listed([*columns], 10)}"
            raise ValueError(f"has no column of labels named {name!r}{hint}")
    if reading.labels:
        return {name: columns[name] for name in reading.labels}
    if not (rest := {k: v for k, v in columns.items() if not _OF_ROWS.fullmatch(k.lower())}):
        raise ValueError("has no column of labels")
    return likeliest(rest)
