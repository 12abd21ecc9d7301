"""Kancil's steps on its ready-made networks, and on shapes that change."""

import itertools
from collections.abc import Sequence

from benchmarks.networks import LEARNING_RATE, MOMENTUM
from benchmarks.worker import Step
from kancil import autograd, device, layer, model, models, opt, tensor
from kancil.tensor import Tensor


def classifying(name: str, shapes: Sequence[Sequence[int]], recorded: bool, threads: int) -> Step:
    """A step is one call for each shape."""
    dev, net = device.create_cpu_device(threads=threads), models.create(name)
    net.compile([tensor.zeros((1, 3, 32, 32), dev)], is_train=False, use_graph=recorded)

    def step() -> None:
        for shape in shapes:
            net(tensor.ones(shape, dev))

    return step


class _Signal(model.Model):
    def __init__(self) -> None:
        parts = (
            [layer.Conv1d(64, 5, padding=2), layer.BatchNorm1d(), layer.ReLU()] for _ in range(6)
        )
        self.body, self.head = layer.Sequential(*itertools.chain(*parts)), layer.Linear(10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).mean(2))

    def train_one_batch(self, x: Tensor) -> None:
        self.optimizer(
            autograd.softmax_cross_entropy(self.forward(x), tensor.arange(8, device=x.device))
        )


def new_lengths(training: bool, threads: int) -> Step:
    dev, net, lengths = device.create_cpu_device(threads=threads), _Signal(), itertools.count(200)
    net.set_optimizer(opt.SGD(0.01))
    net.compile([tensor.zeros((8, 16, 100), dev)], is_train=training, use_graph=True)
    return lambda: [net(tensor.random((8, 16, next(lengths)), dev)) for _ in range(20)]


def training(name: str, shape: Sequence[int], threads: int) -> Step:
    dev, net = device.create_cpu_device(threads=threads), models.create(name)
    x, y = tensor.randn(shape, device=dev), tensor.randint(0, 1000, shape[0], dev)
    net.set_optimizer(opt.SGD(LEARNING_RATE, MOMENTUM))
    net.compile([x], is_train=True, use_graph=True)
    return lambda: net(x, y)
