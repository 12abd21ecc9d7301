"""Dice, from counts (cases, 3, classes): the places that agree, are given, and are true."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._cli.segment.labels import IGNORED

Array = NDArray[Any]


def count(given: Array, true: Array, classes: int) -> Array:
    known = true != IGNORED
    given, true = given[known], true[known]
    return np.array([_histogram(x, classes) for x in (true[given == true], given, true)])


def _histogram(labels: Array, classes: int) -> Array:
    parts = np.array_split(labels, len(labels) // 2**22 + 1)
    return np.sum([np.bincount(part, minlength=classes) for part in parts], 0)  # type: ignore[no-any-return]


def dice(counts: Array) -> Array:
    """For each case and class. It is NaN where the class is neither there nor given."""
    total = counts[:, 1].astype(float) + counts[:, 2]
    return 2.0 * counts[:, 0] / np.where(total > 0, total, np.nan)


def _mean(values: Array) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return np.nanmean(values, 0)


def mean_dice(counts: Array, background: bool) -> float:
    """Over the cases, and then over the classes but the background. Without any, it is 1."""
    return float(np.nan_to_num(_mean(_mean(dice(counts))[background:]), nan=1))


def accuracy(counts: Array) -> float:
    return float(counts[:, 0].sum(dtype=float) / max(counts[:, 2].sum(dtype=float), 1))


def rounded(value: float) -> float | None:
    return None if np.isnan(value) else round(float(value), 6)


def per_class(classes: Sequence[str], counts: Array) -> list[dict[str, Any]]:
    columns = zip(classes, _mean(dice(counts)), (counts[:, 2] > 0).sum(0).tolist(), strict=True)
    return [{"class": name, "cases": cases, "dice": rounded(x)} for name, x, cases in columns]


def lines(classes: Sequence[str], counts: Array) -> Iterator[str]:
    yield from ("", "   Cases    Dice  Class")
    for row in per_class(classes, counts):
        if row["dice"] is not None:
            yield f"{row['cases']:8,}  {row['dice']:.4f}  {row['class']}"
    yield from ("", f"Pixel accuracy: {accuracy(counts):.2%}")
