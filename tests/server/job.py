"""What each rank runs: `python -m server.job FUNCTION FOLDER [ARGUMENT...]`."""

import copy
import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np

from graph.twins import Doubling, Net, arrays, everything
from kancil import _debug, autograd, device, layer, model, opt, tensor
from kancil._server.launch import launch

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
    if d.global_rank:
        assert a.is_dummy()  # which uses up a serial number on this rank alone
    w = tensor.Tensor(data=np.float32([5 + d.global_rank]), stores_grad=True)
    d(w * (1.0 + 2 * d.global_rank))
    return {"a": a, "b": b, "c": c, "w": w}


def batch(rng, size, dev):
    parts = rng.normal(1, 2, (size, 2, 5, 5)), rng.integers(3, size=size)
    return [tensor.from_numpy(part, dev) for part in parts]


def ragged():
    """Batches of any size, so ranks record at different times, and rank 2 never."""
    d = opt.DistOpt(opt.Adam(0.01, accumulate=2, clip_norm=0.1))
    rank = d.global_rank
    dev = device.create_cpu_device(threads=1 + rank)
    dev.SetRandSeed(rank)
    net, rng = Synchronized(True), np.random.default_rng(rank)
    net.set_optimizer(d)
    net.compile([tensor.zeros((2, 2, 5, 5), dev)], use_graph=rank < 2)
    for step, sizes in enumerate([(2, 2, 2), (2, 0, 1), (3, 2, 0), (0, 0, 0), (2, 0, 4)] * 2):
        net.conv.W.stores_grad = step < 7
        net = copy.deepcopy(net) if step == 5 else net
        net(*batch(rng, sizes[rank], dev), 100)
    return everything(net)


class Gan(model.Model):
    def __init__(self, shared):
        super().__init__()
        self.maker = layer.Sequential(layer.Linear(4), layer.SyncBatchNorm(activation="tanh"))
        self.judge = layer.Linear(1)
        self.optimizer = opt.DistOpt(opt.SGD(0.1, momentum=0.9))
        self.other = self.optimizer if shared else opt.DistOpt(opt.SGD(0.05, momentum=0.5))
        if not shared:
            self.optimizer.params, self.other.params = self.judge, self.maker

    def forward(self, z):
        return self.judge(self.maker(z))

    def train_one_batch(self, z, real):
        fake = self.maker(z)
        self.optimizer(autograd.mse_loss(self.judge(real) - self.judge(fake.data), z[:, :1].data))
        self.other(autograd.mse_loss(self.judge(fake), real[:, :1].data))


def gans():
    states = []
    for use_graph, shared in ((False, False), (True, False), (True, True)):
        net, rng = Gan(shared), np.random.default_rng(0)
        rank, size = net.optimizer.global_rank, net.optimizer.world_size
        dev = device.create_cpu_device(threads=1)
        dev.SetRandSeed(rank)
        net.compile([tensor.zeros((2, 4), dev)], use_graph=use_graph)
        for pair in rng.normal(size=(STEPS, 2, SAMPLES, 4)):
            net(*(tensor.from_numpy(part[rank::size], dev) for part in pair))
        states.append(net.get_states())
    return states


def contained():
    """The optimizer is in a container, and each rank has its own frozen weights."""

    class Holder(Net):
        def train_one_batch(self, x, y):
            self.held["all"][0](autograd.softmax_cross_entropy(self.forward(x), y))

    states = []
    for use_graph in (False, True):
        net, dev, d = Holder(), device.create_cpu_device(threads=1), opt.DistOpt()
        net.bn, net.held = layer.SyncBatchNorm(), {"all": [d]}
        dev.SetRandSeed(d.global_rank)
        net.compile([tensor.zeros((2, 2, 5, 5), dev)], use_graph=use_graph)
        net.conv.W.stores_grad = False
        for _ in range(2):
            whole = batch(np.random.default_rng(0), 4, dev)
            net(*(part[d.global_rank :: d.world_size] for part in whole))
            if d.global_rank == 0:
                net.best = {"optimizer": d}
        states.append(net.get_states())
    return states


