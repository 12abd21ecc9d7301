"""`tools/bench imported`."""

from argparse import Namespace
from tempfile import TemporaryDirectory

from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare_timings

_NETWORK = "resnet50"

WORKLOADS = {
    f"{step}-{batch}": (step, batch)
    for step, batch in (("inference", 1), ("inference", 16), ("training", 16))
}


def run(options: Namespace) -> None:
    """Recorded steps of a ResNet-50 imported from PyTorch, against those of Kancil's own."""
    report = Report(options, options.names)
    for name in options.names:
        with TemporaryDirectory() as folder:
            report.add(_measure(name, folder, options))
    report.finish()


def _measure(name: str, folder: str, options: Namespace) -> Row:
    (step, batch), variables = WORKLOADS[name], environment(options.threads)
    with Worker("PyTorch", variables) as torch:
        # For training the file keeps its batch norms, so that both sides do the same work.
        file = {"name": _NETWORK, "batch": batch, "folder": folder, "fold": step == "inference"}
        torch.ask("call", "benchmarks.peers.export:export", file)
    shared = {"name": _NETWORK, "precision": "float32", "threads": options.threads}
    own = {"folder": folder} if step == "inference" else {"mode": "recorded"}
    with Worker("imported", variables) as first, Worker("models.resnet50", variables) as second:
        ours = Contender(first, f"benchmarks.ours.imported:{step}", shared | {"folder": folder})
        peer = Contender(second, f"benchmarks.ours.steps:{step}", shared | own)
        return compare_timings(name, *race(ours, [peer], options.rounds, options.seconds))
