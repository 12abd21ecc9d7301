"""How close a result must be to float64.

A sum whose terms cancel is small while its rounding error is not. So the bound is

    |error| <= tolerance * max(|reference|, |root of the same sum over squared terms|)

in the L2 norm, and the oracle computes with `Terms`, which carry both sums along.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

TOLERANCE = {"float32": 1e-4, "bfloat16": 1e-2}
WINOGRAD_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Terms:
    """Sums of products, and beside each the same sum with every term squared."""

    value: np.ndarray
    squares: np.ndarray

    __array_ufunc__ = None  # Makes `array * terms` use the reflected operators below.

    def __add__(self, other):
        return linear(np.add, self, other)

    def __mul__(self, other):
        return linear(np.multiply, self, other)

    def __matmul__(self, other):
        return linear(np.matmul, self, other)

    def __neg__(self):
        return Terms(-self.value, self.squares)

    def __sub__(self, other):
        return self + -terms(other)

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, divisor):
        return self * (1 / divisor)

    __radd__ = __add__
    __rmul__ = __mul__

    def reshape(self, shape):
        return linear(lambda a: np.reshape(a, shape), self)

    def swapaxes(self, first, second):
        return linear(lambda a: a.swapaxes(first, second), self)

    def sum(self, axes=None):
        """Sums over `axes` and keeps them, with length 1."""
        return linear(lambda a: np.sum(a, axes, keepdims=True), self)

    def mean(self, axes=None):
        total = self.sum(axes)
        return total * (total.value.size / self.value.size)

    def sum_to(self, shape):
        """Undoes broadcasting from `shape`."""
        padded = (1,) * (self.value.ndim - len(shape)) + tuple(shape)
        return self.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def terms(x):
    """Takes each element of an array as a sum of one term."""
    if isinstance(x, Terms):
        return x
    x = np.asarray(x, np.float64)
    return Terms(x, x * x)


def linear(function, *operands):
    """Applies a function that only moves, adds and multiplies its operands' elements."""
    operands = [terms(x) for x in operands]
    return Terms(
        np.asarray(function(*(x.value for x in operands))),
        np.asarray(function(*(x.squares for x in operands))),
    )


@dataclass(frozen=True)
class Result:
    output: Terms
    #: From dy, as Terms, to the gradients of the leading inputs; None for an absent input.
    pullback: Callable
    #: The new values of inputs that the op writes to, by position.
    updates: dict = field(default_factory=dict)
    #: For each output, the relative error that would carry it across a jump in the derivative.
    clearance: np.ndarray | float = np.inf


def round_to(precision, x):
    """The float32 array of the values nearest to `x` that `precision` can hold."""
    x = np.array(x, np.float32)
    if precision == "float32":
        return x
    bits = x.reshape(-1).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return nearest_even.view(np.float32).reshape(x.shape)


def assert_close(actual, expected, tolerance=TOLERANCE["float32"], what="result"):
    actual, expected = np.asarray(actual, np.float64), terms(expected)
    reference = expected.value
    assert actual.shape == reference.shape, f"{what}: shape {actual.shape}, not {reference.shape}"
    difference = np.abs(actual - reference)
    error = np.sqrt(np.sum(difference**2))
    allowed = tolerance * np.sqrt(max(np.sum(reference**2), np.sum(expected.squares)))
    if not error <= allowed < np.inf:
        worst = tuple(map(int, np.unravel_index(np.argmax(difference), actual.shape)))
        raise AssertionError(
            f"{what}: error {error:.3g} exceeds {allowed:.3g}; "
            f"element {worst} of {actual.shape} is {actual[worst]:.8g}, not {reference[worst]:.8g}"
        )