def nested():
    """The model with the optimizer is run by another, and has frozen weights."""

    class Outer(model.Model):
        def forward(self, x):
            return self.inner(x)

        def train_one_batch(self, x, y):
            return self.inner.train_one_batch(x, y)

    states = []
    for use_graph in (False, True):
        net, dev, d = Outer(), device.create_cpu_device(threads=1), opt.DistOpt()
        net.inner = Net()
        net.inner.set_optimizer(d)
        dev.SetRandSeed(d.global_rank)
        net.compile([tensor.zeros((2, 2, 5, 5), dev)], use_graph=use_graph)
        net.inner.conv.W.stores_grad = False
        for _ in range(3):
            net(*batch(np.random.default_rng(d.global_rank), 4, dev))
        states.append(net.get_params())
    return states


def late():
    """A frozen layer that is made by the first step, with each rank's own random numbers."""

    class Frozen(layer.Linear):
        def initialize(self, x):
            super().initialize(x)
            self.W.stores_grad = False

    net, dev = Net(), device.create_cpu_device(threads=1)
    net.bn, net.fc = layer.SyncBatchNorm(), Frozen(3)
    net.set_optimizer(opt.DistOpt())
    dev.SetRandSeed(net.optimizer.global_rank)
    for _ in range(2):
        net(*batch(np.random.default_rng(0), 4, dev))
    return everything(net)


def drifting(folder):
    """The error after each thing that rank 0 does alone, and none when all ranks do it."""
    errors = {}
    for how in ("skips", "slows", "loads", "edits", "edits twice", "all load", "restores"):
        d = opt.DistOpt(opt.SGD(0.1, momentum=0.9))
        dev, rng = device.create_cpu_device(threads=1), np.random.default_rng(d.global_rank)
        net, path = Synchronized(False), Path(folder, f"{d.global_rank}.zip")
        net.set_optimizer(d)
        net.compile([tensor.zeros((2, 2, 5, 5), dev)], use_graph=how != "slows")
        net(*batch(rng, 4, dev), 100)
        net.save_states(path, optimizer=d)
        net(*batch(rng, 4, dev), 100)
        if how == "all load" or (how, d.global_rank) == ("skips", 0):
            net.load_states(path, optimizer=d)
        elif (how, d.global_rank) == ("loads", 0):
            net.load_states(path)
        elif (how, d.global_rank) == ("edits", 1):
            net.conv.W.copy_from_numpy(tensor.to_numpy(net.conv.W) * 1.01)
        elif (how, d.global_rank) == ("edits twice", 1):
            for array in [tensor.to_numpy(net.conv.W) * 1.01] * 2:
                net.conv.W.copy_from_numpy(array)
        elif (how, d.global_rank) == ("restores", 0):
            net.set_states({name: tensor.to_numpy(t) for name, t in net.get_states().items()})
        elif (how, d.global_rank) == ("slows", 0):
            d.lr = 0.05
        errors[how] = ""
        try:
            for _ in range(2):
                net(*batch(rng, 4, dev), 100)
        except RuntimeError as error:
            errors[how] = str(error)
    return errors


class Scored(model.Model):
    def __init__(self, loss):
        super().__init__()
        self.body = layer.Sequential(layer.Linear(5), layer.SyncBatchNorm(activation="tanh"))
        self.fc, self.loss = layer.Linear(3), loss

    def forward(self, x):
        return self.fc(self.body(x))

    def train_one_batch(self, x, y):
        self.optimizer(self.loss(self, self.forward(x), y))


def entropy(net, out, y, **options):
    return autograd.softmax_cross_entropy(out, y, **options)


def squares(out):
    return autograd.reduce_sum(out * out, None, 0)


