"""Which images `kancil eval` scores: never one that the run trained on."""

import argparse
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kancil._checkpoint import files
from kancil._cli.classify import sources
from kancil._cli.classify.seen import Seen
from kancil._cli.trained import Trained
from kancil.data._source import Part, Reading, Source, without_copies


class Scored(NamedTuple):
    source: Source
    own: bool  # whether the data are the run's, unchanged
    part: Part
    whole: bool  # whether the part is drawn from all of the data
    left_out: int  # copies of training images


def choose(path: Path | None, args: argparse.Namespace, run: Trained) -> Scored:
    how, seen = sources.reading(args, run.version), Seen.from_aux(run.aux)
    source = sources.read(path, how)
    if own := is_own(source, run):
        train, offered = source.split(run.settings["held_out"])
        seen, whole = seen or Seen.of(train, offered), False
    else:
        if how.guess:
            source = sources.read(path, how._replace(guess=False))
        seen = seen or _recovered(run)
        offered, whole = _offered(path, source, seen, run)
    trained_on = seen.trained_on if seen else np.zeros(0, np.int64)
    overlaps = source.held is not None and np.isin(offered.digests, source.train.digests).any()
    if overlaps and not own and (seen is None or seen.fills(source.train)):
        trained_on = np.union1d(trained_on, source.train.digests)
    part = without_copies(offered, trained_on)
    return Scored(source, own, part, whole, len(offered.images) - len(part.images))


def is_own(source: Source, run: Trained) -> bool:
    return bool(sources.checksum(source, run.version) == run.settings.get("data_checksum"))


def _offered(
    path: Path | None, source: Source, seen: Seen | None, run: Trained
) -> tuple[Part, bool]:
    if source.held is not None:
        return source.held, False
    in_place = path and run.settings["data"] and path.resolve() == run.settings["data"].resolve()
    if not (in_place or (seen.fills(source.train) if seen else _has_its_size(source, run))):
        return source.train, True
    # Among the run's own data, an unknown image may be a training image that was edited.
    if seen and (held := np.isin(source.train.digests, seen.held_out)).any():
        return source.train.only(held), False
    raise ValueError(
        f"{path} seems to be the run's training data, or to have changed since, and no image that "
        "the run held out can be found there: give other images or, if it trained on none of "
        "these, give them as a part named val"
    )


def _recovered(run: Trained) -> Seen | None:
    """Format version 1 keeps no record of the images, but they may still be where they were."""
    with suppress(OSError, ValueError), warnings.catch_warnings(action="ignore"):
        source = sources.read(run.settings["data"], Reading(narrow=True, guess=True))
        if is_own(source, run):
            return Seen.of(*source.split(run.settings["held_out"]))
    return None


def _has_its_size(source: Source, run: Trained) -> bool:
    """If they are not, all that is known is how many the run held out."""
    last = run.folder.last
    if not last.exists() or (guesses := files.read(last).get("__aux__/guesses")) is None:
        return False
    counts = np.bincount(source.train.images.labels)
    count = np.clip(np.round(run.settings["held_out"] * counts), 1, counts - 1)[counts > 0].sum()
    return bool(abs(count - len(guesses)) <= len(guesses) / 10)
