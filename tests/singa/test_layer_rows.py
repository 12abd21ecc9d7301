"""Where SINGA's layers, initializers, Model and device surprise or fail, what Kancil does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graph.twins import Net, Run, arrays, assert_same, bodies
from kancil import autograd, device, handles, initializer, layer, tensor
from kancil.tensor import from_numpy, to_numpy
from oracle import assert_close, convolution

pytestmark = pytest.mark.usefixtures("training")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize(
    ("make", "m"),
    [
        (layer.BatchNorm2d, 0.9),
        (lambda: layer.BatchNorm2d(3, 0.25), 0.25),
        (lambda: layer.BatchNorm2d(3, momentum=0.5), 0.5),
    ],
)
def test_momentum_is_the_new_batchs_weight_and_the_variance_is_unbiased(make, m):
    bn, x = make(), normal(2, 3, 2, 2) + 5
    bn(from_numpy(x))
    assert_close(to_numpy(bn.running_mean), m * x.mean((0, 2, 3)))
    assert_close(to_numpy(bn.running_var), 1 - m + m * x.var((0, 2, 3), ddof=1))


def test_one_value_per_channel_is_refused_and_leaves_the_statistics():
    bn = layer.BatchNorm2d()
    bn(from_numpy(normal(4, 3)))
    before = arrays(bn.get_states())
    with pytest.raises(ValueError, match=r"\(1, 3\)"):
        bn(from_numpy(normal(1, 3)))
    assert_same(arrays(bn.get_states()), before)


def test_linears_weight_is_in_by_out():
    linear, x = layer.Linear(3, 5), normal(2, 3)
    y = linear(from_numpy(x))
    assert linear.W.shape == (3, 5)
    assert_close(to_numpy(y), x @ to_numpy(linear.W))


def test_three_positions_of_conv2d_are_in_out_and_kernel():
    conv = layer.Conv2d(4, 3, 2)
    assert conv(tensor.ones((1, 4, 6, 6))).shape == (1, 3, 5, 5)
    assert conv.W.shape == (3, 4, 2, 2)
    with pytest.raises(TypeError, match="groups"):
        layer.Conv2d(4, 3, groups=2)


def test_relu_is_applied_and_an_unknown_activation_is_refused():
    conv, x = layer.Conv2d(4, 3, activation="RELU"), normal(2, 3, 5, 5)
    y = to_numpy(conv(from_numpy(x)))
    assert_close(y, np.maximum(convolution.conv(x, to_numpy(conv.W)).output.value, 0))
    with pytest.raises(ValueError, match="SOFTMAX"):
        layer.Conv2d(4, 3, activation="SOFTMAX")


def test_groups_and_dilation_work():
    conv, x = layer.Conv2d(6, 3, group=2, dilation=2), normal(2, 4, 7, 7)
    y = to_numpy(conv(from_numpy(x)))
    assert_close(y, convolution.conv(x, to_numpy(conv.W), group=2, dilation=2).output)


def test_a_separable_convolution_takes_many_channels():
    conv, x = layer.SeparableConv2d(4, 6, 3), normal(2, 4, 5, 5)
    y = to_numpy(conv(from_numpy(x)))
    depthwise = convolution.conv(x, to_numpy(conv.depthwise_conv.W), group=4).output.value
    assert_close(y, convolution.conv(depthwise, to_numpy(conv.point_conv.W)).output)


def test_unsupported_dtypes_are_named():
    with pytest.raises(TypeError, match=r"Conv2d.*float32.*int32"):
        layer.Conv2d(2, 1)(tensor.Tensor((1, 1, 2, 2), dtype=tensor.int32))
    with pytest.raises(TypeError, match="float16"):
        tensor.Tensor((1, 1, 2, 2), dtype=tensor.float16)


def test_an_average_leaves_out_padding_which_may_pass_half_the_kernel():
    y = layer.AvgPool2d(3, 1, 2)(from_numpy([[[[2.0, 4.0]]]]))
    assert_allclose(to_numpy(y)[0, 0], [[2, 3, 3, 4]] * 3, 1e-6)


@pytest.mark.parametrize(
    ("pool", "y", "dx"),
    [
        (layer.AvgPool2d((1, 3), 1, (0, 0, 0, 2)), [-3, -4, -6], [1 / 3, 5 / 6, 11 / 6]),
        (layer.AvgPool1d(2, 1, pad_mode="SAME_LOWER"), [-1, -1.5, -4], [1.5, 1, 0.5]),
        (layer.MaxPool1d(2, 1, pad_mode="SAME_UPPER"), [-1, -2, -6], [1, 1, 1]),
    ],
)
def test_uneven_padding_adds_no_cells_and_loses_no_gradient(pool, y, dx):
    x = from_numpy([[[[-1.0, -2.0, -6.0]]]])
    result = pool(x)
    assert_allclose(to_numpy(result).ravel(), y, 1e-6)
    assert_allclose(to_numpy(autograd.grad(result, [x])[0]).ravel(), dx, 1e-6)


def test_layers_take_their_shapes_from_each_call_and_honour_a_transpose():
    conv, pool, bn = layer.Conv2d(4, 3), layer.MaxPool2d(2), layer.BatchNorm2d()
    for n, h, w in [(2, 6, 6), (5, 4, 8)]:
        x = normal(n, 3, w, h)
        y = to_numpy(bn(pool(conv(from_numpy(x).transpose((0, 1, 3, 2))))))
        z = convolution.conv(x.swapaxes(2, 3), to_numpy(conv.W)).output.value
        z = z.reshape(n, 4, h // 2 - 1, 2, w // 2 - 1, 2).max((3, 5))
        mean, variance = (f(z, (0, 2, 3), keepdims=True) for f in (np.mean, np.var))
        assert_close(y, (z - mean) / np.sqrt(variance + 1e-5))


def test_a_layer_used_twice_keeps_both_gradients():
    pool, a, b = layer.MaxPool1d(2), from_numpy([[[[1.0, 0.0]]]]), from_numpy([[[[0.0, 1.0]]]])
    da, db = autograd.grad(pool(a) + 3 * pool(b), [a, b])
    assert (to_numpy(da).ravel().tolist(), to_numpy(db).ravel().tolist()) == ([1, 0], [0, 3])
    conv = layer.Conv2d(1, 1)
    y = conv(a) + 3 * conv(b)
    conv.W.stores_grad = False
    assert autograd.grad(y, [conv.b])[0].item() == 8


P, T = np.array([[0.25, 0.75], [0.5, 0.5], [0.1, 0.9]]), np.array([[0, 1.0], [1, 0], [1, 0]])


@pytest.mark.parametrize(
    ("loss", "value"),
    [
        (layer.SoftMaxCrossEntropy, np.mean(np.log(np.exp(P).sum(1)) - (P * T).sum(1))),
        (layer.CrossEntropy, -np.sum(T * np.log(P)) / 3),
        (layer.BinaryCrossEntropy, -np.log(np.where(T, P + 1e-4, 1.0001 - P)).sum() / 3),
        (layer.MeanSquareError, np.mean((P - T) ** 2)),
    ],
)
def test_losses_have_one_axis_and_singas_scale(loss, value):
    assert_allclose(to_numpy(loss()(from_numpy(P), from_numpy(T))), [value], 1e-5)
    assert loss()(from_numpy(P), from_numpy(T)).shape == (1,)


def test_softmax_spans_all_axes_after_the_first():
    x = normal(2, 3, 4)
    expected = np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)
    assert_close(to_numpy(layer.SoftMax()(from_numpy(x))), expected)


@pytest.mark.parametrize("drop", [layer.Dropout(0.2), lambda x: autograd.dropout(x, 0.2)])
def test_dropout_takes_its_ratio_draws_afresh_and_keeps_the_mean(drop):
    x = tensor.ones((10_000,), device.create_cpu_device(threads=1))
    first, second = to_numpy(drop(x)), to_numpy(drop(x))
    assert set(first) == {0, 1.25}
    assert_allclose([np.mean(first == 0), np.mean(first == second)], [0.2, 0.68], atol=0.02)


@pytest.mark.parametrize("kind", [layer.RNN, layer.LSTM, layer.CudnnRNN])
def test_recurrent_layers_say_what_to_use(kind):
    with pytest.raises(NotImplementedError, match="Conv1d"):
        kind(4, 8, num_layers=2)


@pytest.mark.parametrize("freeze", [True, False])
def test_freezing_an_embedding_clears_both_flags(freeze):
    table, indices, W = layer.Embedding(3, 2), from_numpy([[2, 0]]), normal(3, 2)
    table(indices)
    table.from_pretrained(W, freeze)
    assert (table.W.requires_grad, table.W.stores_grad) == (not freeze, not freeze)
    assert list(table.get_params()) == ["W"]
    y = table(indices)
    assert_close(to_numpy(y), W[[[2, 0]]])
    head = layer.Linear(1)
    trained = {p for p, _ in autograd.backward(head(autograd.flatten(y)))}
    assert trained == {head.W, head.b} | (set() if freeze else {table.W})


def test_either_flag_freezes_a_parameter():
    linear, x = layer.Linear(1), tensor.ones((1, 2))
    linear.initialize(x)
    linear.W.requires_grad, linear.b.stores_grad = False, False
    assert list(autograd.backward(linear(x))) == []
    linear.W.stores_grad = linear.b.requires_grad = True
    assert {p.name for p, _ in autograd.backward(linear(x))} == {"W", "b"}


def test_eye_and_orthogonal_take_matrices():
    W = tensor.ones((3, 3))
    initializer.eye(W)
    assert_array_equal(W, np.eye(3))
    initializer.orthogonal(W)
    assert_allclose(to_numpy(W @ W.T()), np.eye(3), atol=1e-6)
    assert np.count_nonzero(W) == 9


def test_each_model_has_its_own_mode():
    run = Run()
    student, teacher = run.compile(), run.compile()
    teacher.eval()
    before = arrays(teacher.get_states())
    x, y = run.batch()
    scores = teacher(x)
    student(x, y)
    assert not autograd.training
    assert student.bn.running_mean.l1() > 0
    assert_same(arrays(teacher.get_states()), before)
    autograd.training = True
    assert_array_equal(teacher(x), scores)


def test_backward_after_an_eval_forward_says_what_to_do():
    run = Run()
    net, (x, y) = run.compile(), run.batch()
    net.eval()
    with pytest.raises(RuntimeError, match="training mode"):
        net.optimizer(autograd.softmax_cross_entropy(net(x), y))


def test_a_replay_takes_new_arguments_and_gives_fresh_results():
    eager, recorded = Run(), Run(use_graph=True)
    results = []
    for run in (eager, recorded):
        net = run.compile()
        results.append([net(*run.batch()) for _ in range(3)])
    assert bodies(net) == 2  # compile, and one recording
    assert len({loss.item() for _, loss in results[1]}) == 3
    assert_same(arrays(results[1]), arrays(results[0]), 1e-5)


def test_a_model_is_eager_until_asked_and_each_has_its_own_graph():
    assert not Net().graph_mode
    logs = []
    for run in (Run(), Run(use_graph=True)):
        nets = run.compile(), run.compile()
        for net in nets * 2:
            run.train(net, 1)
        logs.append(run.log())
    assert_same(*logs, 1e-5)


def test_compile_takes_unwritten_inputs_and_leaves_the_statistics():
    net = Net(dropout=0.5)
    net.compile([tensor.Tensor((1, 2, 1, 1))], is_train=True, use_graph="True")
    assert_array_equal([net.bn.running_mean, net.bn.running_var], [np.zeros(4), np.ones(4)])
    assert net.graph_mode is net.training is True


def test_there_is_one_default_device():
    dev = device.get_default_device()
    assert device.create_cpu_device() is device.default_device is dev
    assert dev.id() == -1


@pytest.mark.parametrize(
    ("action", "remedy"),
    [
        (device.create_cuda_gpu, "create_cpu_device"),
        (lambda: device.create_cuda_gpu_on(0), "create_cpu_device"),
        (lambda: device.create_cuda_gpus(2), "create_cpu_device"),
        (lambda: device.create_cuda_gpus_on([0]), "create_cpu_device"),
        (device.create_opencl_device, "create_cpu_device"),
        (lambda: device.get_default_device().EnableGraph(True), "use_graph"),
        (lambda: device.get_default_device().RunGraph(), "use_graph"),
    ],
)
def test_gpus_and_device_graphs_say_what_to_use(action, remedy):
    with pytest.raises(NotImplementedError, match=remedy):
        action()


def by_conv_handle(op, x):
    return handles.CpuConvForward(x, op.W, op.b, op.handle)


def by_pooling_handle(op, x):
    return autograd.pooling_2d(op.handle, x)


def by_norm_handle(op, x):
    return autograd.batchnorm_2d(op.handle, x, op.scale, op.bias, op.running_mean, op.running_var)


@pytest.mark.parametrize(
    ("op", "by_handle"),
    [
        (layer.Conv2d(6, 3, padding=(0, 1, 2, 3), dilation=2, group=2), by_conv_handle),
        (layer.ConvTranspose2d(3, 3, stride=2, output_padding=1, bias=False), by_conv_handle),
        (layer.AvgPool2d(3, 2, pad_mode="SAME_LOWER"), by_pooling_handle),
        (layer.MaxPool1d(3, padding=1), by_pooling_handle),
        (layer.BatchNorm2d(eps=0.5), by_norm_handle),
    ],
)
def test_a_layers_handle_has_its_settings(op, by_handle):
    assert not hasattr(op, "handle")
    x = from_numpy(normal(2, 4, 6, 7))
    y = op(x)
    assert (op.handle.batchsize, op.handle.channels) == (2, 4)
    assert_close(to_numpy(by_handle(op, x)), to_numpy(y))


def test_no_handle_stands_for_ceil_mode():
    pool = layer.MaxPool2d(2, ceil_mode=True)
    pool(from_numpy(normal(1, 1, 3, 3)))
    with pytest.raises(AttributeError, match="ceil_mode"):
        _ = pool.handle
