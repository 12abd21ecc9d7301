"""What every data set has, the one held in arrays, and views of either."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil.data._window import CENTRE, Shape, Window, resampled

Indices = NDArray[np.intp]
_CHUNK_BYTES = 1 << 24


class Dataset(ABC):
    """Labelled images for `Batches`. This is the type that loaders return, not one to subclass.

    `labels` holds an int32 class index for each image, or float32 targets, such as a row of 0 and 1
    for several labels. `classes` then names their columns. `image_shape` is (C, spatial...).
    """

    labels: NDArray[Any]
    image_shape: Shape

    def __init__(
        self, count: int, labels: ArrayLike, classes: Sequence[str] | None, image_shape: Shape
    ) -> None:
        op, labels = type(self).__name__, np.asarray(labels)
        if labels.dtype.kind not in "iuf":
            raise TypeError(f"{op}: labels must be integers or floats, got {labels.dtype}")
        floats = labels.dtype.kind == "f"
        if labels.shape[: 1 if floats else None] != (count,):
            raise ValueError(
                f"{op}: {count} images need labels of shape {(count,)}, got {labels.shape}"
            )
        if isinstance(classes, str) or not all(
            isinstance(name, str) for name in (() if classes is None else classes)
        ):
            raise TypeError(f"{op}: classes must be a list of names, got {classes!r}")
        last = np.iinfo(np.int32).max if classes is None else len(classes) - 1
        if floats:
            _check_targets(op, labels, classes)
        elif labels.min() < 0 or labels.max() > last:
            raise ValueError(
                f"{op}: labels must be class indices from 0 to {last}, "
                f"got {labels.min()} to {labels.max()}"
            )
        self.labels, self.image_shape = labels.astype("f4" if floats else "i4"), image_shape
        self._names = None if classes is None else tuple(map(str, classes))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        """The number of names, or without names, one more than the largest label."""
        if self.labels.dtype.kind == "f":
            return self.labels.shape[1] if self.labels.ndim > 1 else 1
        return int(self.labels.max()) + 1 if self._names is None else len(self._names)

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each class index. Without names, it is the index as text."""
        return self._names or tuple(map(str, range(self.num_classes)))

    @abstractmethod
    def _read(
        self, indices: Indices, windows: Sequence[Window] | None, shape: Shape
    ) -> NDArray[Any]:
        """A new array of those images, each as `shape`. No `windows` means the central ones."""

    @abstractmethod
    def _is_ready(self, shape: Shape) -> bool:
        """Whether reading as `shape` is a mere copy from memory."""


def _check_targets(op: str, labels: NDArray[Any], classes: Sequence[str] | None) -> None:
    if not (labels.size and np.abs(labels).max() <= np.finfo(np.float32).max):
        raise ValueError(f"{op}: float labels must be finite in float32, and not empty")
    if classes is not None and len(classes) != (*labels.shape, 1)[1]:
        raise ValueError(
            f"{op}: float labels of shape {labels.shape} need a name for each column, not "
            f"{len(classes)}. Class indices must be integers"
        )


class ArrayDataset(Dataset):
    """Images of shape (N, C, spatial...) with a class index or float targets each, and names.

    `images` keeps its dtype and is not copied, so a memory-mapped array is read as needed.
    """

    def __init__(
        self, images: ArrayLike, labels: ArrayLike, classes: Sequence[str] | None = None
    ) -> None:
        self._mapped = isinstance(images, np.memmap)
        images = np.asarray(images)
        if images.dtype.kind not in "biuf":
            raise TypeError(f"ArrayDataset: images must be real numbers, got {images.dtype}")
        if images.ndim < 2 or images.size == 0:
            raise ValueError(
                "ArrayDataset: images must be a non-empty (N, C, spatial...) array, "
                f"got shape {images.shape}"
            )
        super().__init__(len(images), labels, classes, images.shape[1:])
        self.images: NDArray[Any] = images

    def _read(
        self, indices: Indices, windows: Sequence[Window] | None, shape: Shape
    ) -> NDArray[Any]:
        images = self._take(indices)
        if windows is None and shape == self.image_shape:
            return images
        pairs = zip(images, windows or [CENTRE] * len(images), strict=True)
        return np.stack([resampled(image, window, shape) for image, window in pairs])

    def _take(self, indices: Indices) -> NDArray[Any]:
        return self.images[indices]

    def _chunks(self) -> Iterator[NDArray[Any]]:
        """All the images, a few at a time."""
        step = max(1, _CHUNK_BYTES * len(self) // self.images.nbytes)
        for start in range(0, len(self), step):
            yield self._take(np.arange(start, min(start + step, len(self))))

    def _is_ready(self, shape: Shape) -> bool:
        return shape == self.image_shape and not self._mapped


def with_classes_of(train: Dataset, held: ArrayDataset) -> ArrayDataset:
    """`held`, which may have no image of the last classes, made to count them too."""
    held._names = train.classes
    return held


class View(Dataset):
    """Some of a data set's images, or all of them in another shape. No image is copied."""

    def __init__(
        self,
        source: Dataset,
        indices: Indices | None = None,
        shape: Shape | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        self._source = source
        self._indices = np.arange(len(source)) if indices is None else indices
        labels = source.labels[self._indices]
        super().__init__(
            len(labels), labels, classes or source.classes, shape or source.image_shape
        )

    def _read(
        self, indices: Indices, windows: Sequence[Window] | None, shape: Shape
    ) -> NDArray[Any]:
        return self._source._read(self._indices[indices], windows, shape)

    def _is_ready(self, shape: Shape) -> bool:
        return self._source._is_ready(shape)
