"""From an image's files to its labels, on its own grid."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil import model
from kancil._cli import loop
from kancil._cli.segment import files, scores
from kancil._cli.segment.cases import Case
from kancil._cli.segment.plan import Plan
from kancil._cli.segment.resample import resized_labels
from kancil._cli.segment.survey import read_pair
from kancil._ranks import World
from kancil.inference import sliding_window


def prepared(plan: Plan, case: Case) -> tuple[NDArray[Any], NDArray[Any]]:
    """Its values and labels, on the network's grid."""
    image, mask = read_pair(case)
    values = plan.prepared(case.images[0], image)
    return values, resized_labels(plan.labels.indices(case.mask, mask), values.shape[1:])


def segmented(net: model.Model, plan: Plan, path: str, image: files.Image) -> NDArray[np.uint8]:
    for values, window in zip(image.values, plan.windows, strict=False):
        if window and not (values.min() <= window[1] and window[0] <= values.max() > 1.5):
            warnings.warn(
                f"{path}: does not seem to be in Hounsfield units, as the run's CT was",
                stacklevel=1,
            )
    labels = sliding_window(net, plan.prepared(path, image), plan.patch).astype(np.uint8)
    return resized_labels(labels, image.values.shape[1:])


def counted(net: model.Model, plan: Plan, cases: Sequence[Case], job: World) -> NDArray[Any]:
    """What `scores` takes. Each rank does its share."""
    classes = len(plan.labels.values)
    counts = np.zeros((len(cases), 3, classes), np.int32)
    with loop.progress(range(job.rank, len(cases), job.size), "Evaluating", job) as bar:
        for i in bar:
            image, mask = read_pair(cases[i])
            true = plan.labels.indices(cases[i].mask, mask)
            counts[i] = scores.count(segmented(net, plan, cases[i].images[0], image), true, classes)
    return job.sum(counts, "the held-out counts")
