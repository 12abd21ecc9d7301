"""Segmentation, as a task for the training loop."""

import math
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil import _core, autograd, device
from kancil._cli import loop, options
from kancil._cli.digests import as_halves
from kancil._cli.history import History, Score
from kancil._cli.run_folder import RunFolder
from kancil._cli.segment import held_out, scores, survey
from kancil._cli.segment.cases import read_cases, read_notes
from kancil._cli.segment.labels import IGNORED, Labels
from kancil._cli.segment.overlays import Slice, overlays
from kancil._cli.segment.patches import Patches
from kancil._cli.segment.plan import Plan
from kancil._cli.segment.segmenter import counted, prepared, segmented
from kancil._cli.task import CLASSES_SHOWN, Rows, Setup, Task
from kancil._cli.text import show
from kancil.data._batches import prefetched
from kancil.data._source import listed
from kancil.inference._windows import count_windows
from kancil.tensor import Tensor

_OPTIMIZERS = {"sgd": (0.03, 3e-5), "adamw": (2e-3, 0.01)}  # the rate and the weight decay
_BATCH_POSITIONS, _MOST_BATCH = 1 << 17, 16
_LEAST_EPOCH, _PASSES, _LEAST_STEPS, _MOST_STEPS = 50, 15, 400, 50_000
_CASES_DRAWN = 4

Array = NDArray[Any]


def _loss(background: bool, out: Tensor, y: Tensor) -> Tensor:
    dice = autograd.dice_loss(out, y, background=not background, batch=True, ignore_index=IGNORED)
    return dice + autograd.softmax_cross_entropy(out, y, ignore_index=IGNORED)


