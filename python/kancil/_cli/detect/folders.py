"""Which annotations in a folder belong to which image, and to which part."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from kancil._cli.detect import formats
from kancil._cli.detect.formats import Noted
from kancil.data import _layout
from kancil.data._text import decoded, naming, read_text

_PART = re.compile(r"(?<![a-z])(train(?:ing|val)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])")
_LIST = re.compile(r"(autosplit_)?(train(ing)?|val(id(ation)?)?|test(ing)?)\d*")
_NAMES = re.compile(r".*\.names|_?classes\.txt|labels\.txt|_darknet\.labels|data\.ya?ml")
_YAML_NAMES = re.compile(r"""(?m)^["']*names["' ]*:""")
_OTHER_TASKS = "person_keypoints_", "panoptic_", "stuff_"  # which COCO ships beside instances_
_YOLO_LINE = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4}")
_COCO_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_PEEKED, _PEEKED_BYTES = 20, 1 << 16
_T = TypeVar("_T")
_Found = tuple[Path | None, Path, Noted, bool]  # an Entry whose image may be missing


class Entry(NamedTuple):
    image: Path
    source: Path
    noted: Noted
    in_fractions: bool = False


def _read(path: Path, read: Callable[[Path], _T]) -> _T:
    with naming(path):
        return read(path)


def _head(path: Path) -> str:
    with open(path, "rb") as file:
        return decoded(file.read(_PEEKED_BYTES), "replace")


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
                if kind in (".yaml", ".yml") and _YAML_NAMES.search(_head(path)):
                    kind = "names"
                self._files[kind].append(path)
        self._texts = [x for x in self._files[".txt"] if self._images_named(x.stem)]

    def _images_named(self, stem: str) -> list[Path]:
        return self._by_stem.get(_layout.name_as_text(stem), [])

    def has_boxes(self) -> bool:
        """Not if the images lie in class folders, which may come with boxes too."""
        names = {x.parent.name for paths in self._by_stem.values() for x in paths}
        if sum(not self.part_of(Path(name)) for name in names) > 1:
            return False

        def spaced(paths: list[Path]) -> Iterator[str]:
            return map(_head, paths[:: len(paths) // _PEEKED + 1])

        return (
            any("<bndbox" in head for head in spaced(self._files[".xml"]))
            or any(map(_YOLO_LINE.match, spaced(self._texts)))
            or any(map(_COCO_KEY.search, spaced(self._files[".json"])))
        )

    def _part(self, path: Path) -> str | None:
        return self.part_of(path.relative_to(self.root))

    def _stated_part(self, source: Path) -> str | None:
        """The name of one image's annotation is the image's, and says nothing."""
        return self._part(source if source.suffix.lower() == ".json" else source.parent)

    def _likeliest(self, source: Path, given: Path, part: str | None, of: list[Path]) -> list[Path]:
        """Of images of one name, those whose paths share the most with what `source` gives."""
        near = source.relative_to(self.root).parts[:-1]

        def likeness(path: Path) -> tuple[int, ...]:
            folders = path.relative_to(self.root).parts[:-1]
            return (
                path == source.parent / given,
                len(given.parts) > 1 and given.parts[-2:] == path.parts[-2:],
                sum(x in near or x in given.parts for x in folders),
                part is not None and self._part(path.parent) == part,
                path.name == given.name,
            )

        best = max(map(likeness, of), default=None) if of[1:] else None
        return [x for x in of if best is None or likeness(x) == best]

    def _image(self, source: Path, name: str, stem: str | None = None) -> Path | None:
        """A file for one image, with a `stem`, is never of an image in another part's folder."""
        given, part = Path(name.replace("\\", "/")), self._stated_part(source)
        found = self._images_named(stem or given.stem) or self._images_named(given.stem)
        if stem and part:
            found = [x for x in found if self._part(x.parent) in (part, None)]
        if (found := self._likeliest(source, given, part, found))[1:]:
            raise ValueError(f"{source} could be of {found[0]} or of {found[1]}: rename one")
        return found[0] if found else None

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
        found = self._without_strays([*self._coco()]) or [*self._voc()] or [*self._yolo()]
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

    def _without_strays(self, found: list[_Found]) -> list[_Found]:
        """COCO's files may use another part's image, unless that part has boxes for it too."""
        parts = [(x[0] and self._part(x[0].parent), self._stated_part(x[1])) for x in found]
        taken = {x[0] for x, (own, said) in zip(found, parts, strict=True) if own and own == said}
        return [
            (None, *x[1:]) if x[0] in taken and said not in (own, None) else x
            for x, (own, said) in zip(found, parts, strict=True)
        ]

    def _coco(self) -> Iterator[_Found]:
        has_instances = any(x.name.startswith("instances_") for x in self._files[".json"])
        for path in self._files[".json"]:
            if has_instances and path.name.startswith(_OTHER_TASKS):
                continue
            found = _COCO_KEY.search(_head(path)) and _read(path, formats.read_coco)
            if found and any(noted.boxes for noted in found[1]):
                self.classes = [*dict.fromkeys((self.classes or []) + found[0])]
                yield from ((self._image(path, x.name), path, x, False) for x in found[1])

    def _voc(self) -> Iterator[_Found]:
        for path in self._files[".xml"]:
            if noted := _read(path, formats.read_voc):
                yield self._image(path, noted.name, path.stem), path, noted, False

    def _yolo(self) -> Iterator[_Found]:
        lists = {tuple(_read(path, formats.read_names)): path for path in self._files["names"]}
        if len(lists) > 1:
            raise ValueError(f"{' and '.join(map(str, lists.values()))} name different classes")
        self.classes = next(map(list, lists), None)
        rows = {x: _read(x, lambda x: formats.read_yolo(x, self.classes)) for x in self._texts}
        has_yaml = any(x.suffix.lower() in (".yaml", ".yml") for x in self._files["names"])
        if not has_yaml and formats.have_keypoints([x for each in rows.values() for x in each]):
            raise ValueError(
                f"{self.root}: its YOLO rows read as boxes with keypoints, which are not read: "
                "export the boxes alone. If they are polygons, add a data.yaml with their `names`"
            )
        for path, boxes in rows.items():
            yield (
                self._image(path, path.name, path.stem),
                path,
                Noted(path.name, (0, 0), boxes),
                True,
            )

    def _listed(self, images: set[Path]) -> Iterator[tuple[Path, str]]:
        """By VOC's lists of names, and Darknet's and Ultralytics' of paths."""
        for path in self._files[".txt"]:
            part = _LIST.fullmatch(path.stem.lower()) and self.part_of(Path(path.stem))
            if not part or (path.parent.parent.name == "ImageSets" and path.parent.name != "Main"):
                continue
            for line in _read(path, lambda path: read_text(path, 64)).split("\n"):
                given = Path(line.strip().replace("\\", "/"))
                stem = given.stem if given.suffix.lower() in _layout.SUFFIXES else given.name
                found = [x for x in self._images_named(stem) if x in images]
                yield from ((x, part) for x in self._likeliest(path, given, part, found))

    def parts(self, entries: list[Entry]) -> list[str | None]:
        """For each: "train", "val" or "test", the first that lists it, or else by its path."""
        pairs = self._listed({x.image for x in entries})
        listed = dict(sorted(pairs, key=lambda x: ("test", "val", "train").index(x[1])))
        return [
            listed.get(x.image) or self._stated_part(x.source) or self._part(x.image.parent)
            for x in entries
        ]


def has_boxes(root: Path) -> bool:
    return root.is_dir() and Folder(root).has_boxes()


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
