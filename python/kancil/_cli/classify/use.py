"""A trained classifier."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kancil._cli.classify import networks, sources
from kancil._cli.classify.evaluate import evaluate
from kancil._cli.classify.objectives import OBJECTIVES
from kancil._cli.classify.predict import predict
from kancil._cli.classify.preprocessing import Preprocessing
from kancil._cli.classify.scored import is_own
from kancil._cli.task import Report, Use
from kancil._cli.trained import Trained
from kancil.data._source import Source


class Classifier(Use):
    def __init__(self, run: Trained) -> None:
        super().__init__(run)
        saved, self.preprocessing = run.settings, run.preprocessing(Preprocessing.from_json)
        self.shape, self.objective = self.preprocessing.shape, OBJECTIVES[saved["label_kind"]]
        how = len(run.classes), self.shape, bool(saved.get("pretrained")), run.dev
        self.net = run.network(lambda: networks.build(saved["model"], *how, self.objective.adapt))
        self.batch_size = min(saved["batch_size"], 64)
        self.output = f"{len(run.classes)} {self.objective.noun}"

    def evaluate(self, args: argparse.Namespace) -> Report:
        return evaluate(self, args)

    def predict(self, args: argparse.Namespace) -> None:
        predict(self, args)

    def samples(self, path: Path | None, count: int) -> Iterable[Any]:
        saved, preprocessing = self.run.settings, self.preprocessing
        source = sources.read(path, sources.reading(argparse.Namespace(**saved), self.run.version))
        if is_own(source, self.run):
            part = source.split(saved["held_out"])[0]
        else:
            part = source.train
            preprocessing = preprocessing.for_levels(part.levels, bool(source.side))
        part = part.only(np.random.default_rng(0).permutation(len(part.images)) < count)
        images = Source(part, None, source.side).resized(self.shape).train.images
        return preprocessing.batches(images, self.batch_size)