LOSSES = {
    "mean": entropy,
    "ignoring": lambda *given: entropy(*given, ignore_index=1),
    "weighted": lambda *given: entropy(*given, weight=[1, 5, 0.1], ignore_index=0),
    "mixed": lambda net, out, y: (
        entropy(net, out, y) + 0.5 * autograd.l1_loss(out, out.data * 0) + 0.1 * squares(net.fc.W)
    ),
    "by hand": lambda net, out, y: squares(out) / max(out.shape[0], 1),
    # The mean of the ranks' sums is one process's sum over the number of ranks.
    "sum": lambda net, out, y: squares(out) * (0.01 * net.optimizer.world_size),
    "weighed by hand": lambda net, out, y: (
        entropy(net, out, y) * (out.shape[0] * net.optimizer.world_size / 8)
    ),
}
UNCLEAR = {
    "root": lambda net, out, y: autograd.sqrt(squares(out) / out.shape[0]),
    "inner": lambda net, out, y: squares(autograd.reduce_mean(out, [0], 0)),
    "hosted": lambda net, out, y: Doubling()(entropy(net, out, y))[0],
}


def split_unevenly(loss, use_graph, cuts):
    net, rng = Scored(loss), np.random.default_rng(0)
    net.set_optimizer(d := opt.DistOpt(opt.SGD(0.2, momentum=0.5)))
    dev = device.create_cpu_device(threads=1)
    net.compile([tensor.zeros((2, 4), dev)], use_graph=use_graph)
    for cut in cuts:
        own = slice(None) if d.world_size == 1 else [slice(cut), slice(cut, None)][d.global_rank]
        whole = rng.normal(size=(8, 4)), rng.integers(3, size=8)
        net(*(tensor.from_numpy(part[own], dev) for part in whole))
    return everything(net)


def uneven():
    return {
        name: [split_unevenly(loss, use_graph, (1, 6, 4, 6, 0, 8)) for use_graph in (False, True)]
        for name, loss in LOSSES.items()
    }


def unclear():
    errors = {}
    for (name, loss), use_graph in itertools.product(UNCLEAR.items(), (False, True)):
        split_unevenly(loss, use_graph, [4])
        try:
            split_unevenly(loss, use_graph, [2])
        except RuntimeError as error:
            errors[f"{name} {use_graph}"] = str(error)
    return errors


