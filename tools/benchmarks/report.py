"""Results, as a table printed row by row and as JSON."""

import json
import os
import re
import statistics
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.race import Timing

Row = dict[str, Any]

# For each key of a row that is printed: its heading and its format.
_COLUMNS = {
    "ours_ms": ("ours ms", ".2f"),
    "peer_ms": ("peer ms", ".2f"),
    "ratio": ("ratio", ".2f"),
    "spread": ("spread", ""),
    "ours_mb": ("ours MB", ".0f"),
    "peer_mb": ("peer MB", ".0f"),
    "rss_ratio": ("RSS o/p", ".2f"),
    "growth": ("MB, 4x/1x", ".2f"),
    "gflops": ("GFLOP/s", ".0f"),
    "of_peak": ("of peak", ".0%"),
    "record_s": ("record s", ".2f"),
    "first_s": ("first s", ".1f"),
    "inductor": ("Inductor", ".2f"),
    "inductor_first_s": ("its first", ".1f"),
}
_NOTABLE_LOAD = 0.03


def compare(name: str, ours: Sequence[float], theirs: Sequence[float], peer: str) -> Row:
    """A row from each round's seconds. Ratios pair up rounds, which cancels slow drift."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    return {
        "name": name,
        "peer": peer,
        "ours_ms": 1e3 * statistics.median(ours),
        "peer_ms": 1e3 * statistics.median(theirs),
        "ratio": statistics.median(ratios),
        "ratios": ratios,
    }


def compare_timings(name: str, ours: Timing, peer: Timing) -> Row:
    return compare(name, ours.rounds, peer.rounds, peer.worker.name)


def compare_memory(ours: int, peer: int) -> Row:
    """From bytes."""
    return {"ours_mb": ours / 1e6, "peer_mb": peer / 1e6, "rss_ratio": ours / peer}


class Report:
    """Prints each row as it comes, and keeps the JSON file current."""

    def __init__(self, options: Namespace, names: Sequence[str], **facts: float) -> None:
        self.rows: list[Row] = []
        self._path: Path | None = options.json
        self._width = max(map(len, names))
        self._start = _cpu_seconds()
        settings = {
            key: value
            for key, value in vars(options).items()
            if key not in ("names", "json", "run") and value is not None
        }
        self._facts = {"cpu": _cpu_name(), **settings, **facts}
        print(", ".join(f"{key}: {value}" for key, value in self._facts.items()))
        print("ratio: peer time / ours, the median of the rounds; spread: its range\n", flush=True)

    def add(self, row: Row) -> None:
        keys = [key for key in _COLUMNS if key in row or key == "spread"]
        if not self.rows:
            self._print("", [_COLUMNS[key][0] for key in keys], "peer")
        self.rows.append(row)
        self._print_row(row, keys)
        self._save()

    def summarize(self) -> None:
        """Print the lowest ratios and the geometric mean of all."""
        lowest = sorted(self.rows, key=lambda row: row["ratio"])[:5]
        mean = statistics.geometric_mean(row["ratio"] for row in self.rows)
        self._facts |= {"minimum": lowest[0]["ratio"], "geometric_mean": mean}
        print("\nlowest:")
        for row in lowest:
            self._print_row(row, ["ours_ms", "peer_ms", "ratio", "spread"])
        print(f"\nminimum {lowest[0]['ratio']:.2f}, geometric mean {mean:.2f}")

    def finish(self) -> None:
        """Say if other work disturbed the run. Call it once every worker has ended."""
        elapsed, others = (
            now - then for now, then in zip(_cpu_seconds(), self._start, strict=True)
        )
        load = max(0.0, others / elapsed / (os.cpu_count() or 1))
        self._facts["other_load"] = load
        if load > _NOTABLE_LOAD:
            print(f"\nOther processes took {load:.0%} of the CPUs, so these times are unreliable.")
        self._save()

    def _print_row(self, row: Row, keys: Sequence[str]) -> None:
        values = row | {"spread": f"{min(row['ratios']):.2f}-{max(row['ratios']):.2f}"}
        cells = [format(values[key], _COLUMNS[key][1]) for key in keys]
        self._print(row["name"], cells, f"{row['peer']}  {row.get('note', '')}")

    def _print(self, name: str, cells: Sequence[str], tail: str) -> None:
        line = " ".join([name.ljust(self._width), *(cell.rjust(9) for cell in cells), "", tail])
        print(line.rstrip(), flush=True)

    def _save(self) -> None:
        if self._path is not None:
            self._path.write_text(json.dumps(self._facts | {"rows": self.rows}, indent=1) + "\n")


def _cpu_name() -> str:
    """With family and model, since virtual machines often give a vague name."""
    fields = dict(re.findall(r"^(.+?)\t+: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _cpu_seconds() -> tuple[float, float]:
    """The clock, and the CPU time of everything but this process and its ended children."""
    user, nice, system, _, _, _, _, stolen = map(int, Path("/proc/stat").read_text().split()[1:9])
    busy = (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK")
    times = os.times()
    return times.elapsed, busy - sum(times[:4])
