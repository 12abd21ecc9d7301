"""Which of a folder's files are images, and which of its folders are parts and classes."""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kancil.data._decode import has_signature
from kancil.data._deep import RAW_SUFFIXES
from kancil.data._source import Reading, listed

_TRAIN = re.compile("train(ing)?")
_HELD = ("val", "valid", "validation", "test", "testing")  # by preference
_CLUTTER = (
    *("__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"),
    "__pycache__",
)
# Some of these cannot be read, which their owner should be told.
_VERSION_1_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".svg"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
SUFFIXES = (
    *_VERSION_1_SUFFIXES,
    *RAW_SUFFIXES,
    *(".tga", ".pcx", ".qoi", ".pfm", ".apng", ".mpo", ".dib", ".jif", ".pam", ".ico", ".dds"),
    *(".j2k", ".jpx", ".jxr", ".hif", ".exr", ".sgi", ".xcf", ".dcm", ".fits", ".btf"),
)
# A folder of nothing but these was not meant for a class.
_NOTES = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".ini"),
    *(".db", ".log", ".html", ".py", ".ipynb", ".sh", ".xls", ".xlsx", ".doc", ".docx", ".cache"),
    *(".pt", ".pth", ".ckpt", ".onnx", ".safetensors", "readme", "license"),
)

Entry = os.DirEntry[str]


class Listing(NamedTuple):
    """The training or the held-out part."""

    classes: list[tuple[Path, list[str]]]  # each folder, with its image files
    strays: list[str]  # why each of the other images or links is skipped


def class_name(folder: Path) -> str:
    return name_as_text(folder.name)


def has_classes(folder: Path) -> bool:
    return sum(any(image_files(Path(x))) for x in entries_of(folder) if _is_folder(x)) > 1


def image_files(folder: Path) -> Iterator[str]:
    """Those at any depth, in an order that is the same on every file system."""
    return Layout(Reading()).image_files(folder, frozenset())


