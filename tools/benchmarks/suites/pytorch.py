"""`tools/bench pytorch`."""

import statistics
from argparse import Namespace
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from benchmarks.networks import LAYOUTS
from benchmarks.public import PUBLIC
from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare_memory, compare_timings


def run(options: Namespace) -> None:
    """A public model's training step with Kancil's backend, against eager PyTorch and Inductor."""
    report = Report(options, options.names)
    for name in options.names:
        report.add(_measure(name, options))
    print()
    for kind in dict.fromkeys(PUBLIC[name].kind for name in options.names):
        ratios = [row["ratio"] for row in report.rows if PUBLIC[row["name"]].kind == kind]
        print(f"{kind}: geometric mean {statistics.geometric_mean(ratios):.2f}")
    report.finish()


def _measure(name: str, options: Namespace) -> Row:
    """Inductor starts with an empty cache, and has the layout that was the faster in eager mode."""
    with ExitStack() as stack:
        cache = {"TORCHINDUCTOR_CACHE_DIR": stack.enter_context(TemporaryDirectory())}

        def contender(label: str, layout: str, backend: str | None) -> Contender:
            variables = environment(options.threads, options.isa, tcmalloc=backend != "kancil")
            return Contender(
                stack.enter_context(Worker(label, variables | cache)),
                "benchmarks.peers.compiled:training",
                {"name": name, "layout": layout, "backend": backend},
            )

        kancil = contender("Kancil", "contiguous", "kancil")
        eager = [contender(layout, layout, None) for layout in LAYOUTS]
        ours, peer = race(kancil, eager, options.rounds, options.seconds)
        memory = compare_memory(*(timing.worker.ask("peak_rss") for timing in (ours, peer)))
        row = compare_timings(name, ours, peer) | {"first_s": ours.first}
        row |= memory
        if options.inductor:
            inductor = contender("Inductor", peer.worker.name, "inductor")
            again, rival = race(kancil, [inductor], options.rounds, options.seconds)
            row["inductor"] = compare_timings(name, again, rival)["ratio"]
            row["inductor_first_s"] = rival.first
    return row
