"""Running a trained network."""

from kancil._engine import hints as _hints
from kancil.inference._windows import sliding_window

__all__ = ["sliding_window"]

_hints.module_hints(globals())
