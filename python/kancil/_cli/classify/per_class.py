"""How each class fared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._cli.pictures import legible, new_figure, png

_MOST_CLASSES = 30


def per_class(
    classes: Sequence[str], labels: NDArray[np.int32], guesses: NDArray[np.int32]
) -> list[dict[str, Any]]:
    """`mistaken_for` counts the wrong answers by class, the commonest first."""
    rows: list[dict[str, Any]] = [
        {"class": name, "images": 0, "correct": 0, "mistaken_for": {}} for name in classes
    ]
    pairs, counts = np.unique(np.stack([labels, guesses], axis=1), axis=0, return_counts=True)
    for i in np.argsort(-counts, kind="stable"):
        (label, guess), count = pairs[i], int(counts[i])
        rows[label]["images"] += count
        if label == guess:
            rows[label]["correct"] = count
        else:
            rows[label]["mistaken_for"][classes[guess]] = count
    return rows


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
    with new_figure(side, side) as figure:
        axes, labels = figure.subplots(), legible(names)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (y, x), count in np.ndenumerate(counts):
            if count:
                colour = "white" if shares[y, x] > 0.5 else "black"
                axes.text(x, y, count, ha="center", va="center", color=colour, size=9)
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(names)), labels, **slant)
        axes.set_yticks(range(len(names)), labels)
        axes.set(title=title, xlabel="Predicted class", ylabel="True class")
        return png(figure)
