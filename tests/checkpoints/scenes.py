"""The programs whose checkpoints are in 0.1.0/. They use only what that release has.

Run by that release, this file writes them: for each scene a checkpoint, and what the release then
predicted and trained to.
"""

from pathlib import Path

import numpy as np

from kancil import autograd, device, layer, model, opt, tensor

FOLDER = Path(__file__).parent / "0.1.0"


class Small(model.Model):
    def __init__(self, optimizer=None):
        self.body = [layer.Conv2d(2, 2), layer.BatchNorm2d(activation="tanh"), layer.Dropout(0.2)]
        self.head, self.optimizer = layer.Linear(2), optimizer

    def forward(self, x):
        for stage in self.body:
            x = stage(x)
        return self.head(autograd.flatten(x))

    def train_one_batch(self, x):
        self.optimizer(autograd.reduce_sum(autograd.tanh(self.forward(x) - 1) ** 2))


class Outer(Small):
    def __init__(self, optimizer):
        self.inner, self.head, self.optimizer = Small(), layer.Linear(2), optimizer
        self.first = layer.Sequential(layer.Linear(2))
        self.second = layer.Sequential(self.first[0])

    def forward(self, x):
        return self.head(self.second(self.first(self.inner(x))))


class Gain(layer.Layer):
    def __init__(self, name, value):
        self.W = tensor.Tensor(data=np.float32([value]), stores_grad=True, name=name)

    def forward(self, x):
        return x * self.W


class Named(Small):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.body += [Gain("W", 1), Gain("W", 2), Gain("gain", 0.5)]


def held():
    outer = model.Model()
    outer.inner = Small(opt.Adam(0.05))
    outer.inner.keep = lambda: outer
    return [outer.inner]


def sharing():
    shared = opt.SGD(0.05, 0.9)
    return [Small(shared), Small(shared)]


SCENES = {
    "sgd": lambda: [Small(opt.SGD(opt.StepDecay(0.05, 2, 0.5), 0.9))],
    "rmsprop": lambda: [Small(opt.RMSProp(0.01))],
    "adagrad": lambda: [Small(opt.AdaGrad(0.05))],
    "adamw": lambda: [Small(opt.AdamW(0.05, groups={"head.*": {"lr_scale": 2}}))],
    "accumulating": lambda: [Small(opt.Adam(0.05, accumulate=2, clip_norm=1))],
    "nested": lambda: [Outer(opt.Adam(0.05))],
    "named": lambda: [Named(opt.SGD(0.05, 0.9))],
    "replaced": lambda: [Small(opt.SGD(0.05, 0.9))],
    "held": held,
    "sharing": sharing,
}
SUFFIXES = ".zip", ".safetensors"


def build(scene, use_graph=False):
    dev = device.Device(threads=1)
    x = tensor.from_numpy(np.sin(np.arange(36.0) ** 2).reshape(4, 1, 3, 3), dev)
    nets = SCENES[scene]()
    for net in nets:
        net.compile([x], use_graph=use_graph)
        # Batch norm makes its gradient rounding noise, which Adam would scale up.
        net.get_params()[f"{'inner.' * (scene == 'nested')}body.0.b"].stores_grad = False
    return nets, x


def train(nets, x, steps):
    for _ in range(steps):
        for net in nets:
            net(x)


def outcome(nets, x):
    """The predictions, and all the states after three more steps."""
    seen = []
    for net in nets:
        net.eval()
        seen.append(np.array(net(x)).ravel())
        net.train()
    train(nets, x, 3)
    seen += [np.array(t).ravel() for net in nets for t in net.get_states().values()]
    return np.concatenate(seen)


if __name__ == "__main__":
    FOLDER.mkdir()
    outcomes = {}
    for i, scene in enumerate(SCENES):
        nets, x = build(scene)
        train(nets, x, 3)
        if scene == "replaced":
            nets[0].head = layer.Linear(2)
            train(nets, x, 2)
        for k, net in enumerate(nets):
            for suffix in SUFFIXES if i < 5 else [SUFFIXES[i % 2]]:
                net.save_states(FOLDER / f"{scene}{k}{suffix}", optimizer=net.optimizer)
        outcomes[scene] = outcome(nets, x)
    np.savez(FOLDER / "outcomes.npz", **outcomes)