class Segmentation(Task):
    metric, unit, options = "Dice", "patches", ()
    columns = ("loss", "dice", "held_out_error", "held_out_dice")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        args = self.args
        if not args.data or args.model not in (None, "nnunet"):
            raise ValueError("--task segment needs --data, and its only --model is nnunet")
        parts, notes = read_cases(args.data), read_notes(args.data)
        found = [survey.survey(cases, self.job) for cases in parts]
        survey.check_alike(everything := [x for part in found for x in part])
        self.checksum = setup.check(held_out.checksum(found))
        self._train, held = held_out.split(found, args.held_out)
        if setup.earlier:
            self._plan = plan = setup.earlier.read_preprocessing(Plan.from_json)
        else:
            labels = Labels.fit([x.contents for x in everything], notes.labels)
            # Rounded down to a power of 2, so that a machine mostly gives the same plan.
            room = np.array(
                args.memory_limit or 2 ** int(math.log2(_core.available_memory() / 2)), float
            )
            memory = float(self.job.gather(room, "the free memory").min())
            self._plan = plan = Plan.fit(
                self._train, labels, notes.channels, args.image_size, memory
            )
        self._held, self._scored = held, [x.case for x in held or self._train[:1]]
        if not held:
            self.scored_on = "Training"
            warnings.warn(
                "no case can be held out, so the scores are those of a training case", stacklevel=1
            )
        self.classes, self.described = setup.named(plan.labels.names(notes.labels)), plan.as_json()
        self.aux = {"trained_on": as_halves([x.digests[0] for x in self._train])}
        self._complete_recipe()
        self.net = plan.network(self.dev, args.memory_limit)
        vars(self.net)["loss"] = partial(_loss, plan.labels.background)
        self._drawn: tuple[int, bytes] = 0, b""

    def _complete_recipe(self) -> None:
        args, plan, choose = self.args, self._plan, partial(options.choose, self.args)
        train, held = (
            [plan.size_of(x.case.images[0], x.shape, x.spacing) for x in part]
            for part in (self._train, self._held or self._train[:1])
        )
        size = min(max(_BATCH_POSITIONS // math.prod(plan.patch), 2), _MOST_BATCH)
        choose(model="nnunet", optimizer="adamw", crop=0, batch_size=max(size, self.job.size))
        lr, weight_decay = _OPTIMIZERS[args.optimizer]
        choose(lr=lr, weight_decay=weight_decay)
        if not args.epochs:
            passing = sum(map(math.prod, train)) / math.prod(plan.patch) / args.batch_size
            choose(steps=min(max(int(round(_PASSES * passing, -2)), _LEAST_STEPS), _MOST_STEPS))
        # A window costs a third of a patch's step, so scoring takes at most a seventh of the time.
        windows = sum(count_windows(size, plan.patch) for size in held)
        length = _LEAST_EPOCH * math.ceil(2 * windows / args.batch_size / _LEAST_EPOCH)
        self.batches = self._patches = Patches(
            plan, length, args.batch_size, args.seed, args.flip, self.job
        )

    def facts(self) -> dict[str, list[Any]]:
        labels = self._plan.labels
        return {
            "Data": [
                self.args.data,
                f"{len(self._train):,} training and {len(self._held):,} held-out cases",
                f"{len(self.classes):,} classes",
            ],
            "Labels": [
                listed(self.classes, CLASSES_SHOWN),
                labels.background and "the first as background",
                labels.ignored is not None and f"{labels.ignored} ignored",
                labels.blurred and "shades rounded to black or white",
            ],
            "Plan": [*filter(None, self._plan.facts()), f"epochs of {len(self.batches):,} steps"],
        }

    def prepare(self, folder: Path | None) -> None:
        with loop.progress([x.case for x in self._train], "Preparing", self.job) as bar:
            self._patches.store(prefetched(lambda case: prepared(self._plan, case), bar, 2), folder)

    def tally(self, out: Tensor, targets: Array) -> Array:
        return scores.count(out.argmax(1).numpy(), targets, len(self.classes)).ravel()

    def score(self, sums: Array) -> float:
        return scores.mean_dice(sums.reshape(1, 3, -1), self._plan.labels.background)

    def evaluate(self) -> tuple[Score, Array]:
        counts = counted(self.net.eval(), self._plan, self._scored, self.job)
        dice = scores.mean_dice(counts, self._plan.labels.background)
        return Score(1 - scores.accuracy(counts), dice), counts

    def per_class(self, history: History) -> list[dict[str, Any]]:
        return scores.per_class(self.classes, history.guesses)

    def tables(self, history: History) -> dict[str, Rows]:
        cases = zip(self._scored, scores.dice(history.guesses), strict=True)
        rows = [[case.name, *map(scores.rounded, dice)] for case, dice in cases]
        return super().tables(history) | {"per-case.csv": [["case", *self.classes], *rows]}

    def pictures(self, history: History, folder: RunFolder) -> dict[str, bytes]:
        """The best epoch's worst and best cases, and some between."""
        if self._drawn[0] != history.best:
            plan, background = self._plan, self._plan.labels.background
            # Making a network draws random numbers, which must not be the run's.
            net = plan.network(device.create_cpu_device(threads=self.dev.threads))
            net.load_states(folder.best)
            net.graph(True)
            dice = [scores.mean_dice(counts[None], background) for counts in history.guesses]
            places = np.linspace(0, len(dice) - 1, min(len(dice), _CASES_DRAWN)).round().astype(int)
            slices = []
            for i in np.argsort(dice)[places]:
                image, mask = survey.read_pair(case := self._scored[i])
                true, given = (
                    plan.labels.indices(case.mask, mask),
                    segmented(net, plan, case.images[0], image),
                )
                slices.append(Slice.of(f"{case.name}: {dice[i]:.3f}", image, true, given, plan))
            caption = f"{self.scored_on} cases, epoch {history.best}"
            self._drawn = history.best, overlays(slices, self.classes, background, caption)
        return {"overlays.png": self._drawn[1]}

    def conclude(self, history: History) -> None:
        show(scores.lines(self.classes, history.guesses))
