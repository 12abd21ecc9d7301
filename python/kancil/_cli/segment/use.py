"""A trained segmenter."""

import argparse
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kancil._checkpoint.atomic import replacing
from kancil._cli.digests import from_halves
from kancil._cli.segment import cases, files, held_out, scores, survey
from kancil._cli.segment.patches import Patches
from kancil._cli.segment.plan import Plan
from kancil._cli.segment.predictions import encoded, is_ours
from kancil._cli.segment.segmenter import counted, prepared, segmented
from kancil._cli.task import Report, Use, check_all_done
from kancil._cli.text import dimensions, printable
from kancil._cli.trained import Trained
from kancil._ranks import World
from kancil.data._folders import attempt

_MOST_SAMPLED_CASES = 16


def _surveyed(path: Path) -> list[list[survey.Surveyed]]:
    return [survey.survey(part, World()) for part in cases.read_cases(path)]


class Segmenter(Use):
    def __init__(self, run: Trained) -> None:
        super().__init__(run)
        self.plan = plan = run.preprocessing(Plan.from_json)
        if len(run.classes) != len(plan.labels.values):
            raise ValueError(
                f"the run names {len(run.classes)} classes, but has {len(plan.labels.values)}"
            )
        self.net, self.shape = (
            run.network(lambda: plan.network(run.dev)),
            (plan.channels, *plan.patch),
        )
        self.output = f"{dimensions((len(run.classes), *plan.patch))} logits"

    def evaluate(self, args: argparse.Namespace) -> Report:
        run, path = self.run, args.data
        found = _surveyed(path)
        if held_out.checksum(found) == run.settings.get("data_checksum"):
            offered = held_out.split(found, run.settings["held_out"])[1]
        else:
            offered = held_out.unseen(found[-1], from_halves(run.aux["trained_on"]).tolist())
        if not offered:
            raise ValueError(f"{path}: has no case that the run did not train on")
        counts = counted(self.net, self.plan, [x.case for x in offered], World())
        dice = scores.mean_dice(counts, self.plan.labels.background)
        each = zip(offered, scores.dice(counts), strict=True)
        results = {
            "dice": dice,
            "accuracy": scores.accuracy(counts),
            "classes": scores.per_class(run.classes, counts),
            "cases": {x.case.name: [*map(scores.rounded, row)] for x, row in each},
        }
        lines = [*scores.lines(run.classes, counts), f"Dice: {dice:.4f}"]
        return Report(results, f"{len(offered):,} of the cases in {path}", lines)

    def predict(self, args: argparse.Namespace) -> None:
        if not args.output or args.top or args.threshold is not None:
            raise argparse.ArgumentError(
                None, "masks need --output DIR, and take no --top or --threshold"
            )
        inputs, written = self._inputs(args.images), []
        sources = {os.path.realpath(path) for case in inputs for path in case.images}
        for case in inputs:
            suffix = files.mask_suffix(
                case.images[0].lower().endswith(cases.NIFTI), len(self.plan.patch)
            )
            _check_free(args.output / (case.name + suffix), sources)
        for case in inputs:
            result = attempt(lambda _, case=case: self._write(case, args.output), case.images[0])  # type: ignore[misc]
            if isinstance(result, str):
                warnings.warn(f"skipped {result}", stacklevel=1)
                continue
            written.append({"path": case.images[0], "mask": str(result)})
            if not args.json:
                print(*map(printable, written[-1].values()), sep="\t", flush=True)
        if args.json:
            print(json.dumps(written, indent=2))
        check_all_done(len(written), len(inputs))

    def samples(self, path: Path | None, count: int) -> Iterable[Any]:
        assert path is not None
        train = held_out.split(_surveyed(path), self.run.settings["held_out"])[0]
        few = train[:: len(train) // _MOST_SAMPLED_CASES + 1]
        patches = Patches(self.plan, count, 1, 0, False, World())
        patches.store((prepared(self.plan, x.case) for x in few), None)
        return patches

    def _inputs(self, names: list[str]) -> list[cases.Case]:
        """A folder's subfolders recur in the output."""
        named: dict[str, str] = {}
        for name in names:
            inside = cases.files_in(Path(name)) if os.path.isdir(name) else []
            for path in inside or [name]:
                stem = cases.stem(os.path.relpath(path, name) if inside else Path(path).name)
                if os.path.realpath(named.setdefault(stem, path)) != os.path.realpath(path):
                    raise ValueError(
                        f"{named[stem]} and {path} would have one mask: predict them apart"
                    )
        if self.plan.files > 1:
            return cases.by_channels(named.items())
        return [cases.Case(stem, (path,)) for stem, path in named.items()]

    def _write(self, case: cases.Case, folder: Path) -> Path:
        image, labels = files.read_image(case.images), self.plan.labels
        keys = labels.keys(segmented(self.net, self.plan, case.images[0], image))
        palette = None if labels.palette is None else np.array(labels.palette, np.uint8)
        content, path = encoded(keys, image, palette), folder / (case.name + image.suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
        return path


def _check_free(path: Path, inputs: set[str]) -> None:
    if os.path.realpath(path) in inputs:
        raise ValueError(
            f"{path} is an input, which its mask would replace: choose another --output"
        )
    if path.is_file() and not is_ours(str(path)):
        raise ValueError(f"{path} is no prediction, or has been edited: choose another --output")
