"""The fast formulas, element by element over their whole range, against float64."""

import numpy as np
import pytest

from kancil import autograd, tensor
from oracle import elementwise, terms

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("training")]

SIZES = np.concatenate([np.geomspace(1e-30, 1, 500), np.linspace(0, 87, 20_000)])
X = np.float32([*-SIZES, *SIZES])


def both(name, values):
    x = tensor.from_numpy(np.float32(values))
    y = getattr(autograd, name)(x)
    return np.float64(y), np.float64(*autograd.grad(y, [x]))


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("exp", np.exp),
        ("tanh", np.tanh),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("swish", lambda x: x / (1 + np.exp(-x))),
        ("softplus", lambda x: np.logaddexp(0, x)),
        ("mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
    ],
)
def test_values_are_right_to_a_few_units_in_the_last_place(name, exact):
    np.testing.assert_allclose(both(name, X)[0], exact(np.float64(X)), 6e-7, 3e-38)


@pytest.mark.parametrize(
    "name", ["gelu", "erf", "swish", "mish", "sigmoid", "tanh", "elu", "softplus"]
)
def test_values_and_slopes_beside_one(name):
    exact = getattr(elementwise, name)(np.float64(X))
    y, slope = both(name, X)
    np.testing.assert_allclose(y, exact.output.value, 3e-7, 3e-7)
    np.testing.assert_allclose(slope, exact.pullback(terms(np.ones(len(X))))[0].value, 0, 2e-6)


def test_exp_overflows_and_underflows_where_float32_does():
    x = np.float32([-1e30, -88, -87.34, -87.33, 88.3, 88.5, 88.72, 88.73, 89.5, 1e30])
    expected = [0, 0, 0, *np.exp(np.float64(x[3:7])), np.inf, np.inf, np.inf]
    np.testing.assert_allclose(both("exp", x)[0], expected, 6e-7)


def test_powers_with_small_whole_and_half_exponents():
    sizes = [0, 1, np.inf, np.nan, *np.geomspace(1e-37, 1e38, 301)]
    bases = np.float32([*sizes, *np.negative(sizes)])[:, None]
    exponents = np.float32([*np.arange(-5, 5.5, 0.5), 0.25, 1e-9, 1e9, np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = np.float32(np.float64(bases) ** np.float64(exponents))
    actual = np.array(tensor.from_numpy(bases) ** tensor.from_numpy(exponents))
    np.testing.assert_allclose(actual, expected, 4e-7, 1.2e-38)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


_WIDE = np.float32(
    [0, 1, np.inf, np.nan, *np.geomspace(1e-37, 3e38, 4001), *np.linspace(0, 9, 9001)]
)


@pytest.mark.parametrize("name", [x for x in elementwise.PLAIN if x != "softsign"])
def test_plain_functions_over_all_of_float32(name):
    x = np.concatenate([_WIDE, -_WIDE, np.float32(np.arange(1, 3000) * np.pi / 2)])
    with np.errstate(all="ignore"):
        expected = np.float32(elementwise.PLAIN[name][0](np.float64(x)))
    actual = np.array(getattr(autograd, name)(tensor.from_numpy(x)))
    np.testing.assert_allclose(actual, expected, 6e-7, 1.2e-38)


def test_the_remainder_is_exact():
    a = np.concatenate([_WIDE[::20], -_WIDE[::20]])[:, None]
    b = np.float32([1, -1, 0.3, -7e-5, 1e30, np.pi, np.inf, 0])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(tensor.from_numpy(a) % tensor.from_numpy(b), a % b)
