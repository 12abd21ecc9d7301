"""A data set held in memory."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


class ArrayDataset:
    """Images of shape (N, C, spatial...) with one class index each.

    `images` keeps its dtype and is not copied. `labels` is stored as int32.
    """

    def __init__(self, images: ArrayLike, labels: ArrayLike) -> None:
        images, labels = np.asarray(images), np.asarray(labels)
        if images.dtype.kind not in "biuf":
            raise TypeError(f"ArrayDataset: images must be real numbers, got {images.dtype}")
        if labels.dtype.kind not in "iu":
            raise TypeError(f"ArrayDataset: labels must be integers, got {labels.dtype}")
        if images.ndim < 2 or images.size == 0:
            raise ValueError(
                "ArrayDataset: images must be a non-empty (N, C, spatial...) array, "
                f"got shape {images.shape}"
            )
        if labels.shape != images.shape[:1]:
            raise ValueError(
                f"ArrayDataset: {len(images)} images need labels of shape {images.shape[:1]}, "
                f"got {labels.shape}"
            )
        if labels.min() < 0 or labels.max() > np.iinfo(np.int32).max:
            raise ValueError(
                "ArrayDataset: labels must be class indices from 0 to 2**31 - 1, "
                f"got {labels.min()} to {labels.max()}"
            )
        self.images: NDArray[Any] = images
        self.labels: NDArray[np.int32] = labels.astype(np.int32)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one image, (C, spatial...)."""
        return self.images.shape[1:]

    @property
    def num_classes(self) -> int:
        """One more than the largest label."""
        return int(self.labels.max()) + 1
