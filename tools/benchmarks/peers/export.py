"""PyTorch's ONNX export of a twin, for the `inference` and `imported` suites."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import exported
from benchmarks.networks import NETWORKS
from benchmarks.peers import twins


@torch.no_grad()
def export(name: str, batch: int, folder: str, fold: bool = True, size: Sequence[int] = ()) -> None:
    """Write the files of `benchmarks.exported` into `folder`. `fold` drops the batch norms."""
    net = twins.build(name)
    x = torch.from_numpy(NETWORKS[name].resized(size).batch()[0])
    # Like a trained network: statistics that fit the activations, and no zero bias to drop.
    # Positive biases also keep a random network from amplifying bfloat16's rounding.
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.uniform_(0.3, 0.7)
            module.bias.uniform_(0.3, 0.7)
    net(x[:2])
    net.eval()
    x = x[:batch]
    np.savez(Path(folder, exported.STATES), **twins.kancil_states(net))
    np.save(Path(folder, exported.INPUT), x.numpy())
    np.save(Path(folder, exported.OUTPUT), net(x).numpy())
    # The tracing exporter is deprecated, but gives the same convolutions many times sooner.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        warnings.filterwarnings("ignore", ".*instance_norm")  # it has no running statistics
        torch.onnx.export(
            net,
            (x,),
            Path(folder, exported.MODEL),
            input_names=["x"],
            dynamo=False,
            do_constant_folding=fold,
        )
