"""SINGA's `autograd` module: its classes, the habits that are kept, and the faults that are not."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graph import twins
from kancil import autograd as ag
from kancil import handles, model, tensor
from kancil.tensor import from_numpy, to_numpy
from oracle import convolution, pooling

pytestmark = pytest.mark.usefixtures("training")


def floats(values):
    return from_numpy(np.asarray(values, np.float32))


def normal(*shape):
    return floats(np.random.default_rng(shape).normal(size=shape))


def check(t, expected, tolerance=1e-5):
    assert t.shape == np.shape(expected)
    assert_allclose(to_numpy(t), expected, tolerance, tolerance)


def slope(function, values, dy=None):
    x = floats(values)
    return ag.grad(function(x), [x], dy and floats(dy))[0]


# Habits that are kept.


def test_batch_norm_weighs_the_new_batch_by_momentum_with_the_unbiased_variance():
    x, mean, var = floats([[1], [3]]), tensor.zeros((1,)), tensor.ones((1,))
    for normalize in (
        ag.batch_norm,
        lambda *xs: ag.batchnorm_2d(handles.BatchNormHandle(0.9, x), *xs),
    ):
        y = normalize(x, floats([1]), floats([0]), mean.set_value(0), var.set_value(1))
        check(y, [[-1], [1]])
        check(ag.cat([mean, var]), [0.9 * 2, 0.1 + 0.9 * 2])


def test_average_pooling_leaves_out_padding_which_may_pass_half_the_kernel():
    x = tensor.ones((1, 1, 3, 3))
    check(ag.pooling_2d(handles.PoolingHandle(x, 3, 1, 2, False), x), np.ones((1, 1, 5, 5)))


LOSSES = {
    "softmax_cross_entropy": (ag.softmax_cross_entropy, np.log(2)),
    "cross_entropy": (ag.cross_entropy, np.log(2)),
    "binary_cross_entropy": (ag.binary_cross_entropy, -2 * np.log(0.5001)),
    "mse_loss": (ag.mse_loss, 0.25),
    "ranking_loss": (ag.ranking_loss, 0.7),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_one_element_singas_scale_and_the_chain_rule(name):
    (function, value), t = LOSSES[name], floats([[1, 0], [0, 1], [1, 0]])
    x = tensor.Tensor(data=np.full((3, 2), 0.5), stores_grad=True)
    check(function(x, t), [value])
    plain = to_numpy(ag.gradients(function(x, t))[id(x)])
    assert plain.any()
    for y, dy in [(function(x, t), 3), (function(x, t), floats([3])), (function(x, t) * 3, None)]:
        check(ag.gradients(y, dy)[id(x)], 3 * plain)


def test_softmax_spans_all_axes_from_the_one_given_and_has_that_gradient():
    x, dy = normal(2, 3, 4), to_numpy(normal(24)).reshape(2, 3, 4)
    p = np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)
    check(y := ag.softmax(x, 1), p)
    check(y.creator.backward(floats(dy)), p * (dy - (dy * p).sum((1, 2), keepdims=True)))


def test_backward_after_a_forward_in_eval_mode_says_so():
    ag.training = False
    with pytest.raises(RuntimeError, match="training mode"):
        ag.backward(ag.sin(tensor.Tensor((1,), stores_grad=True)))


def test_an_embedding_sums_the_gradients_of_a_repeated_row():
    w = tensor.Tensor((3, 2), stores_grad=True)
    check(
        ag.gradients(ag.reduce_sum(ag.embedding(floats([[2, 2]]), w)))[id(w)],
        [[0, 0], [0, 0], [2, 2]],
    )


# Faults that are not.


def test_a_handle_serves_groups_dilation_other_shapes_and_transposed_input():
    W, x = normal(4, 2, 2, 2), normal(3, 4, 7, 6).transpose((0, 1, 3, 2))
    handle = handles.ConvHandle(
        normal(1, 4, 5, 5), (2, 2), (1, 1), (1, 0), 4, 4, False, 2, dilation=2
    )
    padding = ((1, 2), (2, 3))
    expected = convolution.conv(to_numpy(x), to_numpy(W), padding=padding, dilation=2, group=2)
    check(ag.conv2d(handle, x, W, None, (0, 1, 2, 3)), expected.output.value)
    with pytest.raises(TypeError, match="int32"):
        ag.conv2d(handle, x.as_type("int"), W)


def test_a_pooling_handle_used_twice_keeps_both_gradients():
    a, b = floats([[[[1, 2]]]]), floats([[[[4, 3]]]])
    handle = handles.PoolingHandle(a, (1, 2), 1, 0)
    da, db = ag.grad(ag.pooling_2d(handle, a) + ag.pooling_2d(handle, b), [a, b])
    check(ag.cat([da, db], 3), [[[[0, 1, 1, 0]]]])


def test_odd_pooling_padding_is_real_padding():
    x = normal(1, 2, 3, 3)
    y = ag.pooling_2d(handles.PoolingHandle(x, 2, 2, 0, False), x, (0, 1, 1, 0))
    check(y, pooling.avg_pool(to_numpy(x), 2, padding=((0, 1), (1, 0))).output.value)
    check(ag.grad(y, [x])[0][0, 0], [[[[0.5, 0.25, 0.25], [0.5, 0.25, 0.25], [1, 0.5, 0.5]]]])


@pytest.mark.parametrize("drop", [lambda x: ag.dropout(x, 0.75), lambda x: ag.Dropout(0.75)(x)[0]])
def test_dropout_takes_a_ratio_draws_fresh_masks_and_scales_up(drop):
    first, second = (to_numpy(drop(tensor.ones((1000,)))) for _ in range(2))
    assert set(first) == set(second) == {0, 4}
    assert (first != second).any()


@pytest.mark.parametrize(
    "t", [[2, 0], [2.0, 0.0], [[0, 0, 1], [1, 0, 0]], [[0.5, -1, 2], [1, 1, 2]]]
)
def test_softmax_cross_entropy_reads_targets_by_value(t):
    x, t = normal(2, 3), np.array(t)
    rows = np.eye(3)[t.astype(int)] if t.ndim == 1 else t / t.sum(1, keepdims=True)
    log_p = to_numpy(x) - np.log(np.exp(x).sum(1, keepdims=True))
    check(ag.softmax_cross_entropy(x, from_numpy(t)), [-(rows * log_p).sum() / 2])
    with pytest.raises(ValueError, match="3"):
        ag.softmax_cross_entropy(x, from_numpy([3, 0]))


def test_any_op_can_be_the_root_and_max_and_min_follow_the_chain_rule():
    a, b = (tensor.Tensor(data=[v], stores_grad=True) for v in (2.0, 5.0))
    for function, slopes in [
        (ag.max, [0, 3]),
        (ag.min, [3, 0]),
        (ag.sum, [3, 3]),
        (ag.mean, [1.5, 1.5]),
    ]:
        found = ag.gradients(function(a, b), 3.0)
        assert [found[id(p)].item() for p in (a, b)] == slopes


@pytest.mark.parametrize(
    ("function", "x", "dy", "dx"),
    [
        (ag.reduce_sum, [1, 2], [3], [3, 3]),
        (ag.erf, [0], [2], [4 / np.pi**0.5]),
        (lambda b: ag.add_bias(tensor.zeros((2, 2)), b, 1), [0, 0], [[1, 2], [3, 4]], [3, 7]),
        (lambda w: ag.matmul(floats([[[1]], [[2]]]), w), [[5]], [[[1]], [[10]]], [[21]]),
        (lambda x: ag.gather(x, 0, [2, 0, 2]), [0, 0, 0], [1, 2, 4], [2, 0, 5]),
        (lambda x: ag.pad(x, "edge", [1, 1]), [0, 0], [1, 2, 4, 8], [3, 12]),
        (lambda x: ag.pad(x, "reflect", [1, 1]), [0, 0], [1, 2, 4, 8], [10, 5]),
        (lambda x: ag.ranking_loss(x, floats([[0, 0]])), [[0, 1]], [1], [[-1, 0]]),
        (lambda x: ag.binary_cross_entropy(x, floats([0])), [[1]], [1], [[1e4]]),
        (lambda x: ag.cross_entropy(x, floats([[1, 0]])), [[1, 0]], [1], [[-1, 0]]),
        (lambda u: ag.scatter_elements(floats([0]), [0, 0], u), [1, 2], [3], [0, 3]),
        (ag.reduce_max, [1, 4, 4], [3], [0, 3, 0]),
        (lambda x: ag.max(x, x), [1], [3], [3]),
    ],
)
def test_gradients_are_true(function, x, dy, dx):
    check(slope(function, x, dy), dx)


def test_no_op_changes_a_value_that_another_holds():
    x, b, dy = floats([[1, 2]]), floats([10, 20]), floats([[1, 1]])
    y = ag.add_bias(x, b)
    check(ag.grad(ag.sum(y, y, x), [x], dy)[0], [[3, 3]])
    loss = ag.mse_loss(x, dy)
    for _ in range(2):
        check(loss.creator.backward(), [[0, 1]])
    check(ag.cat([x, dy]), [[1, 2], [1, 1]])


def test_shapes_follow_numpy_except_for_short_repeats():
    x = floats([1, 2, 3])
    check(ag.pad(x, "reflect", [2, 1]), [3, 2, 1, 2, 3, 2])
    check(ag.pad(x, "constant", [-1, 1], 9), [2, 3, 9])
    assert [ag.unsqueeze(x, *a).shape for a in [(), (0,), ([0],), ([-1, 0],)]] == [
        (3, 1),
        (1, 3),
        (1, 3),
        (1, 3, 1),
    ]
    assert [ag.squeeze(x.reshape(1, 3, 1), a).shape for a in ([], -1, [0])] == [
        (3,),
        (1, 3),
        (3, 1),
    ]
    check(ag.add_all(x, x, x), [3, 6, 9])
    check(ag.tile(x.reshape(1, 3), 2), [[1, 2, 3], [1, 2, 3]])


# Ops without a gradient, and values that are easily lost.


def test_comparisons_and_logic_give_ones_and_zeros():
    a, b = np.array([0, 0, -2, 3, np.nan]), np.array([0, 5, 0, 3, 1])
    names = {"less": "less", "greater": "greater", "equal": "equal"}
    for ours, numpys in (names | {f"_{n}": f"logical_{n}" for n in ("and", "or", "xor")}).items():
        check(getattr(ag, ours)(from_numpy(a), from_numpy(b)), getattr(np, numpys)(a, b))
    check(ag._not(from_numpy(a)), a == 0)


def test_ops_that_make_indices_and_constants():
    x = floats([[0, 2.7, 0], [-1.5, 0, 0]])
    for t, expected in [
        (ag.shape(x), [2, 3]),
        (ag.nonzero(x), [[0, 1], [1, 0]]),
        (ag.cast(x, tensor.int32), [[0, 2, 0], [-1, 0, 0]]),
        (ag.argmax(x, 1, 0), [1, 1]),
        (ag.argmin(x), [[1, 1, 0]]),
        (ag.onehot(-1, floats([1, -1, 3]), 3, [2, 7]), [[2, 7, 2], [2, 2, 7], [2, 2, 2]]),
    ]:
        assert_array_equal(to_numpy(t), np.array(expected, np.int32), strict=True)
    check(ag.onehot(0, from_numpy([1]), 2, [0.0, 0.5]), [[0], [0.5]])
    check(ag.constant_of_shape(ag.shape(x), 1.5), np.full((2, 3), 1.5))


def test_selection_keeps_large_integers():
    n = np.array([2**24 + 1, 2**24, 1 - 2**31], np.int32)
    t = from_numpy(n)
    for result, expected in [
        (ag.where(t, t[::-1], [1, 0, 0]), n[[0, 1, 0]]),
        (ag.max(t, t[1]), n[[0, 1, 1]]),
        (ag.min(t, t[1]), n[[1, 1, 2]]),
        (ag.abs(t), abs(n)),
        (ag.reduce_max(t[::-1]), n[:1]),
        (ag.pad(t, "edge", [1, 0]), n[[0, 0, 1, 2]]),
        (ag.tile(t, 2), np.tile(n, 2)),
        (ag.scatter_elements(t, [-1], [2**24 + 1]), n[[0, 1, 0]]),
    ]:
        assert_array_equal(to_numpy(result), expected, strict=True)


def test_nan_wins_an_extreme_but_does_not_leak_through_where():
    x, zeros = floats([1, np.nan, -np.inf]), tensor.zeros((3,))
    for pair in [(x, zeros), (zeros, x)]:
        check(ag.max(*pair), [1, np.nan, 0])
        check(ag.min(*pair), [0, np.nan, -np.inf])
    check(
        ag.cat([ag.reduce_max(x), ag.reduce_min(x), ag.reduce_max(x[:0])]),
        [np.nan, np.nan, -np.inf],
    )
    check(ag.where(x, zeros, np.array([True, False, False])), [1, 0, 0])


# Classes and creators.

MAP, MATRIX = (1, 4, 2, 2), (3, 3)
TARGET = floats(np.eye(3))
# The class, its arguments, the same call of the function, and the inputs' shapes.
CLASSES = [
    (ag.ReLU, (), ag.relu, MAP),
    (ag.SeLU, (2, 3), lambda x: ag.selu(x, 2, 3), MAP),
    (ag.Clip, (0.2, 0.7), lambda x: ag.clip(x, 0.2, 0.7), MAP),
    (ag.PRelu, (), ag.prelu, MAP, (4, 1, 1)),
    (ag.Div, (), ag.div, MAP, MAP),
    (ag.Mean, (), ag.mean, MAP, (2,), MAP),
    (ag.Max, (), ag.max, MAP, MAP, MAP),
    (ag.Gemm, (2, 3, 1, 0), lambda *xs: ag.gemm(*xs, 2, 3, 1, 0), MATRIX, MATRIX, (1, 3)),
    (ag.Gemm, (), ag.gemm, MATRIX, MATRIX),
    (ag.CosSim, (), ag.cossim, MATRIX, MATRIX),
    (ag.Concat, (1,), lambda *xs: ag.cat(xs, 1), MAP, MAP),
    (ag.Reshape, ((0, -1),), ag.flatten, MAP),
    (ag.Tile, ([2, 3],), lambda x: ag.tile(x, [2, 3]), MAP),
    (ag.DepthToSpace, (2, "CRD"), lambda x: ag.depth_to_space(x, 2, "CRD"), MAP),
    (ag.Gather, (1, [3, 3]), lambda x: ag.gather(x, 1, [3, 3]), MAP),
    (ag.Where, ([1, 0],), lambda a, b: ag.where(a, b, [1, 0]), MAP, MAP),
    (ag.Pad, ("constant", [1] * 4, 2), lambda x: ag.pad(x, "constant", [1] * 4, 2), MATRIX),
    (ag.Pad, ("edge", [1] * 4), lambda x: ag.pad(x, "edge", [1] * 4), MATRIX),
    (ag.ReduceSum, ([1], 0), lambda x: ag.reduce_sum(x, [1], 0), MAP),
    (ag.SoftMaxCrossEntropy, (TARGET,), lambda x: ag.softmax_cross_entropy(x, TARGET), MATRIX),
    (ag.CrossEntropy, (TARGET,), lambda x: ag.cross_entropy(x, TARGET), MATRIX),
    (ag.BinaryCrossEntropy, (TARGET,), lambda x: ag.binary_cross_entropy(x, TARGET), MATRIX),
    (ag.MeanSquareError, (floats([1]),), lambda x: ag.mse_loss(x, tensor.ones(MAP)), MAP),
    (ag.RankingLoss, (0.5,), lambda a, b: ag.ranking_loss(a, b, 0.5), MATRIX, MATRIX),
]


@pytest.mark.parametrize("case", CLASSES, ids=lambda case: case[0].__name__)
def test_a_class_and_a_creator_give_the_functions_value_and_gradients(case):
    kind, arguments, function, *shapes = case
    rng = np.random.default_rng(0)
    xs = [floats(rng.uniform(0.1, 0.9, shape)) for shape in shapes]
    y, called, raw = function(*xs), kind(*arguments), kind(*arguments)
    dy = normal(*y.shape)
    (result,) = called(*xs)
    check(result, to_numpy(y))
    check(raw.forward(*xs), to_numpy(y))
    found = [op.backward(dy) for op in (y.creator, called, raw)]
    for i, expected in enumerate(ag.grad(y, xs, dy)):
        for gradients in found:
            check(gradients[i] if xs[1:] else gradients, to_numpy(expected))


def test_each_class_calls_the_function_of_its_name():
    irregular = {"concat": "cat", "meansquareerror": "mseloss"}
    functions = {name.replace("_", ""): getattr(ag, name) for name in ag.__all__ if name.islower()}
    classes = [name for name in ag.__all__ if hasattr(getattr(ag, name), "_function")]
    assert len(classes) > 80
    for name in classes:
        key = name.lower().replace("_", "")
        assert key in irregular or getattr(ag, name)._function is inspect.unwrap(functions[key])


def test_a_class_can_be_extended_and_names_bad_arguments():
    class Reversed(ag.Tanh):
        def backward(self, dy):
            return -super().backward(dy)

    check(slope(lambda x: Reversed()(x)[0], [0]), [-1])
    assert [t.shape for t in ag.Split(0, [1, 2])(normal(3))] == [(1,), (2,)]
    with pytest.raises(TypeError, match=r"Reshape.*shape"):
        ag.Reshape()
    with pytest.raises(TypeError, match=r"ReLU.*2"):
        ag.ReLU()(normal(1), normal(1))


def test_a_creator_shows_its_inputs():
    x, w = from_numpy([[0, 0]]), tensor.Tensor((2, 2), stores_grad=True)
    h = ag.embedding(x, w)
    y = h * h
    op = y.creator
    assert (op.src, op.y_id2idx) == ([(h.creator, id(h), None, False)] * 2, {id(y): 0})
    assert (op.output_name(0), op.requires_grad, op.get_params()) == (f"{op.name}:0", True, {})
    creators, tensors = ag.infer_dependency(op)
    assert (creators[h.creator], tensors[id(h)], tensors[id(w)]) == (2, 2, 1)
    check(h.creator.backward(tensor.ones_like(h))[1], [[2, 2], [0, 0]])


def test_broadcasting_helpers():
    assert ag.axis_helper((2, 3, 4), (3, 1)) == (0, 2)
    assert (
        ag.ctensor2numpy(ag.back_broadcast((2, 3, 4), (3, 1), tensor.ones((2, 3, 4)))).tolist()
        == [[8]] * 3
    )


# Recorded steps.


class LongTail(twins.Net):
    def train_one_batch(self, x, y):
        h = self.bn(self.conv(ag.pad(x, "reflect", [0, 0, 1, 1, 0, 0, 0, 0])))
        h = ag.depth_to_space(ag.space_to_depth(ag.prelu(h, ag.sin(h[0, :, 0, 0])), 2, "CRD"), 2)
        h = ag.where(ag.SeLU()(h)[0], ag.tile(ag.reduce_max(h, [1]), [1, 4]), ag._not(h > 0.1))
        h = ag.pad(ag.slice(h, [1, 2], [5, 6], [2, 3]), "constant", [0, 0, 0, 1, 0, 0, 1, 0], 0.5)
        out = self.fc(ag.flatten(ag.max(h, ag.constant_of_shape(ag.shape(h), -0.3))))
        labels = ag.unsqueeze(y)
        out = ag.scatter_elements(out, labels, ag.gather_elements(out, labels, 1) - 0.2, 1)
        loss = ag.CrossEntropy(ag.onehot(1, y, 3, [0, 1]))(tensor.softmax(out))[0]
        loss += ag.ranking_loss(ag.embedding(y, out), out.repeat([2, 0, 1], 1))
        self.optimizer(loss)
        return loss, tensor.sum(ag.argmax(out, 1, 0) == y)


def test_a_recorded_step_computes_what_an_eager_one_does():
    twins.agree(lambda run: run.train(run.compile(LongTail()), 4))


def recorded(function, example):
    net = type("Net", (model.Model,), {"forward": lambda _, x: function(x)})()
    net.compile([example], is_train=False, use_graph=True)
    return net


@pytest.mark.parametrize("name", ["nonzero", "constant_of_shape"])
def test_a_shape_that_depends_on_values_cannot_be_recorded(name):
    net = recorded(getattr(ag, name), x := from_numpy([1, 2]))
    with pytest.raises(RuntimeError, match=f"{name}: the result's shape depends on values"):
        net(x)


def test_a_replay_checks_indices_even_if_nothing_reads_the_result():
    net = recorded(lambda i: [ag.gather(tensor.ones((3,)), 0, i), i + 1][1], from_numpy([0]))
    assert [net(from_numpy([i])).item() for i in (1, 2)] == [2, 3]
    with pytest.raises(ValueError, match=r"gather.*length 3"):
        net(from_numpy([3]))
