"""One pass over the cases, which checks each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._cli import loop
from kancil._cli.segment import files
from kancil._cli.segment.cases import Case
from kancil._cli.segment.labels import Contents
from kancil._ranks import World
from kancil.data._batches import default_workers, prefetched
from kancil.data._source import digest

_SAMPLED = 4000
_AIR, _TISSUE = -900, 0  # in Hounsfield units


class Surveyed(NamedTuple):
    case: Case
    shape: tuple[int, ...]  # with the channels
    spacing: tuple[float, ...] | None
    suffix: str
    contents: Contents
    samples: NDArray[np.float32]  # of each channel, where the mask is not 0
    like_ct: list[bool]
    digests: tuple[int, int]  # of the image and of the mask


def read_pair(case: Case) -> tuple[files.Image, files.Image]:
    image, mask = files.read_image(case.images), files.read_mask(case.mask)
    files.check_alike(case.mask, mask, case.images[0], image)
    return image, mask


def digest_of(image: files.Image) -> int:
    planes = (
        np.ascontiguousarray(x, "<f4")
        for channel in image.values
        for x in np.array_split(channel, 8)
    )
    return digest(np.array([digest(plane) for plane in planes], "<i8"))


def _surveyed(case: Case, sampled: int) -> Surveyed:
    image, mask = read_pair(case)
    values, marked = image.values, np.flatnonzero(mask.values)
    chosen = marked[np.linspace(0, len(marked) - 1, min(len(marked), sampled)).astype(np.intp)]
    samples = np.array([x[np.unravel_index(chosen, x.shape)] for x in values], np.float32)
    like_ct = [values.ndim == 4 and bool(x.min() <= _AIR and x.max() > _TISSUE) for x in values]
    contents, digests = Contents.of(case.mask, mask), (digest_of(image), digest_of(mask))
    return Surveyed(
        case, values.shape, image.spacing, image.suffix, contents, samples, like_ct, digests
    )


def survey(cases: Sequence[Case], job: World) -> list[Surveyed]:
    sampled = min(max(1_000_000 // len(cases), 100), _SAMPLED)
    each = prefetched(lambda case: _surveyed(case, sampled), cases, min(default_workers(), 2))
    with loop.progress(cases, "Checking", job) as bar:
        return [found for _, found in zip(bar, each, strict=True)]


def check_alike(found: Sequence[Surveyed]) -> None:
    """Grey pictures may be among RGB ones."""
    first = found[0]
    for other in found:
        channels = {other.shape[0], first.shape[0]}
        fewer, more = sorted((first.case, other.case), key=lambda case: len(case.images))
        if len(fewer.images) < len(more.images):
            raise ValueError(
                f"{fewer.images[0]}: lacks a channel's file, as {more.name} has {len(more.images)}"
            )
        if other.suffix != first.suffix or (
            len(channels) > 1 and (channels, first.suffix) != ({1, 3}, ".png")
        ):
            raise ValueError(
                f"{other.case.images[0]} has {other.shape[0]} channels and "
                f"{len(other.shape) - 1} axes, but {first.case.images[0]} {first.shape[0]} and "
                f"{len(first.shape) - 1}: all images must be of one kind"
            )
