"""`tools/bench inference`."""

import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.networks import NETWORKS
from benchmarks.race import Contender, Worker, environment, race
from benchmarks.report import Report, Row, compare, compare_timings
from kancil import _core

# A network, its batch, and the input's sides where they are not those of training.
_INPUTS: dict[str, tuple[str, int, tuple[int, ...]]] = {
    f"{network}-{batch}": (network, batch, ())
    for network in ("resnet50", "mobilenet_v2", "efficientnet", "convnext", "vit", "unet3d")
    for batch in sorted({1, NETWORKS[network].shape[0]})
} | {"unet3d-96x96x96": ("unet3d", 1, (96, 96, 96))}

WORKLOADS = {
    f"{case}-{precision}": (case, precision)
    for case in _INPUTS
    for precision in ("float32", "bfloat16")
    if precision == "float32" or _core.has_native_bf16()
} | {
    f"{network}-{batch}-int8{part}": (f"{network}-{batch}", "int8")
    for network in ("resnet50", "mobilenet_v2")
    for batch, part in ((1, ""), (16, ""), (1, "-first"))
}
# ONNX Runtime has no bfloat16 convolution on x86.
_PEERS = {
    "float32": {"ONNX Runtime": "onnx_runtime", "OpenVINO": "openvino"},
    "bfloat16": {"OpenVINO": "openvino"},
    "int8": {"ONNX Runtime": "onnx_runtime", "OpenVINO": "openvino"},
}
_FIRST_ANSWER = """
import pkgutil, sys, time
start = time.perf_counter()
pkgutil.resolve_name(sys.argv[1])(sys.argv[2], "int8", int(sys.argv[3]))
print(time.perf_counter() - start)
"""


def run(options: Namespace) -> None:
    """Recorded inference, against the faster of ONNX Runtime and OpenVINO."""
    if options.against:  # an older build may lack int8
        options.names = [name for name in options.names if "int8" not in name]
    if not options.names:
        raise SystemExit("bench: int8 is not timed against another commit")
    report = Report(options, options.names)
    side, variables = "ours" if options.against else "peers", environment(options.threads)
    with (
        TemporaryDirectory() as scratch,
        Worker("the exporter", variables, options.against) as exporter,
    ):
        for name in options.names:
            case, precision = WORKLOADS[name]
            network, batch, size = _INPUTS[case]
            folder = Path(scratch, case + "-int8" * (precision == "int8"))
            if not folder.exists():
                folder.mkdir()
                arguments = {"name": network, "batch": batch, "folder": str(folder), "size": size}
                exporter.ask("call", f"benchmarks.{side}.export:export", arguments)
                if precision == "int8":
                    arguments = {"name": network, "folder": str(folder)}
                    exporter.ask("call", "benchmarks.ours.export:quantize", arguments)
            report.add((_first if name.endswith("first") else _measure)(name, folder, options))
    if options.against:
        report.summarize()
    report.finish()


def _first(name: str, folder: Path, options: Namespace) -> Row:
    """From a new process's imports to its first answer. The first round compiles the bytecode."""
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}

    def seconds(function: str) -> float:
        arguments = f"benchmarks.{function}", str(folder), str(options.threads)
        command = [sys.executable, "-c", _FIRST_ANSWER, *arguments]
        return float(subprocess.check_output(command, env=environment(options.threads) | cached))

    sides = "ours.served:served", "peers.runtimes:onnx_runtime"
    _, *rounds = ([*map(seconds, sides)] for _ in range(options.rounds + 1))
    ours, theirs = zip(*rounds, strict=True)
    return compare(name, ours, theirs, "ONNX Runtime")


def _measure(name: str, folder: Path, options: Namespace) -> Row:
    case, precision = WORKLOADS[name]
    shared = {"folder": str(folder), "precision": precision, "threads": options.threads}
    with ExitStack() as stack:

        def start(label: str, commit: str | None = None) -> Worker:
            return stack.enter_context(Worker(label, environment(options.threads), commit))

        step = "benchmarks.ours.steps:inference", shared | {"name": _INPUTS[case][0]}
        if precision == "int8":
            step = "benchmarks.ours.served:served", shared
        ours = Contender(start("Kancil"), *step)
        if options.against:
            peers = [Contender(start(options.against[:7], options.against), *step)]
        else:
            peers = [
                Contender(start(label), f"benchmarks.peers.runtimes:{function}", shared)
                for label, function in _PEERS[precision].items()
            ]
        return compare_timings(name, *race(ours, peers, options.rounds, options.seconds))
