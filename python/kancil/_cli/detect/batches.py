"""Training batches: images that are zoomed, moved and relit, with their boxes."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._cli.detect.examples import Example
from kancil._ranks import World
from kancil.darknet import Darknet
from kancil.data._batches import default_workers, prefetched
from kancil.inference._detect import frame, picture, placed

_LEAST_EPOCH = 100  # steps
_MOST_ZOOM, _MOST_STRETCH, _MOST_SHIFT, _MOST_GAIN, _MOST_SATURATION = 1.35, 1.12, 0.1, 1.3, 1.4
_LEAST_VISIBLE, _LEAST_PIXELS = 0.25, 2
Array = NDArray[Any]


class Batches:
    """An image depends only on the seed and its place in the run, and not on threads or ranks."""

    def __init__(
        self,
        examples: Sequence[Example],
        net: Darknet,
        size: int,
        seed: int,
        flip: bool,
        job: World,
    ) -> None:
        self._examples, self._seed, self._flip = examples, seed, flip
        self._shape, self._letterbox = net.shape, net.letterbox
        self._size = math.ceil(size / job.size) * job.size
        self._slots = range(job.rank, self._size, job.size)
        self._order = functools.lru_cache(4)(
            lambda turn: np.random.default_rng([seed, 0, turn]).permutation(len(examples))
        )
        self.epoch = 0

    def __len__(self) -> int:
        return max(math.ceil(len(self._examples) / self._size), _LEAST_EPOCH)

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        steps = range(self.epoch * len(self), (self.epoch + 1) * len(self))
        self.epoch += 1
        return prefetched(self._batch, steps, default_workers())

    def _batch(self, step: int) -> tuple[Array, Array]:
        images, rows = zip(*(self._drawn(step * self._size + i) for i in self._slots), strict=True)
        # Few sizes, so that there are few recorded steps.
        boxes = np.zeros(
            (len(rows), 4 ** math.ceil(math.log(max(*map(len, rows), 8) / 2, 4)) * 2, 5), "f4"
        )
        for padded, own in zip(boxes, rows, strict=True):
            padded[: len(own)] = own
        return np.stack(images), boxes

    def _drawn(self, number: int) -> tuple[Array, Array]:
        turn, place = divmod(number, len(self._examples))
        example, rng = (
            self._examples[self._order(turn)[place]],
            np.random.default_rng([self._seed, 1, number]),
        )

        def factor(most: float, count: int | None = None) -> Any:
            return most ** rng.uniform(-1, 1, count)

        room = np.array(self._shape[:0:-1])
        sides = frame(example.size, self._shape, self._letterbox)[1]
        sides = np.maximum(sides * factor(_MOST_ZOOM) * factor(_MOST_STRETCH, 2), 1).astype(int)
        corner = (room - sides) * rng.random(2) + room * rng.uniform(-1, 1, 2) * _MOST_SHIFT
        x = placed(
            picture(example.path), np.array([corner := corner.astype(int), sides]), self._shape
        )
        grey, gain, saturation = (
            x.mean(0),
            float(factor(_MOST_GAIN)),
            float(factor(_MOST_SATURATION)),
        )
        x *= gain * saturation
        x += grey * (gain * (1 - saturation))
        whole = example.boxes.reshape(-1, 2, 2) * sides + corner
        seen = whole.clip(0, room)
        centres, spans = seen.mean(1) / room, seen[:, 1] - seen[:, 0]
        kept = spans.prod(1) >= _LEAST_VISIBLE * (whole[:, 1] - whole[:, 0]).prod(1)
        kept &= (spans.min(1) >= _LEAST_PIXELS) & ~example.crowds
        if self._flip and rng.random() < 0.5:
            x, centres[:, 0] = x[..., ::-1], 1 - centres[:, 0]
        return x.clip(0, 1), np.c_[example.labels, centres, spans / room][kept]
