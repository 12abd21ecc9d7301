"""Functions that fill a weight in place, from its device's random state.

A matrix is (fan_in, fan_out). A convolution's weight is (out, in, kernel...).
"""

from kancil._engine import hints as _hints
from kancil.initializer._fills import (
    eye,
    gaussian,
    glorot,
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    lecun_normal,
    lecun_uniform,
    msra,
    orthogonal,
    xavier,
)

__all__ = [
    "eye",
    "gaussian",
    "glorot",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "lecun_uniform",
    "msra",
    "orthogonal",
    "xavier",
]

_hints.module_hints(globals())
