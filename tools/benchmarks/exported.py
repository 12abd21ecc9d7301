"""The files through which every runtime gets the same network, input and expected output."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL, STATES, INPUT, OUTPUT = "model.onnx", "states.npz", "input.npy", "output.npy"

_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1, "int8": 0.1}


def check(output: NDArray[Any], folder: str, precision: str) -> None:
    """Refuse to time a runtime that does not compute what the exporter did."""
    expected = np.load(Path(folder, OUTPUT))
    error = np.linalg.norm(output - expected) / np.linalg.norm(expected)
    if not error <= _TOLERANCE[precision]:
        raise RuntimeError(
            f"the {precision} output is off the exporter's by {error:.2g} in relative L2"
        )
