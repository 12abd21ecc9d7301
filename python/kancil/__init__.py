"""Kancil: a small, fast CPU runtime for training convolutional networks, built on oneDNN."""

from kancil import (
    autograd,
    device,
    handles,
    initializer,
    layer,
    model,
    models,
    opt,
    profiler,
    tensor,
)

__version__ = "0.1.0"

__all__ = [
    "autograd",
    "device",
    "handles",
    "initializer",
    "layer",
    "model",
    "models",
    "opt",
    "profiler",
    "tensor",
]
