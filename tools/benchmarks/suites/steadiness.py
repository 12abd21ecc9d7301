"""`tools/bench steadiness`: Kancil against itself, under conditions that should cost nothing."""

from argparse import Namespace

from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare, compare_memory, compare_timings

CASES = ("denormals", "tenfold_batch", "long_run", "long_run_of_many_shapes")
_STEPS = "benchmarks.ours.steadiness"


def run(options: Namespace) -> None:
    """The cost of denormal inputs and of ten times the batch, and memory over 20,000 steps."""
    report = Report(options, options.names)
    for name in options.names:
        report.add((_long_run if name.startswith("long") else _pair)(name, options))
    report.finish()


def _pair(name: str, options: Namespace) -> Row:
    shared = {"threads": options.threads, "mode": options.mode, "batch": 16}
    changed = {"magnitude": 1e-39} if name == "denormals" else {"batch": 160}
    variables = environment(options.threads)
    with Worker("Kancil", variables) as one, Worker(f"the same with {changed}", variables) as other:
        timings = race(
            Contender(one, f"{_STEPS}:resnet18", shared),
            [Contender(other, f"{_STEPS}:resnet18", shared | changed)],
            options.rounds,
            options.seconds,
        )
        memory = [worker.ask("peak_rss") for worker in (one, other)]
    return compare_timings(name, *timings) | compare_memory(*memory)


def _long_run(name: str, options: Namespace) -> Row:
    arguments = {"threads": options.threads, "mode": options.mode, "varies": name != "long_run"}
    with Worker("Kancil", environment(options.threads)) as worker:
        (early, before), (late, after) = worker.ask("call", f"{_STEPS}:long_run", arguments)
    return compare(name, [early], [late], "step 20,000, against step 1,000") | compare_memory(
        before, after
    )
