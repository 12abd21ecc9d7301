"""The seeded batch iterator."""

import numbers
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil.data._dataset import ArrayDataset

Batch = tuple[NDArray[np.float32], NDArray[np.int32]]


class Batches:
    """An iterable of `(images, labels)` batches: float32 `(pixels - mean) / std`, and int32.

    Each iteration is one epoch. With `train`, the order depends only on `seed` and on `epoch`,
    which counts the iterations begun and can be assigned, and a final batch of one is dropped,
    since batch norm cannot train on it. Otherwise the samples come in order. `drop_last` drops
    any short final batch. `mean` and `std` are a number, or one number per channel.
    """

    def __init__(
        self,
        dataset: ArrayDataset,
        batch_size: int,
        *,
        train: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
    ) -> None:
        if not isinstance(dataset, ArrayDataset):
            raise TypeError(f"Batches: needs an ArrayDataset, got {type(dataset).__name__}")
        _check_integer("batch_size", batch_size, least=1)
        _check_integer("seed", seed, least=0)
        self._mean = _per_channel("mean", mean, dataset.image_shape)
        self._std = _per_channel("std", std, dataset.image_shape)
        if (self._std <= 0).any():
            raise ValueError(f"Batches: std must be positive, got {std!r}")
        remainder = len(dataset) % batch_size
        dropped = remainder if drop_last or (train and remainder == 1) else 0
        self._starts = range(0, len(dataset) - dropped, batch_size)
        self._dataset, self._train, self._seed = dataset, train, seed
        self.epoch = 0

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._starts)

    def __iter__(self) -> Iterator[Batch]:
        order = np.arange(len(self._dataset))
        if self._train:
            np.random.default_rng([self._seed, self.epoch]).shuffle(order)
        self.epoch += 1
        return (self._gather(order[start : start + self._starts.step]) for start in self._starts)

    def _gather(self, indices: NDArray[np.intp]) -> Batch:
        images = self._dataset.images[indices].astype(np.float32, copy=False)
        images -= self._mean
        images /= self._std
        return images, self._dataset.labels[indices]


def _check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"Batches: {name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"Batches: {name} must be at least {least}, got {value}")


def _per_channel(name: str, value: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """`value`, shaped to broadcast over images of `shape`."""
    array = np.array(value, dtype=np.float32)
    if array.size not in (1, shape[0]) or not np.isfinite(array).all():
        raise ValueError(
            f"Batches: {name} must be a finite number, or one for each of the {shape[0]} "
            f"channels, got {value!r}"
        )
    return array.reshape(-1, *[1] * (len(shape) - 1))
