"""`tools/bench shapes` and `tools/bench create`."""

import itertools
import random
from argparse import Namespace
from typing import Any

from benchmarks.public import PUBLIC
from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare, compare_memory, compare_timings

_Side = tuple[str, str, dict[str, Any]]  # a label, a function and its arguments


def _classifying(label: str, name: str, shapes: list[Any], recorded: bool = True) -> _Side:
    return (
        label,
        "ours.changing:classifying",
        {"name": name, "shapes": shapes, "recorded": recorded},
    )


def _on_new_lengths(training: bool) -> list[_Side]:
    sides = {"Kancil": "ours", "PyTorch": "peers"}
    return [(k, f"{v}.changing:new_lengths", {"training": training}) for k, v in sides.items()]


_SIDES = [(1, 3, *sides) for sides in itertools.product(range(33, 133), repeat=2)]
random.Random(0).shuffle(_SIDES)
_RECURRING = [(1, 3, 160 + 16 * (i % 8), 160 + 16 * (i // 8)) for i in range(40)]
_BATCHES = [(n, 3, 224, 224) for n in range(1, 9)]
CASES = {
    "recurring": [
        _classifying("Kancil", "mobilenetv2_100", _RECURRING),
        _classifying("eager", "mobilenetv2_100", _RECURRING, False),
    ],
    "batches": [
        _classifying("Kancil", "resnet18", _BATCHES),
        _classifying("batch 8 alone", "resnet18", _BATCHES[-1:] * 4),
    ],
    "unseen-inference": _on_new_lengths(False),
    "unseen-training": _on_new_lengths(True),
    "10000-shapes": [
        _classifying("Kancil", "mobilenetv2_100", _SIDES),
        _classifying("1,000 shapes", "mobilenetv2_100", _SIDES[:1000]),
    ],
}
CREATED = {
    "resnet18": "timm.resnet18",
    "resnext50_32x4d": "timm.resnext50",
    "mobilenetv2_100": "timm.mobilenetv2",
    "mobilenetv3_small_100": "timm.mobilenetv3_small",
    "efficientnet_b0": "timm.efficientnet_b0",
    "convnext_atto": "timm.convnext_atto",
    "vit_tiny_patch16_224": "timm.vit_tiny",
}


def shapes(options: Namespace) -> None:
    """Time and peak memory on shapes that change. `batches` and `10000-shapes` are for memory."""
    report = Report(options, options.names)
    for name in options.names:
        sides = [(a, b, given | {"threads": options.threads}) for a, b, given in CASES[name]]
        report.add(_measure(name, sides, options))
    report.finish()


def created(options: Namespace) -> None:
    """Training `models.create`'s networks, against timm's own on Kancil's PyTorch backend."""
    report = Report(options, options.names)
    for name in options.names:
        ours = {"name": name, "shape": PUBLIC[CREATED[name]].shape, "threads": options.threads}
        theirs = {"name": CREATED[name], "layout": "contiguous", "backend": "kancil"}
        sides = [
            ("Kancil", "ours.changing:training", ours),
            ("timm", "peers.compiled:training", theirs),
        ]
        report.add(_measure(name, sides, options))
    report.finish()


def _measure(name: str, sides: list[_Side], options: Namespace) -> Row:
    variables = (environment(options.threads, tcmalloc=x[0] == "PyTorch") for x in sides)
    with (
        Worker(sides[0][0], next(variables)) as mine,
        Worker(sides[1][0], next(variables)) as other,
    ):
        ours, peer = (
            Contender(worker, f"benchmarks.{function}", arguments)
            for worker, (_, function, arguments) in zip((mine, other), sides, strict=True)
        )
        if name == "10000-shapes":  # once is enough, and none may recur
            seconds = [[x.worker.ask("load", x.function, x.arguments)] for x in (ours, peer)]
            row = compare(name, *seconds, other.name)
        else:  # a turn is one step, so that both sides see the same lengths
            row = compare_timings(name, *race(ours, [peer], options.rounds, 0))
        memory = compare_memory(*(worker.ask("peak_rss") for worker in (mine, other)))
    return row | memory
