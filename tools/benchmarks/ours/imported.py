"""The steps of a network that Kancil imports from PyTorch's export."""

from pathlib import Path

import numpy as np

from benchmarks import exported
from benchmarks.networks import LEARNING_RATE, MOMENTUM, NETWORKS
from benchmarks.worker import Step
from kancil import autograd, device, opt, sonnx, tensor
from kancil.tensor import Tensor


class _Classifier(sonnx.SONNXModel):
    def train_one_batch(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        (out,) = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, target)
        self.optimizer(loss)
        return out, loss


def inference(name: str, folder: str, precision: str, threads: int) -> Step:
    dev = device.create_cpu_device(threads=threads, precision=precision)
    x = tensor.from_numpy(np.load(Path(folder, exported.INPUT)), dev)
    net = _Classifier(Path(folder, exported.MODEL), dev)
    net.compile([x], is_train=False, use_graph=True)
    exported.check(tensor.to_numpy(net(x)[0]), folder, precision)
    return lambda: net(x)


def training(name: str, folder: str, precision: str, threads: int) -> Step:
    dev = device.create_cpu_device(threads=threads, precision=precision)
    x, target = (tensor.from_numpy(array, dev) for array in NETWORKS[name].batch())
    net = _Classifier(Path(folder, exported.MODEL), dev)
    net.set_optimizer(opt.SGD(LEARNING_RATE, MOMENTUM))
    net.compile([x], is_train=True, use_graph=True)
    return lambda: net(x, target)
