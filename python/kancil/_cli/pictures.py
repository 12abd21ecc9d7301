"""The learning curves, and what other pictures need. A picture is a PNG file's bytes."""

import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kancil._cli.history import History
from kancil._cli.text import printable
from kancil._extras import require

_MOST_LETTERS = 28


def curves(history: History, columns: Sequence[str], metric: str) -> bytes:
    with new_figure(9, 3.6) as figure:
        ticker, epochs = require("matplotlib.ticker", "plot"), np.arange(len(history)) + 1
        marker = "o" if len(history) <= 30 else None
        for column, (axes, title) in enumerate(
            zip(figure.subplots(1, 2), ("Loss", metric[0].upper() + metric[1:]), strict=True)
        ):
            for i in column, column + 2:
                values, label = history.metrics[:, i], columns[i].replace("_", " ")
                axes.plot(epochs, values, marker=marker, markersize=4, label=label)
            axes.axvline(history.best, color="grey", linestyle=":", label="best epoch")
            axes.set(title=title, xlabel="Epoch", xlim=(0.5, len(history) + 0.5))
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            axes.legend()
        return png(figure)


@contextmanager
def new_figure(width: float, height: float) -> Iterator[Any]:
    # It logs remarks about fonts and about its cache folder, on which a user need not act.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    with require("matplotlib.style", "plot").context(["default", {"text.parse_math": False}]):
        yield require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def png(figure: Any) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format="png", dpi=110, bbox_inches="tight")
    return out.getvalue()


def legible(names: Sequence[str]) -> tuple[list[str], list[str]]:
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
