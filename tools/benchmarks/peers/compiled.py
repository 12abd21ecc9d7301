"""A plain PyTorch training loop on a public model, eager or with a backend of `torch.compile`."""

import torch
from torch.nn import functional as F

from benchmarks.networks import LEARNING_RATE, MOMENTUM
from benchmarks.peers.steps import memory_format
from benchmarks.public import PUBLIC
from benchmarks.worker import Step


def training(name: str, layout: str, backend: str | None) -> Step:
    torch.manual_seed(0)
    shape = PUBLIC[name].shape
    form = memory_format(len(shape), layout)
    net, x = PUBLIC[name].build().train().to(memory_format=form), torch.randn(shape)
    x = x.contiguous(memory_format=form)
    optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATE, MOMENTUM, fused=True)
    if backend:
        options = {"strict": True} if backend == "kancil" else None
        net = torch.compile(net, backend=backend, options=options)
    labels = []

    def step() -> None:
        y = net(x)
        y = getattr(y, "logits", y)
        if not labels:
            labels.append(torch.randint(y.shape[1], y[:, 0].shape))
        F.cross_entropy(y, labels[0]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
