"""nnU-Net's plain U-Net."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kancil import autograd, layer
from kancil._engine import checks
from kancil._engine.ir import Shape
from kancil.model import Model
from kancil.models._base import Network
from kancil.tensor import Tensor


class _Stage(layer.Layer):
    def __init__(self, width: int, kernel: Shape, stride: Shape | int = 1) -> None:
        conv, norm = (getattr(layer, f"{x}{len(kernel)}d") for x in ("Conv", "InstanceNorm"))
        how = {"padding": [(k // 2, k // 2) for k in kernel], "bias": False}
        self.conv1, self.norm1 = conv(width, kernel, stride=stride, **how), norm(affine=True)
        self.conv2, self.norm2 = conv(width, kernel, **how), norm(affine=True)

    def forward(self, x: Tensor) -> Tensor:
        x = autograd.leakyrelu(self.norm1(self.conv1(x)))
        return autograd.leakyrelu(self.norm2(self.conv2(x)))


class _NnUNet(Network):
    def __init__(
        self, classes: int, widths: Shape, strides: list[Shape], kernels: list[Shape]
    ) -> None:
        dims = len(kernels[0])
        self.down = [_Stage(*x) for x in zip(widths, kernels, [(1,) * dims, *strides], strict=True)]
        widening = getattr(layer, f"ConvTranspose{dims}d")
        self.up = [widening(n, step, stride=step) for n, step in zip(widths, strides, strict=False)]
        self.merge = [_Stage(*x) for x in zip(widths[:-1], kernels, strict=False)]
        self.head = getattr(layer, f"Conv{dims}d")(classes, 1)

    def forward(self, x: Tensor) -> Any:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for up, merge, skip in reversed([*zip(self.up, self.merge, skips, strict=False)]):
            x = up(x)
            if x.shape != skip.shape:  # a stride has rounded up
                x = x[tuple(map(slice, skip.shape))]
            x = merge(autograd.cat([x, skip], 1))
        return self.head(x)

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        dice = autograd.dice_loss(out, y, background=False, batch=True)
        return dice + autograd.softmax_cross_entropy(out, y)


def nnunet(
    num_classes: int,
    *,
    dims: int = 3,
    widths: Sequence[int] = (32, 64, 128, 256, 320),
    strides: Sequence[Sequence[int] | int] | None = None,
    kernels: Sequence[Sequence[int] | int] | None = None,
) -> Model:
    """nnU-Net's U-Net, which labels each position of an input of any size. It has no deep heads.

    `strides`, between the levels, default to 2, and `kernels`, for each level, to 3. Either can
    differ by axis, for thick slices. It trains on Dice plus cross-entropy.
    """
    op = "nnunet"
    dims = checks.integer(op, "dims", dims, 1, 3)
    widths = checks.integers(op, "each width", widths, 1)
    strides = [2] * (len(widths) - 1) if strides is None else strides
    kernels = [3] * len(widths) if kernels is None else kernels
    steps = [checks.per_axis(op, "each stride", stride, dims) for stride in strides]
    windows = [checks.per_axis(op, "each kernel", kernel, dims) for kernel in kernels]
    odd = all(k % 2 for window in windows for k in window)
    if not (len(widths) == len(windows) == len(steps) + 1 and odd):
        raise ValueError(
            f"{op}: widths {widths} need as many odd kernels and one stride fewer, "
            f"not {kernels} and {strides}"
        )
    return _NnUNet(checks.integer(op, "num_classes", num_classes), widths, steps, windows)
