"""One OpenMP runtime for the whole process, so that two sets of threads do not fight for the cores.

Wheels such as scikit-learn's bring GNU's under a name of their own, but the loader gives them the
one in the global scope, if there is one. PyTorch puts its own there. Importing this module does the
same with a runtime that is already loaded, or else with the one that `_core` loads.
"""

import ctypes
import importlib
import os
from pathlib import Path


def _share() -> None:
    if hasattr(ctypes.CDLL(None), "GOMP_parallel"):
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
