"""What a Tensor is: its conversions, which results alias, and what in-place operators do."""

import copy
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

from kancil import _debug, autograd, device, initializer, tensor
from kancil.tensor import Tensor, from_numpy, to_numpy

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
LAYOUTS = ["plain", "channels_last", "blocked16"]


def parameter(values):
    return Tensor(data=np.array(values, np.float32), stores_grad=True)


def test_a_new_tensor_is_zeros_with_singas_flags():
    t = Tensor((2, 3))
    assert_array_equal(to_numpy(t), np.zeros((2, 3), np.float32), strict=True)
    assert (t.requires_grad, t.stores_grad, t.is_dummy()) == (True, False, True)
    assert (t.ndim(), t.size(), t.memsize(), len(t), t.is_empty()) == (2, 6, 24, 2, False)
    assert t.device is device.get_default_device()


def test_no_shape_is_empty_and_an_empty_shape_is_a_scalar():
    assert (Tensor().shape, Tensor().is_empty(), bool(Tensor())) == ((0,), True, True)
    assert (Tensor(()).size(), Tensor(()).item(), from_numpy(2.5).shape) == (1, 0, ())


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", ">i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8", ">f8"]
)
def test_from_numpy_converts_by_value_with_any_strides(dtype):
    source = GRID.astype(dtype).transpose(2, 0, 1)[::-2]
    expected = source.astype(np.int32 if source.dtype.kind in "iu" else np.float32)
    assert_array_equal(to_numpy(from_numpy(source)), expected, strict=True)


def test_conversions_copy():
    source = GRID.copy()
    t = from_numpy(source)
    source += 1
    to_numpy(t).fill(7)
    np.asarray(t).fill(7)
    assert_array_equal(t, GRID)


def test_copies_between_dtypes_go_by_value():
    labels, values = Tensor((2, 2), dtype=tensor.int32), Tensor((4,))
    labels.copy_from_numpy(np.array([0.0, 1, -2.9, 3.9]))
    values.copy_data(labels)
    assert_array_equal(values, [0, 1, -2, 3])
    assert values.to_type("int") is values and values.dtype == tensor.int32


