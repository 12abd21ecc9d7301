"""`kancil info`."""

import argparse
import platform
import re
from pathlib import Path

import kancil
from kancil import _core, device
from kancil._server.threads import placement

SUMMARY = "Show the versions, the CPU, and the instruction set and threads in use."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    dev = device.create_cpu_device()
    choice = placement.choice()
    reason = choice.reason if choice.threads == dev.threads else "OMP_THREAD_LIMIT"
    facts = {
        "Kancil": kancil.__version__,
        "oneDNN": _core.onednn_version(),
        "CPU": cpu_name(),
        "Instruction set": dev.isa,
        "Threads": f"{dev.threads} ({reason})",
    }
    for name, value in facts.items():
        print(f"{name + ':':<17}{value}")


def cpu_name() -> str:
    match = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1].strip() if match else platform.machine()
