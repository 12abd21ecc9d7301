"""`kancil predict`, for a classifier."""

import argparse
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kancil._cli.classify.objectives import log_probabilities, outputs
from kancil._cli.classify.preprocessing import Preprocessing
from kancil._cli.task import check_all_done
from kancil._cli.text import printable
from kancil.data._batches import decoders, default_workers
from kancil.data._decode import decode
from kancil.data._folders import attempt
from kancil.data._images import fitted
from kancil.data._layout import image_files

if TYPE_CHECKING:
    from kancil._cli.classify.use import Classifier

_Answer = tuple[dict[str, Any], list[str]]  # for JSON, and the fields of a line


def predict(classifier: "Classifier", args: argparse.Namespace) -> None:
    if args.output:
        raise argparse.ArgumentError(None, "--output is for masks, and this run prints its answers")
    if args.threshold is not None:
        raise argparse.ArgumentError(
            None, "--threshold is for boxes: --json gives the probabilities"
        )
    answer = {"multi": _labels, "numbers": _numbers}.get(
        classifier.run.settings["label_kind"], _class
    )
    paths = [path for name in args.images for path in _files(name)]
    results, done = [], 0
    for path, out in _classified(classifier, paths):
        record, fields = answer(classifier.run.classes, out, args)
        done += 1
        if args.json:
            results.append({"path": path, **record})
        else:
            print(*map(printable, [path, *fields]), sep="\t")
    if args.json:
        print(json.dumps(results, indent=2))
    check_all_done(done, len(paths))


def _best(
    names: Sequence[str], probabilities: NDArray[Any], args: argparse.Namespace
) -> tuple[dict[str, float], list[str]]:
    ranking = _ranking(probabilities, args.top or (len(names) if args.json else 1))
    best = {names[i]: float(probabilities[i]) for i in ranking}
    return best, [text for name, share in best.items() for text in (name, f"{share:.4f}")]


def _class(names: Sequence[str], out: NDArray[Any], args: argparse.Namespace) -> _Answer:
    best, fields = _best(names, np.exp(log_probabilities(out[None])[0]), args)
    return {"class": fields[0], "probabilities": best}, fields[: None if args.top else 1]


def _labels(names: Sequence[str], out: NDArray[Any], args: argparse.Namespace) -> _Answer:
    best, fields = _best(names, np.exp(-np.logaddexp(0, -out)), args)
    given = [names[i] for i in np.flatnonzero(out > 0).tolist()]
    return {"labels": given, "probabilities": best}, fields if args.top else given


def _numbers(names: Sequence[str], out: NDArray[Any], args: argparse.Namespace) -> _Answer:
    return {"numbers": dict(zip(names, out.tolist(), strict=True))}, [f"{x:.7g}" for x in out]


def _files(name: str) -> list[str]:
    """A name that leads to no image is kept, to be reported in its turn."""
    return (os.path.isdir(name) and list(image_files(Path(name)))) or [name]


def _ranking(probabilities: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """The best classes, and of equal ones the first. The others are not sorted."""
    count = min(count, len(probabilities))
    best = np.flatnonzero(probabilities >= np.partition(probabilities, -count)[-count])
    return best[np.argsort(-probabilities[best], kind="stable")[:count]]


def _pixels(preprocessing: Preprocessing, narrow: bool, path: str) -> NDArray[Any]:
    if os.path.isdir(path):
        raise ValueError(f"{path}: has no image files")
    image, levels = decode(path, narrow=narrow), preprocessing.levels
    pixels = fitted(image, preprocessing.shape)
    if levels:
        # Shrinking dims small spots, which matters only where the run's scale is in doubt.
        values = pixels if levels.fills_scale and not image.deep else image.values()
        low, high = float(values.min()), float(values.max())
        if not levels.takes_file(low, high, image.deep):
            raise ValueError(
                f"{path}: with white as 255, its {'deep' if image.deep else '8-bit'} pixels are "
                f"from {low:.4g} to {high:.4g}, but the run was trained on {levels}: "
                "save it on the scale of the training images"
            )
    return pixels


def _classified(
    classifier: "Classifier", paths: list[str]
) -> Iterator[tuple[str, NDArray[np.float64]]]:
    """Each readable file, with the network's outputs."""
    preprocessing = classifier.preprocessing.for_scale(1.0)
    read = partial(attempt, partial(_pixels, preprocessing, classifier.run.version == 1))
    with decoders(default_workers()) as pool:
        for start in range(0, len(paths), classifier.batch_size):
            chunk, names, images = paths[start : start + classifier.batch_size], [], []
            for path, result in zip(chunk, pool.map(read, chunk), strict=True):
                if isinstance(result, str):
                    warnings.warn(f"skipped {result}", stacklevel=1)
                else:
                    names.append(path)
                    images.append(result)
            if images:
                batch = preprocessing.normalized(images)
                yield from zip(
                    names, outputs(classifier.net, batch, classifier.run.dev), strict=True
                )
