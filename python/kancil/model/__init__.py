"""The Model class: a layer with a mode, an optimizer and a training step."""

from kancil.model._model import Model

__all__ = ["Model"]
