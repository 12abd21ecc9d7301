"""Images with their boxes, checked, upright, and split."""

import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._cli.detect.folders import Entry, Folder
from kancil.data import _decode
from kancil.data._batches import default_workers, prefetched
from kancil.data._folders import attempt
from kancil.data._source import digest_of_values, listed

_MOST_BOXES = 4096
# For each EXIF orientation that swaps the sides: whether x and y are then mirrored.
_MIRRORED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
Array = NDArray[Any]


class Example(NamedTuple):
    path: Path
    digest: int
    size: tuple[int, int]  # upright
    boxes: Array  # corners, as fractions of that
    labels: Array
    crowds: Array


class Examples(NamedTuple):
    classes: list[str]
    all: list[Example]
    parts: list[str | None]
    numbered: bool  # whether the data have no names for the classes

    def relabelled(self, classes: Sequence[str], root: Path) -> "Examples":
        """With the indices of a run's classes, matched by name."""
        index = {name: i for i, name in enumerate(classes)}
        used = {self.classes[label] for x in self.all for label in x.labels.tolist()}
        if unknown := sorted(used - index.keys()):
            if not self.numbered or len(self.classes) > len(classes):
                raise ValueError(
                    f"the run has no class {listed(unknown)}; it has {listed(classes)}"
                )
            message = f"{root}: names no classes, so its numbers count the run's: {listed(classes)}"
            warnings.warn(message, stacklevel=1)
            return self._replace(classes=[*classes])
        places = np.array([index.get(name, 0) for name in self.classes], "i4")
        examples = [x._replace(labels=places[x.labels]) for x in self.all]
        return self._replace(classes=[*classes], all=examples)

    def checksum(self) -> int:
        crc = zlib.crc32(repr((self.classes, self.parts)).encode())
        for x in self.all:
            crc = zlib.crc32(np.r_[x.boxes.ravel(), x.labels, x.digest % 2**32].tobytes(), crc)
        return crc

    def held(self) -> list[Example]:
        """The part val, or else test."""
        part = "val" if "val" in self.parts else "test"
        return [x for x, own in zip(self.all, self.parts, strict=True) if own == part]

    def split(self, share: float) -> tuple[list[Example], list[Example]]:
        """Copies of an image stay on one side."""
        train = [x for x, own in zip(self.all, self.parts, strict=True) if own in (None, "train")]
        if train and (held := unseen(self.held(), [x.digest for x in train])):
            return train, held
        pool, first = train or self.all, dict[Any, int]()
        # Roboflow names each augmented copy after its original.
        origins = [
            first.setdefault(
                x.path.name.split(".rf.")[0] if ".rf." in x.path.name else x.path, x.digest
            )
            for x in pool
        ]
        if len(digests := np.unique(origins)) < 2:
            raise ValueError("needs at least 2 different images, to hold one out")
        count = min(max(round(share * len(digests)), 1), len(digests) - 1)
        chosen = set(np.random.RandomState(0).permutation(digests)[:count].tolist())
        out = {x.digest for x, origin in zip(pool, origins, strict=True) if origin in chosen}
        return unseen(pool, [*out]), [x for x in pool if x.digest in out]


def unseen(examples: Sequence[Example], digests: Sequence[int]) -> list[Example]:
    known = set(digests)
    return [x for x in examples if x.digest not in known]


def check_has_boxes(examples: Sequence[Example], root: Path, part: str) -> None:
    if all(x.crowds.all() for x in examples):
        raise ValueError(f"{root}: none of its {len(examples):,} {part} images has a box")


def _upright(entry: Entry, size: tuple[int, int]) -> Any:
    """Boxes are on the upright image, unless the size in their file is the stored one's."""
    corners, stated = (
        np.reshape([x.corners for x in entry.noted.boxes], (-1, 2, 2)),
        entry.noted.size,
    )
    if entry.in_fractions or stated == size or not all(stated):
        return corners / (1 if entry.in_fractions else size)
    if stated == size[::-1]:
        with _decode.opened(entry.image) as file:
            turn = _decode._orientation(_decode.open_picture(file, entry.image))
        if turn in _MIRRORED:
            turned = (corners / stated)[..., ::-1]
            return np.where(_MIRRORED[turn], 1 - turned[:, ::-1], turned)
    raise ValueError(
        f"{entry.source}: has boxes for an image of {stated[0]:g}x{stated[1]:g}, but "
        f"{entry.image} is {size[0]}x{size[1]}"
    )


def _looked_at(path: str) -> tuple[int, tuple[int, int]]:
    image = _decode.decode(path)
    return digest_of_values(image.values()), image.layers[0].size


def read_examples(root: Path) -> Examples:
    entries = (folder := Folder(root)).entries()
    used = {box.name for x in entries for box in x.noted.boxes}
    if not used:
        raise ValueError(f"{root}: its annotations have no boxes")
    numbered = entries[0].in_fractions and not folder.classes
    own = (
        [*map(str, range(max(map(int, used)) + 1))] if numbered else folder.classes or sorted(used)
    )
    index = {name: i for i, name in enumerate(own)}
    looks = prefetched(lambda x: attempt(_looked_at, str(x.image)), entries, default_workers())
    result, empty, seen = Examples(own, [], [], numbered), [], dict[tuple[Path, Any], Path]()
    for entry, part, look in zip(entries, folder.parts(entries), looks, strict=True):
        if isinstance(look, str):
            warnings.warn(f"skipped {look}", stacklevel=1)
            continue
        if (entry.image, part) in seen:
            raise ValueError(
                f"{entry.image} is annotated twice, in {seen[entry.image, part]} and {entry.source}"
            )
        seen[entry.image, part] = entry.source
        if len(boxes := entry.noted.boxes) > _MOST_BOXES:
            raise ValueError(f"{entry.source}: passes the limit of {_MOST_BOXES:,} boxes an image")
        corners = _upright(entry, look[1]).clip(0, 1)
        whole = (corners[:, 1] > corners[:, 0]).all(1)
        empty += [entry.source] * int((~whole).sum())
        labels, crowds = (
            np.array([index[x.name] for x in boxes], "i4"),
            np.array([x.crowd for x in boxes], bool),
        )
        columns = corners.reshape(-1, 4), labels, crowds
        result.all.append(Example(entry.image, *look, *(x[whole] for x in columns)))
        result.parts.append(part)
    if empty:
        warnings.warn(f"left out {len(empty):,} boxes without area, as in {empty[0]}", stacklevel=1)
    return result
