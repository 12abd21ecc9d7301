"""The results of a run's finished epochs. They are kept in its last checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil import tensor
from kancil._cli.loop import Score

COLUMNS = ("loss", "accuracy", "held_out_loss", "held_out_accuracy")


@dataclass
class History:
    """A row of `COLUMNS` for each epoch, and the best one's class for each held-out image."""

    metrics: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    guesses: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self.metrics)

    @property
    def best(self) -> int:
        """The epoch, from 1, with the highest held-out accuracy, and then the lowest loss."""
        return int(np.lexsort((self.metrics[:, 2], -self.metrics[:, 3]))[0]) + 1

    def add(self, training: Score, held_out: Score, guesses: NDArray[np.int32]) -> None:
        self.metrics = np.vstack([self.metrics, np.array([*training, *held_out], np.float32)])
        if self.best == len(self):
            self.guesses = guesses

    def as_aux(self) -> dict[str, Any]:
        return {"epoch": len(self), "metrics": self.metrics, "guesses": self.guesses}

    @classmethod
    def from_aux(cls, aux: Mapping[str, tensor.Tensor]) -> "History":
        if missing := {"metrics", "guesses"} - aux.keys():
            raise ValueError(f"was not written by kancil train: it has no {min(missing)}")
        return cls(tensor.to_numpy(aux["metrics"]), tensor.to_numpy(aux["guesses"]))
