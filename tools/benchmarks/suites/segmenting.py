"""`tools/bench segment`."""

from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from benchmarks.networks import LAYOUTS
from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, compare_timings

_WIDTHS = (32, 64, 128, 256, 320)
CASES: dict[str, dict[str, Any]] = {
    "windows-2d": {"shape": (640, 640), "patch": (256, 256), "classes": 3, "widths": _WIDTHS},
    "windows-3d": {"shape": (96, 96, 64), "patch": (64, 64, 64), "classes": 3, "widths": _WIDTHS},
    "files-2d": {"shape": (512, 512)},
    "files-3d": {"shape": (64, 96, 96)},
    # For its memory, which a narrow network leaves much the same.
    "scan": {"shape": (300, 512, 512), "patch": (96, 96, 96), "classes": 100, "widths": (8, 16)},
}


def run(options: Namespace) -> None:
    """Sliding windows against MONAI's; training from files against from memory; a large scan."""
    report = Report(options, options.names)
    for name in options.names:
        given = CASES[name] | {"threads": options.threads}
        with ExitStack() as stack:

            def start(label: str, function: str, arguments: dict[str, Any]) -> Contender:
                own = environment(options.threads, tcmalloc=function.startswith("peers"))
                worker = stack.enter_context(Worker(label, own))
                return Contender(worker, f"benchmarks.{function}", arguments)

            if name.startswith("files"):
                ours, *peers = (
                    start(
                        label, "ours.segmenting:training", given | {"from_files": label == "files"}
                    )
                    for label in ("files", "memory")
                )
            elif name == "scan":
                worker = start("Kancil", "ours.segmenting:windows", given).worker
                seconds = worker.ask("load", "benchmarks.ours.segmenting:windows", given)
                print(f"{name}: {seconds:.0f} s, {worker.ask('peak_rss') / 1e6:.0f} MB")
                continue
            else:
                ours = start("Kancil", "ours.segmenting:windows", given)
                peers = [
                    start(f"MONAI {x}", "peers.segmenting:windows", CASES[name] | {"layout": x})
                    for x in LAYOUTS
                ]
            report.add(compare_timings(name, *race(ours, peers, options.rounds, 0)))
    report.finish()
