"""SINGA's `tensor` module: its functions, the habits that are kept, and the faults that are not."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kancil import _debug, autograd, device, tensor
from kancil.tensor import Tensor, from_numpy, to_numpy

M = np.array([[1, 2, 3], [4, 6, 8]], np.float32)
ROW, COLUMN = np.array([2, 4, 8], np.float32), np.array([2, 4], np.float32)


def check(t, expected):
    assert t.shape == np.shape(expected)
    assert_allclose(to_numpy(t), expected, 1e-6)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


# Each with its NumPy counterpart.
FUNCTIONS = {
    **{f: (getattr(tensor, f), getattr(np, f)) for f in ["abs", "exp", "log", "sqrt", "square"]},
    "tanh": (tensor.tanh, np.tanh),
    "sigmoid": (tensor.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "softmax": (tensor.softmax, softmax),
    "add": (lambda t: tensor.add(t, t), lambda x: x + x),
    "sub": (lambda t: tensor.sub(t, 2), lambda x: x - 2),
    "eltwise_mult": (lambda t: tensor.eltwise_mult(t, t[0]), lambda x: x * x[0]),
    "div": (lambda t: tensor.div(t, 4), lambda x: x / 4),
    "pow": (lambda t: tensor.pow(t, 3), lambda x: x**3),
    "sum": (tensor.sum, lambda x: x.sum().reshape(1, 1)),
    "sum of an axis": (lambda t: tensor.sum(t, 1), lambda x: x.sum(1)),
    "sum of axes": (lambda t: tensor.sum(t, (0, 1)), lambda x: x.sum().reshape(1, 1)),
    "average": (lambda t: tensor.average(t, 0), lambda x: x.mean(0)),
    "sum_rows": (tensor.sum_rows, lambda x: x.sum(0, keepdims=True)),
    "sum_columns": (tensor.sum_columns, lambda x: x.sum(1, keepdims=True)),
    "mult": (lambda t: tensor.mult(t, t.T()), lambda x: x @ x.T),
    "mult by a vector": (lambda t: tensor.mult(t, t[0].reshape(3)), lambda x: x @ x[0]),
    "repeat": (lambda t: tensor.repeat(t, [2, 0, 1], 1), lambda x: x.repeat([2, 0, 1], 1)),
    "contiguous": (lambda t: tensor.contiguous(t.T()), lambda x: x.T),
    "to_host": (tensor.to_host, lambda x: x),
    "operators and indexing": (
        lambda t: 1 - t[1:, ::2] * t[0, 1],
        lambda x: 1 - x[1:, ::2] * x[0, 1],
    ),
    "ret": (lambda t: tensor.add(t, t * t, tensor.zeros_like(t)), lambda x: x + x * x),
    "axpy": (lambda t: tensor.axpy(2, t * t, t.clone()), lambda x: x + 2 * x * x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_numpy_and_are_differentiated(name, training):
    ours, numpys = FUNCTIONS[name]
    t, x = from_numpy(M), M.astype(np.float64)
    y = ours(t)
    check(y, numpys(x))
    dy = np.arange(1.0, y.size() + 1).reshape(y.shape)
    nudges = 1e-5 * np.eye(M.size).reshape(-1, *M.shape)
    slopes = [(dy * (numpys(x + h) - numpys(x - h))).sum() / 2e-5 for h in nudges]
    assert_allclose(np.ravel(autograd.grad(y, [t], from_numpy(dy))[0]), slopes, 1e-4, 1e-5)


def test_stepwise_functions():
    t = from_numpy([-1.5, 0, 2.25])
    check(tensor.ceil(t), [-1, 0, 3])
    check(tensor.sign(t), [-1, 0, 1])
    for name in ["lt", "le", "gt", "ge", "eq"]:
        for other in (0, tensor.zeros((3,))):
            check(getattr(tensor, name)(t, other), getattr(operator, name)(to_numpy(t), 0))


def test_floor_division_is_numpys():
    a, b = np.array([[7], [-7], [6], [-(2**31)]], np.int32), np.array([2, -2, -1, 5], np.int32)
    with np.errstate(over="ignore"):
        assert_array_equal(to_numpy(from_numpy(a) // from_numpy(b)), a // b, strict=True)
    check(from_numpy([1, -7.5]) // 0.1, np.float32([1, -7.5]) // np.float32(0.1))
    check(7 // from_numpy([2.0, -2.0]), [3, -4])


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_int32_comparisons_are_exact(name):
    compare = getattr(operator, name)
    values = np.array([2**24, 2**24 + 1, 2**31 - 1, 2**31 - 2, -(2**31), 1 - 2**31, 0, -1])
    t, exact = from_numpy(values), values.astype(np.float64)
    check(compare(t, t.reshape(-1, 1)), compare(exact, exact[:, None]))
    rounded = np.broadcast_to(values.astype(np.float32)[:, None], (1, 8, 8, 8))
    floats = _debug.arranged(from_numpy(rounded), "blocked16")
    check(compare(t, floats), compare(exact, rounded))
    check(compare(floats, t), compare(rounded, exact))
    for number in [*values.tolist(), 2**31, -(2**31) - 1, 2**24 + 0.5, -0.5, np.inf, np.nan]:
        check(compare(t, number), compare(exact, number))
        check(compare(number, t), compare(number, exact))


def test_the_average_of_everything_is_a_float():
    assert [tensor.average(from_numpy(x)) for x in (COLUMN, M)] == [3.0, 4.0]


def test_mult_scales_only_with_c():
    a, b, c = from_numpy(M), from_numpy(M.T), tensor.ones((2, 2))
    check(tensor.mult(a, b), M @ M.T)
    assert tensor.mult(a, b, c, 2, 3) is c
    check(c, 2 * M @ M.T + 3)
    check(tensor.mult(a, b, c.set_value(np.nan)), M @ M.T)


def test_rows_and_columns_update_a_matrix_in_place():
    for name, vector, line in [("row", ROW, ROW), ("column", COLUMN, COLUMN[:, None])]:
        t = from_numpy(M)
        assert getattr(tensor, f"add_{name}")(2, from_numpy(vector), 3, t) is t
        check(t, 2 * line + 3 * M)
        for verb, function in [("add", np.add), ("mult", np.multiply), ("div", np.divide)]:
            t = from_numpy(M)
            assert getattr(t, f"{verb}_{name}")(from_numpy(vector)) is None
            check(t, function(M, line))


def test_raw_tensors_are_tensors_on_the_same_storage():
    t = Tensor((2, 3))
    (raw,) = tensor.from_raw_tensors([t.data])
    tensor.copy_from_numpy(raw, M)
    check(t, M)
    assert isinstance(raw, tensor.CTensor)
    assert [tensor.sizeof(d) for d in (tensor.float32, tensor.float16, tensor.int32)] == [4, 2, 4]


def test_to_host_leaves_its_argument_where_it_is():
    t = Tensor((2,), dev := device.create_cpu_device(threads=1))
    assert (tensor.to_host(t).device, t.device) == (device.get_default_device(), dev)


def test_copy_aliases_an_int_keeps_its_axis_and_norms_are_divided_by_the_size():
    t = from_numpy(M)
    assert (t[1].shape, t.l1(), t.l2()) == ((1, 3), 4, pytest.approx(130**0.5 / 6))
    t.copy().set_value(7)
    check(t, np.full((2, 3), 7))


def test_copies_convert_by_value():
    labels = Tensor((2, 3), dtype=tensor.int32)
    labels.copy_from_numpy(np.eye(3)[:2])
    tensor.copy_data_to_from(labels, from_numpy(M), 2, dst_offset=2, src_offset=3)
    assert_array_equal(to_numpy(labels), np.array([[1, 0, 4], [6, 1, 0]], np.int32), strict=True)
    assert Tensor(data=np.array([1, 2])).dtype == tensor.int32
    assert_array_equal(to_numpy(Tensor(data=M.astype(np.float64))), M, strict=True)


def test_the_shape_follows_indexing_and_transposing():
    t = from_numpy(M)
    check(t[:, 1:], M[:, 1:])
    check(t.transpose(), M.T)
    check(t.transpose().contiguous().reshape((6,)), M.T.ravel())


def test_sum_and_a_scalar_power_take_out():
    t, total, squares = from_numpy(M), Tensor((1,)), Tensor((2, 3))
    assert tensor.sum(t, out=total) is total
    assert tensor.pow(t, 2.0, out=squares) is squares
    check(total, [24])
    check(squares, M**2)
    check(tensor.softmax(t, out=t), softmax(M))


def test_results_outside_a_domain_are_ieees_and_unwritten_tensors_are_zeros():
    t = from_numpy([0.0, -1.0])
    check(tensor.log(t), [-np.inf, np.nan])
    check(tensor.sqrt(t), [0, np.nan])
    check(t / Tensor((2,)), [np.nan, -np.inf])


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda t: tensor.add(t, t.T(), t), ValueError, r"add.*\(2, 3\).*\(3, 2\)"),
        (lambda t: tensor.sum(t, 0, out=t), ValueError, r"sum.*\(2, 3\).*\(3,\)"),
        (lambda t: tensor.mult(t, t), ValueError, "inner sizes"),
        (lambda t: tensor.mult(t, t.T(), t), ValueError, r"mult.*\(2, 2\).*\(2, 3\)"),
        (lambda t: tensor.add_row(1, from_numpy(COLUMN), 1, t), ValueError, r"add_row.*\(2,\)"),
        (lambda t: t.div_column(from_numpy(ROW)), ValueError, r"div_column.*\(3,\)"),
        (lambda t: tensor.sum_rows(t.reshape(-1)), ValueError, "sum_rows.*matrix"),
        (lambda t: tensor.copy_data_to_from(t, t, 4, 3), ValueError, "dst_offset.*2.*3"),
        (lambda t: tensor.lt(t, "a"), TypeError, "lt.*str"),
        (lambda t: t.as_type(tensor.float16), TypeError, "float32 or tensor.int32"),
    ],
)
def test_mismatches_raise_and_change_nothing(action, error, message):
    t = from_numpy(M)
    with pytest.raises(error, match=message):
        action(t)
    check(t, M)
