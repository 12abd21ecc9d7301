"""`kancil eval`."""

import argparse
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from kancil import data
from kancil._cli import loop, options, sources, trained
from kancil._cli.per_class import per_class
from kancil._cli.text import counted, printable
from kancil._ranks import World
from kancil.data._dataset import View
from kancil.data._load import warn_of_skipped
from kancil.data._source import Source, listed

SUMMARY = "Measure a run's accuracy on labelled images."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument(
        "--data",
        type=options.path,
        metavar="PATH",
        help="as for train; only its held-out part counts, if it has one (default: the run's)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> None:
    classifier = trained.Trained(args)
    path, preprocessing = args.data or classifier.settings["data"], classifier.preprocessing
    source, scale = sources.read(path)
    own = sources.checksum(source) == classifier.settings.get("data_checksum")
    if own:
        images = source.split(classifier.settings["held_out"])[1]
    else:
        images = source.train if source.held is None else source.held
        if (
            source.held is None
            and path.resolve() == (classifier.settings["data"] or Path("/")).resolve()
        ):
            warnings.warn(
                f"{path} has changed since training, so all its images count, those trained on too",
                stacklevel=1,
            )
    images = Source(images, None, source.side).resized(preprocessing.shape).train
    images = images if own else _relabelled(images, classifier.classes)
    if scale is None and preprocessing.pixel_scale and not own:
        warnings.warn(
            f"the run was trained on pixels from 0 to {255 * preprocessing.pixel_scale:g}, "
            f"which the values in {path} do not seem to be",
            stacklevel=1,
        )
    if source.side or preprocessing.pixel_scale:
        preprocessing = preprocessing.for_scale(scale)
    batches = preprocessing.batches(images, classifier.batch_size)
    score, guesses = loop.evaluate(classifier.net, batches, len(images), classifier.dev, World())
    results = {
        "epoch": classifier.epoch,
        "part": "held-out" if own or source.held is not None else "all",
        "images": len(images),
        "correct": int((guesses == images.labels).sum()),
        "accuracy": score.accuracy,
        "loss": score.loss,
        "skipped": source.skipped,
        "classes": per_class(classifier.classes, images.labels, guesses),
    }
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print(f"Model: {printable(classifier.checkpoint)}, epoch {classifier.epoch}")
        part = "the held-out part" if results["part"] == "held-out" else "all"
        print(
            f"Data:  {part} of {printable(path or 'the digits')}, {counted(len(images), 'image')}"
        )
        _print(results)
    warn_of_skipped(source.skipped)


def _relabelled(images: data.Dataset, classes: tuple[str, ...]) -> data.Dataset:
    """With the run's class indices, matched by name."""
    index, names = {name: i for i, name in enumerate(classes)}, images.classes
    if unknown := [names[i] for i in np.unique(images.labels) if names[i] not in index]:
        raise ValueError(f"the run has no class {listed(unknown)}; it has {listed(classes)}")
    view = View(images)
    view.labels = np.array([index.get(name, 0) for name in names], np.int32)[images.labels]
    view._names = classes
    return view


def _print(results: dict[str, Any]) -> None:
    print(f"\n{'Images':>8}  Accuracy  Class")
    for row in results["classes"]:
        if row["images"]:
            line = f"{row['images']:8,}  {row['correct'] / row['images']:8.2%}  {row['class']}"
            for name, count in list(row["mistaken_for"].items())[:1]:
                line += f"  ({count:,} taken for {name})"
            print(printable(line))
    print(
        f"\nAccuracy: {results['accuracy']:.2%} ({results['correct']:,} of {results['images']:,}), "
        f"loss {results['loss']:.4f}"
    )
