"""Which images a run trained on, and which it held out. Both checkpoints keep this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kancil import tensor
from kancil.data._source import Digests, Part


class Seen(NamedTuple):
    trained_on: Digests
    held_out: Digests

    def as_aux(self) -> dict[str, Any]:
        return {k: v.astype("<i8").view("<i4").reshape(-1, 2) for k, v in self._asdict().items()}

    @classmethod
    def from_aux(cls, aux: Mapping[str, tensor.Tensor]) -> "Seen | None":
        """Format version 1 has none."""
        if not aux.keys() >= set(cls._fields):
            return None
        return cls(*(tensor.to_numpy(aux[name]).ravel().view("<i8") for name in cls._fields))

    def fills(self, part: Part) -> bool:
        """Whether these are the run's data but for some changes: most of the fewer are in both."""
        known = np.isin(part.digests, self.trained_on).sum()
        return bool(2 * known > min(len(part.digests), len(self.trained_on)))
