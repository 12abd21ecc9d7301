"""What a path holds, whatever its format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kancil.data._dataset import Dataset, Indices, View
from kancil.data._window import Shape


class Source(NamedTuple):
    train: Dataset
    held: Dataset | None  # None unless the data come with a held-out part
    side: int | None = None  # for image files, the median of their shorter sides
    skipped: int = 0
    originals: Indices | None = None  # for each training file, the first of its copies

    def split(self, share: float) -> tuple[Dataset, Dataset]:
        """The training and held-out sets. Without the latter, each class gives `share` of its own.

        No seed has a part in the choice, so runs can be compared. Copies stay on one side.
        """
        if self.held is not None:
            return self.train, self.held
        originals = np.arange(len(self.train)) if self.originals is None else self.originals
        distinct, copy_of = np.unique(originals, return_inverse=True)
        labels = self.train.labels[distinct]
        # Unlike Generator's, RandomState's numbers stay the same from one NumPy to the next.
        order = np.lexsort((np.random.RandomState(0).random_sample(len(labels)), labels))
        held = np.zeros(len(labels), bool)
        for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
        if not held.any():
            raise ValueError("no class has two different images, so none can be held out")
        held = held[copy_of]
        return View(self.train, np.flatnonzero(~held)), View(self.train, np.flatnonzero(held))

    def resized(self, shape: Shape) -> "Source":
        own = self.train.image_shape
        if shape == own:
            return self
        if self.side is None and own[0] not in (1, shape[0]):
            raise ValueError(f"arrays of {own[0]} channels cannot be read as {shape[0]}")
        held = None if self.held is None else View(self.held, shape=shape)
        return self._replace(train=View(self.train, shape=shape), held=held)


def listed(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