class Layout:
    def __init__(self, reading: Reading) -> None:
        self._guess, self._level = reading.guess, reading.class_level

    def parts(self, folder: Path) -> list[Listing]:
        """The training part, then the held-out one, if any."""
        return [self._listing(part) for part in self._part_folders(self._unwrapped(folder))]

    def image_files(self, folder: Path, inside: frozenset[str]) -> Iterator[str]:
        return (entry.path for entry in files_below(folder, inside) if self._is_image(entry))

    def _is_image(self, entry: Entry) -> bool:
        """A broken link may have led to some, so it is tried, and then named."""
        name = entry.name.rstrip().lower()
        if _is_folder(entry):
            return False
        if self._guess:
            return name.endswith(_VERSION_1_SUFFIXES)
        if name.endswith(SUFFIXES):
            return True
        if name.endswith(_NOTES):
            return False
        lacks_suffix = not re.search(r"\.[a-z][\w~]*$", name)
        return _is_broken(entry) or (lacks_suffix and entry.is_file() and has_signature(entry))

    def _subfolders(self, folder: Path) -> list[Path]:
        """Those with an image somewhere in them."""
        above = frozenset([os.path.realpath(folder)])
        folders = (Path(entry) for entry in entries_of(folder) if _is_folder(entry))
        return [path for path in folders if any(self.image_files(path, above))]

    def _has_loose_images(self, folder: Path) -> bool:
        return any(self._is_image(x) and not _is_broken(x) for x in entries_of(folder))

    def _unwrapped(self, folder: Path) -> Path:
        """Unpacking `photos.zip` often gives `photos/photos`."""
        inner = self._subfolders(folder)
        wraps = [path.name for path in inner] == [folder.name] and self._subfolders(inner[0])
        return inner[0] if wraps and not self._has_loose_images(folder) else folder

    def _part_folders(self, folder: Path) -> list[Path]:
        subfolders = self._subfolders(folder)
        by_name: dict[str, list[Path]] = {}
        for path in subfolders:
            by_name.setdefault(path.name.lower(), []).append(path)

        def counterparts(train: Path) -> list[Path]:
            """Those named as its held-out part would be, such as `test_set` for `training_set`."""
            names = [_TRAIN.sub(word, train.name.lower()) for word in _HELD]
            return [path for name in names for path in by_name.get(name, ())]

        train = [
            path
            for path in subfolders
            if (word := _TRAIN.search(path.name.lower()))
            and (word[0] == word.string or counterparts(path))
        ]
        if not train:
            return [folder]
        held = counterparts(train[0])
        if not self._subfolders(train[0]):
            if held:
                raise ValueError(
                    f"{folder}: {train[0].name} and {held[0].name} have no class folders: put each "
                    "class's images in a subfolder of its own, or if these are classes, rename one"
                )
            return [folder]
        if len(train) > 1:
            raise ValueError(f"{folder}: has both {train[0].name} and {train[1].name}: rename one")
        if not held and len(subfolders) > 1:
            if self._has_loose_images(train[0]):
                return [folder]  # trains, beside buses and cars
            raise ValueError(
                f"{folder}: {train[0].name} may be a class or the training set, since it has no "
                f"{_HELD[0]} beside it: rename it, or give {train[0]} as the data"
            )
        parts = [train[0], *[path for path in held if self._subfolders(path)][:1]]
        wanted = {_TRAIN.sub(word, train[0].name.lower()) for word in _HELD}
        self._check_none_vanishes([x for x in entries_of(folder) if x.name.lower() in wanted], True)
        if unused := [path.name for path in subfolders if path not in parts]:
            _warn(f"{folder}: {listed(unused)} left unused")
        return [self._unwrapped(part) for part in parts]

    def _listing(self, part: Path) -> Listing:
        folders, strays = [part], []
        for _ in range(self._level or 1):
            outer, folders = folders, []
            for folder in outer:
                entries, inner = entries_of(folder), self._subfolders(folder)
                if inner or folder != part:
                    self._check_none_vanishes(entries, False)
                    strays += [_why_stray(entry) for entry in entries if self._is_image(entry)]
                if not inner and folder != part:
                    raise ValueError(f"{folder}: has no class folders, at level {self._level}")
                folders += inner
            if not folders:
                break
        if not (self._level or self._guess):
            self._check_level(part, folders)
        above = frozenset([os.path.realpath(part)])
        return Listing([(x, list(self.image_files(x, above))) for x in folders], strays)

    def _check_none_vanishes(self, entries: Sequence[Entry], are_parts: bool) -> None:
        """Each of these is a class or a part, if it is a folder."""
        for entry in () if self._guess else entries:
            if _is_broken(entry):
                names_a_file = entry.name.lower().endswith(SUFFIXES + _NOTES)
                if are_parts or not (names_a_file or _is_loop(entry)):
                    raise ValueError(
                        f"{entry.path}: is a link to {os.readlink(entry)}, which is not there, so "
                        "its images would be missed: mend the link, or remove it"
                    )
            elif _is_folder(entry):
                above = frozenset([os.path.realpath(Path(entry).parent)])
                if any(self.image_files(Path(entry), above)):
                    continue
                names = [x.name for x in files_below(Path(entry), above)]
                if others := [name for name in names if not name.lower().endswith(_NOTES)]:
                    raise ValueError(
                        f"{entry.path}: has no image in a known format, only {listed(others, 3)}: "
                        "convert them, or if they are not wanted, move the folder away"
                    )
                _warn(f"{entry.path}: has no images, and is left out")

    def _check_level(self, part: Path, classes: Sequence[Path]) -> None:
        counts = Counter(class_name(x) for folder in classes for x in self._subfolders(folder))
        shared = sorted(name for name, n in counts.items() if n > max(len(classes) / 2, 1))
        if len(shared) > 1:
            raise ValueError(
                f"{part}: the classes may be {listed([path.name for path in classes])}, or the "
                f"folders {listed(shared)} in them: say which by --class-level 1 or 2, or in "
                "Python by class_level"
            )


def files_below(folder: Path, inside: frozenset[str]) -> Iterator[Entry]:
    real = os.path.realpath(folder)
    if real in inside:  # a link that leads back up
        return
    for entry in entries_of(folder):
        if _is_folder(entry):
            yield from files_below(Path(entry), inside | {real})
        else:
            yield entry


def entries_of(folder: Path) -> list[Entry]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    return sorted(visible, key=lambda entry: (name_as_text(entry.name), entry.name))


def _is_broken(entry: Entry) -> bool:
    return entry.is_symlink() and not os.path.exists(entry)


def _is_loop(entry: Entry) -> bool:
    """Of a broken link: whether it ends at a link, and so never led to anything."""
    return os.path.islink(os.path.realpath(entry))


def _is_folder(entry: Entry) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _why_stray(entry: Entry) -> str:
    return f"{entry.path}: {'is a broken link' if _is_broken(entry) else 'is in no class folder'}"


def name_as_text(name: str) -> str:
    """macOS stores an accent apart from its letter, and an old archive's names are not UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
