"""`tools/bench attention`."""

from argparse import Namespace

from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare_timings

# The shape of q, k and v, and whether it is causal.
CASES = {
    "long": ((1, 4, 4096, 64), False),
    "long_causal": ((1, 4, 4096, 64), True),
    "one_head": ((1, 1, 4096, 64), False),
    "wide_causal": ((1, 8, 1024, 128), True),
    "short": ((16, 3, 196, 64), False),
}
_SIDES = {"Kancil": "ours", "PyTorch": "peers"}


def run(options: Namespace) -> None:
    """Attention, forward plus backward, against PyTorch's; and the growth of its memory."""
    report = Report(options, options.names)
    for name in options.names:
        report.add(_measure(name, options))
    report.finish()


def _measure(name: str, options: Namespace) -> Row:
    (batch, heads, tokens, width), causal = CASES[name]

    def contender(label: str, tokens: int) -> Contender:
        side = _SIDES[label]
        worker = Worker(label, environment(options.threads, options.isa, tcmalloc=side == "peers"))
        arguments: dict[str, object] = {"shape": (batch, heads, tokens, width), "causal": causal}
        arguments |= {"threads": options.threads} if side == "ours" else {}
        return Contender(worker, f"benchmarks.{side}.steps:attention", arguments)

    def memory(label: str, tokens: int) -> float:
        """What the step adds to the peak of a new process that has run a tiny one."""
        side = contender(label, tokens)
        with side.worker as worker:
            worker.ask("load", side.function, side.arguments | {"shape": (1, 1, 1, 1)})
            before = worker.ask("peak_rss")
            worker.ask("load", side.function, side.arguments)
            return float(worker.ask("peak_rss") - before) / 1e6

    ours, peer = contender("Kancil", tokens), contender("PyTorch", tokens)
    with ours.worker, peer.worker:
        row = compare_timings(name, *race(ours, [peer], options.rounds, options.seconds))
    row |= {"ours_mb": memory("Kancil", tokens), "peer_mb": memory("PyTorch", tokens)}
    return row | {"growth": memory("Kancil", 4 * tokens) / row["ours_mb"]}
