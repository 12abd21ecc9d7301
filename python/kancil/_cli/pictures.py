"""The learning curves and the confusion matrix, as PNG files' bytes."""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kancil._cli.history import History
from kancil._cli.text import printable
from kancil._extras import require

_MOST_CLASSES, _MOST_LETTERS = 30, 28


def curves(history: History) -> bytes:
    with _figure(9, 3.6) as figure:
        ticker, epochs = require("matplotlib.ticker", "plot"), np.arange(len(history)) + 1
        marker = "o" if len(history) <= 30 else None
        for column, (axes, title) in enumerate(
            zip(figure.subplots(1, 2), ("Loss", "Accuracy"), strict=True)
        ):
            for offset, label in ((0, "training"), (2, "held out")):
                values = history.metrics[:, column + offset]
                axes.plot(epochs, values, marker=marker, markersize=4, label=label)
            axes.axvline(history.best, color="grey", linestyle=":", label="best epoch")
            axes.set(title=title, xlabel="Epoch", xlim=(0.5, len(history) + 0.5))
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        axes.legend()
        return _png(figure)


def confusion(rows: Sequence[dict[str, Any]], epoch: int) -> bytes:
    """`rows` are those of `per_class`. Of many classes, it shows those with the most mistakes."""
    worst = sorted(range(len(rows)), key=lambda i: rows[i]["correct"] - rows[i]["images"])
    shown = [rows[i] for i in sorted(worst[:_MOST_CLASSES])]
    names = [row["class"] for row in shown]
    counts = np.array([[row["mistaken_for"].get(name, 0) for name in names] for row in shown])
    np.fill_diagonal(counts, [row["correct"] for row in shown])
    shares = counts / np.array([[max(row["images"], 1)] for row in shown])
    title = f"Held-out images, epoch {epoch}"
    if len(shown) < len(rows):
        title += f": the {len(shown)} classes with most mistakes, of {len(rows):,}"
    side = 3.5 + 0.4 * len(shown)
    with _figure(side, side) as figure:
        fonts, labels = _legible(names)
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (y, x), count in np.ndenumerate(counts):
            if count:
                colour = "white" if shares[y, x] > 0.5 else "black"
                axes.text(x, y, count, ha="center", va="center", color=colour, size=9)
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(names)), labels, family=fonts, **slant)
        axes.set_yticks(range(len(names)), labels, family=fonts)
        axes.set(title=title, xlabel="Predicted class", ylabel="True class")
        return _png(figure)


@contextmanager
def _figure(width: float, height: float) -> Iterator[Any]:
    # It logs remarks about fonts and about its cache folder, on which a user need not act.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    with require("matplotlib.style", "plot").context(["default", {"text.parse_math": False}]):
        yield require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def _png(figure: Any) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format="png", dpi=110, bbox_inches="tight")
    return out.getvalue()


def _legible(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Installed fonts that have the names' letters, and the names with escapes for any others."""
    manager, names = require("matplotlib.font_manager", "plot"), [printable(n) for n in names]
    fonts, lacking = [], set("".join(names)) | {"a"}
    installed = {font.name for font in manager.fontManager.ttflist}
    # "Last Resort" has every letter, as a box.
    for family in ["DejaVu Sans", *sorted(n for n in installed if "Last Resort" not in n)]:
        if lacking:
            font = manager.get_font(manager.findfont(manager.FontProperties(family=[family])))
            if found := {letter for letter in lacking if font.get_char_index(ord(letter))}:
                fonts.append(family)
                lacking -= found
    spelled = ["".join(ascii(c)[1:-1] if c in lacking else c for c in name) for name in names]
    half = _MOST_LETTERS // 2
    return fonts, [n if len(n) <= _MOST_LETTERS else f"{n[:half]}…{n[-half:]}" for n in spelled]
