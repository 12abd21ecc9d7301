"""A term that cannot be differentiated makes backward raise, and other uses of it work."""

import copy
import json
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kancil import autograd, handles, layer, model, opt, tensor
from kancil.autograd import grad, reduce_mean

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture
def net():
    made = layer.Sequential(layer.Linear(4), layer.Sigmoid(), layer.Linear(3))
    made(tensor.ones((1, 3)))
    return made


@pytest.fixture
def x():
    return tensor.from_numpy(np.random.default_rng(0).normal(size=(5, 3)))


def slopes(loss):
    return [np.array(g) for _, g in autograd.backward(loss)]


def assert_same_slopes(loss, expected):
    for a, b in zip(slopes(loss), slopes(expected), strict=True):
        assert_allclose(a, b, 1e-5, 1e-7)


def in_place(g):
    total = tensor.Tensor((1, 1), requires_grad=False)
    total += reduce_mean(g * g)
    return total


PENALTIES = {
    "norm": lambda g: reduce_mean((autograd.sqrt(autograd.reduce_sum(g**2, 1)) - 1) ** 2),
    "input of a loss": lambda g: autograd.mse_loss(g, tensor.zeros(g.shape)),
    "target of a loss": lambda g: autograd.l1_loss(tensor.zeros(g.shape), g),
    "product": lambda g: reduce_mean(g @ g.T()),
    "trained factor": lambda g: reduce_mean(g) * tensor.Tensor(data=[1.0], stores_grad=True),
    "number": lambda g: 10 * g.l2(),
    "in place": in_place,
    "through a layer": lambda g: reduce_mean(layer.Linear(2)(g) ** 2),
    "shifted, through a layer": lambda g: reduce_mean(layer.Linear(2)(2 * g + 1) ** 2),
    "less a target, through a layer": lambda g: reduce_mean(layer.Linear(2)(g - g.data * 2)),
    "saliency": lambda g: reduce_mean(layer.Linear(2)(g * tensor.ones(g.shape))),
    "through two layers": lambda g: reduce_mean(layer.Linear(2)(layer.Linear(1)(g) + g.data)),
}
GRADIENTS = {
    "grad": lambda net, x: grad(net(x), [x])[0],
    "backward": lambda net, x: autograd.gradients(reduce_mean(net(x)))[id(net[0].W)],
    "creator": lambda net, x: net(x).creator.backward(x)[0],
}


@pytest.mark.parametrize("source", GRADIENTS)
@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_penalty_on_a_gradient_raises_before_any_update(net, x, source, penalty):
    before = np.array(net[2].W)
    loss = reduce_mean(net(x)) + PENALTIES[penalty](GRADIENTS[source](net, x))
    assert np.isfinite(loss.item())
    with pytest.raises(RuntimeError, match=r"create_graph.*\.data"):
        opt.SGD()(loss)
    assert_array_equal(net[2].W, before)


