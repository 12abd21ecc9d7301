"""The ops of `benchmarks.layers` in Kancil."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from kancil import autograd, handles, layer, opt, tensor
from kancil.tensor import Tensor

Op = Callable[..., Tensor | list[Tensor]]

_EPS = 1e-5


def _plain(function: Callable[..., Tensor]) -> Callable[..., Op]:
    """The op for a function of the inputs, then the parameters, then the options."""
    return lambda *parameters, **options: lambda *xs: function(*xs, *parameters, **options)


conv = _plain(autograd.conv)
conv_transpose = _plain(autograd.conv_transpose)
im2col = _plain(autograd.im2col)
instance_norm = _plain(autograd.instance_norm)
layer_norm = _plain(autograd.layer_norm)
max_pool = _plain(autograd.max_pool)
avg_pool = _plain(autograd.avg_pool)
cross_entropy = _plain(autograd.softmax_cross_entropy)
bce_with_logits = _plain(autograd.bce_with_logits)
l1_loss = _plain(autograd.l1_loss)


def _holding(module: layer.Layer, **parameters: Tensor) -> Op:
    """`module`, with `parameters` in place of those that its first call makes."""
    ready = False

    def forward(x: Any) -> Any:
        nonlocal ready
        if not ready:
            module.initialize(x)
            for name, parameter in parameters.items():
                setattr(module, name, parameter)
            ready = True
        return module(x)

    return forward


def conv_bias_leaky(W: Tensor, b: Tensor) -> Op:
    return _holding(layer.Conv2d(W.shape[0], 3, padding=1, activation="leaky"), W=W, b=b)


def conv_norm_mish(W: Tensor, scale: Tensor, bias: Tensor) -> Op:
    norm = _holding(layer.BatchNorm2d(activation="mish"), scale=scale, bias=bias)
    return lambda x: norm(autograd.conv(x, W, padding=1))


def transposed_norm_relu(W: Tensor, scale: Tensor, bias: Tensor) -> Op:
    norm = _holding(layer.BatchNorm2d(activation="relu"), scale=scale, bias=bias)
    return lambda x: norm(autograd.conv_transpose(x, W, stride=2, padding=1))


def tied(W: Tensor, b: Tensor) -> Op:
    shared = _holding(layer.TiedConv2d(W.shape[0], 3, padding=1), W=W, b=b)
    return lambda *xs: shared(list(xs))


def col2im(size: tuple[int, int], kernel: int, padding: int) -> Op:
    return lambda columns: autograd.col2im(columns, size, kernel, padding=padding)


def handles_conv(W: Tensor) -> Op:
    out, channels = W.shape[:2]
    total, b = tensor.zeros_like(W), tensor.zeros((out,), W.device)

    def step(x: Tensor, dy: Tensor) -> list[Tensor]:
        handle = handles.ConvHandle(x, (3, 3), (1, 1), (1, 1), channels, out, False, 1)
        return [
            handles.CpuConvForward(x, W, b, handle),
            handles.CpuConvBackwardx(dy, W, x, handle),
            handles.CpuConvBackwardW(dy, x, W, handle, accumulate_into=total),
        ]

    return step


def _running_statistics(scale: Tensor) -> tuple[Tensor, Tensor]:
    return tensor.zeros_like(scale), tensor.ones_like(scale)


def handles_norm(scale: Tensor, bias: Tensor) -> Op:
    running = _running_statistics(scale)

    def step(x: Tensor, dy: Tensor) -> list[Tensor]:
        handle = handles.BatchNormHandle(0.1, x)
        y, mean, variance = handles.CpuBatchNormForwardTraining(handle, x, scale, bias, *running)
        return [y, *handles.CpuBatchNormBackwardx(handle, y, dy, x, scale, bias, mean, variance)]

    return step


def handles_norm_invstd(scale: Tensor, bias: Tensor) -> Op:
    running = _running_statistics(scale)
    total = None

    def step(x: Tensor, dy: Tensor) -> list[Tensor]:
        nonlocal total
        handle = handles.BatchNormHandle(0.1, x, eps=_EPS)
        y, mean, variance = handles.CpuBatchNormForwardTraining(handle, x, scale, bias, *running)
        saved = {"invstd": (variance + _EPS) ** -0.5, "accumulate_into": (total, None, None)}
        total, *rest = handles.CpuBatchNormBackwardx(handle, y, dy, x, scale, bias, mean, **saved)
        return [y, total, *rest]

    return step


def batch_norm(scale: Tensor, bias: Tensor, frozen: bool = False) -> Op:
    running = _running_statistics(scale)
    return lambda x: autograd.batch_norm(x, scale, bias, *running, momentum=0.1, frozen=frozen)


def batch_norm_add_relu(scale: Tensor, bias: Tensor) -> Op:
    norm = batch_norm(scale, bias)
    return lambda x, residual: autograd.relu(norm(x) + residual)


def group_norm(scale: Tensor, bias: Tensor, groups: int) -> Op:
    return lambda x: autograd.group_norm(x, groups, scale, bias)


def upsample(mode: str) -> Op:
    return layer.Upsample(2, mode=mode)


def cat() -> Op:
    return lambda *xs: autograd.cat(list(xs), 1)


def shuffle(groups: int) -> Op:
    def forward(x: Tensor) -> Tensor:
        count, channels, *size = x.shape
        split = autograd.reshape(x, (count, groups, channels // groups, *size))
        return autograd.reshape(autograd.transpose(split, (0, 2, 1, 3, 4)), x.shape)

    return forward


def flatten_linear(W: Tensor) -> Op:
    return lambda x: autograd.matmul(autograd.flatten(x), W)


def swap_heads() -> Op:
    return lambda x: autograd.transpose(x, (0, 2, 1, 3))


def activation(name: str) -> Op:
    special = {
        "relu6": partial(autograd.clip, min=0, max=6),
        "leaky": partial(autograd.leakyrelu, a=0.1),
        "logistic": autograd.sigmoid,
    }
    return special.get(name) or getattr(autograd, name)


def pointwise(name: str) -> Op:
    return (
        partial(autograd.hardsigmoid, alpha=1 / 6)
        if name == "hardsigmoid"
        else getattr(autograd, name)
    )


def power(exponent: float) -> Op:
    return lambda x: x**exponent


def binary(name: str) -> Op:
    return getattr(operator, name)


def pad(mode: str) -> Op:
    return lambda x: autograd.pad(x, mode, [0, 0, 3, 3] * 2)


def adam(W: Tensor, lr: float) -> Op:
    return _optimized(W, opt.Adam(lr))


def sgd(W: Tensor, lr: float, **options: Any) -> Op:
    return _optimized(W, opt.SGD(lr, momentum=0.9, **options))


def _optimized(W: Tensor, optimizer: opt.Optimizer) -> Op:
    def step(x: Tensor, target: Tensor) -> list[Tensor]:
        loss = autograd.mse_loss(autograd.conv(x, W, padding=1), target)
        optimizer(loss)
        return [loss, W]

    return step
