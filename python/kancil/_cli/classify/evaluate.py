"""`kancil eval`, for a classifier."""

import argparse
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kancil import data
from kancil._cli.classify.objectives import Objective
from kancil._cli.classify.scored import choose
from kancil._cli.task import Report
from kancil._cli.text import counted
from kancil._ranks import World
from kancil.data._dataset import View
from kancil.data._source import Source, listed

if TYPE_CHECKING:
    from kancil._cli.classify.use import Classifier


def evaluate(classifier: "Classifier", args: argparse.Namespace) -> Report:
    run, objective = classifier.run, classifier.objective
    path, preprocessing = args.data, classifier.preprocessing
    for name in ("channels", "class_level", "labels", "label_kind"):
        vars(args)[name] = vars(args).get(name) or run.settings[name]
    args.label_kind = args.label_kind or "classes"
    source, own, part, whole, left_out = choose(path, args, run)
    if not own:
        preprocessing = preprocessing.for_levels(part.levels, bool(source.side))
    images = Source(part, None, source.side).resized(preprocessing.shape).train.images
    if own:
        images = View(images, classes=run.classes)
    else:
        images = _relabelled(images, run.classes, args.label_kind)
    batches = preprocessing.batches(images, classifier.batch_size)
    score, guesses = objective.evaluate(classifier.net, batches, len(images), run.dev, World())
    results = {
        "part": "all" if whole else "held-out",
        "images": len(images),
        **({"correct": int((guesses == images.labels).sum())} if guesses.ndim == 1 else {}),
        objective.column: score.metric,
        "loss": score.loss,
        "skipped": source.skipped,
        "left_out": left_out,
        "classes": objective.rows(run.classes, images.labels, guesses),
    }
    share = "all" if whole else "the held-out part"
    scored = f"{share} of {path or 'the digits'}, {counted(len(images), 'image')}"
    lines = _of_classes(results) if guesses.ndim == 1 else _of_columns(results, objective)
    return Report(results, scored, [*lines], source.skipped)


def _relabelled(images: data.Dataset, classes: tuple[str, ...], kind: str) -> data.Dataset:
    """With the run's class indices, matched by name."""
    index, names = {name: i for i, name in enumerate(classes)}, images.classes
    if (images.labels.dtype.kind == "f") == (kind == "classes"):
        raise ValueError(f"the run was trained on labels of the kind {kind}, and these are not")
    used = np.unique(images.labels) if kind == "classes" else range(len(names))
    if kind == "numbers" and set(names) != set(classes):
        raise ValueError(f"the run gives {listed(classes)}, but the data have {listed(names)}")
    if unknown := [names[i] for i in used if names[i] not in index]:
        raise ValueError(f"the run has no class {listed(unknown)}; it has {listed(classes)}")
    view = View(images)
    places = np.array([index.get(name, 0) for name in names], np.int32)
    if kind == "classes":
        view.labels = places[images.labels]
    else:
        if absent := [name for name in classes if name not in names]:
            warnings.warn(
                f"the data never mention {listed(absent)}: scored as on no image", stacklevel=2
            )
        view.labels = np.zeros((len(images), len(classes)), np.float32)
        view.labels[:, places] = images.labels
    view._names = classes
    return view


def _of_classes(results: dict[str, Any]) -> Iterator[str]:
    yield from ("", "  Images  Accuracy  Class")
    for row in results["classes"]:
        if row["images"]:
            line = f"{row['images']:8,}  {row['correct'] / row['images']:8.2%}  {row['class']}"
            for name, count in list(row["mistaken_for"].items())[:1]:
                line += f"  ({count:,} taken for {name})"
            yield line
    counts = f"{results['correct']:,} of {results['images']:,}"
    yield from ("", f"Accuracy: {results['accuracy']:.2%} ({counts}), loss {results['loss']:.4f}")


def _of_columns(results: dict[str, Any], objective: Objective) -> Iterator[str]:
    yield ""
    for row in results["classes"]:
        name, *figures = row.items()
        parts = (f"{key.replace('_', ' ')} {value:.4g}" for key, value in figures)
        yield f"{name[1]}: {', '.join(parts)}"
    yield ""
    yield f"{objective.metric}: {results[objective.column]:.4f}, loss {results['loss']:.4f}"
