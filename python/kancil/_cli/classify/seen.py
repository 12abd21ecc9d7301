"""Which images a run trained on, and which it held out. Both checkpoints keep this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil import tensor
from kancil._cli.digests import as_halves, from_halves
from kancil.data._batches import decoders, default_workers
from kancil.data._dataset import Dataset, Indices
from kancil.data._images import LUMA
from kancil.data._source import Digests, Part

_SKETCHED, _SIDE, _NUMBERS, _CHUNK = 32, 8, 32, 16


class Seen(NamedTuple):
    trained_on: Digests
    held_out: Digests
    sketches: NDArray[np.float32]  # of a few training images

    @classmethod
    def of(cls, train: Part, held: Part) -> "Seen":
        count = len(train.images)
        spread = np.linspace(0, count - 1, min(count, _SKETCHED)).astype(np.intp)
        return cls(train.digests, held.digests, _sketches(train.images, spread))

    def as_aux(self) -> dict[str, Any]:
        halves = (as_halves(x) for x in self[:2])
        return dict(zip(self._fields, (*halves, self.sketches), strict=True))

    @classmethod
    def from_aux(cls, aux: Mapping[str, tensor.Tensor]) -> "Seen | None":
        """Format version 1 has none."""
        if not aux.keys() >= set(cls._fields):
            return None
        trained_on, held_out, sketches = (aux[name] for name in cls._fields)
        return cls(from_halves(trained_on), from_halves(held_out), sketches.numpy())

    def fills(self, part: Part) -> bool:
        """Whether these are the run's data but for some changes: most of the fewer are in both."""
        known = np.isin(part.digests, self.trained_on).sum()
        return 2 * known > min(len(part.digests), len(self.trained_on)) or self._resembles(part)

    def _resembles(self, part: Part) -> bool:
        """Whether most training images are there, though compressed or resized anew.

        An image's own copy is much nearer to it than any other. Among strangers, few are.
        """
        distinct = np.unique(part.digests, return_index=True)[1]
        if len(distinct) <= max(len(self.trained_on) // 2, 2):
            return False
        theirs = _sketches(part.images, np.sort(distinct))
        nearest = [np.sort(np.linalg.norm(theirs - x, axis=1))[:2] for x in self.sketches]
        return 3 * sum(bool(2 * first < second) for first, second in nearest) > 2 * len(nearest)


def _sketches(images: Dataset, indices: Indices) -> NDArray[np.float32]:
    """A few sums of each image's coarse shades, whatever its size, brightness and contrast."""
    # Unlike Generator's, RandomState's numbers stay the same from one NumPy to the next.
    weights = np.random.RandomState(0).standard_normal((_SIDE * _SIDE, _NUMBERS))

    def sketch(chunk: Indices) -> NDArray[Any]:
        small = images._read(chunk, None, (images.image_shape[0], _SIDE, _SIDE))
        small = small.reshape(len(chunk), -1, _SIDE * _SIDE).astype(float)
        shades = LUMA @ small if small.shape[1] == 3 else small.mean(axis=1)
        shades -= shades.mean(axis=1, keepdims=True)
        sums: NDArray[Any] = shades @ weights / (shades.std(axis=1, keepdims=True) + 1e-12)
        return sums.astype(np.float32)

    with decoders(default_workers()) as pool:
        chunks = np.split(indices, range(_CHUNK, len(indices), _CHUNK))
        return np.concatenate(list(pool.map(sketch, chunks)))
