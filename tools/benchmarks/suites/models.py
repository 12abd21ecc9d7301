"""`tools/bench models`."""

from argparse import Namespace
from contextlib import ExitStack

from benchmarks.networks import NETWORKS
from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare_memory, compare_timings

DEFAULT = ("lenet", "resnet18", "resnet50", "mobilenet_v2")


def run(options: Namespace) -> None:
    """Time and peak memory of a training step, against tuned PyTorch."""
    if options.against:
        report = Report(options, options.names)
        for name in options.names:
            report.add(_measure(name, options))
        report.summarize()
        return report.finish()
    with Worker("PyTorch", environment(options.threads, options.isa, tcmalloc=True)) as worker:
        work = worker.ask(
            "call", "benchmarks.peers.arithmetic:step_flops", {"names": options.names}
        )
        peak = worker.ask(
            "call", "benchmarks.peers.arithmetic:peak_flops", {"precision": options.precision}
        )
    report = Report(options, options.names, peak_gflops=round(peak / 1e9))
    for name in options.names:
        row = _measure(name, options)
        rate = work[name] / (row["ours_ms"] / 1e3)
        report.add(row | {"gflops": rate / 1e9, "of_peak": rate / peak})
    report.finish()


def _measure(name: str, options: Namespace) -> Row:
    """Each network gets new processes, so that the peak memory is its own."""
    with ExitStack() as stack:

        def contender(
            label: str, side: str, commit: str | None = None, **arguments: object
        ) -> Contender:
            variables = environment(options.threads, options.isa, tcmalloc=side == "peers")
            return Contender(
                stack.enter_context(Worker(label, variables, commit)),
                f"benchmarks.{side}.steps:training",
                {"name": name, "precision": options.precision, **arguments},
            )

        settings = {"threads": options.threads, "mode": options.mode}
        if options.against:
            peers = [contender(options.against[:7], "ours", options.against, **settings)]
        else:
            layouts = NETWORKS[name].layouts
            peers = [contender(f"PyTorch {layout}", "peers", layout=layout) for layout in layouts]
        kancil = contender("Kancil", "ours", **settings)
        ours, peer = race(kancil, peers, options.rounds, options.seconds)
        memory = compare_memory(*(timing.worker.ask("peak_rss") for timing in (ours, peer)))
    row = compare_timings(name, ours, peer)
    row |= memory
    if options.mode == "recorded":
        row["record_s"] = ours.first - ours.step
    return row
