"""One OpenMP runtime for the whole process, so that two teams do not fight for the cores.

PyTorch's has the name of ours, so the loader takes only one. scikit-learn's has a name of its own,
but gives way to one in the global scope. Importing this module puts one there: that which is
already loaded, or else that which `_core` loads.
"""

import ctypes
import importlib.machinery
import os
from pathlib import Path

import numpy  # noqa: F401 - its BLAS must count the cores before OpenMP binds this thread


def _share() -> None:
    if hasattr(ctypes.CDLL(None), "GOMP_parallel") or not importlib.machinery.PathFinder.find_spec(
        "sklearn"
    ):
        return
    # MKL on Intel's runtime would take its threads' numbers from a global GNU one, and miscompute.
    if os.environ.setdefault("MKL_THREADING_LAYER", "GNU").upper() == "INTEL":
        return
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        path = os.fsdecode(line.split(maxsplit=5)[-1])
        is_gnu = os.path.basename(path).startswith("libgomp") and os.path.exists(path)
        # Forks are safe only with this function, which old ones lack.
        if is_gnu and hasattr(ctypes.CDLL(path), "omp_pause_resource_all"):
            ctypes.CDLL(path, os.RTLD_GLOBAL)
            return
    importlib.import_module("kancil._core")
    ctypes.CDLL("libgomp.so.1", os.RTLD_GLOBAL)


_share()
