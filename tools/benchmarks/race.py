"""Timing of contenders that take turns, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from ctypes.util import find_library
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks import commits

# A peer that has been this much slower than the best one for two rounds is not timed further.
_HOPELESS = 1.2

_ISA_LIMITS = {
    "native": {},
    "avx2": {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    },
}


def environment(threads: int, isa: str = "native", *, tcmalloc: bool = False) -> dict[str, str]:
    """The variables of a worker: the default allocator unless `tcmalloc`."""
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    search_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    variables["OMP_NUM_THREADS"] = variables["MKL_NUM_THREADS"] = str(threads)
    if tcmalloc:
        library = find_library("tcmalloc_minimal")
        if library is None:
            raise SystemExit("bench: tuned PyTorch needs tcmalloc (Debian: libtcmalloc-minimal4)")
        variables["LD_PRELOAD"] = library
    return variables | _ISA_LIMITS[isa]


class Worker:
    """The parent's end of a `benchmarks.worker` process, which sleeps between requests.

    With `commit`, its Kancil is that commit's build.
    """

    def __init__(self, name: str, variables: Mapping[str, str], commit: str | None = None) -> None:
        self.name, flags = name, []
        if commit:
            # Without `site`, an editable install cannot put this build ahead of the search path.
            path = [str(commits.built(commit)), variables["PYTHONPATH"], *sys.path]
            variables, flags = {**variables, "PYTHONPATH": os.pathsep.join(path)}, ["-S", "-P"]
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.communicate()

    def ask(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SystemExit(
                f"bench: {self.name} ended with status {self._process.wait()} "
                f"during {method} {json.dumps(arguments)}"
            )
        return json.loads(reply)


@dataclass(frozen=True)
class Contender:
    """A worker, and the `module:name` and arguments of the function that builds its step."""

    worker: Worker
    function: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Timing:
    """Seconds for the first call of a step, and for one step in each round."""

    worker: Worker
    first: float
    rounds: list[float]

    @property
    def step(self) -> float:
        return statistics.median(self.rounds)


def race(
    ours: Contender, peers: Sequence[Contender], rounds: int, seconds: float
) -> tuple[Timing, Timing]:
    """Our timing and the fastest peer's, from `rounds` bursts of `seconds` for each in turn."""

    def warm_up(contender: Contender) -> Timing:
        first = contender.worker.ask("load", contender.function, contender.arguments)
        contender.worker.ask("burst", seconds / 2)
        return Timing(contender.worker, first, [])

    mine, *rivals = map(warm_up, (ours, *peers))
    for finished in range(rounds):
        if finished >= 2:
            limit = _HOPELESS * min(timing.step for timing in rivals)
            rivals = [timing for timing in rivals if min(timing.rounds) <= limit]
        for timing in (mine, *rivals):
            timing.rounds.append(timing.worker.ask("burst", seconds))
    return mine, min(rivals, key=lambda timing: timing.step)
