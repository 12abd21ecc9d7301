"""The learning curves, and what other pictures need. A picture is a PNG file's bytes."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kancil._cli.history import History
from kancil._cli.text import printable
from kancil._extras import require

_MOST_LETTERS = 28
# matplotlib takes each letter from the first that has it. It brings the first and the last.
_FAMILIES = (
    *("DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC", "Source Han Sans", "NanumGothic"),
    *("WenQuanYi Zen Hei", "WenQuanYi Micro Hei", "Droid Sans Fallback", "IPAGothic"),
    *(f"Noto Sans {x}" for x in ("Arabic", "Bengali", "Devanagari", "Tamil", "Telugu", "Thai")),
    *("Arial Unicode MS", "FreeSerif", "Unifont", "STIXGeneral"),
)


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
    style, fonts = (require(f"matplotlib.{x}", "plot") for x in ("style", "font_manager"))
    installed = fonts.get_font_names()
    families = [x for x in _FAMILIES if x in installed]
    with style.context(["default", {"text.parse_math": False, "font.family": families}]):
        yield require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")


def png(figure: Any) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format="png", dpi=110, bbox_inches="tight")
    return out.getvalue()


def legible(names: Sequence[str]) -> list[str]:
    """Shortened, with escapes for the letters that would be boxes. Call it within `new_figure`."""
    names, half = [printable(name) for name in names], _MOST_LETTERS // 2
    escapes = {ord(c): ascii(c)[1:-1] for c in set("".join(names)) if _is_missing(c)}
    spelled = (name.translate(escapes) for name in names)
    return [n if len(n) <= _MOST_LETTERS else f"{n[:half]}…{n[-half:]}" for n in spelled]


def _is_missing(letter: str) -> bool:
    if letter.isascii():
        return False
    layout = require("matplotlib.textpath", "plot").text_to_path
    font = require("matplotlib.font_manager", "plot").FontProperties()
    with warnings.catch_warnings(record=True, action="always") as remarks:
        layout.get_text_width_height_descent(letter, font, ismath=False)
    return any("Glyph" in str(remark.message) for remark in remarks)
