"""Kancil's weights, input and output of a network, for a race between two of its builds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import kancil
from benchmarks import exported
from benchmarks.networks import NETWORKS, NORM_MOMENTUM
from benchmarks.ours import networks
from kancil import autograd, sonnx, tensor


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


def quantize(name: str, folder: str) -> None:
    """Replaces the folder's model and output by int8 ones."""
    net, x = networks.build(name), np.load(Path(folder, exported.INPUT))
    net.compile([tensor.from_numpy(x[:1])], is_train=False)
    net.set_states(dict(np.load(Path(folder, exported.STATES))))
    small = kancil.inference.quantize(net, [NETWORKS[name].batch()[0]])
    if spared := [row.layer for row in small.layers if not row.int8]:
        raise RuntimeError(f"{spared} stay in float32, so this would not time int8")
    sonnx.export(small, [x], Path(folder, exported.MODEL), dynamic_batch=False)
    np.save(Path(folder, exported.OUTPUT), small(tensor.from_numpy(x)).numpy())
