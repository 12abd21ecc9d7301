"""The ops of `benchmarks.layers` in PyTorch, in place wherever it allows that."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Op = Callable[..., Tensor | list[Tensor]]

_ACTIVATIONS = {
    "leaky": partial(F.leaky_relu, negative_slope=0.1),
    "logistic": torch.sigmoid,
    "swish": F.silu,
}


def _of_rank(name: str, x: Tensor) -> Op:
    return getattr(F, f"{name}{x.ndim - 2}d")


def conv(
    W: Tensor, b: Tensor | None = None, *, padding: Any = 0, group: int = 1, **options: Any
) -> Op:
    def forward(x: Tensor) -> Any:
        pairs = padding
        if padding == "same_upper":
            stride, sizes = options["stride"], zip(x.shape[2:], W.shape[2:], strict=True)
            totals = [max(kernel - 1 - (size - 1) % stride, 0) for size, kernel in sizes]
            pairs = [(total // 2, total - total // 2) for total in totals]
        elif isinstance(padding, int) or isinstance(padding[0], int):
            return _of_rank("conv", x)(x, W, b, padding=padding, groups=group, **options)
        x = F.pad(x, [side for pair in reversed(pairs) for side in pair])
        return _of_rank("conv", x)(x, W, b, groups=group, **options)

    return forward


def conv_transpose(W: Tensor, b: Tensor, **options: Any) -> Op:
    return lambda x: _of_rank("conv_transpose", x)(x, W, b, **options)


def conv_bias_leaky(W: Tensor, b: Tensor) -> Op:
    return lambda x: F.leaky_relu_(F.conv2d(x, W, b, padding=1), 0.1)


def conv_norm_mish(W: Tensor, scale: Tensor, bias: Tensor) -> Op:
    norm = batch_norm(scale, bias)
    return lambda x: F.mish(norm(F.conv2d(x, W, padding=1)))


def transposed_norm_relu(W: Tensor, scale: Tensor, bias: Tensor) -> Op:
    norm = batch_norm(scale, bias)
    return lambda x: norm(F.conv_transpose2d(x, W, stride=2, padding=1)).relu_()


def tied(W: Tensor, b: Tensor) -> Op:
    return lambda *xs: [F.conv2d(x, W, b, padding=1) for x in xs]


def im2col(kernel: int, padding: int) -> Op:
    return lambda x: F.unfold(x, kernel, padding=padding)


def col2im(size: tuple[int, int], kernel: int, padding: int) -> Op:
    return lambda columns: F.fold(columns, size, kernel, padding=padding)


def handles_conv(W: Tensor) -> Op:
    total = torch.zeros_like(W)

    def step(x: Tensor, dy: Tensor) -> list[Tensor]:
        y = F.conv2d(x, W, padding=1)
        dx, dW = torch.autograd.grad(y, [x, W], dy)
        return [y, dx, total.add_(dW)]

    return step


def handles_norm(scale: Tensor, bias: Tensor) -> Op:
    norm = batch_norm(scale, bias)

    def step(x: Tensor, dy: Tensor) -> list[Tensor]:
        y = norm(x)
        return [y, *torch.autograd.grad(y, [x, scale, bias], dy)]

    return step


def handles_norm_invstd(scale: Tensor, bias: Tensor) -> Op:
    """PyTorch always saves the inverse deviation, so this adds only the sum of the gradients."""
    norm = handles_norm(scale, bias)
    total: Tensor | None = None

    def step(x: Tensor, dy: Tensor) -> list[Tensor]:
        nonlocal total
        y, dx, dscale, dbias = norm(x, dy)
        total = dx if total is None else total.add_(dx)
        return [y, total, dscale, dbias]

    return step


def batch_norm(scale: Tensor, bias: Tensor, frozen: bool = False) -> Callable[[Tensor], Tensor]:
    mean, variance = torch.zeros_like(scale), torch.ones_like(scale)
    return lambda x: F.batch_norm(x, mean, variance, scale, bias, training=not frozen)


def batch_norm_add_relu(scale: Tensor, bias: Tensor) -> Op:
    norm = batch_norm(scale, bias)
    return lambda x, residual: norm(x).add_(residual).relu_()


def instance_norm(scale: Tensor | None = None, bias: Tensor | None = None) -> Op:
    return lambda x: F.instance_norm(x, weight=scale, bias=bias)


def group_norm(scale: Tensor, bias: Tensor, groups: int) -> Op:
    return lambda x: F.group_norm(x, groups, scale, bias)


def layer_norm(scale: Tensor, bias: Tensor) -> Op:
    return lambda x: F.layer_norm(x, scale.shape, scale, bias)


def max_pool(kernel: int, **options: Any) -> Op:
    return lambda x: _of_rank("max_pool", x)(x, kernel, **options)


def avg_pool(kernel: int, **options: Any) -> Op:
    return lambda x: F.avg_pool2d(x, kernel, count_include_pad=False, **options)


def upsample(mode: str) -> Op:
    return partial(F.interpolate, scale_factor=2, mode=mode.replace("linear", "bilinear"))


def cat() -> Op:
    return lambda *xs: torch.cat(xs, 1)


def shuffle(groups: int) -> Op:
    return lambda x: F.channel_shuffle(x, groups)


def flatten_linear(W: Tensor) -> Op:
    return lambda x: x.flatten(1) @ W


def swap_heads() -> Op:
    return lambda x: x.transpose(1, 2).contiguous()


def activation(name: str) -> Op:
    return _ACTIVATIONS.get(name) or getattr(F, name)


def pointwise(name: str) -> Op:
    return getattr(F, name, None) or getattr(torch, name.replace("rounde", "round"))


def power(exponent: float) -> Op:
    return lambda x: x**exponent


def binary(name: str) -> Op:
    return getattr(operator, name)


def pad(mode: str) -> Op:
    return lambda x: F.pad(x, [3] * 4, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def cross_entropy(**options: Any) -> Op:
    return partial(F.cross_entropy, **options)


def bce_with_logits() -> Op:
    return F.binary_cross_entropy_with_logits


def l1_loss() -> Op:
    return F.l1_loss


def adam(W: Tensor, lr: float) -> Op:
    return _optimized(W, torch.optim.Adam([W], lr, fused=True))


def sgd(W: Tensor, lr: float, **options: Any) -> Op:
    return _optimized(W, torch.optim.SGD([W], lr, momentum=0.9, fused=True), **options)


def _optimized(
    W: Tensor, optimizer: torch.optim.Optimizer, accumulate: int = 1, clip_norm: float | None = None
) -> Op:
    def step(x: Tensor, target: Tensor) -> list[Tensor]:
        for _ in range(accumulate):
            loss = F.mse_loss(F.conv2d(x.detach(), W, padding=1), target)
            (loss / accumulate).backward()
        if clip_norm is not None:
            torch.nn.utils.clip_grad_norm_([W], clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return [loss, W]

    return step