def test_a_penalty_raises_in_a_recorded_step(x):
    class Critic(model.Model):
        def __init__(self):
            super().__init__()
            self.fc, self.optimizer = layer.Linear(1), opt.SGD()

        def forward(self, x):
            return self.fc(x)

        def train_one_batch(self, x):
            (g,) = grad(self.forward(x), [x])
            self.optimizer(reduce_mean(self.forward(x)) + reduce_mean(g * g))

    critic = Critic()
    critic.compile([x], use_graph=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        critic(x)


def test_a_second_derivative_raises(x):
    for finish in (lambda g: g, lambda g: g + x):
        with pytest.raises(RuntimeError, match="create_graph"):
            grad(finish(grad(x**3, [x])[0]), [x])


STEPS = {
    "sign": autograd.sign,
    "plain": lambda g: g,
    "by its length": lambda g: g / autograd.sqrt(autograd.reduce_sum(g * g, 1)),
    "by a number": lambda g: g / g.l2(),
}


@pytest.mark.parametrize("step", STEPS)
def test_adversarial_examples_train(net, x, step):
    moved = x
    for _ in range(3):
        (g,) = grad(reduce_mean(net(moved) ** 2), [moved])
        moved = autograd.clip(moved + 0.1 * STEPS[step](g), -1, 1)
    assert_same_slopes(*(autograd.mse_loss(net(v) + v, v) for v in (moved, moved.data)))


def test_a_perturbation_that_is_kept_apart_trains(net, x):
    x.requires_grad, delta, velocity = False, tensor.zeros(x.shape), tensor.zeros(x.shape)
    for _ in range(3):
        (g,) = grad(reduce_mean(net(x + delta) ** 2), [delta])
        velocity = 0.9 * velocity + g
        delta = autograd.clip(delta - 0.1 * velocity, -1, 1)
    for step in (delta, g / (g.l2() + 1e-8)):
        assert_same_slopes(*(reduce_mean(net(v + x)) for v in (step, step.data)))


def test_an_attack_on_a_frozen_network_may_keep_its_input(net, x):
    for p in net.get_params().values():
        p.stores_grad = False
    (g,) = grad(net(x), [x])
    assert_array_equal(*(grad(net(x + v), [x])[0] for v in (g, g.data)))


def test_gradient_descent_by_hand_needs_no_detaching():
    a, b = tensor.ones((1,)), tensor.ones((1,))
    for _ in range(3):
        da, db = grad(a * a + b * b, [a, b])
        a, b = a - 0.25 * da, b - 0.25 * db
    assert (a.item(), b.item()) == (0.125, 0.125)


def test_constants_made_from_a_gradient_are_no_penalty(net, x):
    (g,) = grad(net(x), [x])
    overwritten = grad(net(x), [x])[0].set_value(2)
    for constant in (g.data, g > 0, autograd.sign(g), overwritten, grad(x * x, [x])[0]):
        assert_same_slopes(*(reduce_mean(net(x) * v) for v in (constant, constant.data)))


NUMBERS = {
    "average": lambda y, W: 100 * tensor.average(y**2),
    "l1": lambda y, W: y.l1(),
    "l2": lambda y, W: W.l2(),
    "arithmetic": lambda y, W: abs(-(1 - W.l2() ** 2 / 3)) + 2 ** y.l1(),
    "sum": lambda y, W: sum(t.l2() for t in (y, W)),
    "numpy": lambda y, W: np.float32(2) * (np.float64(3) * np.sqrt(W.l2())),
}
USES = {
    "added": lambda y, n: reduce_mean(y) + n,
    "reflected": lambda y, n: n - reduce_mean(y),
    "in place": lambda y, n: reduce_mean(y).__iadd__(n),
    "function": lambda y, n: tensor.add(reduce_mean(y), n),
    "via a constant": lambda y, n: reduce_mean(y) + tensor.Tensor((1,), requires_grad=False) * n,
    "bound": lambda y, n: reduce_mean(autograd.clip(y, None, n)),
    "before a layer": lambda y, n: reduce_mean(layer.Linear(1)(y / n)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("number", NUMBERS)
def test_a_number_taken_from_the_tape_raises_in_a_loss(net, x, number, use):
    y = net(x)
    with pytest.raises(RuntimeError, match=r"reduce_mean.*float\(\)"):
        opt.SGD()(USES[use](y, NUMBERS[number](y, net[0].W)))


def test_a_number_raises_for_an_input_that_it_depends_on(x):
    other = x.data
    with pytest.raises(RuntimeError, match="average"):
        grad(x + tensor.average(x * x), [x])
    assert_array_equal(grad(x + tensor.average(other * other), [x])[0], np.ones(x.shape))


def test_such_a_number_is_otherwise_a_float(net):
    W = net[0].W.set_value(-0.5)
    n = W.l1()
    assert isinstance(n, float) and n == 0.5 and 0 < n < 1 and hash(n) == hash(0.5)
    assert (f"{n:.2f}", str(n), repr([n]), json.dumps(n)) == ("0.50", "0.5", "[0.5]", "0.5")
    assert pickle.loads(pickle.dumps(n)) == copy.deepcopy(n) == np.mean([n, n]) == 0.5
    assert_array_equal(np.ones(2) * n, [0.5, 0.5])
    W /= n
    assert_array_equal(slopes(autograd.reduce_sum(W * W))[0], np.full(W.shape, -2))


def test_a_number_keeps_no_tape_alive(net, x):
    y = net(x)
    number, node = tensor.average(y), weakref.ref(y.creator)
    del y
    assert node() is None and np.isfinite(number)


def test_numbers_without_a_gradient_to_lose_are_constants(net, x):
    with autograd.no_grad():
        untracked = net[0].W.l2()
    for n in (untracked, float(net(x).l2()), x.l2(), tensor.average(net(x) > 0)):
        assert_same_slopes(*(reduce_mean(net(x) * v) for v in (n, float(n))))
    y = net(x)
    assert len(slopes(reduce_mean(y * (y > tensor.average(y))))) == 4


def test_a_target_trains_unless_it_came_from_eval_mode(net, x):
    assert_same_slopes(autograd.mse_loss(x, net(x)), autograd.mse_loss(net(x), x))
    teacher = layer.Linear(3)
    autograd.training = False
    t = teacher(x)
    autograd.training = True
    assert len(slopes(autograd.softmax_cross_entropy(net(x), autograd.softmax(t)))) == 4


def test_trained_class_weights_raise(net, x):
    labels, weight = tensor.from_numpy([0, 1, 2, 0, 1]), tensor.ones((3,))
    assert len(slopes(autograd.softmax_cross_entropy(net(x), labels, weight=weight))) == 4
    weight.stores_grad = True
    with pytest.raises(RuntimeError, match="class weights"):
        slopes(autograd.softmax_cross_entropy(net(x), labels, weight=weight))


def test_a_parameter_held_by_an_operator_raises(net, x):
    class Shift(autograd.Operator):
        def __init__(self, by):
            self.by = by

        def forward(self, x):
            return x + self.by

        def backward(self, dy):
            return dy

    assert len(slopes(reduce_mean(Shift(net[2].b.data)(net(x))[0]))) == 4
    with pytest.raises(RuntimeError, match="Operator Shift holds"):
        slopes(reduce_mean(Shift(net[2].b)(net(x))[0]))


def test_a_result_of_a_handle_raises_in_a_loss():
    x, conv = tensor.random((2, 2, 4, 4)), layer.Conv2d(2, 1)
    stats = [tensor.ones((2,)) for _ in range(4)]
    norm = handles.BatchNormHandle(0.1, x)
    for function, cause in [
        (lambda h: handles.CpuConvForward(x, conv.W, None, conv.handle), "handles"),
        (lambda h: handles.CpuPoolingForward(handles.PoolingHandle(h, 1, 1, 0), h), "handles"),
        (lambda h: handles.CpuBatchNormForwardTraining(norm, h, *stats)[0], "handles"),
        (lambda h: handles.CpuConvBackwardx(x, conv.W, x, conv.handle), "create_graph"),
    ]:
        h = conv(x)
        with pytest.raises(RuntimeError, match=cause):
            slopes(reduce_mean(h + function(h)))
