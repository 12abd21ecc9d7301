"""Running a trained network. `quantize` and ONNX files need the `onnx` extra."""

import importlib as _importlib
import typing as _typing

from kancil._engine import hints as _hints
from kancil._extras import require as _require
from kancil.inference._load import Loaded, load
from kancil.inference._windows import sliding_window

if _typing.TYPE_CHECKING:
    from kancil.inference._detect import Detections, detect
    from kancil.inference._quantized import Quantized, quantize

__all__ = ["Detections", "Loaded", "Quantized", "detect", "load", "quantize", "sliding_window"]


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise _hints.no_attribute(f"module {__name__!r}", __name__, name, __all__)
    detects = name in ("Detections", "detect")
    if not detects:
        _require("onnx", "onnx")
    return getattr(
        _importlib.import_module(f"{__name__}._{'detect' if detects else 'quantized'}"), name
    )


def __dir__() -> list[str]:
    return [*globals(), *__all__]
