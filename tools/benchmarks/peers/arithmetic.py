"""The arithmetic that a training step needs, and how fast this machine can do arithmetic."""

import timeit
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from benchmarks.networks import NETWORKS
from benchmarks.peers import twins

_TRANSPOSED = nn.ConvTranspose2d | nn.ConvTranspose3d


def step_flops(names: Sequence[str]) -> dict[str, int]:
    """For each network, the operations in one step's dense layers and direct convolutions."""
    return {name: _count(name) for name in names}


def _count(name: str) -> int:
    counts = []

    def count(module: nn.Module, inputs: tuple[Tensor], y: Tensor) -> None:
        (x,) = inputs
        swept = x if isinstance(module, _TRANSPOSED) else y
        positions = swept.numel() // swept.shape[-1 if isinstance(module, nn.Linear) else 1]
        passes = 3 if x.requires_grad else 2
        counts.append(2 * passes * module.weight.numel() * positions)

    net = twins.build(name).eval()
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d | _TRANSPOSED | nn.Linear):
            module.register_forward_hook(count)
    batch, *image = NETWORKS[name].shape
    net(torch.zeros(1, *image))
    return batch * sum(counts)


def peak_flops(precision: str) -> float:
    """Operations per second in the fastest of several large matrix products.

    They run as 1x1 convolutions in oneDNN, because PyTorch's BLAS is slow on AMD's processors.
    """
    rates = []
    for width in (256, 512, 1024):
        dtype, rows = getattr(torch, precision), 2048 * torch.get_num_threads()
        x = torch.randn(rows // 64, 8, 8, width, dtype=dtype).permute(0, 3, 1, 2)
        W = torch.randn(width, width, 1, 1, dtype=dtype)
        times = timeit.repeat(lambda x=x, W=W: torch.conv2d(x, W), number=1, repeat=20)
        rates.append(2 * rows * width**2 / min(times))
    return max(rates)