def test_large_integers_survive_rearranging():
    source = (2**31 - 1 - np.arange(6, dtype=np.int32)).reshape(2, 3)
    t = from_numpy(source)
    assert_array_equal(tensor.concatenate([t.T()[1:], t.reshape(3, 2)], 0)[:2], source.T[1:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_exports_are_row_major(layout):
    t = _debug.arranged(from_numpy(GRID), layout)
    for exported in (to_numpy(t), np.asarray(t), np.from_dlpack(t)):
        assert exported.flags.c_contiguous
        assert_array_equal(exported, GRID, strict=True)
    assert_array_equal(t.reshape(-1), GRID.ravel())


def test_dlpack_works_with_pytorch_both_ways():
    torch = pytest.importorskip("torch")
    t = tensor.from_dlpack(torch.from_numpy(GRID).permute(2, 1, 0))
    assert_array_equal(torch.from_dlpack(t).numpy(), GRID.T)


WRITES = {
    "fill": lambda t: t.set_value(-1),
    "copy": lambda t: t.copy_from_numpy(np.full(t.shape, -1)),
    "operator": lambda t: operator.isub(t, t + 1),
}
VALUES = {
    "reshape": lambda t: t.reshape(-1),
    "same shape": lambda t: t.reshape(t.shape),
    "transpose": Tensor.T,
    "index": lambda t: t[:],
    "clone": Tensor.clone,
    "deepcopy": copy.deepcopy,
    "as_type": lambda t: t.as_type("float"),
    "dropout in eval mode": autograd.dropout,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("derive", VALUES)
def test_results_are_values(derive, write):
    source = from_numpy(GRID)
    written, kept = VALUES[derive](source), VALUES[derive](source)
    expected = to_numpy(kept)
    WRITES[write](written)
    assert_array_equal(source, GRID)
    WRITES[write](source)
    assert_array_equal(kept, expected)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("alias", [lambda t: t.data, Tensor.copy, lambda t: Tensor(data=t)])
def test_data_and_copy_alias(alias, write):
    for side in (0, 1):
        source = from_numpy(GRID)
        pair = source, alias(source)
        WRITES[write](pair[side])
        assert_array_equal(pair[1 - side], np.full(GRID.shape, -1))


def test_a_deep_copy_keeps_aliases_together_and_names():
    t = Tensor((2,), name="gain")
    first, second = copy.deepcopy([t, t.data])
    first.set_value(1)
    assert (second.l1(), t.l1(), first.name) == (1, 0, "gain")


@given(hnp.basic_indices(GRID.shape))
def test_indexing_is_numpys_except_that_an_int_keeps_its_axis(key):
    with autograd.enable_grad():
        x = from_numpy(GRID)
        y = x[key]
        (dx,) = autograd.grad(y, [x])
    expected = np.zeros_like(GRID)
    expected[key] = 1
    assert y.ndim() == GRID.ndim
    assert_array_equal(np.squeeze(to_numpy(y)), np.squeeze(GRID[key]))
    assert_array_equal(dx, expected)


def test_iteration_gives_rows():
    assert_array_equal([to_numpy(row) for row in from_numpy(GRID)], GRID[:, None])


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "lt", "ge", "eq", "ne"])
@pytest.mark.parametrize("number", [2, 1.5, np.float32(2), np.int64(3)])
def test_operators_take_numbers_on_either_side(name, number):
    function, values = getattr(operator, name), np.array([1, 2, 3], np.float32)
    for result, expected in [
        (function(from_numpy(values), number), function(values, number)),
        (function(number, from_numpy(values)), function(number, values)),
    ]:
        assert isinstance(result, Tensor)
        assert_allclose(to_numpy(result), expected, 1e-6)


def test_only_two_integer_tensors_give_integers():
    n = from_numpy([1, 2])
    assert {t.dtype for t in (n + n, n - n, n * n, -n)} == {tensor.int32}
    assert {t.dtype for t in (n + 1, n / n, n * tensor.ones((2,)), n < n)} == {tensor.float32}
    assert operator.eq(n, None) is False


def test_in_place_operators_keep_the_dtype():
    n = from_numpy([2**24])
    n += 1
    assert_array_equal(to_numpy(n), np.array([2**24 + 1], np.int32), strict=True)
    with pytest.raises(TypeError, match="int32"):
        n *= 0.5
    assert n.item() == 2**24 + 1


@pytest.mark.parametrize(
    ("update", "value", "da", "db"),
    [
        (operator.iadd, 8, 2, 1),
        (operator.isub, 4, 2, -1),
        (operator.imul, 12, 4, 6),
        (operator.itruediv, 3, 1, -1.5),
    ],
)
def test_in_place_operators_are_differentiated(training, update, value, da, db):
    a, b = parameter([3]), parameter([2])
    y = a * 2
    alias = y.copy()
    assert update(y, b) is y
    for result in (y, alias):
        slopes = autograd.grad(result, [a, b], retain=True)
        assert [t.item() for t in (result, *slopes)] == [value, da, db]


def test_an_in_place_sum_after_an_activation_keeps_both_gradients(training):
    w = parameter([0.5])
    y = autograd.tanh(w)
    y += w
    assert autograd.grad(y, [w])[0].item() == pytest.approx(2 - np.tanh(0.5) ** 2)


def test_fills_and_updates_of_a_parameter_are_untracked(training):
    w, v = parameter([3]), parameter([1])
    w -= v * 2
    filled = (v * 2).set_value(4)
    assert [(p is w, g.item()) for p, g in autograd.backward(w * filled)] == [(True, 4)]
    assert w.item() == 1


@pytest.mark.parametrize("write", WRITES)
def test_changing_a_value_that_backward_needs_raises(training, write):
    a, b = parameter([3]), parameter([2])
    y = a * b
    WRITES[write](a)
    with pytest.raises(RuntimeError, match="changed in place"):
        autograd.gradients(y)


def test_norms_are_divided_by_the_size():
    t = from_numpy([3.0, -4.0])
    assert (t.l1(), t.l2()) == (3.5, 2.5)


def test_repr_shows_values_shape_and_dtype():
    assert repr(from_numpy([1, 2])) == "Tensor([1, 2], shape=(2,), dtype=int32)"
    assert len(repr(Tensor((1000, 1000)))) < 500


@pytest.mark.parametrize(
    ("fill", "mean", "deviation"),
    [
        (lambda t: t.gaussian(1, 2), 1, 2),
        (lambda t: t.uniform(-1, 2), 0.5, 0.75**0.5),
        (lambda t: t.bernoulli(0.2), 0.2, 0.4),
    ],
)
def test_random_fills(fill, mean, deviation):
    t = Tensor((100_000,), device.create_cpu_device(threads=1))
    assert fill(t) is t
    assert_allclose([np.mean(to_numpy(t)), np.std(to_numpy(t))], [mean, deviation], atol=0.02)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda t: from_numpy([1j]), TypeError, "from_numpy.*complex"),
        (lambda t: from_numpy(["a"]), TypeError, "from_numpy.*dtype"),
        (lambda t: from_numpy([2**31]), ValueError, "2147483648.*int32"),
        (lambda t: from_numpy([1], "cpu"), TypeError, "create_cpu_device"),
        (lambda t: from_numpy(np.broadcast_to(0.0, (2**20, 2**20))), MemoryError, "MiB"),
        (lambda t: Tensor((2**20, 2**20)), MemoryError, r"\(1048576, 1048576\)"),
        (lambda t: Tensor((2, -1)), ValueError, "-1"),
        (lambda t: Tensor((2,), dtype=tensor.float16), TypeError, "bfloat16"),
        (lambda t: from_numpy([np.nan]).as_type("int"), ValueError, "int32"),
        (lambda t: t.reshape(5, -1), ValueError, r"reshape.*\(2, 3, 4\)"),
        (lambda t: t.transpose((0, 0, 1)), ValueError, "permutation"),
        (lambda t: t.transpose(1), ValueError, "permutation"),
        (lambda t: tensor.zeros_like(GRID), TypeError, "from_numpy"),
        (lambda t: tensor.gaussian(0, 1, GRID), TypeError, "from_numpy"),
        (lambda t: initializer.he_normal(t.as_type("int")), TypeError, "float32"),
        (lambda t: t[2], ValueError, r"2 is out of range.*\(2, 3, 4\)"),
        (lambda t: t[[0, 2]], ValueError, "length 2, but one is 2"),
        (lambda t: t.item(), ValueError, "one element"),
        (lambda t: t.copy_from_numpy(np.zeros(5)), ValueError, "5 elements"),
        (lambda t: t.gaussian(0, -1), ValueError, "std"),
        (lambda t: t + GRID, TypeError, "from_numpy"),
        (lambda t: GRID + t, TypeError, "from_numpy"),
        (lambda t: operator.iadd(t, Tensor((5,))), ValueError, "do not broadcast"),
        (lambda t: operator.iadd(t, Tensor((2, 1, 1, 1))), ValueError, "in place"),
        (lambda t: tensor.einsum("ij,ijk->i", t, t), ValueError, "einsum"),
        (lambda t: tensor.tensordot(t, t), NotImplementedError, "einsum"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(action, error, message):
    t = from_numpy(GRID)
    with pytest.raises(error, match=message):
        action(t)
    assert_array_equal(to_numpy(t), GRID, strict=True)


def test_a_tensor_given_as_data_takes_the_dtype_that_is_named():
    converted = Tensor(data=from_numpy([1, 2]), dtype=tensor.float32)
    assert_array_equal(to_numpy(converted), np.array([1, 2], np.float32), strict=True)


def test_a_comparison_is_as_true_as_its_answer():
    zero, one = tensor.zeros((1,)), tensor.ones((1,))
    assert [bool(t) for t in (zero < one, one < zero, one <= 0.5, one == 1, zero)] == [
        1,
        0,
        0,
        1,
        1,
    ]
    with pytest.raises(ValueError, match=r"shape \(2,\) has no single answer"):
        bool(tensor.zeros((2,)) < 1)


def test_uniform_spans_the_widest_range():
    values = tensor.to_numpy(tensor.Tensor((100,)).uniform(-3e38, 3e38))
    assert values.min() < -1e38 < 1e38 < values.max() < 3e38
