"""What a path holds, whatever its format."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil.data._dataset import ArrayDataset, Dataset, Indices, View
from kancil.data._levels import Levels
from kancil.data._window import Shape

Digests = NDArray[np.int64]
LABEL_KINDS = ("classes", "multi", "numbers")


class Reading(NamedTuple):
    """What the files do not say. The last two serve run folders of format version 1."""

    channels: str | None = None  # "first" or "last"
    class_level: int | None = None
    labels: tuple[str, ...] | None = None  # the columns of a table
    label_kind: str | None = None  # one of LABEL_KINDS
    narrow: bool = False  # images are as Pillow alone gives them, in 8 bits
    guess: bool = False  # the images, classes and parts are those that such a run found


@dataclass
class Part:
    """A data set, with what a pass over it shows. Arrays get none until it is needed."""

    images: Dataset
    find_digests: Callable[[], Digests]
    find_levels: Callable[[], Levels]
    files: Digests | None = None  # of each image file's bytes

    @classmethod
    def of_arrays(cls, images: ArrayDataset) -> "Part":
        @cache
        def digests() -> Digests:
            each = (x for chunk in images._chunks() for x in chunk.transpose(0, 2, 3, 1))
            return np.fromiter(map(digest_of_values, each), np.int64)

        @cache
        def levels() -> Levels:
            ends = [(x.min(axis=(1, 2, 3)), x.max(axis=(1, 2, 3))) for x in images._chunks()]
            return Levels.of_arrays(*np.concatenate(ends, axis=1))

        return cls(images, digests, levels)

    @property
    def digests(self) -> Digests:
        """Of each image's values, so that copies are known in any format."""
        return self.find_digests()

    @property
    def levels(self) -> Levels:
        return self.find_levels()

    def only(self, chosen: NDArray[np.bool_]) -> "Part":
        """It keeps the levels of the whole."""
        if chosen.all():
            return self
        images = View(self.images, np.flatnonzero(chosen))
        return Part(images, lambda: self.digests[chosen], self.find_levels)


class Source(NamedTuple):
    train: Part
    held: Part | None  # None unless the data come with a held-out part
    side: int | None = None  # for image files, the median of their shorter sides
    skipped: int = 0
    originals: Indices | None = None  # for each training file, the first of its copies

    def split(self, share: float) -> tuple[Part, Part]:
        """The training and held-out sets. Without the latter, each class gives `share` of its own.

        No seed has a part in the choice, so runs can be compared. Copies stay on one side.
        """
        if self.held is not None:
            return self.train, self.held
        originals = np.arange(len(self.train.images)) if self.originals is None else self.originals
        distinct, copy_of = np.unique(originals, return_inverse=True)
        labels = self.train.images.labels[distinct]
        labels = np.zeros(len(labels), int) if labels.dtype.kind == "f" else labels
        # Unlike Generator's, RandomState's numbers stay the same from one NumPy to the next.
        order = np.lexsort((np.random.RandomState(0).random_sample(len(labels)), labels))
        held = np.zeros(len(labels), bool)
        for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        if not held.any():
            raise ValueError("no class has two different images, so none can be held out")
        held = held[copy_of]
        return self.train.only(~held), self.train.only(held)

    def resized(self, shape: Shape) -> "Source":
        own = self.train.images.image_shape
        if shape == own:
            return self
        if self.side is None and own[0] not in (1, shape[0]):
            raise ValueError(f"arrays of {own[0]} channels cannot be read as {shape[0]}")

        def resized(part: Part) -> Part:
            return replace(part, images=View(part.images, shape=shape))

        return self._replace(train=resized(self.train), held=self.held and resized(self.held))


def without_copies(held: Part, trained_on: Digests) -> Part:
    """The held-out images that can be scored."""
    copies = np.isin(held.digests, trained_on)
    if copies.all():
        raise ValueError(f"all {len(copies):,} images to be scored are also training images")
    if copies.any():
        warnings.warn(
            f"left out of the score, as copies of training images: {copies.sum():,} of "
            f"{len(copies):,} images",
            stacklevel=3,
        )
    return held.only(~copies)


def digest(content: Any) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def digest_of_values(image: NDArray[Any]) -> int:
    """`image` is (height, width, channels). Grey is the same as RGB, and bytes in any type."""
    centre = image[len(image) // 2, image.shape[1] // 2].tolist()  # which settles most
    if centre == centre[:1] * 3 and (image == image[..., :1]).all():
        image = image[..., :1]
    if image.dtype != np.uint8:
        image = _as_bytes(np.ascontiguousarray(image, "<f4"))
    return digest(np.ascontiguousarray(image))


def _as_bytes(image: NDArray[Any]) -> NDArray[Any]:
    """If its values are exactly those of bytes, or of bytes / 255."""
    if not (image.min() >= 0 and (high := image.max()) <= 255):
        return image
    scale = np.float32(255 if high <= 1 else 1)
    whole = np.rint(image * scale)
    return whole.astype(np.uint8) if (whole / scale == image).all() else image


def listed(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
