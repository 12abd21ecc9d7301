"""`tools/bench ranks`."""

import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.race import environment
from benchmarks.report import Report, compare

_SCRIPT = """
import os, statistics, time
from benchmarks.{side}.steps import data_parallel
step, times = data_parallel({name!r}, {meeting!r}), []
while len(times) < 5:
    start = time.perf_counter()
    step()
    times.append(time.perf_counter() - start)
if os.environ["PMI_RANK"] == "0":
    print(statistics.median(times[2:]))
"""


def run(options: Namespace) -> None:
    """Time per batch of --threads ranks of one thread, against one rank and PyTorch's DDP."""
    ranks = options.threads
    report = Report(options, options.names)
    for name in options.names:
        rounds = [
            [_seconds(name, *job) for job in (("ours", ranks), ("ours", 1), ("peers", ranks))]
            for _ in range(options.rounds)
        ]
        together, alone, peer = zip(*rounds, strict=True)
        report.add(compare(name, together, alone, "one rank"))
        report.add(compare(name, together, peer, "DistributedDataParallel on gloo"))
    report.finish()


def _seconds(name: str, side: str, ranks: int) -> float:
    """Every rank has a whole batch, so a step gets through `ranks` of them."""
    with TemporaryDirectory() as scratch:
        script = _SCRIPT.format(side=side, name=name, meeting=f"file://{scratch}/meeting")
        command = ["mpiexec", "-n", str(ranks), sys.executable, "-c", script]
        variables = environment(1, tcmalloc=side == "peers")
        variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
        return float(subprocess.check_output(command, env=variables)) / ranks
