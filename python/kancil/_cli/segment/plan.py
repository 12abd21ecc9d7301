"""How a run sees its images, and the network that fits them. All of it follows from the data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil import device, model, models
from kancil._cli.segment.files import MOST_VALUES, Image
from kancil._cli.segment.labels import Labels
from kancil._cli.segment.resample import resized
from kancil._cli.segment.survey import Surveyed
from kancil._cli.text import dimensions
from kancil._engine import checks
from kancil.data._images import LUMA
from kancil.tensor import Tensor

_WIDTHS = (32, 64, 128, 256, 320, 320)
_MOST_PATCH = {2: 1 << 17, 3: 1 << 20}  # positions
_LEAST_PATCH = 1 << 12
_BYTES, _BYTES_FOR_A_CLASS = 1500, 24  # for each position of a training step's batch
_LEAST_SIDE = 4  # at the deepest level
_THICK = 3  # times the finest spacing
_OTHER_UNIT = 50  # times the run's spacing, on every axis

Shape = tuple[int, ...]
_STEPS = (
    "Turn a scan so that its axes run upwards, forwards and to the patient's right, and a picture "
    "upright. Resample it linearly to spacing, in mm, if that is given. A channel with a window "
    "[low, high, mean, std] becomes (clip(x, low, high) - mean) / std. Any other gets a mean of 0 "
    "and a deviation of 1 over the image; the channels of a picture share theirs. The network "
    "takes patches, and output i stands for labels.values[i], where 2**24 + 0xRRGGBB is a colour."
)


class Plan(NamedTuple):
    channels: int
    files: int  # that hold an image's channels
    spacing: tuple[float, ...] | None
    windows: tuple[tuple[float, ...] | None, ...]  # for each channel
    patch: Shape
    strides: tuple[Shape, ...]
    kernels: tuple[Shape, ...]
    labels: Labels

    @classmethod
    def fit(
        cls,
        cases: Sequence[Surveyed],
        labels: Labels,
        modalities: Sequence[str],
        longest: int | None,
        memory: float,
    ) -> "Plan":
        channels, spacing = max(x.shape[0] for x in cases), _spacing(cases)
        sizes = [size_at(x.shape[1:], x.spacing, spacing) for x in cases]
        usual = np.minimum(np.median(sizes, 0), longest or np.inf)
        room = memory / 2 / (_BYTES + _BYTES_FOR_A_CLASS * len(labels.values))
        most = max(min(math.inf if longest else _MOST_PATCH[len(usual)], room), _LEAST_PATCH)
        shape = _patch(usual, spacing or (1.0,) * len(usual), most)
        windows = tuple(_window(cases, i, modalities) for i in range(channels))
        return cls(channels, len(cases[0].case.images), spacing, windows, *shape, labels)

    @classmethod
    def from_json(cls, saved: Any) -> "Plan":
        if not isinstance(saved, dict) or not saved.keys() >= set(cls._fields):
            raise ValueError(f"must be an object with {', '.join(cls._fields)}")
        patch = checks.integers("patch", "each side", saved["patch"], 1, 1 << 14)
        channels = checks.integer("channels", "it", saved["channels"], 1, 1 << 12)

        def reals(name: str, given: Any, count: int, low: float) -> Any:
            if given is not None and len(given) != count:
                raise ValueError(f"{name} needs {count} numbers, not {given}")
            return given and tuple(checks.real(name, "each", x, low) for x in given)

        windows = tuple(reals("a window", x, 4, -math.inf) for x in saved["windows"])
        strides, kernels = (
            tuple(checks.per_axis(key, "each", x, len(patch)) for x in saved[key])
            for key in ("strides", "kernels")
        )
        if len(windows) != channels or len(patch) not in _MOST_PATCH:
            raise ValueError(f"needs {channels} windows, and a patch of 2 or 3 sides")
        try:
            labels = Labels.from_json(saved["labels"])
        except KeyError as error:
            raise ValueError(f"labels lacks {error}") from None
        spacing, count = reals("spacing", saved["spacing"], len(patch), 1e-30), saved["files"]
        return cls(
            channels,
            checks.integer("files", "it", count),
            spacing,
            windows,
            patch,
            strides,
            kernels,
            labels,
        )

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"labels": self.labels._asdict(), "steps": _STEPS}

    def facts(self) -> list[Any]:
        scales = [
            "each image standardized" if x is None else f"CT clipped to {x[0]:.4g}..{x[1]:.4g}"
            for x in self.windows
        ]
        return [
            self.spacing and "spacing " + "x".join(f"{x:.3g}" for x in self.spacing),
            *dict.fromkeys(scales),
            f"patches of {dimensions((self.channels, *self.patch))}",
            f"{len(self.kernels)} levels",
        ]

    def network(self, dev: device.Device, memory_limit: float | None = None) -> model.Model:
        """With its parameters made, in eval mode."""
        shape = {
            "widths": _WIDTHS[: len(self.kernels)],
            "strides": self.strides,
            "kernels": self.kernels,
        }
        net = models.nnunet(len(self.labels.values), dims=len(self.patch), **shape)  # type: ignore[arg-type]
        x = Tensor((1, self.channels, *self.patch), dev)
        net.compile([x], is_train=False, use_graph=bool(memory_limit), memory_limit=memory_limit)
        return net

    def size_of(self, path: str, shape: Shape, spacing: Sequence[float] | None) -> Shape:
        """That of an image of this shape, with its channels, once it is resampled."""
        coloured = len(self.patch) == 2 and self.files == 1 and {shape[0], self.channels} == {1, 3}
        if len(shape) - 1 != len(self.patch) or (shape[0] != self.channels and not coloured):
            raise ValueError(
                f"{path}: has {shape[0]} channels and {len(shape) - 1} axes, but the run takes "
                f"{self.channels} and {len(self.patch)}"
            )
        size = size_at(shape[1:], spacing, self.spacing)
        ratios = np.divide(spacing, self.spacing) if spacing and self.spacing else np.ones(1)
        if ratios.min() > _OTHER_UNIT or ratios.max() < 1 / _OTHER_UNIT:
            raise ValueError(
                f"{path}: its spacing is {spacing} mm, but the run's {self.spacing}: check its unit"
            )
        if self.channels * math.prod(size) > MOST_VALUES:
            raise ValueError(
                f"{path}: from its spacing {spacing} to the run's {self.spacing}, it would be "
                f"{dimensions(size)}, past the limit of {MOST_VALUES:,} values"
            )
        return size

    def prepared(self, path: str, image: Image) -> NDArray[np.float32]:
        """As the network sees it."""
        size, values = self.size_of(path, image.values.shape, image.spacing), image.values
        if len(values) > self.channels:
            values = np.tensordot(LUMA, values, 1)[None]
        values = values.astype(np.float32, order="C")
        together = image.suffix == ".png" and len(values) == 3 and self.files == 1
        for part, window in zip([values] if together else values, self.windows, strict=False):
            if window:
                np.clip(part, *window[:2], out=part)
            mean = window[2] if window else part.mean(dtype=float)
            part -= np.float32(mean)
            squares = 0 if window else sum(np.square(x, dtype=float).sum() for x in part)
            part /= np.float32(window[3] if window else math.sqrt(squares / part.size) or 1)
        return np.broadcast_to(resized(values, size), (self.channels, *size))


def size_at(size: Shape, own: Sequence[float] | None, wanted: Sequence[float] | None) -> Shape:
    if own is None or wanted is None:
        return size
    return tuple(max(round(n * a / b), 1) for n, a, b in zip(size, own, wanted, strict=True))


def _spacing(cases: Sequence[Surveyed]) -> tuple[float, ...] | None:
    """The median, but across thick slices nearly the finest, since those lose most."""
    if not (known := [x.spacing for x in cases if x.spacing]):
        return None
    median = np.median(known, 0)
    finer = np.maximum(np.percentile(known, 10, axis=0), median.min())
    return tuple(np.where(median > _THICK * median.min(), finer, median).tolist())


def _window(
    cases: Sequence[Surveyed], channel: int, modalities: Sequence[str]
) -> tuple[float, ...] | None:
    if channel < len(modalities):
        is_ct = modalities[channel].lower() == "ct"
    else:
        is_ct = 2 * sum(x.like_ct[channel:][:1] == [True] for x in cases) > len(cases)
    values = np.concatenate([x.samples[min(channel, x.shape[0] - 1)] for x in cases]).astype(float)
    if not is_ct or not values.size:
        return None
    low, high = np.percentile(values, (0.5, 99.5))
    values = values.clip(low, high)
    # A foreground of one value would be clipped into its surroundings.
    return (
        (low, high, values.mean(), values.std()) if high > low else (low - 100, high + 100, low, 50)
    )


def _levels(size: Any, spacing: Sequence[float]) -> tuple[tuple[Shape, ...], tuple[Shape, ...]]:
    """An axis is halved, and convolved, once it is within twice the finest spacing."""
    size, steps = np.array(size, float), np.array(spacing, float)
    strides, kernels = list[Shape](), list[Shape]()
    while True:
        fine = (steps < 2 * steps[size > 1].min(initial=np.inf)) & (size > 1)
        kernels.append(tuple((1 + 2 * fine).tolist()))
        long = size >= 2 * _LEAST_SIDE
        if len(kernels) == len(_WIDTHS) or not long.any():
            return tuple(strides), tuple(kernels)
        stride = 1 + (long & (steps < 2 * steps[long].min()))
        strides.append(tuple(stride.tolist()))
        size, steps = size / stride, steps * stride


def _patch(
    usual: Any, spacing: Sequence[float], most: float
) -> tuple[Shape, tuple[Shape, ...], tuple[Shape, ...]]:
    """The usual image, with its longest side cut until it fits."""
    size = np.array(usual, float)
    while True:
        strides, kernels = _levels(size, spacing)
        unit = np.prod([(1,) * len(size), *strides[:3]], 0)  # deeper levels are cheap to crop
        patch = np.ceil(size / unit) * unit
        if patch.prod() <= most:
            return tuple(map(int, patch)), strides, kernels
        size[np.argmax(size * spacing * (size > 2 * _LEAST_SIDE))] *= 0.97
