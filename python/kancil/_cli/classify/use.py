"""A trained classifier."""

import argparse

from kancil._cli.classify import networks
from kancil._cli.classify.evaluate import evaluate
from kancil._cli.classify.objectives import OBJECTIVES
from kancil._cli.classify.predict import predict
from kancil._cli.classify.preprocessing import Preprocessing
from kancil._cli.task import Use
from kancil._cli.trained import Trained


class Classifier(Use):
    def __init__(self, run: Trained) -> None:
        super().__init__(run)
        saved, self.preprocessing = run.settings, run.preprocessing(Preprocessing.from_json)
        self.shape, self.objective = self.preprocessing.shape, OBJECTIVES[saved["label_kind"]]
        how = len(run.classes), self.shape, bool(saved.get("pretrained")), run.dev
        self.net = run.network(lambda: networks.build(saved["model"], *how, self.objective.adapt))
        self.batch_size = min(saved["batch_size"], 64)
        self.output = f"{len(run.classes)} {self.objective.noun}"

    def evaluate(self, args: argparse.Namespace) -> None:
        evaluate(self, args)

    def predict(self, args: argparse.Namespace) -> None:
        predict(self, args)
