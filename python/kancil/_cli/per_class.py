"""How each class fared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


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
