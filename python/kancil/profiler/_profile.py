"""Collecting timed kernel runs, and showing them as a table or a trace."""

from __future__ import annotations

import json
import math
import os
import threading
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kancil._engine.mode import current, setting

if TYPE_CHECKING:
    from kancil import _core


_MOST_STEPS = 200_000
_SLOW = ("gemm:", ":ref", "simple:any", "kancil:tiled")


class Step(NamedTuple):
    """One run of one kernel. Times are in seconds; `shapes` and `layouts` are its inputs'."""

    kernel: str
    implementation: str
    shapes: tuple[tuple[int, ...], ...]
    layouts: tuple[str, ...]
    flops: float
    bytes: int
    start: float
    seconds: float
    thread: int

    @property
    def remark(self) -> str:
        """Says "reorder" of a change of layout, and "fallback" of a general, slower kernel."""
        slow = self.kernel != "matmul" and any(name in self.implementation for name in _SLOW)
        marks = ["reorder"] * (self.kernel == "reorder") + ["fallback"] * slow
        return ", ".join(marks)


class Profile:
    """The kernels that ran, in `steps`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def table(self, limit: int | None = None) -> str:
        """A line for each kernel and shape, the most costly first; at most `limit` of them."""
        alike: dict[object, list[Step]] = defaultdict(list)
        for step in self.steps:
            alike[step[:4]].append(step)
        total = math.fsum(step.seconds for step in self.steps)
        rows = [(math.fsum(step.seconds for step in runs), runs) for runs in alike.values()]
        lines = [f"{'ms':>9} {'%':>5} {'runs':>5} {'GFLOP/s':>8} {'GB/s':>6}  kernel"]
        for seconds, runs in sorted(rows, key=lambda row: -row[0])[:limit]:
            step, rate = runs[0], len(runs) / max(seconds, 1e-9) / 1e9
            shapes = " ".join("x".join(map(str, shape)) or "()" for shape in step.shapes[:2])
            lines.append(
                f"{seconds * 1e3:9.3f} {100 * seconds / (total or 1):5.1f} {len(runs):5} "
                f"{f'{step.flops * rate:.0f}' if step.flops else '':>8} {step.bytes * rate:6.1f}  "
                f"{step.kernel} {shapes} {step.implementation}"
                + (f" [{step.remark}]" if step.remark else "")
            )
        return "\n".join([*lines, f"{total * 1e3:9.3f} ms in {len(self.steps)} kernel runs"])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto and chrome://tracing open."""
        events = [
            {
                "name": step.kernel,
                "cat": step.remark or "compute",
                "ph": "X",
                "ts": step.start * 1e6,
                "dur": step.seconds * 1e6,
                "pid": os.getpid(),
                "tid": step.thread,
                "args": {key: getattr(step, key) for key in Step._fields[1:6]},
            }
            for step in self.steps
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def _add(self, name: str, kernel: _core.Kernel, start: float, end: float) -> None:
        if kernel.is_view:
            return
        if len(self.steps) >= _MOST_STEPS:
            del self.steps[: _MOST_STEPS // 2]
        self.steps.append(
            Step(
                name,
                kernel.implementation,
                tuple(layout.shape for layout in kernel.inputs),
                tuple(layout.name for layout in kernel.inputs),
                kernel.flops,
                sum(layout.bytes for layout in kernel.inputs + kernel.outputs),
                start,
                end - start,
                threading.get_native_id(),
            )
        )


def profile() -> AbstractContextManager[Profile]:
    """Collects the kernels that this thread runs inside the `with` block."""
    result = Profile()
    return setting("profiles", (*current.profiles, result), result)
