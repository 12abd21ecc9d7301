"""Arithmetic on int32 is exact up to the ends of its range, against Python's integers."""

import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kancil import autograd, model, tensor
from kancil._ops.integers import IntegerSum
from kancil.tensor import from_numpy
from kancil.tensor._base import call
from kancil.tensor._combine import exactly

LOW, HIGH = -(2**31), 2**31 - 1
ENDS = [LOW, LOW + 1, -(2**24) - 1, -7, -2, -1, 0, 1, 2, 3, 31, 2**24 + 1, HIGH - 1, HIGH]


def toward_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def power(a, b):
    b = min(b, 40 + b % 2) if b > 0 else max(b, -40 - b % 2)
    return a**b if b >= 0 else toward_zero(1, a**-b)


FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "pow": power,
    "floor_div": operator.floordiv,
    "trunc_div": toward_zero,
    "mod": operator.mod,
    "fmod": lambda a, b: a - b * toward_zero(a, b),
}


def same(t, expected):
    assert_array_equal(np.array(t), np.array(expected, np.int32), strict=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_exact_arithmetic_gives_the_result_or_raises(name):
    for a, b in itertools.product(ENDS, ENDS):
        try:
            expected = np.int32(FUNCTIONS[name](a, b))
        except (ZeroDivisionError, OverflowError) as error:
            cause = "by zero" if isinstance(error, ZeroDivisionError) else "does not fit"
            with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
                exactly(name, from_numpy([a]), from_numpy([b]))
        else:
            same(exactly(name, from_numpy([a]), from_numpy([b])), [expected])


def test_floor_division_by_a_python_integer_is_exact():
    for b in (3, -2, 1, HIGH, LOW, np.int64(7)):
        same(from_numpy(ENDS) // b, [a // int(b) for a in ENDS])
    same(HIGH // from_numpy([2, -3]), [HIGH // 2, HIGH // -3])


@pytest.mark.parametrize("size", [1, 100_000])
def test_dividing_an_integer_by_zero_raises(size):
    ones, last_zero = np.ones(size, int), np.arange(size)[::-1]
    for a, b in [(ones, last_zero), (ones, 0), (1, last_zero)]:
        with pytest.raises(ValueError, match="division by zero"):
            operator.floordiv(*(from_numpy(v) if np.ndim(v) else v for v in (a, b)))


@pytest.mark.parametrize("used", [True, False])
def test_a_replay_raises_on_a_zero_divisor_but_a_placeholder_does_not(used):
    class Quotient(model.Model):
        def forward(self, a, b):
            quotient = a // b
            return quotient if used else a + b

    net = Quotient()
    net.compile([tensor.Tensor((2,), dtype=tensor.int32)] * 2, is_train=False, use_graph=True)
    for _ in range(2):
        same(net(from_numpy([7, 9]), from_numpy([2, 3])), [3, 3] if used else [9, 12])
    with pytest.raises(ValueError, match="division by zero"):
        net(from_numpy([7, 9]), from_numpy([2, 0]))


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 6, 1), (2, 0, 3), (2, 3, 9000)])
def test_sums_are_exact(shape):
    most = HIGH // max(np.prod(shape), 1)
    x = np.random.default_rng(0).integers(-most // 4, most, shape)
    for count in range(4):
        for axes in itertools.combinations(range(3), count):
            same(autograd.reduce_sum(from_numpy(x), axes), x.sum(axes, keepdims=True))


def test_a_mean_across_tensors_does_not_wrap():
    assert autograd.mean(*[from_numpy([HIGH])] * 2).item() == np.float32(HIGH)


def test_only_a_final_total_must_fit():
    same(tensor.sum(from_numpy([HIGH, HIGH, LOW])), [[HIGH - 1]])
    same(call(IntegerSum((0,), 3), from_numpy([LOW, LOW, 0])), [toward_zero(2 * LOW, 3)])
    with pytest.raises(ValueError, match=r"sum: .*does not fit"):
        tensor.sum(from_numpy([HIGH, 1]))
    with pytest.raises(ValueError, match=r"matmul: .*does not fit"):
        from_numpy([[LOW] * 4]) @ from_numpy([[LOW]] * 4)


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 1)), ((1, 1), (2, 1, 3)), ((2, 0), (0, 3))],
)
def test_matrix_products_are_exact(left, right):
    a, b = (np.random.default_rng(0).integers(-20_000, 20_000, shape) for shape in (left, right))
    same(autograd.matmul(from_numpy(a), from_numpy(b)), a @ b)


@pytest.mark.parametrize(
    ("low", "high"), [(LOW + 1, HIGH - 1), (None, 2**24 + 1), (-3, 2**63 - 1), (0.0, None)]
)
def test_clip_is_exact(low, high):
    same(autograd.clip(from_numpy(ENDS), low, high), np.clip(ENDS, low, high))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_number_modulo_a_tensor(dtype):
    divisors = np.array([2, -3, 4], dtype)
    result = np.asarray(7 % tensor.from_numpy(divisors))
    assert (result.tolist(), result.dtype) == ([1, -2, 3], dtype)
