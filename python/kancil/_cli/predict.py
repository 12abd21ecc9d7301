"""`kancil predict`."""

import argparse
import json
import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._cli import loop, options, trained
from kancil._cli.preprocessing import Preprocessing
from kancil._cli.text import counted, printable
from kancil.data._batches import decoders, default_workers
from kancil.data._decode import decode
from kancil.data._folders import attempt
from kancil.data._images import fitted
from kancil.data._layout import image_files

SUMMARY = "Print the class of each image."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="a file, or a folder of them")
    parser.add_argument(
        "--top", type=options.count, metavar="N", help="give the N best classes, with probabilities"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> None:
    classifier = trained.Trained(args)
    paths = [path for name in args.images for path in _files(name)]
    results, done = [], 0
    count = args.top or (len(classifier.classes) if args.json else 1)
    for path, probabilities in _classified(classifier, paths):
        ranking = _ranking(probabilities, count)
        best = {classifier.classes[i]: float(probabilities[i]) for i in ranking}
        done += 1
        if args.json:
            results.append({"path": path, "class": next(iter(best)), "probabilities": best})
        else:
            fields = [text for name, share in best.items() for text in (name, f"{share:.4f}")]
            print(*map(printable, [path, *fields[: None if args.top else 1]]), sep="\t")
    if args.json:
        print(json.dumps(results, indent=2))
    if done < len(paths):
        raise ValueError(f"skipped {len(paths) - done:,} of {counted(len(paths), 'image')}")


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
    classifier: trained.Trained, paths: list[str]
) -> Iterator[tuple[str, NDArray[np.float64]]]:
    """Each readable file, with its classes' probabilities."""
    preprocessing = classifier.preprocessing.for_scale(1.0)
    read = partial(attempt, partial(_pixels, preprocessing, classifier.version == 1))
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
                logs = loop.log_probabilities(classifier.net, batch, classifier.dev)
                yield from zip(names, np.exp(logs), strict=True)
