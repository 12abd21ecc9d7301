"""What each rank runs: `python -m server.job FUNCTION FOLDER [ARGUMENT...]`."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

from graph.twins import Doubling, Net, arrays, everything
from kancil import _debug, autograd, device, layer, opt, tensor

SAMPLES, STEPS = 12, 6


class Synchronized(Net):
    def __init__(self, hosted):
        super().__init__()
        self.hosted = hosted
        self.bn = layer.SyncBatchNorm(activation="tanh")
        self.second = layer.Sequential(layer.Conv2d(8, 3), layer.SyncBatchNorm(momentum=0.1))

    def features(self, x):
        h = self.bn(self.conv(x))
        h = Doubling()(h)[0] if self.hosted else h
        return autograd.flatten(autograd.clip(self.second(h), -30, 30))

    def train_one_batch(self, x, y, threshold):
        loss = autograd.softmax_cross_entropy(self.forward(x), y)
        self.optimizer.backward_and_update(loss, threshold)
        return loss


def trained(use_graph, threshold, hosted=False, **settings):
    """Each rank starts from weights of its own, and takes its share of every batch."""
    optimizer = opt.DistOpt(opt.SGD(0.1, momentum=0.9, **settings))
    rank, size = optimizer.global_rank, optimizer.world_size
    dev = device.create_cpu_device(threads=1)
    dev.SetRandSeed(rank)
    net, rng = Synchronized(hosted), np.random.default_rng(0)
    net.set_optimizer(optimizer)
    net.compile([tensor.zeros((2, 2, 5, 5), dev)], use_graph=use_graph)
    for step in range(STEPS):
        batch = rng.normal(1, 2, (SAMPLES, 2, 5, 5)), rng.integers(3, size=SAMPLES)
        optimizer.lr = 0.1 / (1 + step)
        net(*(tensor.from_numpy(part[rank::size], dev) for part in batch), threshold)
    return everything(net)


def training():
    return [
        trained(False, 100),
        trained(True, 100),
        trained(True, 10**6, accumulate=2, clip_norm=0.5),
        trained(True, 0, hosted=True),
    ]


def unequal():
    """cases: three ranks hold [1, 2, 3], [10] and nothing."""
    rank = opt.DistOpt().global_rank
    values = np.array([[1, 2, 3], [10], []][rank], np.float32).reshape(-1, 1)
    autograd.training = True
    x, norm = tensor.from_numpy(values), layer.SyncBatchNorm(momentum=1)
    y = norm(x)
    (dx,) = autograd.grad(y, [x], tensor.from_numpy(values**2))
    return {"y": y, "dx": dx, "mean": norm.running_mean, "variance": norm.running_var}


def by_hand():
    """SINGA's explicit calls, on layers outside any Model."""
    d = opt.DistOpt(opt.SGD(1.0))
    a, b, c = (
        tensor.from_numpy(np.full(s, d.global_rank + 1.0)) for s in (3, (2, 2), (1, 9, 2, 2))
    )
    c = _debug.arranged(c, ["plain", "blocked8"][d.global_rank % 2])
    d.all_reduce(a.data)
    d.fused_all_reduce([b.data], send=False)
    d.fused_all_reduce([c.data])
    d.wait()
    autograd.training = True
    w = tensor.Tensor(data=np.float32([5 + d.global_rank]), stores_grad=True)
    d(w * (1.0 + 2 * d.global_rank))
    return {"a": a, "b": b, "c": c, "w": w}


def placement():
    threads = device.get_default_device().threads
    return {"threads": threads, "cpus": np.array(sorted(os.sched_getaffinity(0)))}


def failing(how):
    """Rank 1 fails at its third step, and rank 0 would train for ever."""
    d = opt.DistOpt()
    autograd.training = True
    w, v = (tensor.Tensor((1,), stores_grad=True, name=name) for name in "wv")
    for step in range(10**9):
        if (step, d.global_rank) == (2, 1):
            print("about to fail", flush=True)
            {
                "raises": lambda: w.reshape(7),
                "exits": lambda: sys.exit(3),
                "finishes": sys.exit,
                "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "interrupted": lambda: os.kill(os.getpid(), signal.SIGINT),
                "diverges": lambda: d(v * 2),
            }[how]()
        d(w * 2)


if __name__ == "__main__":
    name, folder, *arguments = sys.argv[1:]
    results = arrays(globals()[name](*arguments))
    np.savez(Path(folder, f"{opt.DistOpt().global_rank}.npz"), **results)
