"""`tools/bench import`."""

import subprocess
import sys
from argparse import Namespace

from benchmarks.race import environment
from benchmarks.report import Report, compare

PRELUDES = {"alone": "", "after_torch": "import torch"}

_SCRIPT = """
import time
{prelude}
start = time.perf_counter()
import {module}
print(time.perf_counter() - start)
"""


def run(options: Namespace) -> None:
    """The time of `import kancil` in a new process, against that of `import torch`."""

    def seconds(module: str, prelude: str = "") -> float:
        command = [sys.executable, "-c", _SCRIPT.format(module=module, prelude=prelude)]
        return float(subprocess.check_output(command, env=environment(options.threads)))

    report = Report(options, options.names)
    seconds("kancil", "import torch")  # Compiles the bytecode and warms the file cache.
    ours: dict[str, list[float]] = {name: [] for name in options.names}
    theirs = []
    for _ in range(options.rounds):
        for name, times in ours.items():
            times.append(seconds("kancil", PRELUDES[name]))
        theirs.append(seconds("torch"))
    for name, times in ours.items():
        report.add(compare(name, times, theirs, "import torch"))
    report.finish()
