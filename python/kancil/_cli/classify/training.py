"""Classification, as a task for the training loop."""

import math
from typing import Any

from numpy.typing import NDArray

from kancil import data
from kancil._cli.classify import networks, recipe, sources
from kancil._cli.classify.objectives import OBJECTIVES, kind_of
from kancil._cli.classify.per_class import confusion
from kancil._cli.classify.preprocessing import Preprocessing
from kancil._cli.classify.seen import Seen
from kancil._cli.history import History, Score
from kancil._cli.run_folder import RunFolder
from kancil._cli.task import CLASSES_SHOWN, Setup, Task
from kancil._cli.text import counted, dimensions
from kancil.data._dataset import View
from kancil.data._load import warn_of_skipped
from kancil.data._source import listed
from kancil.tensor import Tensor

_HEAD_LR_SCALE = 3


class Classification(Task):
    options = ("channels", "class_level", "labels", "label_kind", "pretrained", "crop")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        args, job, version = self.args, self.job, setup.version
        if args.model and not networks.is_classifier(args.model):
            raise ValueError(f"{args.model} does not classify, and the data have no masks")
        preprocessing = setup.earlier and setup.earlier.read_preprocessing(Preprocessing.from_json)
        inputs = None
        if args.pretrained and not preprocessing:
            args.model, inputs = networks.described(args.model, args.pretrained, job)
        source = sources.read(args.data, sources.reading(args, version))
        of_folders = source.side and args.data.is_dir()
        if args.output and of_folders and args.data.resolve() in args.output.resolve().parents:
            raise ValueError(f"--output is inside {args.data}, where it would be taken for a class")
        self.checksum, self._skipped = (
            setup.check(sources.checksum(source, version)),
            source.skipped,
        )
        self._choose_objective(source.train.images)
        shape = preprocessing.shape if preprocessing else recipe.image_shape(args, source, inputs)
        train, held = source.resized(shape).split(args.held_out)
        if version > 1:  # a run's score stays of the same images
            train, held = sources.apart(source, train, held)
        self._train, self.aux = train.images, Seen.of(train, held).as_aux()
        recipe.complete(args, source, self._train, job.size)
        if len(self._train) < 2 * job.size:
            raise ValueError(f"{len(self._train)} training images are too few for {job.size} ranks")
        self.classes = setup.named(self._train.classes)
        self._held = View(held.images, classes=self.classes)
        preprocessing = preprocessing or Preprocessing.fit(train, inputs)
        self.described = preprocessing.as_json()
        self._make_network(shape, bool(inputs))
        share, size = {"rank": job.rank, "ranks": job.size}, math.ceil(args.batch_size / job.size)
        self.batches = preprocessing.batches(
            self._train, size, train=True, seed=args.seed, crop=args.crop, flip=args.flip, **share
        )
        self._held_batches = preprocessing.batches(self._held, size, **share)

    def _choose_objective(self, images: data.Dataset) -> None:
        args, found = self.args, kind_of(images.labels)
        if found != "classes":
            args.label_kind = args.label_kind or found
        elif args.label_kind not in (None, found):
            raise ValueError(f"these data have classes, and not --label-kind {args.label_kind}")
        else:
            _check_classes(images)
        self._objective = objective = OBJECTIVES[args.label_kind]
        self.metric = objective.metric
        self.columns = ("loss", objective.column, "held_out_loss", f"held_out_{objective.column}")

    def _make_network(self, shape: tuple[int, ...], loads: bool) -> None:
        args, how = self.args, (self.dev, self._objective.adapt, self.args.memory_limit)
        self.net = networks.build(args.model, len(self.classes), shape, bool(args.pretrained), *how)
        self._objective.fit(self.net, self._train.labels)
        if args.pretrained:
            head = networks.head(self.net).get_params().values()
            self.groups = {parameter.name: {"lr_scale": _HEAD_LR_SCALE} for parameter in head}
        # The other ranks get rank 0's weights before the first step.
        if loads and self.job.rank == 0:
            networks.start_from(self.net, args.model, args.pretrained)

    def facts(self) -> dict[str, list[Any]]:
        count, kind = len(self.classes), self.args.label_kind
        nouns = {"multi": counted(count, "label"), "numbers": counted(count, "number")}
        return {
            "Data": [
                self.args.data or "handwritten digits (UCI)",
                f"{len(self._train):,} training and {len(self._held):,} held-out images",
                dimensions(self._train.image_shape),
                nouns.get(kind, f"{count:,} classes"),
            ],
            "Labels": [self.args.data and listed(self.classes, CLASSES_SHOWN)],
        }

    def tally(self, out: Tensor, targets: NDArray[Any]) -> NDArray[Any]:
        return self._objective.tally(out.numpy(), targets)

    def score(self, sums: NDArray[Any]) -> float:
        return self._objective.score(sums)

    def shown(self, score: float) -> str:
        return f"{score:.2%}" if self.metric == "accuracy" else super().shown(score)

    def evaluate(self) -> tuple[Score, NDArray[Any]]:
        how = len(self._held), self.dev, self.job
        return self._objective.evaluate(self.net, self._held_batches, *how)

    def result(self, history: History, epoch: int) -> str:
        if self.metric != "accuracy":
            return super().result(history, epoch)
        count = len(self._held)
        correct = round(float(history.metrics[epoch - 1, 3]) * count)
        return f"{correct / count:.2%} ({correct:,} of {count:,})"

    def _rows(self, history: History) -> list[dict[str, Any]]:
        return self._objective.rows(self.classes, self._held.labels, history.guesses)

    def per_class(self, history: History) -> list[dict[str, Any]]:
        rows = self._rows(history)
        if self.metric == "accuracy":
            for row in rows:
                row["most_mistaken_for"] = next(iter(row.pop("mistaken_for")), "")
        return rows

    def pictures(self, history: History, folder: RunFolder) -> dict[str, bytes]:
        if self.metric != "accuracy":
            return {}
        return {"confusion.png": confusion(self._rows(history), history.best)}

    def conclude(self, history: History) -> None:
        warn_of_skipped(self._skipped)


def _check_classes(images: data.Dataset) -> None:
    if images.labels.min() == images.labels.max():
        raise ValueError(
            "training needs at least two classes, "
            f"but every image is of {images.classes[images.labels[0]]!r}"
            + "; give the folder that has a subfolder for each class"
            * isinstance(images, data.ImageDataset)
        )
