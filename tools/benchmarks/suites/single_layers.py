"""`tools/bench layers` and `tools/bench kernels`."""

from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack

from benchmarks.convolutions import CONVOLUTIONS, describe
from benchmarks.networks import LAYOUTS
from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, compare_timings

# A side's package, and what its `steps.single_layer` takes beside the layer's name.
_Side = tuple[str, dict[str, object]]

# Of many short races, some lose by noise alone. One that seems to gets this many times more rounds,
# which join its first ones.
_SUSPECT, _MORE_ROUNDS = 0.95, 3


def against_pytorch(options: Namespace) -> None:
    """Forward plus backward of single layers, against tuned PyTorch."""
    _run(options, {f"PyTorch {layout}": ("peers", {"layout": layout}) for layout in LAYOUTS}, {})


def against_onednn(options: Namespace) -> None:
    """Forward plus backward of random convolutions, kernels="auto" against kernels="onednn"."""
    notes = {name: describe(layer) for name, layer in CONVOLUTIONS.items()}
    _run(options, {"onednn": _kancil(options, "onednn")}, notes)


def _kancil(options: Namespace, kernels: str) -> _Side:
    settings = {"threads": options.threads, "mode": options.mode, "kernels": kernels}
    return "ours", settings | {"precision": getattr(options, "precision", "float32")}


def _run(options: Namespace, peers: Mapping[str, _Side], notes: Mapping[str, str]) -> None:
    report = Report(options, options.names)
    if options.against:
        peers = {options.against[:7]: _kancil(options, "auto")}
    with ExitStack() as stack:
        sides = []
        for label, (side, arguments) in {"Kancil": _kancil(options, "auto"), **peers}.items():
            variables = environment(options.threads, options.isa, tcmalloc=side == "peers")
            commit = options.against if label in peers else None
            worker = stack.enter_context(Worker(label, variables, commit))
            sides.append((worker, f"benchmarks.{side}.steps:single_layer", arguments))
        for name in options.names:
            ours, *others = (
                Contender(worker, function, {"name": name, **arguments})
                for worker, function, arguments in sides
            )
            mine, peer = race(ours, others, options.rounds, options.seconds)
            row = compare_timings(name, mine, peer)
            if row["ratio"] < _SUSPECT:
                for _ in range(_MORE_ROUNDS * options.rounds):
                    for timing in (mine, peer):
                        timing.rounds.append(timing.worker.ask("burst", options.seconds))
                row = compare_timings(name, mine, peer)
            report.add(row | {"note": notes.get(name, "")})
    report.summarize()
    report.finish()
