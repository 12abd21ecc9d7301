"""Labelled images, and batches of them as NumPy arrays."""

from kancil._engine import hints as _hints
from kancil.data._batches import Batches
from kancil.data._dataset import ArrayDataset, Dataset
from kancil.data._digits import load_digits
from kancil.data._idx import load_idx, read_idx
from kancil.data._images import ImageDataset, read_image
from kancil.data._load import load

__all__ = [
    "ArrayDataset",
    "Batches",
    "Dataset",
    "ImageDataset",
    "load",
    "load_digits",
    "load_idx",
    "read_idx",
    "read_image",
]

_hints.module_hints(globals())
