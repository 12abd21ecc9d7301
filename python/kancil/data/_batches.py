"""The seeded batch iterator."""

import numbers
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine import checks
from kancil._server.threads import placement
from kancil.data._dataset import Dataset, Indices
from kancil.data._window import Window

_T = TypeVar("_T")
Batch = tuple[NDArray[np.float32], NDArray[Any]]


class Batches:
    """An iterable of `(images, labels)` batches: float32 `(pixels - mean) / std`, and the labels.

    Each iteration is one epoch. With `train`, the images are shuffled, and a final batch of one is
    dropped, since batch norm cannot train on it. Otherwise they come in order. `drop_last` drops
    any short final batch. `mean` and `std` are a number, or one number per channel.

    With `train`, `crop` cuts up to that share off the height and width, at a random place, and
    enlarges the rest; `flip` mirrors half of the images. All that is random depends only on `seed`
    and on `epoch`, which counts the iterations begun and can be assigned.

    With `train` and `weights`, one for each image, an epoch draws as many images as there are, with
    replacement and in proportion to those.

    `rank` of `ranks` gets its own share, in batches of `batch_size`. Training shares are equal, so
    an epoch may leave out up to `ranks - 1` more images. Other shares hold every image once.

    `workers` threads prepare a batch each, ahead of time. By default there are none for arrays
    in memory that need no resizing, and otherwise 2 to 8.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        train: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        crop: float = 0.0,
        flip: bool = False,
        weights: ArrayLike | None = None,
        rank: int = 0,
        ranks: int = 1,
        workers: int | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"Batches: needs a Dataset, got {type(dataset).__name__}")
        _check_integer("batch_size", batch_size, least=1)
        _check_integer("seed", seed, least=0)
        _check_integer("ranks", ranks, least=1)
        checks.integer("Batches", "rank", rank, 0, ranks - 1)
        shape = dataset.image_shape
        self._mean, self._std = _per_channel("mean", mean, shape), _per_channel("std", std, shape)
        if (self._std <= 0).any():
            raise ValueError(f"Batches: std must be positive, got {std!r}")
        if not 0 <= checks.real("Batches", "crop", crop) < 1:
            raise ValueError(f"Batches: crop must be from 0 to below 1, got {crop}")
        if (crop or flip) and len(shape) != 3:
            raise ValueError(f"Batches: crop and flip need (C, H, W) images, got {shape}")
        self._crop, self._flip = crop if train else 0.0, flip and train
        self._chances = None if weights is None else _chances(weights, len(dataset), train)
        if workers is None:
            workers = 0 if dataset._is_ready(shape) and not self._crop else default_workers()
        self._workers = checks.integer("Batches", "workers", workers, 0, 1024)
        count = len(dataset) // ranks if train else len(range(rank, len(dataset), ranks))
        remainder = count % batch_size
        count -= remainder if drop_last or (train and remainder == 1) else 0
        self._share = slice(rank, rank + count * ranks, ranks)
        self._starts = range(0, count, batch_size)
        self._dataset, self._train, self._seed = dataset, train, seed
        self.epoch = 0

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return len(self._starts)

    def __iter__(self) -> Iterator[Batch]:
        order, rng = np.arange(len(self._dataset)), np.random.default_rng([self._seed, self.epoch])
        if self._chances is not None:
            order = rng.choice(order, len(order), p=self._chances)
        elif self._train:
            rng.shuffle(order)
        self.epoch += 1
        # Drawn by image and in advance, so that neither threads nor ranks change them.
        draws = rng.random((len(order), 4 if self._crop or self._flip else 0), np.float32)
        draws = draws[order] if self._chances is None else draws  # an image may come twice
        share, draws = order[self._share], draws[self._share]
        chunks = (slice(start, start + self._starts.step) for start in self._starts)
        return prefetched(lambda at: self._gather(share[at], draws[at]), chunks, self._workers)

    def _gather(self, indices: Indices, draws: NDArray[np.float32]) -> Batch:
        windows = None
        if self._crop:
            windows = [Window(1 - self._crop * cut, x, y) for cut, x, y, _ in draws.tolist()]
        pixels = self._dataset._read(indices, windows, self._dataset.image_shape)
        if self._flip:
            mirrored = draws[:, 3] < 0.5
            pixels[mirrored] = pixels[mirrored, ..., ::-1]
        images = pixels.astype(np.float32, order="C", copy=False)
        images -= self._mean
        images /= self._std
        return images, self._dataset.labels[indices]


def default_workers() -> int:
    return min(max(len(placement.cpus()) // 4, 2), 8)


def decoders(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "kancil-data", initializer=placement.roam)


def prefetched(prepare: Callable[[Any], _T], chunks: Iterable[Any], workers: int) -> Iterator[_T]:
    if not workers:
        yield from map(prepare, chunks)
        return
    pool = decoders(workers)
    pending: deque[Future[_T]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(prepare, chunk))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _chances(weights: ArrayLike, count: int, train: bool) -> NDArray[np.float64]:
    array = np.asarray(weights, np.float64)
    if not train:
        raise ValueError("Batches: weights need train=True")
    if array.shape != (count,) or not (array.min() >= 0 and 0 < array.sum() < np.inf):
        raise ValueError(
            f"Batches: weights must be {count} finite numbers, none negative and not all 0, "
            f"got {np.array2string(array, threshold=8)} of shape {array.shape}"
        )
    return array / array.sum()  # type: ignore[no-any-return]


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
