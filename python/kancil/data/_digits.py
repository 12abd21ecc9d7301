"""The handwritten digits shipped in the package."""

from pathlib import Path

import numpy as np

from kancil.data._dataset import ArrayDataset
from kancil.data._idx import read_pair

_FOLDER = Path(__file__).with_name("digits")


def load_digits() -> tuple[ArrayDataset, ArrayDataset]:
    """The training and held-out parts of 1,797 handwritten digits: 1x8x8, pixels from 0 to 16.

    Every fifth image of each class is held out. The data is from E. Alpaydin and C. Kaynak,
    "Optical Recognition of Handwritten Digits", UCI Machine Learning Repository, under CC BY 4.0.
    """
    digits = read_pair(_FOLDER / "images-idx3-ubyte.gz", _FOLDER / "labels-idx1-ubyte.gz")
    held = np.zeros(len(digits), dtype=bool)
    for label in range(digits.num_classes):
        held[np.flatnonzero(digits.labels == label)[4::5]] = True
    return (
        ArrayDataset(digits.images[~held], digits.labels[~held]),
        ArrayDataset(digits.images[held], digits.labels[held]),
    )
