"""The steps that a Kancil worker runs."""

from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import exported
from benchmarks.convolutions import CONVOLUTIONS
from benchmarks.layers import LAYERS, NUDGE, noise
from benchmarks.networks import LEARNING_RATE, MOMENTUM, NETWORKS
from benchmarks.ours import networks, ops
from benchmarks.worker import Step
from kancil import _debug, autograd, device, model, opt, tensor
from kancil.tensor import Tensor


def _device(precision: str, threads: int, kernels: str = "auto") -> device.Device:
    dev = device.create_cpu_device(threads=threads, precision=precision, kernels=kernels)
    if dev.precision != precision:
        raise RuntimeError(f"{precision} cannot be measured: the CPU lacks its instructions")
    return dev


def training(
    name: str, precision: str, threads: int, mode: str, size: Sequence[int] = (), **limit: int
) -> Step:
    dev = _device(precision, threads)
    x, target = (tensor.from_numpy(array, dev) for array in NETWORKS[name].resized(size).batch())
    net = networks.build(name)
    net.set_optimizer(opt.DistOpt(opt.SGD(LEARNING_RATE, MOMENTUM)))
    net.compile([x], is_train=True, use_graph=mode == "recorded", **limit)
    return lambda: net(x, target)


def data_parallel(name: str, meeting: str) -> Step:
    return training(name, "float32", 1, "recorded")


def inference(name: str, folder: str, precision: str, threads: int) -> Step:
    dev = _device(precision, threads)
    x = tensor.from_numpy(np.load(Path(folder, exported.INPUT)), dev)
    net = networks.build(name)
    net.compile([x], is_train=False, use_graph=True)
    net.set_states(dict(np.load(Path(folder, exported.STATES))))
    exported.check(tensor.to_numpy(net(x)), folder, precision)
    return lambda: net(x)


class _OneStep(model.Model):
    """A function as a Model, so that it runs in training mode and can be recorded."""

    def __init__(self, function: Callable[..., list[Tensor]], mode: str) -> None:
        super().__init__()
        self._function = function
        self.graph(mode == "recorded")

    def train_one_batch(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._function(*arguments))


def single_layer(
    name: str, threads: int, mode: str, kernels: str, precision: str, small: bool = False
) -> Callable[[], tuple[Tensor, ...]]:
    """A step that returns the outputs, then the gradients of the inputs and the parameters."""
    layer = (LAYERS | CONVOLUTIONS)[name]
    dev = _device(precision, threads, kernels)

    def arranged(array: NDArray[Any], plain: bool) -> Tensor:
        return _debug.arranged(tensor.from_numpy(array, dev), "plain" if plain else "preferred")

    inputs = [arranged(x, layer.first or layer.plain_input) for x in layer.input_arrays(small)]
    targets = [tensor.from_numpy(array, dev) for array in layer.target_arrays(inputs[0].shape)]
    parameters = [tensor.from_numpy(array, dev) for array in layer.parameter_arrays()]
    for parameter in parameters:
        parameter.requires_grad = parameter.stores_grad = True
    function = getattr(ops, layer.op)(*parameters, **layer.options)
    if layer.whole_step:
        whole = _OneStep(function, mode)

        def repeated() -> tuple[Tensor, ...]:
            for _ in range(layer.options.get("accumulate", 1)):
                results = whole(*inputs, *targets)
            return results

        return repeated

    def forward(*arguments: Tensor) -> list[Tensor]:
        y = function(*arguments)
        return y if isinstance(y, list) else [y]

    shapes = [y.shape for y in _OneStep(forward, "eager")(*inputs, *targets)]
    dys = [arranged(array, layer.plain_output) for array in noise(shapes, seed=3)]
    optimizer = opt.SGD(NUDGE)

    def both_ways(*arguments: Tensor) -> list[Tensor]:
        ys = forward(*arguments[: -len(dys)])
        dxs, shares = [], []
        for index, (y, dy) in enumerate(zip(ys, arguments[-len(dys) :], strict=True)):
            # Several outputs come from one input each.
            xs = arguments[: len(inputs)] if len(ys) == 1 else [arguments[index]]
            xs = [] if layer.first else xs
            gradients = autograd.grad(y, [*xs, *parameters], dy)
            dxs += gradients[: len(xs)]
            shares.append(gradients[len(xs) :])
        totals = [reduce(autograd.add, terms) for terms in zip(*shares, strict=True)]
        if parameters and parameters[0].ndim() > 1:
            optimizer.apply("W", parameters[0], totals[0])
        return [*ys, *dxs, *totals]

    net = _OneStep(both_ways, mode)
    return lambda: net(*inputs, *targets, *dys)


def attention(shape: list[int], causal: bool, threads: int) -> Step:
    dev = _device("float32", threads)
    q, k, v, dy = (tensor.from_numpy(x, dev) for x in noise([tuple(shape)] * 4, seed=0))

    def step() -> object:
        with autograd.enable_grad():
            return autograd.grad(autograd.attention(q, k, v, causal=causal), [q, k, v], dy)

    return step
