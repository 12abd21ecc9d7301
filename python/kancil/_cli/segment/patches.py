"""Training batches: patches that favour the foreground, augmented in threads."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._cli.segment.labels import IGNORED
from kancil._cli.segment.plan import Plan
from kancil._cli.segment.resample import warped
from kancil._ranks import World
from kancil.data._batches import default_workers, prefetched
from kancil.inference._windows import cut

_FOREGROUND_SHARE, _SPOTS = 1 / 3, 200
_WARPED_SHARE, _MOST_DEGREES, _MOST_ZOOM = 0.4, 20, 1.25
_RELIT_SHARE, _NOISY_SHARE = 0.3, 0.15

Array = NDArray[Any]


class _Stored(NamedTuple):
    image: Array
    labels: Array
    spots: list[Array]  # some places of each foreground class that it has


class Patches:
    """A patch depends only on the seed and its place in the run, and not on threads or ranks."""

    def __init__(
        self, plan: Plan, steps: int, size: int, seed: int, flip: bool, job: World
    ) -> None:
        self._plan, self._steps, self._seed, self._flip = plan, steps, seed, flip
        self._slots = range(job.rank, math.ceil(size / job.size) * job.size, job.size)
        self._cases: list[_Stored] = []
        self.epoch = 0

    def store(self, cases: Iterable[tuple[Array, Array]], folder: Path | None) -> None:
        """In a file without a name, so they may exceed memory, and a kill leaves nothing."""
        layouts = []
        with tempfile.TemporaryFile(dir=folder) as file:
            for image, labels in cases:
                layouts.append((file.tell(), image.shape, self._spots(labels)))
                for array in image, labels:
                    file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-file.tell() % 64))
            file.flush()
            content = np.asarray(np.memmap(file, np.uint8, "r"))
        for start, shape, spots in layouts:
            image = np.ndarray(shape, np.float32, content, start)
            labels = np.ndarray(shape[1:], np.uint8, content, start + image.nbytes)
            self._cases.append(_Stored(image, labels, spots))

    def _spots(self, labels: Array) -> list[Array]:
        first, flat = int(self._plan.labels.background), labels.ravel()
        marked = np.flatnonzero((flat >= first) & (flat != IGNORED))
        marked = marked[np.argsort(flat[marked], kind="stable")]
        classes = np.split(marked, np.flatnonzero(np.diff(flat[marked])) + 1)
        return [x[:: len(x) // _SPOTS + 1].copy() for x in classes if len(x)]

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        steps = range(self.epoch * self._steps, (self.epoch + 1) * self._steps)
        self.epoch += 1
        return prefetched(self._batch, steps, default_workers())

    def _batch(self, step: int) -> tuple[Array, Array]:
        pairs = [self._patch(np.random.default_rng([self._seed, step, i])) for i in self._slots]
        images, labels = zip(*pairs, strict=True)
        return np.stack(images), np.stack(labels).astype(np.int32)

    def _patch(self, rng: np.random.Generator) -> tuple[Array, Array]:
        case, patch = self._cases[rng.integers(len(self._cases))], np.array(self._plan.patch)
        spare = case.labels.shape - patch
        centre = rng.integers(case.labels.shape)
        if case.spots and rng.random() < _FOREGROUND_SHARE:
            spots = case.spots[rng.integers(len(case.spots))]
            centre = np.array(np.unravel_index(rng.choice(spots), case.labels.shape))
        # An image that is smaller than the patch lies anywhere in it.
        starts = np.where(
            spare > 0, (centre - patch // 2).clip(0, spare), -rng.integers(abs(spare) + 1)
        )
        if rng.random() < _WARPED_SHARE:
            image, labels = self._warped(case, starts, rng)
        else:
            image, labels = cut(case.image, starts, patch), cut(case.labels, starts, patch, IGNORED)
        if rng.random() < _RELIT_SHARE:
            image = image * np.float32(rng.uniform(0.75, 1.25)) + np.float32(rng.normal(0, 0.1))
        if rng.random() < _NOISY_SHARE:
            image += rng.standard_normal(image.shape, np.float32) * np.float32(rng.uniform(0, 0.15))
        if self._flip and rng.random() < 0.5:
            return image[..., ::-1], labels[..., ::-1]
        return image, labels

    def _warped(self, case: _Stored, starts: Any, rng: np.random.Generator) -> tuple[Array, Array]:
        """Turned and zoomed in the plane of the finest two axes, or of any two that are as fine."""
        patch = np.array(self._plan.patch)
        spacing = np.array(self._plan.spacing or [1.0] * len(patch))
        coarseness = np.where(patch > 1, spacing * rng.uniform(1, 1.5, len(patch)), np.inf)
        axes = sorted(np.argsort(coarseness)[:2].tolist())
        angle, zoom = (
            math.radians(rng.uniform(-1, 1) * _MOST_DEGREES),
            _MOST_ZOOM ** rng.uniform(-1, 1),
        )
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        matrix = zoom * turn * spacing[axes] / spacing[axes, None]
        offsets = np.indices(patch[axes].tolist()) - ((patch[axes] - 1) / 2)[:, None, None]
        places = (matrix[..., None, None] * offsets).sum(1)
        places += (starts[axes] + (patch[axes] - 1) / 2)[:, None, None]
        starts, box = starts.copy(), patch.copy()
        starts[axes] = np.floor(places.min((1, 2)))
        places -= starts[axes, None, None]
        box[axes] = places.max((1, 2)) + 2
        return warped(
            cut(case.image, starts, box), cut(case.labels, starts, box, IGNORED), places, axes
        )
