"""Which annotations in a folder belong to which image, and to which part."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from kancil._cli.detect import formats
from kancil._cli.detect.formats import Noted
from kancil.data import _layout
from kancil.data._text import read_text

_PART = re.compile(r"(?<![a-z])(train(?:ing|val)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])")
_NAMES = re.compile(r"(.*\.names|_?classes\.txt|labels\.txt|_darknet\.labels|data(set)?\.ya?ml)")
_YOLO_LINE = re.compile(rb"[\xef\xbb\xbf\xfe\xff]*\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")
_COCO_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_PEEKED, _PEEKED_BYTES = 20, 1 << 16
_T = TypeVar("_T")


class Entry(NamedTuple):
    image: Path
    source: Path
    noted: Noted
    in_fractions: bool = False


def _read(path: Path, read: Callable[[Path], _T]) -> _T:
    try:
        return read(path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(_PEEKED_BYTES).replace(b"\0", b"")


class Folder:
    def __init__(self, root: Path) -> None:
        self.root, self._files = root, defaultdict[str, list[Path]](list)
        self._by_stem = defaultdict[str, list[Path]](list)
        self.classes: list[str] | None = None
        for entry in _layout.files_below(root, frozenset()):
            if (path := Path(entry)).suffix.lower() in _layout.SUFFIXES:
                self._by_stem[_layout.name_as_text(path.stem)].append(path)
            elif path.is_file():
                kind = "names" if _NAMES.fullmatch(path.name.lower()) else path.suffix.lower()
                self._files[kind].append(path)
        self._texts = [x for x in self._files[".txt"] if self._images_named(x.stem)]

    def _images_named(self, stem: str) -> list[Path]:
        return self._by_stem.get(_layout.name_as_text(stem), [])

    def has_boxes(self) -> bool:
        """Not if the images lie in class folders, which may come with boxes too."""
        names = {x.parent.name for paths in self._by_stem.values() for x in paths}
        if sum(not self.part_of(Path(name)) for name in names) > 1:
            return False

        def spaced(paths: list[Path]) -> Iterator[bytes]:
            return map(_head, paths[:: len(paths) // _PEEKED + 1])

        return (
            any(b"<bndbox" in head for head in spaced(self._files[".xml"]))
            or any(map(_YOLO_LINE.match, spaced(self._texts)))
            or any(map(_COCO_KEY.search, spaced(self._files[".json"])))
        )

    def _image(self, source: Path, name: str, stem: str | None = None) -> Path | None:
        """Of several of one name, that whose path shares the most with the annotation's."""
        given = Path(name.replace("\\", "/"))
        found = self._images_named(stem or given.stem) or self._images_named(given.stem)
        words = {*source.parts[:-1], *given.parts, *_PART.findall(source.name.lower())}

        def likeness(path: Path) -> tuple[bool, int, bool]:
            shared = sum(x in words or self.part_of(Path(x)) in words for x in path.parts[:-1])
            return path == source.parent / given, shared, path.name == given.name

        ranked = sorted(found, key=likeness, reverse=True)
        if ranked[1:] and likeness(ranked[0]) == likeness(ranked[1]):
            raise ValueError(f"{source} could be of {ranked[0]} or of {ranked[1]}: rename one")
        return ranked[0] if ranked else None

    @staticmethod
    def part_of(path: Path) -> str | None:
        words = _PART.findall(str(path).lower())
        return (
            next((x for x in ("train", "val", "test") if words[-1].startswith(x)), None)
            if words
            else None
        )

    def entries(self) -> list[Entry]:
        """COCO's if there are any, or else VOC's, or else YOLO's. It sets `classes`, if it can."""
        found = [*self._coco()] or [*self._voc()] or [*self._yolo()]
        entries = [Entry(image, *rest) for image, *rest in found if image]  # type: ignore[arg-type]
        if not entries:
            raise ValueError(
                f"{self.root}: has no images with boxes in VOC's XML, YOLO's text or COCO's JSON"
            )
        if lost := [source for image, source, *_ in found if not image]:
            _warn(f"skipped {len(lost):,} annotations whose image is missing, as in {lost[0]}")
        known = {x.image for x in entries}
        if bare := [x for paths in self._by_stem.values() for x in paths if x not in known]:
            _warn(f"skipped {len(bare):,} images without annotations, such as {bare[0]}")
        return entries

    def _coco(self) -> Iterator[tuple[Path | None, Path, Noted, bool]]:
        for path in self._files[".json"]:
            found = _COCO_KEY.search(_head(path)) and _read(path, formats.read_coco)
            if found and any(noted.boxes for noted in found[1]):
                self.classes = [*dict.fromkeys((self.classes or []) + found[0])]
                yield from ((self._image(path, x.name), path, x, False) for x in found[1])

    def _voc(self) -> Iterator[tuple[Path | None, Path, Noted, bool]]:
        for path in self._files[".xml"]:
            if noted := _read(path, formats.read_voc):
                yield self._image(path, noted.name, path.stem), path, noted, False

    def _yolo(self) -> Iterator[tuple[Path | None, Path, Noted, bool]]:
        lists = {tuple(_read(path, formats.read_names)): path for path in self._files["names"]}
        if len(lists) > 1:
            raise ValueError(f"{' and '.join(map(str, lists.values()))} name different classes")
        self.classes = next(map(list, lists), None)
        for path in self._texts:
            boxes = _read(path, lambda path: formats.read_yolo(path, self.classes))
            yield self._image(path, path.name), path, Noted(path.name, (0, 0), boxes), True

    def parts(self, entries: list[Entry]) -> list[str | None]:
        """For each: "train", "val" or "test", by VOC's lists, or by its path."""
        listed: dict[str, str] = {}
        for path in self._files[".txt"]:
            if path.parent.name == "Main" and path.stem in ("train", "val", "test"):
                lines = _read(path, lambda path: read_text(path, 64)).split("\n")
                listed |= {_layout.name_as_text(line.strip()): path.stem for line in lines}

        def inside(path: Path) -> Path:
            return Path(os.path.relpath(path, self.root))

        return [
            listed.get(_layout.name_as_text(x.image.stem))
            or self.part_of(inside(x.source if x.source.suffix == ".json" else x.source.parent))
            or self.part_of(inside(x.image.parent))
            for x in entries
        ]


def has_boxes(root: Path) -> bool:
    return root.is_dir() and Folder(root).has_boxes()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
