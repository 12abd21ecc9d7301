"""Kancil: a small, fast runtime for training and serving neural networks on CPUs."""

import importlib as _importlib
import sys as _sys
import types as _types
import typing as _typing

from kancil import (
    _openmp,  # noqa: F401 - it must come before anything that imports _core
    autograd,
    device,
    handles,
    initializer,
    layer,
    model,
    models,
    opt,
    profiler,
    pytorch,
    tensor,
)
from kancil._engine import hints as _hints
from kancil._singa import absent as _absent

if _typing.TYPE_CHECKING:
    from kancil import caffe, darknet, data, inference, sonnx

_sys.meta_path.append(_absent.Absent)

__version__ = "0.2.0.dev0"

__all__ = [
    "autograd",
    "caffe",
    "darknet",
    "data",
    "device",
    "handles",
    "inference",
    "initializer",
    "layer",
    "model",
    "models",
    "opt",
    "profiler",
    "pytorch",
    "sonnx",
    "tensor",
]


def __getattr__(name: str) -> _types.ModuleType:
    """The modules that read files load when first used, which keeps `import kancil` quick."""
    if name in ("caffe", "darknet", "data", "inference", "sonnx"):
        return _importlib.import_module(f"kancil.{name}")
    raise _hints.no_attribute("module 'kancil'", "kancil", name, __all__)
