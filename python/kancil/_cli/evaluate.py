"""`kancil eval`."""

import argparse
import json
from typing import Any

import numpy as np

from kancil import data
from kancil._cli import loop, options, settings, trained
from kancil._cli.per_class import per_class
from kancil._cli.scored import choose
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
    settings.add_arguments(parser, "channels", "class_level")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> None:
    classifier = trained.Trained(args)
    path, preprocessing = args.data or classifier.settings["data"], classifier.preprocessing
    for name in ("channels", "class_level"):
        vars(args)[name] = getattr(args, name) or classifier.settings[name]
    source, own, part, whole, left_out = choose(path, args, classifier)
    if not own:
        preprocessing = preprocessing.for_levels(part.levels, bool(source.side))
    images = Source(part, None, source.side).resized(preprocessing.shape).train.images
    if own:
        images = View(images, classes=classifier.classes)
    else:
        images = _relabelled(images, classifier.classes)
    batches = preprocessing.batches(images, classifier.batch_size)
    score, guesses = loop.evaluate(classifier.net, batches, len(images), classifier.dev, World())
    results = {
        "epoch": classifier.epoch,
        "part": "all" if whole else "held-out",
        "images": len(images),
        "correct": int((guesses == images.labels).sum()),
        "accuracy": score.accuracy,
        "loss": score.loss,
        "skipped": source.skipped,
        "left_out": left_out,
        "classes": per_class(classifier.classes, images.labels, guesses),
    }
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print(f"Model: {printable(classifier.checkpoint)}, epoch {classifier.epoch}")
        share = "all" if whole else "the held-out part"
        print(
            f"Data:  {share} of {printable(path or 'the digits')}, {counted(len(images), 'image')}"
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
