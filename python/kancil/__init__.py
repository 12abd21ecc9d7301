"""Kancil: a small, fast CPU runtime for training convolutional networks, built on oneDNN."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kancil import (
    autograd,
    device,
    handles,
    initializer,
    layer,
    model,
    models,
    opt,
    profiler,
    tensor,
)

if TYPE_CHECKING:
    from kancil import data, sonnx

__version__ = "0.1.0"

__all__ = [
    "autograd",
    "data",
    "device",
    "handles",
    "initializer",
    "layer",
    "model",
    "models",
    "opt",
    "profiler",
    "sonnx",
    "tensor",
]


def __getattr__(name: str) -> ModuleType:
    """The modules that read files load when first used, which keeps `import kancil` quick."""
    if name in ("data", "sonnx"):
        return importlib.import_module(f"kancil.{name}")
    raise AttributeError(f"module 'kancil' has no attribute {name!r}")
