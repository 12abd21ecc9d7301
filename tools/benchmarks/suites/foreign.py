"""`tools/bench opencv`."""

from argparse import Namespace

from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, compare_timings


def run(options: Namespace) -> None:
    """Darknet and Caffe models on one image, against OpenCV 4. Their weights lie beside them."""
    report, variables = (
        Report(options, [x.stem for x in options.names]),
        environment(options.threads),
    )
    for path in options.names:
        given = {"source": str(path), "threads": options.threads}
        with Worker("Kancil", variables) as ours, Worker("OpenCV", variables) as peer:
            shape = ours.ask("call", "benchmarks.ours.foreign:input_shape", {"source": str(path)})
            timings = race(
                Contender(ours, "benchmarks.ours.foreign:inference", given),
                [Contender(peer, "benchmarks.peers.runtimes:opencv", given | {"shape": shape})],
                options.rounds,
                options.seconds,
            )
            report.add(compare_timings(path.stem, *timings))
    report.summarize()
    report.finish()
