"""How far the values of some images reach, by which those on another scale are told."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Below these, values are not taken for dark pixels of 0 to 255. Bytes get more of the doubt.
_LEAST_BYTE_WHITE, _LEAST_SPAN = 32, 128
# How many times brighter than all of one set nearly all of another may be, on the same scale.
_SET_RATIO = 1.5
# The same for one image, and for one that shares a depth of more than 8 bits with the set.
_IMAGE_RATIO, _DEEP_RATIO = 2, 4
_NEGATIVE_SHARE = 0.1
# What sensors give, in files of 16 bits, and how many times past that an image is of another depth.
_DEPTHS, _DEPTH_RATIO = (8, 10, 12, 14), 2


class Levels(NamedTuple):
    """An image's reach is its largest absolute value."""

    low: float
    high: float
    usual_low: float  # the median of the images' lowest values
    usual_reach: float  # nine images in ten have as much
    least_reach: float
    scale: float | None  # the values' ratio to pixels of 0 to 255, if that is known
    exact: bool  # whether the values are 8-bit pixels
    deep: bool = False  # whether they are of files with more than 8 bits

    @classmethod
    def of_files(cls, lows: NDArray[Any], highs: NDArray[Any], deep: bool) -> "Levels":
        return cls(*_summary(lows, highs), 1.0, not deep, deep)

    @classmethod
    def of_arrays(cls, lows: NDArray[Any], highs: NDArray[Any]) -> "Levels":
        low, high, exact = float(lows.min()), float(highs.max()), lows.dtype == np.uint8
        scale = None
        if low >= 0 and high <= 1:
            scale, exact = 1 / 255, False
        elif exact or (low >= 0 and _LEAST_BYTE_WHITE <= high <= 255):
            scale = 1.0
        return cls(*_summary(lows, highs), scale, bool(exact))

    @property
    def reach(self) -> float:
        return max(self.high, -self.low)

    @property
    def fills_scale(self) -> bool:
        """Whether these are ordinary pixels, among which any dark or bright image may be."""
        if self.scale is None or self.exact:
            return self.scale is not None and self.high >= _LEAST_BYTE_WHITE * self.scale
        bright = self.usual_reach >= _LEAST_BYTE_WHITE * self.scale or not self.deep  # hot pixels
        return bright and self.high - self.low >= _LEAST_SPAN * self.scale

    def on_scale(self, scale: float) -> "Levels":
        """The same pixels as other values. Their own scale must be known."""
        assert self.scale is not None
        low, high, usual_low, usual, least = (x * scale / self.scale for x in self._numbers())
        return Levels(low, high, usual_low, usual, least, scale, self.exact, self.deep)

    def agrees_with(self, other: "Levels") -> bool:
        if self.scale == other.scale and self.fills_scale and other.fills_scale:
            return True
        return not (self._passes(other) or other._passes(self))

    def takes_file(self, low: float, high: float, deep: bool) -> bool:
        """Whether an image file with those pixels may be one of these, which are on its scale."""
        reach = max(high, -low)
        if not reach:
            return True
        if not deep and self.fills_scale:
            return reach > 1  # else it is a mask of 0 and 1
        if deep and self.deep:
            return self.least_reach / _DEEP_RATIO <= reach <= self.reach * _DEEP_RATIO
        if self.deep:  # and their white is unknown
            return False
        least = self.usual_reach if deep else self.least_reach
        return least / _IMAGE_RATIO <= reach <= self.reach * _IMAGE_RATIO

    def _passes(self, other: "Levels") -> bool:
        negative = self.usual_low < -_NEGATIVE_SHARE * self.usual_reach and other.low >= 0
        return negative or self.usual_reach > _SET_RATIO * other.reach

    def _numbers(self) -> tuple[float, ...]:
        return self.low, self.high, self.usual_low, self.usual_reach, self.least_reach

    def __str__(self) -> str:
        return f"{self.low:.4g} to {self.high:.4g}"


def bulk_reach(values: NDArray[Any]) -> float:
    """What one value in a hundred has, so that hot pixels do not count."""
    sample = values.ravel()[:: values.size // 20_000 | 1]
    rank = len(sample) - 1 - len(sample) // 100
    return float(np.partition(sample, rank)[rank])


def narrower_depth(
    lows: NDArray[Any], highs: NDArray[Any], bulks: NDArray[Any], *, classes: NDArray[Any]
) -> tuple[int, int, int] | None:
    """A depth that some deep images fill, with one of those, and one of others far past it.

    Exposures vary without a gap. And a class may well be dark, so it must fill the depth closely.
    """
    for bits in _DEPTHS:
        white = 255 * (2**bits - 0.5) / 65535
        dim, bright = (highs > 0) & (highs < white), bulks > _DEPTH_RATIO * white
        fewer, between = min(dim.sum(), bright.sum()), ((highs >= white) & ~bright).sum()
        if 10 * between >= fewer:
            continue
        share = 1 / 2 if np.isin(classes[bright], classes[dim]).any() else 7 / 8
        top = highs[dim].max()
        if top >= share * white and top - lows[dim].min() >= white / 4:
            return bits, int((highs * dim).argmax()), int(bulks.argmax())
    return None


def _summary(lows: NDArray[Any], highs: NDArray[Any]) -> tuple[float, float, float, float, float]:
    lows, highs = lows.astype(float), highs.astype(float)
    reaches = np.sort(np.maximum(highs, -lows))
    usual_low, usual_reach = np.sort(lows)[len(lows) // 2], reaches[len(lows) // 10]
    return (
        float(lows.min()),
        float(highs.max()),
        float(usual_low),
        float(usual_reach),
        float(reaches[0]),
    )
