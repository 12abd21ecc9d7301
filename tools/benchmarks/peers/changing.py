"""PyTorch on lengths that it has never seen."""

import itertools

import torch
from torch import nn

from benchmarks.worker import Step


def new_lengths(training: bool, threads: int) -> Step:
    parts = (
        [nn.Conv1d(n, 64, 5, padding=2), nn.BatchNorm1d(64), nn.ReLU(True)] for n in [16] + [64] * 5
    )
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10)
    net, lengths = (
        nn.Sequential(*itertools.chain(*parts), *head).train(training),
        itertools.count(200),
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.01, fused=True)

    @torch.set_grad_enabled(training)
    def call() -> None:
        y = net(torch.rand(8, 16, next(lengths)))
        if training:
            nn.functional.cross_entropy(y, torch.arange(8)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return lambda: [call() for _ in range(20)]
