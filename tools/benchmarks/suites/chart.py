"""`tools/bench chart`."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

_BAND = 0.8  # The share of a network's slot that its bars fill.


def run(options: Namespace) -> None:
    """Draw the speed-ups saved by `models --json` as a bar chart."""
    from matplotlib.figure import Figure  # Only this subcommand needs matplotlib.

    results = [_read(path) for path in options.results]
    names = list(dict.fromkeys(row["name"] for result in results for row in result["rows"]))
    bars = [(result, row) for result in results for row in result["rows"]]
    figure = Figure(figsize=(max(7, 0.8 * len(names) + 0.3 * len(bars)), 4), layout="constrained")
    axes = figure.subplots()
    series = list(dict.fromkeys(_label(result) for result in results))
    width = _BAND / len(series)
    legend = {}
    for result, row in bars:
        label, ratio = _label(result), row["ratio"]
        beside = [_label(other) for other, its in bars if its["name"] == row["name"]]
        legend[label] = axes.bar(
            names.index(row["name"]) + (beside.index(label) - (len(beside) - 1) / 2) * width,
            ratio,
            0.92 * width,
            yerr=[[ratio - min(row["ratios"])], [max(row["ratios"]) - ratio]],
            color=f"C{series.index(label)}",
            error_kw={"elinewidth": 0.8},
        )
        axes.bar_label(legend[label], fmt="%.2f", padding=2, fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(names)), names)
    axes.set_ylabel("speed-up over tuned PyTorch")
    machines = dict.fromkeys(f"{result['cpu']}, {result['threads']} threads" for result in results)
    axes.set_title(f"A training step on {'; '.join(machines)}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(options.output, dpi=150)


def _label(result: dict[str, Any]) -> str:
    isa = "" if result["isa"] == "native" else f", {result['isa'].upper()}"
    return f"{result['mode']}, {result['precision']}{isa}"


def _read(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"bench: cannot read {path}: {error}") from None
    if not isinstance(result, dict) or result.get("suite") != "models":
        raise SystemExit(f"bench: {path} was not saved by `tools/bench models --json`")
    if result.get("against"):
        raise SystemExit(f"bench: {path} is a race against another commit, not against PyTorch")
    return result
