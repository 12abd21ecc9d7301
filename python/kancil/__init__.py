"""Kancil: a small, fast CPU runtime for training convolutional networks, built on oneDNN."""

from kancil import (
    autograd,
    data,
    device,
    handles,
    initializer,
    layer,
    model,
    models,
    opt,
    profiler,
    sonnx,
    tensor,
)

__version__ = "0.1.0"

__all__ = [
    "autograd",
    "data",
    "device",
    "handles",
    "initializer",
    "layer",
    "model",
    "models",
    "opt",
    "profiler",
    "sonnx",
    "tensor",
]
