"""The Model class: a layer with a mode, an optimizer and a training step."""

from kancil._engine import hints as _hints
from kancil.model._model import Model

__all__ = ["Model"]

_hints.module_hints(globals())
