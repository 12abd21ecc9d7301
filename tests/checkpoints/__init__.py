"""What the tests of checkpoints share."""

import resource
from contextlib import contextmanager

import numpy as np

from kancil import autograd, device, layer, model, opt, tensor


class Net(model.Model):
    """It has running statistics, dropout, and enough channels for a blocked layout."""

    def __init__(self, classes=3):
        self.body = [layer.Conv2d(20, 3, padding=1), layer.BatchNorm2d(activation="relu")]
        self.conv, self.drop = layer.Conv2d(16, 3, stride=2), layer.Dropout(0.3)
        self.fc = layer.Linear(classes)

    def forward(self, x):
        x = self.conv(self.body[1](self.body[0](x)))
        return self.fc(self.drop(autograd.flatten(x)))

    def train_one_batch(self, x, y):
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss)
        return out, loss


def trained(steps, seed=0, optimizer=None, use_graph=False, classes=3, **settings):
    """A Net on a device of its own, and the batch on which it took `steps` steps."""
    dev = device.Device(**settings)
    dev.SetRandSeed(seed)
    x = tensor.from_numpy(np.random.default_rng(0).normal(size=(6, 2, 6, 6)), dev)
    y = tensor.from_numpy(np.arange(6) % 3, dev)
    net = Net(classes)
    net.set_optimizer(optimizer or opt.SGD(0.01, momentum=0.9))
    net.compile([x], is_train=True, use_graph=use_graph)
    for _ in range(steps):
        net(x, y)
    return net, x, y


def bits(states):
    return {
        name: bits(value) if isinstance(value, dict) else np.asarray(value).tobytes()
        for name, value in states.items()
    }


def everything(net):
    """The bits of all that a checkpoint can change."""
    random = tensor.Tensor((1,), net.fc.W.device)
    random._slot = net.fc.W.device._random
    return bits({"net": net.get_states(), "opt": net.optimizer.get_states(), "random": random})


@contextmanager
def room_for(size):
    """Writes past `size` bytes of any file fail, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
