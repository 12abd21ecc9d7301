"""Plays one scenario eagerly and recorded, and compares all that a user could see."""

import warnings
from collections.abc import Mapping
from contextlib import contextmanager
from unittest import mock

import numpy as np

from kancil import autograd, device, layer, model, opt, tensor
from kancil._graph.passes import options

CLASSES = 3
BODIES = []  # the id of each Net, whenever its body runs


class Net(model.Model):
    """A small tanh network, which has no ties for rounding to break."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv = layer.Conv2d(4, 3, padding=1, bias=False)
        self.bn = layer.BatchNorm2d(activation="tanh")
        self.drop = layer.Dropout(dropout)
        self.fc = layer.Linear(CLASSES)
        BODIES[:] = [other for other in BODIES if other != id(self)]

    def features(self, x):
        return autograd.flatten(self.drop(self.bn(self.conv(x))))

    def forward(self, x):
        BODIES.append(id(self))
        return self.fc(self.features(x))

    def train_one_batch(self, x, y):
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss)
        return out, loss


class ByHand(Net):
    def train_one_batch(self, x, y):
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        for p, g in autograd.backward(loss):
            self.optimizer.apply(p.name, p, g)
        self.optimizer.step()
        return out, loss


def bodies(net):
    return BODIES.count(id(net))


class Doubling(autograd.Operator):
    def forward(self, x):
        return tensor.from_numpy(2 * tensor.to_numpy(x), x.device)

    def backward(self, dy):
        return tensor.from_numpy(2 * tensor.to_numpy(dy), dy.device)


def arrays(tree, path=""):
    """Copies of the tensors and numbers in nested containers, by their paths."""
    if isinstance(tree, Mapping | list | tuple):
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {k: v for key, item in items for k, v in arrays(item, f"{path}/{key}").items()}
    return {} if tree is None else {path: np.array(tree)}


def everything(net):
    return arrays([net.get_states(), net.optimizer and net.optimizer.get_states()])


def assert_same(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for key, wanted in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (wanted.shape, wanted.dtype), key
        error, size = np.linalg.norm(actual[key] - wanted), np.linalg.norm(wanted)
        assert error <= tolerance * max(size, 1), f"{key} is off by {error} in {size}"


@contextmanager
def without(*passes):
    with mock.patch.object(options, "disabled", set(passes)):
        yield


class Run:
    """A device, a source of batches and a log, the same in both modes."""

    def __init__(self, use_graph=False, memory_limit=None, **settings):
        self.use_graph, self.memory_limit = use_graph, memory_limit
        self.dev = device.create_cpu_device(**{"threads": 1, **settings})
        self.rng = np.random.default_rng(0)
        self.models, self.seen = [], []

    def normal(self, *shape):
        return tensor.from_numpy(self.rng.standard_normal(shape), self.dev)

    def batch(self, size=4, shape=(2, 5, 5)):
        labels = self.rng.integers(CLASSES, size=size)
        return self.normal(size, *shape), tensor.from_numpy(labels, self.dev)

    def compile(self, net=None, optimizer=None, shape=(2, 5, 5)):
        net = Net() if net is None else net
        net.set_optimizer(optimizer or opt.SGD(0.05, momentum=0.9))
        x = tensor.zeros((4, *shape), self.dev)
        net.compile([x], use_graph=self.use_graph, memory_limit=self.memory_limit)
        self.models.append(net)
        return net

    def see(self, value):
        self.seen.append(arrays(value))
        return value

    def train(self, net, steps=3, *extra):
        net.train()
        for _ in range(steps):
            self.see(net(*self.batch(), *extra))

    def predict(self, net, calls=2):
        net.eval()
        for _ in range(calls):
            self.see(net(self.batch()[0]))

    def log(self):
        return arrays([self.seen, [everything(net) for net in self.models]])


def programs(net):
    """The model's recorded programs, the most recently used first."""
    return list(dict.fromkeys(step.program for step in net._replayer.recorded))


def play(scenario, use_graph, **settings):
    run = Run(use_graph, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scenario(run)
    return run


def agree(scenario, tolerance=1e-5, replays=True, **settings):
    """Unless told otherwise, it also checks that the recorded run did not fall back to eager."""
    eager, recorded = play(scenario, False, **settings), play(scenario, True, **settings)
    assert_same(recorded.log(), eager.log(), tolerance)
    assert any(programs(net) for net in recorded.models) or not replays
    return recorded


class Weighted(Net):
    """Its loss is scaled by what `gain` gives."""

    def train_one_batch(self, x, y):
        loss = autograd.softmax_cross_entropy(self.forward(x), y) * float(self.gain())
        self.optimizer(loss)
        return loss


def weighted(gain, **attributes):
    net = type("Case", (Weighted,), {"gain": gain})()
    for name, value in attributes.items():
        setattr(net, name, value)
    return net
