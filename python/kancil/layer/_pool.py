"""Pooling and upsampling layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

from kancil import autograd
from kancil._engine import checks
from kancil._engine.hints import with_hints
from kancil.autograd._conv import Padding, Sizes
from kancil.autograd._pool import resize
from kancil.handles import PoolingHandle
from kancil.layer._base import Layer, check_rank, first_input
from kancil.layer._conv import layer_padding
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op


class _Pooling(Layer):
    _rank: ClassVar[int] = 2
    is_max = True

    @with_hints
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        pad_mode: str = "NOTSET",
        *,
        ceil_mode: bool = False,
    ) -> None:
        op, rank = type(self).__name__, self._rank
        self.kernel_size = checks.per_axis(op, "kernel_size", kernel_size, rank)
        self.stride = checks.per_axis(op, "stride", kernel_size if stride is None else stride, rank)
        self.padding = layer_padding(op, padding, pad_mode, rank)
        self.ceil_mode = checks.flag(op, "ceil_mode", ceil_mode)

    def _window(self, x: Tensor) -> tuple[Sizes, Sizes, Padding]:
        # As in SINGA, the 1-D forms also take 4-D input, and pool its last axis.
        idle = x.ndim() - 2 - self._rank
        padding = self.padding if isinstance(self.padding, str) else [*[0] * idle, *self.padding]  # type: ignore[misc]
        return (1,) * idle + self.kernel_size, (1,) * idle + self.stride, padding

    @functools.cached_property
    def handle(self) -> PoolingHandle:
        """The layer's settings for `handles`. The layer itself does not read it."""
        if self.ceil_mode:
            raise AttributeError(f"{type(self).__name__}: a handle cannot hold ceil_mode")
        x = first_input(self)
        return PoolingHandle(x, *self._window(x), self.is_max)

    def forward(self, x: Tensor) -> Tensor:
        check_rank(self, x, *((3, 4) if self._rank == 1 else (self._rank + 2,)))
        kernel, stride, padding = self._window(x)
        pool = autograd.max_pool if self.is_max else autograd.avg_pool
        return pool(x, kernel, stride=stride, padding=padding, ceil_mode=self.ceil_mode)


class Pooling2d(_Pooling):
    """`MaxPool2d` or `AvgPool2d`."""

    @with_hints
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        is_max: bool = True,
        pad_mode: str = "NOTSET",
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, pad_mode, ceil_mode=ceil_mode)
        self.is_max = checks.flag("Pooling2d", "is_max", is_max)


class MaxPool1d(_Pooling):
    """`MaxPool2d` for (N, C, L), or for the last axis of a 4-D input."""

    _rank = 1


class MaxPool2d(_Pooling):
    """The maximum of each window of (N, C, H, W). The stride defaults to the kernel."""


class MaxPool3d(_Pooling):
    """`MaxPool2d` for (N, C, D, H, W)."""

    _rank = 3


class AvgPool2d(_Pooling):
    """The mean of each window of (N, C, H, W), leaving out the padding."""

    is_max = False


class AvgPool1d(_Pooling):
    """`AvgPool2d` for (N, C, L), or for the last axis of a 4-D input."""

    _rank, is_max = 1, False


class AvgPool3d(_Pooling):
    """`AvgPool2d` for (N, C, D, H, W)."""

    _rank, is_max = 3, False


class GlobalAvgPool(Layer):
    """The mean over the spatial axes: (N, C)."""

    def forward(self, x: Tensor) -> Tensor:
        return as_one_op(autograd.globalaveragepool(x).reshape(x.shape[:2]), x)


class _AdaptivePooling(Layer):
    _rank: ClassVar[int]

    @with_hints
    def __init__(self, output_size: Sizes | Sequence[int | None]) -> None:
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        check_rank(self, x, self._rank + 2)
        return autograd.adaptive_avg_pool(x, self.output_size)


class AdaptiveAvgPool1d(_AdaptivePooling):
    """`autograd.adaptive_avg_pool` of (N, C, L)."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptivePooling):
    """`autograd.adaptive_avg_pool` of (N, C, H, W)."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptivePooling):
    """`autograd.adaptive_avg_pool` of (N, C, D, H, W)."""

    _rank = 3


class Upsample(Layer):
    """Resizes the spatial axes by `scale`, or to `size`; `mode` is "nearest" or "linear"."""

    @with_hints
    def __init__(
        self,
        scale: float | Sequence[float] | None = None,
        *,
        size: Sizes | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        if (scale is None) == (size is None):
            raise ValueError(f"Upsample: needs exactly one of scale and size, not {scale}, {size}")
        self.mode = checks.choice("Upsample", "mode", mode, ("nearest", "linear"))
        align_corners = checks.flag("Upsample", "align_corners", align_corners)
        if align_corners and self.mode == "nearest":
            raise ValueError("Upsample: align_corners needs mode='linear', not 'nearest'")
        self.scale, self.size, self.align_corners = scale, size, align_corners

    def forward(self, x: Tensor) -> Tensor:
        return resize(x, self.scale, self.size, self.mode, self.align_corners)
