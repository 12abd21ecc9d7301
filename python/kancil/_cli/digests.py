"""Images' 64-bit digests in a checkpoint, whose integers have 32 bits."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil.tensor import Tensor


def as_halves(digests: ArrayLike) -> NDArray[Any]:
    return np.array(digests, "<i8").view("<i4").reshape(-1, 2)


def from_halves(halves: Tensor) -> NDArray[Any]:
    return halves.numpy().ravel().view("<i8")
