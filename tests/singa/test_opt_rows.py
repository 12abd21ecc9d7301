"""Where SINGA's optimizers surprise or fail, what Kancil does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kancil import autograd, layer, opt, tensor

pytestmark = pytest.mark.usefixtures("training")

KINDS = [opt.SGD, opt.RMSProp, opt.AdaGrad, opt.Adam]


def moves(optimizer, gradients, step=True):
    """How far each gradient takes one number down."""
    p, path = tensor.Tensor((1,), stores_grad=True), [0]
    for gradient in gradients:
        optimizer.apply("p", p, tensor.from_numpy([float(gradient)]))
        if step:
            optimizer.step()
        path.append(p.item())
    return -np.diff(path)


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_rate_is_a_tenth(kind):
    assert_allclose(tensor.to_numpy(kind().lr_value), [0.1])


def test_epsilon_is_inside_the_root_except_in_adam():
    assert_allclose(moves(opt.AdaGrad(1, epsilon=16), [3]), [3 / 5], 1e-6)
    assert_allclose(moves(opt.RMSProp(1, rho=0.75, epsilon=16), [6]), [6 / 5], 1e-6)
    assert_allclose(moves(opt.Adam(1, epsilon=16), [4]), [4 / 20], 1e-6)


def test_dampening_applies_to_the_first_step_too():
    assert_allclose(moves(opt.SGD(1, momentum=0.5, dampening=0.75), [8, 8]), [2, 3])


def test_apply_without_step_keeps_adam_at_its_first_step():
    stuck, counted = (moves(opt.Adam(1, 0.5, 0.75), [1, 1], step) for step in (False, True))
    assert_allclose([stuck, counted], [[1, 1.5 / 1.75**0.5], [1, 1]], 1e-6)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda epsilon: opt.Adam(1, epsilon=epsilon), 1 / (1 + np.array([8, 4, 2]))),
        (lambda epsilon: opt.RMSProp(1, 0, epsilon), 1 / np.sqrt([9, 5, 3])),
        (lambda epsilon: opt.AdaGrad(1, epsilon), 1 / np.sqrt([9, 6, 5])),
    ],
)
def test_a_scheduled_epsilon_advances(make, expected):
    assert_allclose(moves(make(opt.ExponentialDecay(8, 1, 0.5)), [1, 1, 1]), expected, 1e-5)


@pytest.mark.parametrize("kind", [lambda: opt.SGD(momentum=0.9), *KINDS[1:]])
def test_parentless_layers_share_names_but_no_state(kind):
    def train(optimizers):
        layers, x = [layer.Linear(2), layer.Linear(2), layer.Linear(1)], tensor.ones((1, 3))
        x.device.SetRandSeed(0)
        for _ in range(3):
            loss = layers[2](layers[1](layers[0](x)))
            for p, g in autograd.backward(loss):
                optimizers(p).apply(p.name, p, g)
        assert [net.W.name for net in layers] == ["W"] * 3
        return np.concatenate([tensor.to_numpy(net.W).ravel() for net in layers])

    shared, separate = kind(), {}
    assert_array_equal(train(lambda p: shared), train(lambda p: separate.setdefault(p, kind())))


@pytest.mark.parametrize("kind", KINDS)
def test_weight_decay_leaves_the_callers_gradient(kind):
    p, g = tensor.ones((2,)), tensor.zeros((2,))
    kind(weight_decay=0.5).apply("p", p, g)
    assert g.l1() == 0
    assert p.l1() < 1
