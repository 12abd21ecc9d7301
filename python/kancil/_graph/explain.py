"""A recorded step as text."""

from __future__ import annotations

import itertools

from kancil._graph.passes import steps
from kancil._graph.step import Step


def _row(number: int, step: steps.Step) -> tuple[str, ...]:
    result = next(iter(step.kernel.outputs), None)
    made = f"{result.shape} {result.name}" if result else ""
    ops = " + ".join(step.work or [step.name])
    if step.repeated:
        ops += " (recomputed)"
    if step.views:
        ops += f" (views: {', '.join(dict.fromkeys(step.views))})"
    return str(number), step.kernel.implementation, made, ops


def explain(step: Step) -> str:
    main, early = step.program.main, step.program.early
    rows = [("", "Kernel", "First result", "Ops"), *map(_row, itertools.count(1), main.steps)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", f"Kernels: {len(main.steps)}. Arena: {main.arena:,} bytes."]
    if repeats := sum(each.repeated for each in main.steps):
        lines.append(
            f"Kernels recomputed to fit in memory: {repeats}. "
            f"Without them the arena would take {main.unlimited:,} bytes."
        )
    if early.steps:
        lines.append(f"Kernels that run only when the weights change: {len(early.steps)}.")
    if step.guards is None:
        lines.append("The body is traced at each call.")
    return "\n".join(lines)
