"""`kancil predict`."""

import argparse
import json
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kancil import data
from kancil._cli import loop, options, trained
from kancil._cli.text import counted, printable
from kancil.data._batches import default_workers
from kancil.data._folders import attempt, image_files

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
    for path, probabilities in _classified(classifier, paths):
        ranking = np.argsort(-probabilities, kind="stable")[: args.top]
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
    if not os.path.isdir(name):
        os.lstat(name)
        return [name]
    if not (files := list(image_files(Path(name)))):
        raise ValueError(f"{name}: has no image files")
    return files


def _classified(
    classifier: trained.Trained, paths: list[str]
) -> Iterator[tuple[str, NDArray[np.float64]]]:
    """Each readable file, with its classes' probabilities."""
    preprocessing = classifier.preprocessing.for_scale(1.0)
    read = partial(attempt, partial(data.read_image, image_shape=preprocessing.shape))
    with ThreadPoolExecutor(default_workers()) as pool:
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
