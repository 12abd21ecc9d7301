"""Writes IDX files for the tests of the loaders and the command line."""

import gzip
import struct

import numpy as np

NAMES = [
    f"{split}-{content}-ubyte"
    for split in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]


def encode(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_folder(folder, *, rename=lambda name: name, side=16, classes=3):
    """Writes 129 training and 30 test images of noise, in which a bright band marks the class.

    Returns the arrays, in the order of NAMES.
    """
    rng = np.random.default_rng(0)
    arrays = []
    for count in (129, 30):
        labels = np.arange(count) % classes
        band = np.arange(side) * classes // side == labels[:, None]
        arrays += [rng.integers(0, 128, (count, side, side)) + 127 * band[:, :, None], labels]
    folder.mkdir(exist_ok=True)
    for name, array in zip(map(rename, NAMES), arrays, strict=True):
        pack = gzip.compress if name.lower().endswith(".gz") else bytes
        (folder / name).write_bytes(pack(encode(array)))
    return arrays
