"""`tools/bench scaling`."""

import json
import os
import subprocess
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.networks import NETWORKS
from benchmarks.race import Worker, environment
from benchmarks.report import Row

DEFAULT = ("resnet50", "mobilenet_v2", "vit", "unet3d")
_LOSSES = ("serial", "waiting", "barriers", "extra")
_LEGEND = """\
A model, not a measurement: it leaves out memory bandwidth, NUMA, and moving data between cores.
Of the modelled time, what is lost to: serial parts; waiting for the slowest thread; barriers; and
extra work, which one thread's plan does not have. GB/s: the kernels' operands over that time."""


def add_options(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--batch", type=int, help="(default: 64, or 1 for a network that is trained so)")
    told = "microseconds for each; a parallel region has two (default: 5)"
    add("--barrier", type=float, default=5, help=told)
    add("--kernels", type=int, default=5, help="how many of the worst to list (default: 5)")
    command.set_defaults(threads=56, rounds=3)


def run(options: Namespace) -> None:
    """Model a recorded training step on --threads cores (default: 56), using only one."""
    print(f"threads: {options.threads}, barrier: {options.barrier:g} us\n{_LEGEND}", flush=True)
    rows = []
    with TemporaryDirectory() as folder:
        variables = noting_stretches(Path(folder))
        for name in options.names:
            batch = options.batch or (1 if NETWORKS[name].shape[0] == 1 else 64)
            job = {"batch": batch, "threads": options.threads, "rounds": options.rounds}
            with worker(variables) as own:
                one, many = own.ask(
                    "call", "benchmarks.ours.scaling:training", job | {"name": name}
                )
            row = modelled(one, many, options.threads, options.barrier / 1e6)
            rows.append({"name": name, "batch": batch} | row)
            show(rows[-1], options.kernels)
            if options.json:
                settings = {"threads": options.threads, "barrier_us": options.barrier}
                options.json.write_text(json.dumps(settings | {"rows": rows}, indent=1) + "\n")


def noting_stretches(folder: Path) -> dict[str, str]:
    """Builds `stretches.cpp` in the folder, and returns the variables of a worker that has it."""
    source, library = Path(__file__).parents[1] / "ours" / "stretches.cpp", folder / "stretches.so"
    flags = ["-std=c++20", "-O2", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(
        [os.environ.get("CXX", "g++"), *flags, source, "-o", library, "-ldl"], check=True
    )
    return environment(1) | {
        "LD_PRELOAD": str(library),
        "KANCIL_NO_HELPING": "1",
        "OMP_WAIT_POLICY": "passive",
        "OMP_PROC_BIND": "false",
    }


def worker(variables: dict[str, str]) -> Worker:
    started = Worker("Kancil", variables)
    started.ask("call", "benchmarks.ours.scaling:stay_on_one_cpu", {})
    return started


def modelled(one: Sequence[Row], many: Sequence[Row], threads: int, barrier: float) -> Row:
    """The step and each of its kernels, from the costs of the plans for one thread and for many."""

    def times(kernels: Sequence[Row], alone: float) -> Row:
        serial, work, longest, barriers = (
            sum(kernel[key] for kernel in kernels)
            for key in ("serial", "work", "longest", "barriers")
        )
        seconds = serial + longest + barriers * barrier
        return {
            "one_ms": 1e3 * alone,
            "model_ms": 1e3 * seconds,
            "efficiency": alone / threads / seconds,
            "serial": (serial - serial / threads) / seconds,
            "waiting": (longest - work / threads) / seconds,
            "barriers": barriers * barrier / seconds,
            "extra": (serial + work - alone) / threads / seconds,
            "gb_per_s": sum(kernel["bytes"] for kernel in kernels) / seconds / 1e9,
        }

    spent: dict[str, float] = dict.fromkeys((kernel["kernel"] for kernel in one), 0.0)
    counts: Counter[str] = Counter()
    for kernel in one:
        spent[kernel["kernel"]] += kernel["serial"] + kernel["work"]
        counts[kernel["kernel"]] += kernel["runs"]
    kernels = []
    for kernel in many:
        if not kernel["serial"] + kernel["work"]:
            continue
        # One that only this plan has is held against its own work.
        name, alone = kernel["kernel"], kernel["serial"] + kernel["work"]
        if name in spent:
            alone = spent[name] * kernel["runs"] / counts[name]
        label = f"{kernel['runs']} x {name} {kernel['implementation']}".rstrip()
        kernels.append({"name": label} | times([kernel], alone))
    kernels.sort(key=lambda row: (row["efficiency"] - 1) * row["model_ms"])
    return times(many, sum(spent.values())) | {"kernels": kernels}


def show(row: Row, kernels: int) -> None:
    headings = ("one ms", "model ms", "efficiency", *_LOSSES, "GB/s")
    print("\n" + " ".join(heading.rjust(10) for heading in headings))
    whole = row | {"name": f"{row['name']}, batch {row['batch']}"}
    for line in (whole, *row["kernels"][:kernels]):
        shares = " ".join(f"{line[key]:10.1%}" for key in ("efficiency", *_LOSSES))
        times = f"{line['one_ms']:10.1f} {line['model_ms']:10.2f}"
        print(f"{times} {shares} {line['gb_per_s']:10.0f}  {line['name']}", flush=True)
