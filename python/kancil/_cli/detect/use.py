"""A trained detector."""

import argparse
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kancil._checkpoint.atomic import replacing
from kancil._cli.detect import drawing, scores
from kancil._cli.detect.examples import check_has_boxes, read_examples, unseen
from kancil._cli.digests import from_halves
from kancil._cli.task import Report, Use, check_all_done
from kancil._cli.text import printable
from kancil._cli.trained import Trained
from kancil._engine import checks
from kancil._ranks import World
from kancil.darknet import Darknet
from kancil.darknet._cfg import parse
from kancil.darknet._weights import built
from kancil.data._folders import attempt
from kancil.data._layout import image_files
from kancil.data._window import MOST_SIDE
from kancil.device import Device
from kancil.inference._detect import found_in, frame, picture, placed


class Description(NamedTuple):
    """What preprocessing.json holds."""

    shape: tuple[int, ...]
    letterbox: bool
    cfg: str

    @classmethod
    def of(cls, net: Darknet) -> "Description":
        return cls(net.shape, net.letterbox, net.cfg)

    @classmethod
    def from_json(cls, saved: Any) -> "Description":
        if not isinstance(saved, dict) or not saved.keys() >= set(cls._fields):
            raise ValueError(f"must be an object with {', '.join(cls._fields)}")
        if len(shape := checks.integers("shape", "each size", saved["shape"], 1, MOST_SIDE)) != 3:
            raise ValueError(f"shape must be [channels, height, width], not {list(shape)}")
        return cls(shape, checks.flag("letterbox", "it", saved["letterbox"]), str(saved["cfg"]))

    def network(self, device: Device) -> Darknet:
        return built(Darknet(parse(self.cfg)), device)


class Detector(Use):
    def __init__(self, run: Trained) -> None:
        super().__init__(run)
        described = run.preprocessing(Description.from_json)
        self.shape, self._letterbox = described.shape, described.letterbox
        self.net = run.network(lambda: described.network(run.dev))
        counts = {
            int(s.options.get("classes", 20)) for s in parse(described.cfg) if "num" in s.options
        }
        if counts - {len(run.classes)}:
            raise ValueError(f"there are names for {len(run.classes)} classes, not {max(counts)}")
        self.output = f"boxes x{5 + len(run.classes)}"

    def evaluate(self, args: argparse.Namespace) -> Report:
        run, path = self.run, args.data
        with warnings.catch_warnings(record=True) as remarks:
            examples = read_examples(path)
        if examples.checksum() == run.settings.get("data_checksum"):
            offered = examples.split(run.settings["held_out"])[1]
        else:
            for remark in remarks:  # training has made them of the run's own data
                warnings.warn(remark.message, stacklevel=1)
            examples = examples.relabelled(run.classes, path)
            trained_on = from_halves(run.aux["trained_on"]).tolist()
            offered = unseen(examples.held() or examples.all, trained_on)
        if not offered:
            raise ValueError(f"{path}: has no image that the run did not train on")
        check_has_boxes(offered, path, "held-out")
        how = self.shape, self._letterbox, offered, len(run.classes), World()
        table = scores.scored(self.net, *how)
        results: dict[str, Any] = dict(
            zip(("map_50", "map_50_95"), scores.means(table), strict=True)
        )
        results |= {"images": len(offered), "classes": scores.per_class(run.classes, table)}
        lines = [*scores.lines(run.classes, table)]
        return Report(results, f"{len(offered):,} of the images in {path}", lines)

    def predict(self, args: argparse.Namespace) -> None:
        if args.top:
            raise argparse.ArgumentError(None, "boxes take --threshold, and no --top")
        threshold = 0.25 if args.threshold is None else args.threshold
        targets, results = _targets(args.images, args.output), []
        for path, target in targets.items():
            if isinstance(image := attempt(picture, path), str):
                warnings.warn(f"skipped {image}", stacklevel=1)
                continue
            (found,) = found_in(self.net, [image], self.shape, self._letterbox, threshold, 0.45)
            boxes = [
                {
                    "class": self.run.classes[k],
                    "score": round(score, 6),
                    "box": [round(x, 2) for x in box],
                }
                for box, score, k in zip(*(column.tolist() for column in found), strict=True)
            ]
            results.append({"path": path, "boxes": boxes})
            if target:
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as file:
                    file.write(drawing.drawn(image, found, self.run.classes))
            for box in [] if args.json else boxes:
                fields = path, box["class"], f"{box['score']:.4f}", *box["box"]
                print(*map(printable, fields), sep="\t", flush=True)
        if args.json:
            print(json.dumps(results, indent=2))
        check_all_done(len(results), len(targets))

    def samples(self, path: Path | None, count: int) -> Iterable[Any]:
        assert path is not None
        train = read_examples(path).split(self.run.settings["held_out"])[0]
        for x in train[:: len(train) // count + 1]:
            place = frame(x.size, self.shape, self._letterbox)
            yield placed(picture(x.path), place, self.shape)[None]


def _targets(names: list[str], folder: Path | None) -> dict[str, Path | None]:
    """Where each image is drawn. A folder's subfolders recur in the output."""
    targets: dict[str, Path | None] = {}
    for name in names:
        inside = [*image_files(Path(name))] if os.path.isdir(name) else []
        for path in inside or [name]:
            own = Path(os.path.relpath(path, name) if inside else Path(path).name or "image")
            targets[path] = folder and folder / own.with_suffix(".png")
    taken = {os.path.realpath(path) for path in targets}
    for target in filter(None, targets.values()):
        if os.path.realpath(target) in taken or (target.exists() and not drawing.is_ours(target)):
            raise ValueError(
                f"{target} is an input, no drawing of Kancil's, or that of two images: "
                "choose another --output, or predict them apart"
            )
        taken.add(os.path.realpath(target))
    return targets
