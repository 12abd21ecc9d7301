"""Labelled images, and batches of them as NumPy arrays."""

from kancil.data._batches import Batches
from kancil.data._dataset import ArrayDataset
from kancil.data._digits import load_digits
from kancil.data._idx import load_idx, read_idx

__all__ = ["ArrayDataset", "Batches", "load_digits", "load_idx", "read_idx"]