class Recurrent(model.Model):
    """Carries a state for each of its samples. Only rank 0's body has to run at every call."""

    def __init__(self, how):
        super().__init__()
        self.cell, self.fc, self.how, self.calls = layer.Linear(5), layer.Linear(3), how, 0
        self.optimizer = opt.DistOpt(opt.SGD(0.2, momentum=0.5, accumulate=2, params=self.cell))
        self.other = opt.DistOpt(opt.SGD(0.1, accumulate=3, params=self.fc))
        self.h = tensor.zeros((8 // self.optimizer.world_size, 5))
        if how == "buffer":
            self.register_buffer("h", self.h)

    def forward(self, x):
        return self.fc(autograd.tanh(self.cell(x) + self.h))

    def train_one_batch(self, x, y):
        self.optimizer(entropy(self, self.forward(x), y))
        self.other(entropy(self, self.forward(x), y))
        h = autograd.tanh(self.cell(x) + self.h).data
        if self.how == "in place":
            self.h.copy_data(h)
        else:
            self.h = h
        if self.optimizer.global_rank == 0:
            self.calls += 1


def recurred(how, use_graph, path=None, loaders=()):
    device.get_default_device().SetRandSeed(0)
    net = Recurrent(how)
    rank, size = net.optimizer.global_rank, net.optimizer.world_size
    net.compile([tensor.zeros((8 // size, 4))], use_graph=use_graph)
    if rank in loaders:
        net.load_states(path)
    for x in np.random.default_rng(0).normal(size=(7, 8, 4))[:, rank::size]:
        net(tensor.from_numpy(x), tensor.from_numpy(x[:, :3].argmax(1)))
    return net


def carrying():
    kinds = itertools.product(("in place", "assigned", "buffer"), (False, True))
    return [recurred(*kind).get_params() for kind in kinds]


def carrying_on(folder):
    """From the start, from a checkpoint that all ranks load, and from one that rank 0 does."""
    net, path = recurred("in place", True), Path(folder, "saved.zip")
    if net.optimizer.global_rank == 0:
        net.save_states(path)
    net.optimizer.all_reduce(tensor.zeros((1,)))
    net.optimizer.wait()
    later = [recurred("in place", True, path, loaders) for loaders in ([0, 1], [0])]
    return [each.get_states() for each in (net, *later)]


def masks():
    """What ranks with one seed draw: in layers, in steps, and outside them."""

    class Noisy(model.Model):
        def __init__(self):
            super().__init__()
            self.fc = layer.Linear(2)

        def train_one_batch(self, x):
            self.fc(x)
            return autograd.dropout(x), x.clone().gaussian(0, 1)

    opt.DistOpt()
    dev, found = device.create_cpu_device(threads=1), {"own": [], "common": []}
    x = tensor.ones((8, 8), dev)
    for use_graph in (False, True):
        net = Noisy()
        net.graph(use_graph)
        found["own"] += [net(x) for _ in range(3)]
        found["common"] += [net.fc.W, x.clone().bernoulli(0.5)]
    autograd.training = True
    found["own"].append(autograd.dropout(x))
    return found


def resumed(folder):
    """Three steps after a checkpoint that all ranks have loaded, and that rank 0 alone has."""
    results = []
    for loaders in ([], [0, 1], [0]):
        net, rng = Net(0.3), np.random.default_rng(0)
        net.bn = layer.SyncBatchNorm()
        net.set_optimizer(d := opt.DistOpt(opt.Adam(0.01, accumulate=2)))
        dev, path = device.create_cpu_device(threads=1), Path(folder, "saved.zip")
        net.compile([tensor.zeros((2, 2, 5, 5), dev)], use_graph=True)
        if d.global_rank in loaders:
            net.load_states(path, optimizer=d)
        for _ in range(3):
            net(*batch(rng, 4, dev))
        if not loaders and d.global_rank == 0:
            net.save_states(path, optimizer=d)
        d.all_reduce(tensor.zeros((1,)))
        d.wait()
        results.append(everything(net))
    return results


def offset_batch(mean):
    x, dy = np.random.default_rng(0).normal(size=(2, 7, 3, 4, 5))
    return np.float32(x + mean + np.arange(7).reshape(7, 1, 1, 1)), np.float32(dy)


def offset():
    """Three ranks hold 5, 0 and 2 samples that lie far from zero; then all hold none."""
    part = [slice(5), slice(0), slice(5, 7)][opt.DistOpt().global_rank]
    autograd.training, found = True, {}
    for mean in (0, 1000):
        x, dy = (tensor.from_numpy(a[part]) for a in offset_batch(mean))
        norm = layer.SyncBatchNorm(momentum=0.25)
        y = norm(x)
        gradients = autograd.grad(y, [x, norm.scale, norm.bias], dy)
        norm(tensor.zeros((0, 3, 4, 5)))
        found[mean] = [y, *gradients, norm.running_mean, norm.running_var]
    return found


def forking():
    """Rank 1's children exit, raise and try to train. Gives their statuses and one more sum."""
    d, statuses = opt.DistOpt(), []
    t = tensor.ones((1,))
    for act in (sys.exit, lambda: t.reshape(7), lambda: d.all_reduce(t)) * d.global_rank:
        if not (child := os.fork()):
            act()
            os._exit(0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    d.all_reduce(t)
    d.wait()
    return {"statuses": np.array(statuses), "sum": t}


def failing_early(how):
    """One rank raises before it has made a DistOpt."""
    if how == "in MPI":
        import mpi4py.MPI  # noqa: F401
    if launch(os.environ).local_rank == 1:
        raise OSError("no data")
    opt.DistOpt()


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
