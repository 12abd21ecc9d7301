"""`tools/bench memory`."""

import math
from argparse import Namespace
from typing import NamedTuple

from benchmarks.networks import NETWORKS
from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare, compare_memory, compare_timings


class _Case(NamedTuple):
    network: str
    limit: int
    size: tuple[int, ...] = ()  # of a patch so large that only one step is taken


CASES = {
    "unet3d": _Case("unet3d", 280_000_000),
    "resnet50": _Case("resnet50", 450_000_000),
    "vit": _Case("vit", 100_000_000),
    "unet3d_192": _Case("unet3d", 7_000_000_000, (192, 192, 192)),
}


def run(options: Namespace) -> None:
    """Time and peak memory of a training step with a `memory_limit`, against one without."""
    report = Report(options, options.names)
    for name in options.names:
        report.add(_measure(name, options))
    report.finish()


def _measure(name: str, options: Namespace) -> Row:
    """A large patch is compared with the usual one, whose time is scaled by the voxels."""
    network, limit, size = CASES[name]
    function, variables = "benchmarks.ours.steps:training", environment(options.threads)
    usual = {
        "name": network,
        "precision": "float32",
        "threads": options.threads,
        "mode": "recorded",
    }
    limited = usual | {"size": size, "memory_limit": limit}
    with Worker("Kancil", variables) as ours, Worker("no limit", variables) as peer:
        if size:
            times = math.prod(size) / math.prod(NETWORKS[network].shape[2:])
            peer.ask("load", function, usual)
            scaled = times * peer.ask("burst", options.seconds)
            row = compare(name, [ours.ask("load", function, limited)], [scaled], peer.name)
            row["note"] = f"at the usual size, whose time is taken {times:.0f} times"
        else:
            sides = Contender(ours, function, limited), [Contender(peer, function, usual)]
            row = compare_timings(name, *race(*sides, options.rounds, options.seconds))
        memory = compare_memory(*(worker.ask("peak_rss") for worker in (ours, peer)))
    return row | memory
