"""The workloads of `tools/bench steadiness`."""

import mmap
import time
from pathlib import Path

import numpy as np

from benchmarks.networks import LEARNING_RATE, MOMENTUM
from benchmarks.worker import Step
from kancil import autograd, device, layer, model, models, opt, tensor


def resnet18(threads: int, mode: str, batch: int, magnitude: float = 1) -> Step:
    dev, rng = device.create_cpu_device(threads=threads), np.random.default_rng(0)
    x = tensor.from_numpy(magnitude * rng.standard_normal((batch, 3, 32, 32)), dev)
    labels = tensor.from_numpy(rng.integers(10, size=batch), dev)
    net = models.resnet18(10, small_input=True)
    # A rate of 0 leaves the biases at 0, so that small inputs stay small in every layer.
    net.set_optimizer(opt.SGD(0, MOMENTUM))
    net.compile([x], use_graph=mode == "recorded")
    return lambda: net(x, labels)


class _Small(model.Model):
    def __init__(self) -> None:
        super().__init__()
        self.body = layer.Sequential(
            layer.Conv2d(16, 3, padding=1),
            layer.BatchNorm2d(activation="relu"),
            layer.Conv2d(16, 3, stride=2),
            layer.GlobalAvgPool(),
            layer.Linear(10),
        )

    def forward(self, x: tensor.Tensor) -> tensor.Tensor:
        return self.body(x)

    def train_one_batch(self, x: tensor.Tensor, y: tensor.Tensor) -> tensor.Tensor:
        loss = autograd.softmax_cross_entropy(self.forward(x), y)
        self.optimizer(loss)
        return loss


def long_run(threads: int, mode: str, varies: bool) -> list[tuple[float, int]]:
    """The seconds of a step and the resident bytes, at steps 1,000 and 20,000."""
    dev, rng = device.create_cpu_device(threads=threads), np.random.default_rng(0)
    net = _Small()
    net.set_optimizer(opt.SGD(LEARNING_RATE, MOMENTUM))
    net.graph(mode == "recorded")
    marks, start = [], time.perf_counter()
    for step in range(1, 20_001):
        batch, height, width = rng.integers((2, 8, 8), (9, 41, 41)) if varies else (8, 32, 32)
        x = rng.standard_normal((batch, 3, height, width), np.float32)
        net(tensor.from_numpy(x, dev), tensor.from_numpy(rng.integers(10, size=batch), dev))
        if step % 1000 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            marks.append(((time.perf_counter() - start) / 1000, pages * mmap.PAGESIZE))
            start = time.perf_counter()
    return [marks[0], marks[-1]]
