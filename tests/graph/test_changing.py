"""Shapes and Python numbers that change from call to call."""

import math

import numpy as np
import pytest

from graph.twins import bodies, programs
from kancil import layer, model, tensor
from kancil._graph import shelf


class Signal(model.Model):
    def __init__(self, weigh=lambda x, t: x):
        self.conv, self.norm, self._weigh = layer.Conv1d(32, 3), layer.BatchNorm1d(), weigh
        self.compile([tensor.zeros((1, 32, 8))], is_train=False, use_graph=True)

    def forward(self, x, t=0):
        return self._weigh(self.norm(self.conv(x)), t)


def check(net, length, *numbers):
    x = tensor.randn(1, 32, length)
    actual = net(x, *numbers).numpy()
    np.testing.assert_allclose(actual, net.forward(x, *numbers).numpy(), 1e-4, 1e-4)


def test_only_shapes_that_recur_are_recorded():
    net = Signal()
    for length in range(10, 50):
        check(net, length)
    assert len(programs(net)) == 2
    for length in range(10, 50):
        check(net, length)
    assert len(programs(net)) == 40


def test_recordings_share_packed_weights_and_follow_their_changes():
    net = Signal()
    for scale in 1, 2:
        net.conv.W.copy_from(net.conv.W * scale)
        for length in [20, 21, 22, 23] * 2:
            check(net, length)
        copies = [{*map(id, program.early.copies())} for program in programs(net)]
        assert len(set().union(*copies)) < sum(map(len, copies)) / 2


def test_a_full_shelf_gives_up_only_what_has_fallen_out_of_use(monkeypatch):
    monkeypatch.setattr(shelf, "_MOST_STEPS", 10)
    net = Signal()
    for length in [*range(10, 22)] * 3:
        check(net, length)
    kept = set(programs(net))
    for length in [*range(10, 22)] * 10:
        check(net, length)
    assert set(programs(net)) == kept and len(kept) == 10
    for _ in range(60):
        check(net, 99)
    assert len(set(programs(net)) - kept) == 1


def caught(pole):
    def weigh(x, t):
        try:
            1 / (t - pole)
        except ZeroDivisionError:
            return x * 7
        return x * t

    return weigh


def iterated(x, t):
    for _ in range(40):
        t = (t + t) / 2
    return x * t


@pytest.mark.parametrize(
    ("weigh", "replays"),
    [
        (lambda x, t: x * t + 1 / (t + 1), True),
        (lambda x, t: x * np.sqrt(t / 50) if t > 20 else x - t, True),
        (lambda x, t: x * tensor.full((1,), t), True),
        (lambda x, t: x * (t & 3) * (t == 5 + 0j), True),
        (lambda x, t: x * isinstance(2 ** (4 - t), int), True),
        (caught(1), True),
        (caught(9), True),
        (iterated, True),
        (lambda x, t: x * math.cos(t), False),
        (lambda x, t: x * [1, 2, 3][t % 3], False),
        (lambda x, t: x[..., : t % 4 + 1], False),
    ],
)
def test_a_number_that_changes_is_never_stale(weigh, replays):
    net = Signal(weigh)
    for t in range(50):
        check(net, 12, t)
    assert not replays or bodies(net) < 8
