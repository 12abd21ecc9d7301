"""Calling a network that may be in the middle of its training."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kancil._engine.mode import Mode, setting
from kancil.layer import Layer

_SWITCHING = threading.RLock()


@contextmanager
def evaluating(net: object) -> Iterator[None]:
    """Afterwards each of its layers has the mode that it had."""
    layers: list[Any] = list(net._descendants()) if isinstance(net, Layer) else []
    with _SWITCHING:  # held on, so that no thread trusts a mode that another will put back
        if any(x.training for x in layers):
            _SWITCHING.acquire()
        else:
            layers = []
    modes = [(x, x._own_mode, x._is_model and (x._training, x._switched)) for x in layers]
    default = Mode.default_training
    try:
        if layers:
            layers[0].eval()
        with setting("gradients", False):
            yield
    finally:
        for x, own, as_model in modes:
            x._take_mode(own)
            if as_model:
                x._training, x._switched = as_model
        if layers:
            Mode.default_training = default
            _SWITCHING.release()
