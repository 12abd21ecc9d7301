"""What is done to an image before a run's network sees it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil import data
from kancil._engine import checks
from kancil.data._levels import Levels
from kancil.data._source import Part
from kancil.data._window import MOST_SIDE
from kancil.models._config import Inputs

_SAMPLE_IMAGES, _SAMPLE_VALUES = 2_000, 2**23
_PHOTO_MEAN, _PHOTO_STD = 0.449, 0.226  # ImageNet's, of pixels from 0 to 1
_MOST_DEVIATIONS = 15


class Preprocessing(NamedTuple):
    """The input is `(values - mean) / std`, where an image file's values are pixels * pixel_scale.

    `pixel_scale` is None if the training arrays' values are in no known relation to pixels.
    `levels` are the training values', which format version 1 did not keep.
    """

    shape: tuple[int, ...]
    pixel_scale: float | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    levels: Levels | None

    @classmethod
    def fit(cls, train: Part, pretrained: Inputs | None) -> "Preprocessing":
        """Pretrained weights bring their statistics. Others come from an evenly spaced sample."""
        shape, levels = train.images.image_shape, train.levels
        if pretrained is None:
            mean, std = _statistics(train.images)
            return cls(shape, levels.scale, (mean,) * shape[0], (std,) * shape[0], levels)
        if levels.scale and levels.fills_scale and not levels.deep:
            black, span = 0.0, 255 * levels.scale
        else:  # a sensor's values, which are given a photo's brightness and contrast
            mean, std = _statistics(train.images)
            span = std / _PHOTO_STD
            black = mean - _PHOTO_MEAN * span
        means = tuple(float(f"{black + span * x:.9g}") for x in pretrained.mean)
        stds = tuple(float(f"{span * x:.9g}") for x in pretrained.std)
        return cls(shape, levels.scale, means, stds, levels)

    @classmethod
    def from_json(cls, saved: Any) -> "Preprocessing":
        if not isinstance(saved, dict) or not saved.keys() >= set(cls._fields[:-1]):
            raise ValueError(f"must be an object with {', '.join(cls._fields[:-1])}")
        shape = checks.integers("shape", "each size", saved["shape"], 1, MOST_SIDE)
        if len(shape) != 3:
            raise ValueError(f"shape must be [channels, height, width], not {list(shape)}")
        scale = saved["pixel_scale"]
        scale = None if scale is None else checks.real("pixel_scale", "it", scale, 1e-30)
        return cls(
            shape,
            scale,
            _per_channel("mean", saved["mean"], shape[0], -math.inf),
            _per_channel("std", saved["std"], shape[0], 1e-30),
            None if saved.get("levels") is None else _levels(saved["levels"], scale),
        )

    def as_json(self) -> dict[str, Any]:
        steps = (
            "Turn the image upright by its EXIF orientation, lay it over white, and convert it to "
            "RGB, or for 1 channel to grey. Crop its centre to the proportions of shape, which is "
            "[channels, height, width], and resize that bilinearly with antialiasing, as Pillow's "
            "ImageOps.fit(image, (width, height), Image.BILINEAR) does. From pixels of 0 to 255, "
            "compute (pixels * pixel_scale - mean) / std for each channel, as float32 NCHW. The "
            "pixels of a deeper file are its values * 255 / its white, such as 65535, unrounded."
        )
        levels = self.levels and {k: v for k, v in self.levels._asdict().items() if k != "scale"}
        return self._asdict() | {"levels": levels, "steps": steps}

    def for_scale(self, scale: float) -> "Preprocessing":
        """The same for data whose values are pixels * `scale`."""
        if scale == self.pixel_scale:
            return self
        if self.pixel_scale is None or self.shape[0] not in (1, 3):
            raise ValueError(
                "the run was trained on arrays that are not grey or RGB pixels from 0 to 1 or from "
                "0 to 255, so it cannot take image files"
            )
        ratio = scale / self.pixel_scale
        mean, std = (tuple(x * ratio for x in values) for values in (self.mean, self.std))
        levels = self.levels and self.levels.on_scale(scale)
        return Preprocessing(self.shape, scale, mean, std, levels)

    def for_levels(self, levels: Levels, of_files: bool) -> "Preprocessing":
        """The same for other data, which must be on the run's scale, or in a known ratio to it."""
        own = self.levels or self._estimated_levels()
        if levels.scale and (self.pixel_scale or of_files):
            converted = self.for_scale(levels.scale)
            if own.on_scale(levels.scale).agrees_with(levels):
                return converted
        if not of_files and own.agrees_with(levels):
            return self
        trained = f"from {own}" if self.levels else f"of mean {self.mean[0]:.4g}"
        raise ValueError(
            f"the run was trained on values {trained}, but these are from {levels}"
            + ", with a file's white as 255" * of_files
            + ": put them on the run's scale"
        )

    def _estimated_levels(self) -> Levels:
        mean, std, scale = float(np.mean(self.mean)), float(np.mean(self.std)), self.pixel_scale
        low, high = mean - _MOST_DEVIATIONS * std, mean + _MOST_DEVIATIONS * std
        if scale:
            low, high = 0, min(high, 255 * scale)
        centred = not scale and mean < std / 10
        return Levels(low, high, -std * centred, max(abs(mean), std), 0, scale, exact=True)

    def batches(self, images: data.Dataset, batch_size: int, **options: Any) -> data.Batches:
        return data.Batches(images, batch_size, mean=self.mean, std=self.std, **options)

    def normalized(self, images: Sequence[NDArray[Any]]) -> NDArray[np.float32]:
        dataset = data.ArrayDataset(np.stack(images), np.zeros(len(images), int))
        return next(iter(self.batches(dataset, len(images))))[0]


def _statistics(images: data.Dataset) -> tuple[float, float]:
    count = min(_SAMPLE_IMAGES, math.ceil(_SAMPLE_VALUES / math.prod(images.image_shape)))
    indices = np.arange(0, len(images), math.ceil(len(images) / count))
    sample = images._read(indices, None, images.image_shape)
    return float(np.mean(sample, dtype=float)), float(np.std(sample, dtype=float)) or 1.0


def _levels(saved: Any, scale: float | None) -> Levels:
    names = [name for name in Levels._fields if name != "scale"]
    if not isinstance(saved, dict) or not saved.keys() >= set(names):
        raise ValueError(f"levels must be an object with {', '.join(names)}")
    numbers: dict[str, Any] = {x: checks.real("levels", x, saved[x]) for x in names[:-2]}
    return Levels(**numbers, scale=scale, exact=bool(saved["exact"]), deep=bool(saved["deep"]))


def _per_channel(name: str, values: Any, channels: int, low: float) -> tuple[float, ...]:
    if not isinstance(values, list) or len(values) != channels:
        raise ValueError(f"{name} must be a list with a number for each channel, not {values!r}")
    return tuple(checks.real(name, "each value", value, low) for value in values)
