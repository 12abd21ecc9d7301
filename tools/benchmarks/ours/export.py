"""Kancil's weights, input and output of a network, for a race between two of its builds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import exported
from benchmarks.networks import NETWORKS, NORM_MOMENTUM
from benchmarks.ours import networks
from kancil import autograd, tensor


def export(name: str, batch: int, folder: str, size: Sequence[int] = ()) -> None:
    """As `peers.export`, but without the ONNX file."""
    net, x = networks.build(name), NETWORKS[name].resized(size).batch()[0]
    few, rng = tensor.from_numpy(x[:2]), np.random.default_rng(0)
    net.compile([few], is_train=True)
    states = net.get_states()
    running = {key: t for key, t in states.items() if ".running_" in key}
    for key, t in running.items():
        t.set_value(0.0)
        leaf = "bias" if key.endswith("mean") else "scale"
        states[f"{key.rpartition('.')[0]}.{leaf}"].copy_from_numpy(rng.uniform(0.3, 0.7, t.shape))
    with autograd.no_grad():
        net.forward(few)
    for t in running.values():
        t.copy_from_numpy(tensor.to_numpy(t) / NORM_MOMENTUM)
    net.eval()
    np.savez(Path(folder, exported.STATES), **{k: tensor.to_numpy(t) for k, t in states.items()})
    np.save(Path(folder, exported.INPUT), x[:batch])
    np.save(Path(folder, exported.OUTPUT), tensor.to_numpy(net(tensor.from_numpy(x[:batch]))))
