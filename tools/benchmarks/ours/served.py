"""An ONNX file in `inference.load`, as `peers.runtimes` has it in the peers."""

from pathlib import Path

import numpy as np

from benchmarks import exported
from benchmarks.worker import Step
from kancil.inference import load


def served(folder: str, precision: str, threads: int) -> Step:
    net = load(Path(folder, exported.MODEL), threads=threads)
    x = np.load(Path(folder, exported.INPUT))
    exported.check(net(x), folder, precision)
    return lambda: net(x)
