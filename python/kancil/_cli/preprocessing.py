"""What is done to an image before a run's network sees it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil import _checks, data
from kancil.data._window import MOST_SIDE

_SAMPLE_IMAGES, _SAMPLE_VALUES = 2_000, 2**23
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Preprocessing(NamedTuple):
    """The input is `(values - mean) / std`, where an image file's values are pixels * pixel_scale.

    `pixel_scale` is None if the training arrays' values are in no known relation to pixels.
    """

    shape: tuple[int, ...]
    pixel_scale: float | None
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def fit(cls, images: data.Dataset, scale: float | None, pretrained: bool) -> "Preprocessing":
        """Pretrained weights bring their statistics. Others come from an evenly spaced sample."""
        shape = images.image_shape
        if pretrained:
            if scale is None:
                raise ValueError("--pretrained needs pixels from 0 to 1, or from 0 to 255")
            mean, std = (
                tuple(round(255 * scale * x, 6) for x in values)
                for values in (_IMAGENET_MEAN, _IMAGENET_STD)
            )
            return cls(shape, scale, mean, std)
        count = min(_SAMPLE_IMAGES, math.ceil(_SAMPLE_VALUES / math.prod(shape)))
        indices = np.arange(0, len(images), math.ceil(len(images) / count))
        sample = images._read(indices, None, shape)
        mean, std = (
            (float(np.mean(sample, dtype=float)),),
            (float(np.std(sample, dtype=float)) or 1.0,),
        )
        return cls(shape, scale, mean * shape[0], std * shape[0])

    @classmethod
    def from_json(cls, saved: Any) -> "Preprocessing":
        if not isinstance(saved, dict) or not saved.keys() >= set(cls._fields):
            raise ValueError(f"must be an object with {', '.join(cls._fields)}")
        shape = _checks.integers("shape", "each size", saved["shape"], 1, MOST_SIDE)
        if len(shape) != 3:
            raise ValueError(f"shape must be [channels, height, width], not {list(shape)}")
        scale = saved["pixel_scale"]
        return cls(
            shape,
            None if scale is None else _checks.real("pixel_scale", "it", scale, 1e-30),
            _per_channel("mean", saved["mean"], shape[0], -math.inf),
            _per_channel("std", saved["std"], shape[0], 1e-30),
        )

    def as_json(self) -> dict[str, Any]:
        steps = (
            "Turn the image upright by its EXIF orientation, lay it over white, and convert it to "
            "RGB, or for 1 channel to grey. Crop its centre to the proportions of shape, which is "
            "[channels, height, width], and resize that bilinearly with antialiasing, as Pillow's "
            "ImageOps.fit(image, (width, height), Image.BILINEAR) does. From pixels of 0 to 255, "
            "compute (pixels * pixel_scale - mean) / std for each channel, as float32 NCHW."
        )
        return self._asdict() | {"steps": steps}

    def for_scale(self, scale: float | None) -> "Preprocessing":
        """The same for data whose values are pixels * `scale`."""
        if scale is None or scale == self.pixel_scale:
            return self
        if self.pixel_scale is None or self.shape[0] not in (1, 3):
            raise ValueError(
                "the run was trained on arrays that are not grey or RGB pixels from 0 to 1 or from "
                "0 to 255, so it cannot take image files"
            )
        ratio = scale / self.pixel_scale
        mean, std = (tuple(x * ratio for x in values) for values in (self.mean, self.std))
        return Preprocessing(self.shape, scale, mean, std)

    def batches(self, images: data.Dataset, batch_size: int, **options: Any) -> data.Batches:
        return data.Batches(images, batch_size, mean=self.mean, std=self.std, **options)

    def normalized(self, images: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
        dataset = data.ArrayDataset(np.stack(images), np.zeros(len(images), int))
        return next(iter(self.batches(dataset, len(images))))[0]


def _per_channel(name: str, values: Any, channels: int, low: float) -> tuple[float, ...]:
    if not isinstance(values, list) or len(values) != channels:
        raise ValueError(f"{name} must be a list with a number for each channel, not {values!r}")
    return tuple(_checks.real(name, "each value", value, low) for value in values)
