"""The backward pass, the modes that govern it, and Operators that users write."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kancil import _debug, autograd, device, layer, tensor

pytestmark = pytest.mark.usefixtures("training")


def parameters(*values):
    return [tensor.Tensor(data=np.array(v, np.float32, ndmin=1), stores_grad=True) for v in values]


def slopes(y, *inputs, **options):
    return [g.item() for g in autograd.grad(y, inputs, **options)]


def test_backward_yields_each_parameter_once_with_all_its_uses_summed():
    a, b, unused = parameters(2, 3, 4)
    pairs = list(autograd.backward(a * a * b + a, 10))
    assert [(id(p), g.item()) for p, g in pairs] == [(id(b), 40), (id(a), 130)]
    assert id(unused) not in autograd.gradients(a * b)


def test_nothing_accumulates_across_passes():
    (a,) = parameters(2)
    assert [autograd.gradients(a * 3)[id(a)].item() for _ in range(2)] == [3, 3]


def test_a_parameter_may_be_changed_as_soon_as_it_is_yielded():
    a, b = parameters(2, 3)
    seen = {}
    for p, g in autograd.backward(a * b.data * b):
        seen[id(p)] = g.item()
        p.set_value(100)
    assert seen == {id(a): 9, id(b): 6}


def test_gradients_are_independent_values():
    a, b = parameters(2, 3)
    dy = tensor.ones((1,))
    (_, first), (_, second) = autograd.backward(a + b, dy)
    first *= 5
    assert (second.item(), dy.item()) == (1, 1)


def test_backward_computes_only_what_leads_to_a_parameter():
    first, second = layer.Conv2d(2, 1), layer.Conv2d(2, 1)

    def kernels():
        y = autograd.reduce_sum(second(first(tensor.ones((1, 2, 3, 3)))))
        with _debug.trace() as steps:
            count = len(autograd.gradients(y))
        names = [step.kernel for step in steps]
        return count, names.count("conv_backward_data"), names.count("conv_backward_weights")

    assert kernels() == (4, 1, 2)
    first.W.stores_grad = first.b.stores_grad = False
    assert kernels() == (2, 0, 1)


def test_a_parameter_frozen_after_the_forward_pass_is_not_trained():
    a, b = parameters(2, 3)
    y = a * b
    b.stores_grad = False
    assert list(autograd.gradients(y)) == [id(a)]


def test_a_second_pass_needs_retain():
    (a,) = parameters(2)
    y = a * a
    for retain in (True, True, False):
        assert [g.item() for _, g in autograd.backward(y, retain=retain)] == [4]
    with pytest.raises(RuntimeError, match="retain=True"):
        autograd.gradients(y)


def test_backward_frees_the_saved_values_while_the_loss_is_still_held():
    dev = device.create_cpu_device(threads=1)
    y = w = tensor.Tensor((10_000,), dev, stores_grad=True)
    for _ in range(10):
        y = autograd.tanh(y)
    y = autograd.reduce_sum(y)
    assert dev._native.pool_usage()[0] > 10 * w.memsize()
    autograd.gradients(y)
    assert dev._native.pool_usage()[0] < 2 * w.memsize()


def test_a_long_chain_needs_no_recursion():
    (w,) = parameters(1)
    y = w
    for _ in range(3000):
        y = y + w
    assert slopes(y, w) == [3001]


def test_grad_takes_any_shape_and_any_inputs():
    x, unused = tensor.from_numpy([1.0, 2.0]), tensor.ones((3,))
    middle = x * x
    dx, dmiddle, nothing = autograd.grad(
        middle * 3, [x, middle, unused], tensor.from_numpy([1.0, 10.0])
    )
    assert_array_equal(dx, [6, 120])
    assert_array_equal(dmiddle, [3, 30])
    assert_array_equal(nothing, [0, 0, 0])


def test_a_creator_gives_every_inputs_gradient():
    x = tensor.from_numpy([[[1.0, 2.0]]])
    x.requires_grad = False
    W, b = parameters([[[3]]], 0)
    y = autograd.conv(x, W, b)
    gradients = y.creator.backward(tensor.ones_like(y).data)
    assert [np.ravel(g).tolist() for g in gradients] == [[3, 3], [3], [2]]
    assert autograd.relu(b + 1).creator.backward(b + 5).item() == 5


def test_data_cuts_the_gradient():
    (a,) = parameters(2)
    assert slopes(a * (a * 3).data, a) == [6]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda w: autograd.backward(w * 2), ValueError, r"one element.*\(2,\)"),
        (lambda w: autograd.grad(w * 2, [w], np.ones(2)), TypeError, "from_numpy"),
        (lambda w: autograd.backward(1.0), TypeError, "Tensors"),
        (lambda w: autograd.backward(w[0], w), ValueError, r"dy has shape \(2,\)"),
        (lambda w: autograd.grad(w * 2, [w.as_type("int")]), ValueError, "float32"),
    ],
)
def test_bad_arguments_raise_at_the_call(action, error, message):
    with pytest.raises(error, match=message):
        action(*parameters([1, 2]))


def test_eval_mode_saves_nothing_unless_asked():
    (a,) = parameters(2)
    autograd.training = False
    with pytest.raises(RuntimeError, match="enable_grad"):
        autograd.backward(a * a)
    with autograd.enable_grad():
        y = a * a
    assert slopes(y, a) == [4]


def test_no_grad_makes_constants_nests_and_is_undone_by_an_error():
    (a,) = parameters(2)
    with pytest.raises(KeyError), autograd.no_grad():
        with autograd.enable_grad():
            tracked = a * 3
        constant = tracked * a
        raise KeyError
    assert slopes(tracked * constant, a) == [36]


def test_a_stretch_in_eval_mode_is_not_skipped_silently():
    (a,) = parameters(2)
    h = a * 3
    autograd.training = False
    h = h * 2
    autograd.training = True
    with pytest.raises(RuntimeError, match="eval mode"):
        autograd.gradients(h + a)


def test_the_overrides_leave_dropout_and_other_threads_alone():
    (a,) = parameters(2)
    ones = tensor.ones((100,))
    with autograd.no_grad(), ThreadPoolExecutor(1) as pool:
        assert set(np.array(autograd.dropout(ones))) == {0, 2}
        assert pool.submit(lambda: slopes(a * a, a)).result() == [4]
    autograd.training = False
    with autograd.enable_grad():
        assert_array_equal(autograd.dropout(ones), ones)


class SumAndProduct(autograd.Operator):
    def forward(self, a, b):
        self._saved = a, b
        return a + b, a * b

    def backward(self, dsum, dproduct):
        a, b = self._saved
        return dsum + dproduct * b, dsum + dproduct * a


def operator(forward, backward):
    methods = {"forward": lambda _, *xs: forward(*xs), "backward": lambda _, *dys: backward(*dys)}
    return type("Custom", (autograd.Operator,), methods)()


def test_an_operator_may_have_several_inputs_and_outputs():
    a, b = parameters(2, 3)
    op = SumAndProduct()
    total, product = op(a, b)
    assert (total.item(), product.item(), product.creator) == (5, 6, op)
    assert op.name.startswith("SumAndProduct#")
    assert slopes(total * product, a, b) == [21, 16]


def test_an_unused_output_has_a_zero_gradient():
    a, b = parameters(2, 3)
    assert slopes(SumAndProduct()(a, b)[1], a, b) == [3, 2]


def test_an_operator_may_use_numpy_and_return_a_list_with_none():
    a, b = parameters(2, 3)
    op = operator(lambda a, b: tensor.from_numpy(np.sin(a)), lambda dy: [dy * np.cos(2), None])
    (y,) = op(a, b)
    assert_allclose([y.item(), *slopes(y, a, b)], [np.sin(2), np.cos(2), 0], 1e-6)


def test_an_operator_cannot_spoil_its_callers_tensors():
    (a,) = parameters(2)
    (y,) = operator(lambda x: x.set_value(5), lambda dy: dy.set_value(7))(a)
    assert (a.item(), y.item(), slopes(y + a, a)) == (2, 5, [8])


def test_an_instance_serves_one_call():
    op, (a, b) = SumAndProduct(), parameters(2, 3)
    op(a, b)
    with pytest.raises(RuntimeError, match="new instance"):
        op(a, b)


@pytest.mark.parametrize(
    ("forward", "backward", "error", "message"),
    [
        (np.array, lambda dy: dy, TypeError, "needs Tensors, not ndarray"),
        (lambda x: x, lambda dy: (dy, dy), ValueError, "Custom.backward"),
        (lambda x: x, lambda dy: dy[0], ValueError, r"\(2,\).*\(1,\)"),
        (lambda x: x, lambda dy: dy.as_type("int"), ValueError, "float32"),
    ],
)
def test_a_faulty_operator_is_named(forward, backward, error, message):
    (w,) = parameters([1, 2])
    with pytest.raises(error, match=message):
        autograd.grad(operator(forward, backward)(w)[0], [w])


IMAGE, MATRIX = (2, 4, 5, 5), (3, 3)
COMPOSITES = {
    "multiplier": (lambda *ts: autograd.conv(*ts, group=4), IMAGE, (8, 1, 3, 3), (8,)),
    "transposed": (autograd.conv_transpose, IMAGE, (4, 3, 2, 2), (3,)),
    "batch norm": (
        lambda *ts: autograd.batch_norm(*ts, tensor.zeros((4,)), tensor.ones((4,))),
        *(IMAGE, (1, 4, 1, 1), (4,)),
    ),
    "instance norm": (autograd.instance_norm, IMAGE),
    "layer norm": (lambda x, bias: autograd.layer_norm(x, None, bias), IMAGE, (5,)),
    "mse": (lambda x: autograd.mse_loss(x, tensor.ones(IMAGE)), IMAGE),
    "l1": (lambda x: autograd.l1_loss(x, tensor.ones(IMAGE)), IMAGE),
    "bce": (lambda x: autograd.bce_with_logits(x, tensor.ones(IMAGE)), IMAGE),
    "gemm": (lambda *ts: autograd.gemm(*ts, alpha=2, beta=3), MATRIX, MATRIX, (1, 3)),
    "add_bias": (lambda x, b: autograd.add_bias(x, b, 1), MATRIX, (3,)),
    "reduction": (lambda x: autograd.reduce_mean(x, [1], 0), IMAGE),
    "global pool": (layer.GlobalAvgPool(), IMAGE),
    "dropout": (autograd.dropout, IMAGE),
    "times a number": (lambda x: 2 * x, MATRIX),
    "from a number": (lambda x: 2 - x, MATRIX),
    "into a number": (lambda x: 2 / x, MATRIX),
    "to a number": (lambda x: x**3, MATRIX),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_creator_answers_for_the_whole_function(name):
    function, *shapes = COMPOSITES[name]
    inputs = [tensor.random(shape) + 1 for shape in shapes]
    y = function(*inputs)
    dy = tensor.random(y.shape)
    gradients = y.creator.backward(dy)
    expected = autograd.grad(y, inputs, dy)
    for actual, wanted in zip(gradients if shapes[1:] else [gradients], expected, strict=True):
        assert_array_equal(np.array(actual), np.array(wanted), strict=True)


def test_a_creator_that_saved_nothing_says_so():
    with autograd.no_grad():
        y = autograd.relu(tensor.ones((1,)))
    with pytest.raises(RuntimeError, match="training mode"):
        y.creator.backward(y)


def test_updates_by_hand_in_training_mode_keep_no_old_values():
    dev = device.create_cpu_device(threads=1)
    average = tensor.zeros((100_000,), dev)
    for _ in range(20):
        average *= 0.9
        average += 0.1 * tensor.random(average.shape, dev) / 2
    assert dev._native.pool_usage()[0] < 2 * average.memsize()


def test_adding_a_parameter_in_place_to_a_constant_keeps_its_gradient():
    (w,) = parameters(2)
    total = tensor.Tensor((1,), requires_grad=False)
    total += w * 3
    assert slopes(total + w, w) == [4]


def test_a_numpy_bool_is_a_number():
    (w,) = parameters(2)
    assert slopes(w * np.True_ + np.False_ * w, w) == [1]


def test_a_numpy_float_after_dropouts_input_is_the_ratio():
    y = autograd.dropout(tensor.ones((1000,)), np.float32(0.75))
    assert set(np.array(y)) == {0, 4}


def test_no_output_padding_is_still_a_transposed_convolution():
    ones = tensor.ones((1, 1, 2))
    assert_array_equal(autograd.conv_transpose(ones, ones, output_padding=None), [[[1, 2, 1]]])
