"""`tools/bench loading`: training from JPEG files, against the same from memory."""

from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare, compare_memory, compare_timings

CASES = ("jpegs", "tenfold_images")
_STEPS = "benchmarks.ours.loading"
# A turn is a whole epoch, so that nothing is decoded ahead while the other side is timed.
_IMAGES = 240


def run(options: Namespace) -> None:
    """An epoch of ResNet-18 on 224-pixel JPEGs, and memory with ten times as many of them."""
    report = Report(options, options.names)
    for name in options.names:
        with TemporaryDirectory() as folder:
            report.add((_speed if name == "jpegs" else _memory)(name, Path(folder), options))
    report.finish()


def _speed(name: str, folder: Path, options: Namespace) -> Row:
    variables = environment(options.threads)
    shared = {"folder": str(folder), "threads": options.threads}
    with Worker("Kancil", variables) as one, Worker("the same from memory", variables) as other:
        one.ask("call", f"{_STEPS}:write_jpegs", {"folder": str(folder), "count": _IMAGES})
        timings = race(
            Contender(one, f"{_STEPS}:epoch", shared | {"in_memory": False}),
            [Contender(other, f"{_STEPS}:epoch", shared | {"in_memory": True})],
            options.rounds,
            seconds=0,
        )
    return compare_timings(name, *timings)


def _memory(name: str, folder: Path, options: Namespace) -> Row:
    seconds, peaks = [], []
    for count in (_IMAGES, 10 * _IMAGES):
        with Worker("Kancil", environment(options.threads)) as worker:
            worker.ask("call", f"{_STEPS}:write_jpegs", {"folder": str(folder), "count": count})
            arguments = {"folder": str(folder), "threads": options.threads, "in_memory": False}
            seconds.append(worker.ask("load", f"{_STEPS}:epoch", arguments))
            peaks.append(worker.ask("peak_rss"))
    row = compare(name, seconds[1:], seconds[:1], "a tenth of the images")
    return row | {} | compare_memory(peaks[1], peaks[0])
