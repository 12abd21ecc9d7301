"""What each op should compute, in float64 NumPy and with no use of Kancil.

A function here has the name and arguments of its `kancil.autograd` counterpart, takes arrays
and returns a `Result`: the output, and a pullback from dy to the gradient of each input.
"""

from . import arithmetic, convolution, elementwise, losses, movement, normalization, pooling
from .bound import TOLERANCE, Result, Terms, assert_close, round_to, terms

__all__ = [
    "TOLERANCE",
    "Result",
    "Terms",
    "arithmetic",
    "assert_close",
    "convolution",
    "elementwise",
    "losses",
    "movement",
    "normalization",
    "pooling",
    "round_to",
    "terms",
]
