"""Detection, as a task for the training loop."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil import darknet
from kancil._cli import options
from kancil._cli.classify.networks import IMAGENET
from kancil._cli.detect import scores
from kancil._cli.detect.batches import Batches
from kancil._cli.detect.examples import check_has_boxes, read_examples
from kancil._cli.detect.use import Description
from kancil._cli.digests import as_halves
from kancil._cli.history import History, Score
from kancil._cli.task import CLASSES_SHOWN, Setup, Task
from kancil._cli.text import show
from kancil.autograd._boxes import corners_of, overlaps
from kancil.data._source import listed

_OPTIMIZERS = {"sgd": (1e-3, 5e-4), "adamw": (2e-3, 0.01)}  # the rate and the weight decay
_BATCH, _PASSES, _LEAST_STEPS, _MOST_STEPS = 16, 60, 1000, 50_000
_SURE = 0.25
Array = NDArray[Any]


class Detection(Task):
    metric, options = "mAP", ("pretrained",)
    columns = ("loss", "recall", "held_out_error", "held_out_map")
    net: darknet.Darknet

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        args, choose = self.args, partial(options.choose, self.args)
        if (
            not (args.data and str(args.model).lower().endswith(".cfg"))
            or args.pretrained == IMAGENET
        ):
            raise ValueError(
                "--task detect needs --data and --model FILE.cfg, and takes --weights FILE.weights"
            )
        examples = read_examples(args.data)
        self.checksum, self.classes = (
            setup.check(examples.checksum()),
            setup.named(examples.classes),
        )
        self._train, self._held = examples.split(args.held_out)
        check_has_boxes(self._train, args.data, "training")
        check_has_boxes(self._held, args.data, "held-out")
        if setup.earlier:
            self.net = setup.earlier.read_preprocessing(Description.from_json).network(self.dev)
        else:
            how = {"classes": len(self.classes), "size": args.image_size, "device": self.dev}
            self.net = darknet.load(args.model, args.pretrained, **how)
        self.net._memory_limit = args.memory_limit and int(args.memory_limit)
        self.described = Description.of(self.net)._asdict()
        self.aux = {"trained_on": as_halves([x.digest for x in self._train])}
        choose(optimizer="adamw", crop=0, batch_size=max(_BATCH, self.job.size))
        lr, weight_decay = _OPTIMIZERS[args.optimizer]
        choose(lr=lr, weight_decay=weight_decay)
        if not args.epochs:
            steps = int(round(_PASSES * len(self._train) / args.batch_size, -2))
            choose(steps=min(max(steps, _LEAST_STEPS), _MOST_STEPS))
        self.batches = Batches(
            self._train, self.net, args.batch_size, args.seed, args.flip, self.job
        )

    def facts(self) -> dict[str, list[Any]]:
        return {
            "Data": [
                self.args.data,
                f"{len(self._train):,} training and {len(self._held):,} held-out images",
                f"{sum(len(x.labels) for x in self._train + self._held):,} boxes",
            ],
            "Labels": [listed(self.classes, CLASSES_SHOWN)],
        }

    def tally(self, out: Any, targets: Array) -> Array:
        """The true boxes that a confident one overlaps by half, and all of them."""
        sums = np.zeros(2)
        for rows, true in zip(np.concatenate([y.numpy() for y in out], 1), targets, strict=True):
            true = corners_of(true[true[:, 3] > 0, 1:])
            alike = overlaps(true, corners_of(rows[rows[:, 4] > _SURE]))
            sums += (alike >= 0.5).any(1).sum(), len(true)
        return sums

    def score(self, sums: Array) -> float:
        return float(sums[0] / max(sums[1], 1))

    def evaluate(self) -> tuple[Score, Array]:
        net = self.net.eval()
        table = scores.scored(
            net, net.shape, net.letterbox, self._held, len(self.classes), self.job
        )
        loose, strict = scores.means(table)
        return Score(1 - strict, loose), table

    def per_class(self, history: History) -> list[dict[str, Any]]:
        return scores.per_class(self.classes, history.guesses)

    def conclude(self, history: History) -> None:
        show(scores.lines(self.classes, history.guesses))
