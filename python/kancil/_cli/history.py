"""The results of a run's finished epochs. They are kept in its last checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil import tensor


class Score(NamedTuple):
    loss: float
    metric: float


@dataclass
class History:
    """Each epoch's training and held-out Score, and the task's record of the best one's answers."""

    metrics: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    guesses: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self.metrics)

    @property
    def best(self) -> int:
        """The epoch, from 1, with the highest held-out metric, and then the lowest loss."""
        return int(np.lexsort((self.metrics[:, 2], -self.metrics[:, 3]))[0]) + 1

    def add(self, training: Score, held_out: Score, guesses: NDArray[Any]) -> None:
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
