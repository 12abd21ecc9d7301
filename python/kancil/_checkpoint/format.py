"""What both containers hold: a version, and arrays whose names say what they belong to."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from kancil._engine.dispatch import MEMORY

Arrays = dict[str, NDArray[Any]]

VERSION = 1
VERSION_KEY = "kancil_format"

# Any other name is that of a model state.
AUX = "__aux__/"
OPTIMIZER = "__optimizer__/"
RANDOM = "__random__/"
TEXT = "__text__/"  # aux states that are strings, as the bytes of UTF-8
RESERVED = AUX, OPTIMIZER, RANDOM, TEXT

PICKLED = (
    "holds pickled objects, as the files of torch.save do. Kancil never unpickles, since that "
    "can run code: convert the weights to safetensors"
)


def section(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def model_section(arrays: Arrays) -> Arrays:
    return {name: a for name, a in arrays.items() if not name.startswith(RESERVED)}


def check_version(version: str) -> None:
    if not (version.isascii() and version.isdecimal() and int(version) > 0):
        raise ValueError(f"damaged: the format version is {version[:20]!r}")
    if int(version) > VERSION:
        raise ValueError(
            f"has format version {version}, but this Kancil reads up to {VERSION}: upgrade Kancil"
        )


def check_fits_memory(size: int) -> None:
    if size > MEMORY:
        raise ValueError(f"holds {size >> 20:,} MiB, past this machine's {MEMORY >> 20:,} MiB")
