"""The steps that a PyTorch worker runs. The environment sets its threads."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.layers import LAYERS, NUDGE, noise
from benchmarks.networks import LEARNING_RATE, MOMENTUM, NETWORKS
from benchmarks.peers import ops, twins
from benchmarks.worker import Step

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format(rank: int, layout: str) -> torch.memory_format:
    formats = _CHANNELS_LAST if layout == "channels_last" else {}
    return formats.get(rank, torch.contiguous_format)


def _tensor(array: NDArray[Any], layout: str) -> Tensor:
    """A copy in PyTorch's own, aligned memory."""
    return torch.from_numpy(array).clone(memory_format=memory_format(array.ndim, layout))


def data_parallel(name: str, meeting: str) -> Step:
    """On one of the ranks that MPICH's mpiexec started. They meet through a file."""
    rank, size = (int(os.environ[variable]) for variable in ("PMI_RANK", "PMI_SIZE"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=size)
    atexit.register(torch.distributed.destroy_process_group)
    return training(name, "float32", "channels_last", distributed=True)


def training(name: str, precision: str, layout: str, distributed: bool = False) -> Step:
    rank = max(4, len(NETWORKS[name].shape))  # A twin takes a sequence as an image of one row.
    net = twins.build(name).to(memory_format=memory_format(rank, layout))
    if distributed:
        net = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATE, MOMENTUM, fused=True)
    x, target = (_tensor(array, layout) for array in NETWORKS[name].batch())

    def step() -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = twins.loss(net(x), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def single_layer(name: str, layout: str, small: bool = False) -> Callable[[], list[Tensor]]:
    """A step that returns the outputs, then the gradients of the inputs and the parameters."""
    layer = LAYERS[name]
    arrays, weights, options = layer.input_arrays(small), layer.parameter_arrays(), layer.options
    if layout == "channels_last" and arrays[0].ndim == 3 and not layer.plain_input:
        # PyTorch has no 1-D channels-last, so a sequence becomes an image of one row.
        arrays = [array[:, :, None] for array in arrays]
        weights = [array[:, :, None] if array.ndim == 3 else array for array in weights]
        neutral = {"kernel": 1, "stride": 1, "dilation": 1, "padding": 0}
        options = options | {key: (neutral[key], options[key]) for key in neutral.keys() & options}
    input_layout = "contiguous" if layer.plain_input else layout
    inputs = [_tensor(array, input_layout).requires_grad_(not layer.first) for array in arrays]
    parameters = [_tensor(array, layout).requires_grad_() for array in weights]
    targets = [_tensor(array, layout) for array in layer.target_arrays(arrays[0].shape)]
    function = getattr(ops, layer.op)(*parameters, **options)
    if layer.whole_step:
        return lambda: function(*inputs, *targets)

    def forward() -> list[Tensor]:
        y = function(*inputs, *targets)
        return y if isinstance(y, list) else [y]

    output_layout = "contiguous" if layer.plain_output else layout
    dys = [_tensor(array, output_layout) for array in noise((y.shape for y in forward()), seed=3)]
    wanted = parameters if layer.first else inputs + parameters

    def step() -> list[Tensor]:
        ys = forward()
        gradients = torch.autograd.grad(ys, wanted, dys)
        if parameters and parameters[0].ndim > 1:
            parameters[0].data.sub_(gradients[-len(parameters)], alpha=NUDGE)
        return [_materialized(t, layout) for t in (*ys, *gradients)]

    return step


def attention(shape: list[int], causal: bool) -> Step:
    *xs, dy = (_tensor(array, "contiguous") for array in noise([tuple(shape)] * 4, seed=0))
    q, k, v = (x.requires_grad_() for x in xs)
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: torch.autograd.grad(attend(q, k, v, is_causal=causal), [q, k, v], dy)


def _materialized(t: Tensor, layout: str) -> Tensor:
    """A strided view would leave its copy for the next layer to pay. Either format will do."""
    return t if t.is_contiguous() else t.contiguous(memory_format=memory_format(t.ndim, layout))
