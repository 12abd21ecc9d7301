"""Layers: lazy parameters, initializers, names, reading and setting state, and users' layers."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graph.twins import Net, agree, arrays, assert_same
from kancil import autograd, device, initializer, layer, model, tensor


def images(channels=3, dev=None):
    return tensor.random((2, channels, 6, 6), dev)


def called(net, x=None):
    net.forward(images() if x is None else x)
    return net


class Block(layer.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = layer.Conv2d(3, 1, bias=False), layer.BatchNorm2d()

    def forward(self, x):
        return self.bn(self.conv(x))


class Gain(layer.Layer):
    """A custom layer that leaves the bookkeeping to Layer."""

    def initialize(self, x):
        self.W = tensor.Tensor((1,), requires_grad=True, stores_grad=True).set_value(2)

    def forward(self, x):
        self.device_check(x, self.W)
        return x * self.W


class SingaGain(Gain):
    def get_params(self):
        return {self.W.name: self.W}

    def set_params(self, parameters):
        self.W.copy_from(parameters[self.W.name])


class Chain(model.Model):
    def __init__(self, **members):
        super().__init__()
        self.order = lambda: members
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        for name in self.order():
            member = getattr(self, name)
            for part in member if isinstance(member, list | tuple) else [member]:
                x = part(x)
        return x


@pytest.mark.parametrize(
    ("make", "shapes", "output"),
    [
        (lambda: layer.Conv2d(4, 3), {"W": (4, 3, 3, 3), "b": (4,)}, (4, 4, 4)),
        (lambda: layer.Conv2d(3, 4, 3, 2, 1, bias=False), {"W": (4, 3, 3, 3)}, (4, 3, 3)),
        (lambda: layer.Conv2d(6, (1, 3), group=3), {"W": (6, 1, 1, 3), "b": (6,)}, (6, 6, 4)),
        (
            lambda: layer.ConvTranspose2d(4, 2, stride=2, bias=False),
            {"W": (3, 4, 2, 2)},
            (4, 12, 12),
        ),
        (lambda: layer.BatchNorm2d(3), {"scale": (3,), "bias": (3,)}, (3, 6, 6)),
        (lambda: layer.InstanceNorm2d(affine=False), {}, (3, 6, 6)),
        (lambda: layer.MaxPool2d(2), {}, (3, 3, 3)),
        (lambda: layer.AvgPool2d(3, 4, pad_mode="SAME_UPPER"), {}, (3, 2, 2)),
        (lambda: layer.MaxPool2d(2, 1, (1, 0, 0, 0)), {}, (3, 6, 5)),
        (layer.GlobalAvgPool, {}, (3,)),
        (
            lambda: layer.Sequential(layer.Flatten(), layer.Linear(108, 5, False)),
            {"1.W": (108, 5)},
            (5,),
        ),
    ],
)
def test_the_first_call_sizes_the_parameters(make, shapes, output):
    net, dev = make(), device.create_cpu_device(threads=1)
    assert net.get_params() == {}
    assert net(images(dev=dev)).shape == (2, *output)
    assert {name: p.shape for name, p in net.get_params().items()} == shapes
    assert all(p.device is dev and p.stores_grad for p in net.get_params().values())


def test_initial_weights_have_singas_spread():
    conv = called(layer.Conv2d(64, 3), images(32))
    linear = called(layer.Linear(100), tensor.ones((1, 300)))
    spreads = [np.std(np.array(net.W)) for net in (conv, linear)]
    assert_allclose(spreads, np.sqrt([2 / (9 * 32 + 64), 2 / 400]), 0.05)
    assert conv.b.l1() == linear.b.l1() == 0


@pytest.mark.parametrize(
    ("fill", "shape", "variance", "uniform"),
    [
        (initializer.he_normal, (50, 200), 2 / 50, False),
        (initializer.he_uniform, (100, 10, 3, 3), 2 / 90, True),
        (initializer.lecun_normal, (10_000,), 1 / 100, False),
        (initializer.lecun_uniform, (100, 20, 5), 1 / 100, True),
        (initializer.glorot_normal, (100, 10, 3, 3), 2 / 990, False),
        (initializer.glorot_uniform, (50, 200), 2 / 250, True),
        (initializer.xavier, (100, 10, 3, 3), 2 / 110, True),
        (initializer.glorot, (100, 10, 3, 3), 2 / 110, False),
        (initializer.msra, (50, 20, 3, 3), 2 / 50, False),
        (lambda t: initializer.gaussian(t, 10, 30), (10_000,), 2 / 20, False),
        (lambda t: initializer.gaussian(t, fan_out=30), (10_000,), 2 / 30, False),
    ],
)
def test_initializers_have_their_variance_and_distribution(fill, shape, variance, uniform):
    t = tensor.ones(shape, device.create_cpu_device(threads=1))
    assert fill(t) is None
    z = np.array(t) / variance**0.5
    assert_allclose([z.mean(), z.std(), np.mean(z**4) / (1.8 if uniform else 3)], [0, 1, 1], 0, 0.1)
    assert abs(z.std() - 1) < 0.02


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (4, 2, 3, 3), (0, 3)])
def test_orthogonal_makes_the_shorter_side_orthonormal(shape):
    t = tensor.zeros(shape)
    initializer.orthogonal(t, gain=2)
    W = np.array(t).reshape(shape[0], np.prod(shape[1:]))
    gram = min(W @ W.T, W.T @ W, key=len)
    assert_allclose(gram, 4 * np.eye(len(gram)), atol=1e-5)


def test_orthogonal_favours_no_sign():
    t, corners = tensor.zeros((2, 2), device.create_cpu_device(threads=1)), []
    for _ in range(100):
        initializer.orthogonal(t)
        corners.append(np.array(t)[0, 0])
    assert abs(np.mean(corners)) < 0.25


def test_initializers_work_in_a_recorded_step():
    class Restarting(Net):
        def train_one_batch(self, x, y):
            initializer.orthogonal(self.conv.W)
            initializer.eye(self.fc.W)
            initializer.msra(self.fc.b)
            return super().train_one_batch(x, y)

    agree(lambda run: run.train(run.compile(Restarting())))


@pytest.mark.parametrize("transA", [False, True])
@pytest.mark.parametrize("transB", [False, True])
def test_gemm(transA, transB):
    gemm, x = layer.Gemm(4, 0.5, 3, transA, transB), np.arange(6.0).reshape(2, 3)
    given = tensor.from_numpy(x.T if transA else x)
    called(gemm, given).b.set_value(2)
    W = np.array(gemm.W)
    assert gemm.b.shape == (1, 4)
    assert_allclose(np.array(gemm(given)), 0.5 * x @ (W.T if transB else W) + 6, 1e-5, 1e-5)


def test_gemms_bias_may_have_another_shape_or_be_absent():
    x = tensor.ones((2, 3))
    assert called(layer.Gemm(4, bias_shape=(2, 1)), x).b.shape == (2, 1)
    assert list(called(layer.Gemm(4, bias=False), x).get_params()) == ["W"]


@pytest.mark.parametrize(("start", "spread"), [("gaussian", 1), ("uniform", 3**-0.5)])
def test_an_embedding_starts_as_asked_and_sums_repeated_rows(start, spread, training):
    table = layer.Embedding(3, 2000, start)
    y = table(tensor.from_numpy([[2, 0, 2]], device.create_cpu_device(threads=1)))
    assert_allclose(np.std(np.array(table.W)), spread, 0.05)
    assert_array_equal(y, np.array(table.W)[[[2, 0, 2]]])
    assert_array_equal(np.array(autograd.grad(y, [table.W])[0])[:, 0], [1, 0, 2])


def test_initialize_by_hand_makes_new_parameters_each_time():
    conv = layer.Conv2d(2, 1)
    conv.initialize(images())
    first = conv.W
    assert called(conv).W is first
    conv.initialize(images())
    assert conv.W is not first


def test_a_rejected_first_input_sizes_nothing():
    conv = layer.Conv2d(2, 3)
    with pytest.raises(ValueError, match=r"\(2, 2\)|\(1, 5, 2, 2\)"):
        conv(tensor.ones((1, 5, 2, 2)))
    assert called(conv).W.shape == (2, 3, 3, 3)


def test_names_are_dotted_paths_without_the_root():
    net = Chain(a=Block(), b=[Gain(), layer.Sequential(Gain())], c=(Gain(),), d=Chain(d=Gain()))
    states = called(net).get_states()
    assert list(net.get_params()) == [name for name in states if "running" not in name]
    assert set(states) == {
        *("a.conv.W", "a.bn.scale", "a.bn.bias", "a.bn.running_mean", "a.bn.running_var"),
        *("b.0.W", "b.1.0.W", "c.0.W", "d.d.W"),
    }
    assert [t.name for t in states.values()] == list(states)
    assert states["a.conv.W"] is net.a.conv.W
    assert (net.a.bn.name, list(net.d.get_params())) == ("a.bn", ["d.W"])


def test_layers_appended_to_a_list_are_found():
    net = Chain(stages=[])
    net.stages.append(Gain())
    assert list(called(net).get_params()) == ["stages.0.W"]


def test_register_layers_names_by_class_and_position_or_by_key():
    net = layer.Layer()
    net.register_layers(called(Gain()), called(Gain()))
    net.register_layers(called(Gain()))
    net.register_layers(OrderedDict(last=called(Gain())))
    names = list(net.get_params())
    assert (names[:2], len(names), names[3]) == (["Gain_0.W", "Gain_1.W"], 4, "last.W")


def test_a_shared_layer_appears_once():
    shared = Gain()
    net = called(Chain(a=shared, b=shared, c=[shared]))
    assert list(net.get_params()) == ["a.W"]


def test_a_custom_layer_in_singas_style(training):
    net = Chain(a=SingaGain(), b=SingaGain())
    assert net.get_params() == net.get_states() == {}
    called(net).set_params({"a.W": np.array([3]), "b.W": tensor.from_numpy([5.0])})
    assert list(net.get_states()) == ["a.W", "b.W"]
    gradients = autograd.gradients(net.forward(tensor.ones((1,))))
    assert [gradients[id(p)].item() for p in net.get_params().values()] == [5, 3]


def test_a_nested_model_may_list_its_own_parameters():
    class Inner(SingaGain, model.Model):
        pass

    assert list(called(Chain(inner=Inner())).get_params()) == ["inner.W"]


def test_methods_may_come_from_a_mixin():
    class Methods:
        def initialize(self, x):
            self.W = tensor.ones((1,))

        def forward(self, x):
            return self.W, autograd.training

    class Mixed(Methods, model.Model):
        pass

    assert Mixed().forward(None)[1] is True


def test_set_states_copies_into_the_live_tensors():
    source, target = (called(Chain(a=Block(), b=Block())) for _ in range(2))
    weight = target.a.conv.W
    target.set_states({**source.get_states(), "unknown": 1})
    expected = arrays(source.get_states())
    source.a.conv.W.set_value(0)
    assert_same(arrays(target.get_states()), expected)
    assert target.a.conv.W is weight


def test_set_states_may_cover_only_some_layers():
    net = called(Chain(a=Gain(), b=Gain()))
    net.set_states({"b.W": [7]})
    assert (net.a.W.item(), net.b.W.item()) == (2, 7)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda s: s.pop("bn.running_var"), KeyError, "bn.running_var is missing"),
        (lambda s: s.update({"bn.bias": np.ones(4)}), ValueError, r"bn.bias.*\(3,\).*\(4,\)"),
        (lambda s: s.update({"bn.bias": ["a"] * 3}), TypeError, "bn.bias"),
        (lambda s: (s.clear(), s.update(other=1)), KeyError, "none of the names"),
    ],
)
def test_set_states_takes_all_or_nothing(spoil, error, message):
    net = called(Block())
    before = arrays(net.get_states())
    states = {name: t + 1 for name, t in net.get_states().items()}
    spoil(states)
    with pytest.raises(error, match=message):
        net.set_states(states)
    assert_same(arrays(net.get_states()), before)


def test_set_states_before_the_first_call_says_why_it_cannot():
    with pytest.raises(KeyError, match="compile"):
        Block().set_states(called(Block()).get_states())


def test_a_deep_copy_has_its_own_parameters_and_names():
    net = called(Chain(a=Block()))
    twin = copy.deepcopy(net.a)
    assert twin.conv.W.name == "conv.W"
    assert_array_equal(twin.get_params()["conv.W"], net.a.conv.W)
    twin.conv.W.set_value(0)
    assert net.get_params()["a.conv.W"].l1() > 0


def test_batch_norm_updates_its_statistics_only_in_training():
    bn, x = layer.BatchNorm2d(1, 0.25), tensor.from_numpy([[1.0], [3.0]])
    assert_allclose(np.array(bn(x)), x, 1e-4)
    autograd.training = True
    assert_allclose(np.array(bn(x)), [[-1], [1]], 1e-4)
    bn.frozen = True
    bn(x)
    assert (bn.running_mean.item(), bn.running_var.item()) == (0.5, 1.25)


def test_dropout_uses_its_ratio_and_a_fresh_mask(training):
    first, second = (np.array(layer.Dropout(0.75)(tensor.ones((10_000,)))) for _ in range(2))
    assert set(first) == {0, 4}
    assert_allclose([np.mean(first == 0), np.mean(first == second)], [0.75, 0.625], atol=0.03)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: layer.Conv2d(2, 3, activation="rleu"), ValueError, "relu6.*rleu"),
        (lambda: layer.Embedding(3, 2, "zeros"), ValueError, "gaussian, uniform.*zeros"),
        (lambda: layer.Embedding(3, 2).from_pretrained(np.ones((3, 2))), RuntimeError, "compile"),
        (
            lambda: called(layer.Embedding(3, 2), tensor.from_numpy([[0]])).from_pretrained(
                np.ones((2, 3))
            ),
            ValueError,
            r"\(3, 2\), not \(2, 3\)",
        ),
        (lambda: layer.Gemm(2)(images()), ValueError, r"Gemm.*\(2, 3, 6, 6\)"),
        (lambda: initializer.eye(images()), ValueError, r"eye.*\(2, 3, 6, 6\)"),
        (lambda: initializer.orthogonal(tensor.ones((3,))), ValueError, r"orthogonal.*\(3,\)"),
        (lambda: initializer.gaussian(images()), ValueError, "both are 0"),
        (lambda: layer.Linear(0), ValueError, "out_features"),
        (lambda: layer.Linear(2, activation="relu"), TypeError, "no activation"),
        (lambda: layer.BatchNorm2d(0.1), TypeError, "channels.*0.1"),
        (lambda: layer.Upsample(1e308)(images()), ValueError, "scale"),
        (lambda: layer.Dropout(1.5), ValueError, "ratio"),
        (lambda: layer.Sequential(3), TypeError, "Sequential"),
        (lambda: layer.Linear(3, 2)(images()), ValueError, r"Linear.*\(2, 3, 6, 6\).*axis 3"),
        (lambda: layer.Conv2d(2, 1)(np.ones((1, 1, 1, 1))), TypeError, "from_numpy"),
        (lambda: called(layer.Conv2d(2, 1))(images(5)), ValueError, "5 channels"),
        (lambda: layer.RNN(3, 4), NotImplementedError, "RNN.*Conv1d"),
        (lambda: layer.LSTM(3, 4), NotImplementedError, "LSTM.*Conv1d"),
        (lambda: layer.CudnnRNN(hidden_size=4), NotImplementedError, "CudnnRNN.*Conv1d"),
    ],
)
def test_mistakes_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize(
    ("make", "rejected"),
    [
        (lambda: layer.GroupNorm(3), (2, 4, 6, 6)),
        (layer.BatchNorm2d, (1, 5, 1, 1)),
        (lambda: layer.SeparableConv2d(4, 3), (2, 5, 2, 2)),
        (lambda: Chain(a=Block(), b=layer.MaxPool2d(4)), (2, 5, 2, 2)),
    ],
)
def test_a_first_call_that_fails_later_sizes_nothing_either(make, rejected, training):
    net = make()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"\(\d"):
            net.forward(tensor.ones(rejected))
        assert net.get_states() == {}
    shapes = [{k: t.shape for k, t in called(n).get_states().items()} for n in (net, make())]
    assert shapes[0] == shapes[1] != {}


def test_set_states_tells_a_tall_kernel_from_a_wide_one():
    conv = called(layer.Conv2d(2, (1, 3), bias=False))
    with pytest.raises(ValueError, match=r"\(2, 3, 1, 3\), not \(2, 3, 3, 1\)"):
        conv.set_states({"W": np.ones((2, 3, 3, 1))})
