"""Normalization layers. Their parameters are `scale`, which starts at 1, and `bias`."""

from __future__ import annotations

import functools
from typing import ClassVar

from kancil import autograd
from kancil._engine import checks
from kancil._engine.hints import with_hints
from kancil._engine.ir import Shape
from kancil.handles import BatchNormHandle
from kancil.layer._activation import activation_function
from kancil.layer._arguments import as_read, check_once, check_width
from kancil.layer._base import Layer, check_rank, first_input, parameter
from kancil.tensor import Tensor

_LEAST_UNNAMED_MOMENTUM = 0.01  # PyTorch has eps in that place


class _Norm(Layer):
    _ranks: ClassVar[tuple[int, ...]] = (2, 3, 4, 5)
    scale: Tensor | None = None
    bias: Tensor | None = None

    @with_hints
    def __init__(self, *, affine: bool = True, eps: float = 1e-5) -> None:
        self.affine = checks.flag(type(self).__name__, "affine", affine)
        self.eps = checks.real(type(self).__name__, "eps", eps, 0)

    def _parameter_shape(self, x: Tensor) -> Shape:
        return x.shape[1:2]

    def initialize(self, x: Tensor) -> None:
        check_rank(self, x, *self._ranks)
        if self.affine:
            shape = self._parameter_shape(x)
            self.scale, self.bias = parameter(x, shape).set_value(1), parameter(x, shape)


class _BatchNorm(_Norm):
    _buffers = ("running_mean", "running_var")
    scale: Tensor
    bias: Tensor

    @with_hints
    def __init__(
        self,
        *args: float,
        momentum: float = 0.9,
        eps: float = 1e-5,
        activation: str | None = "NOTSET",
        frozen: bool = False,
    ) -> None:
        super().__init__(eps=eps)
        op = type(self).__name__
        if len(args) > 2:
            raise TypeError(f"{op}: takes at most (channels, momentum) by position")
        self._reading = as_read(op, **dict(zip(("channels", "momentum"), args, strict=False)))
        op = self._reading if args else op
        self._stated_channels = checks.integer(op, "channels", args[0]) if args else None
        check_once(op, momentum=len(args) == 2 and momentum != 0.9)
        self.momentum = checks.real(op, "momentum", args[1] if args[1:] else momentum, 0, 1)
        if args[1:] and self.momentum < _LEAST_UNNAMED_MOMENTUM:
            raise ValueError(f"{op}, which looks like an eps: write eps= or momentum=")
        self.activation, self.frozen = activation, checks.flag(op, "frozen", frozen)
        activation_function(op, activation)

    def initialize(self, x: Tensor) -> None:
        super().initialize(x)
        check_width(self._reading, self._stated_channels, x.shape)
        self.running_mean = Tensor(x.shape[1:2], x.device, requires_grad=False)
        self.running_var = Tensor(x.shape[1:2], x.device, requires_grad=False).set_value(1)

    @functools.cached_property
    def handle(self) -> BatchNormHandle:
        """The layer's settings for `handles`. The layer itself does not read it."""
        return BatchNormHandle(self.momentum, first_input(self), self.eps)

    def forward(self, x: Tensor) -> Tensor:
        check_rank(self, x, *self._ranks)
        y = autograd.batch_norm(
            x,
            self.scale,
            self.bias,
            self.running_mean,
            self.running_var,
            momentum=self.momentum,
            eps=self.eps,
            frozen=self.frozen,
        )
        return activation_function(type(self).__name__, self.activation)(y)


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for (N, C, L) or (N, C)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalization of (N, C, H, W) or (N, C), as `autograd.batch_norm`.

    `momentum` is the new batch's weight in `running_mean` and `running_var`. A `frozen` layer uses
    those in training too, and leaves them unchanged.
    """

    _ranks = (2, 4)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm2d` for (N, C, D, H, W)."""

    _ranks = (5,)


class _InstanceNorm(_Norm):
    def forward(self, x: Tensor) -> Tensor:
        check_rank(self, x, *self._ranks)
        return autograd.instance_norm(x, self.scale, self.bias, eps=self.eps)


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each sample of (N, C, L)."""

    _ranks = (3,)


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each sample of (N, C, H, W)."""

    _ranks = (4,)


class InstanceNorm3d(_InstanceNorm):
    """Normalizes each channel of each sample of (N, C, D, H, W)."""

    _ranks = (5,)


class GroupNorm(_Norm):
    """Normalizes each of a sample's `groups` runs of channels."""

    @with_hints
    def __init__(self, groups: int, *, affine: bool = True, eps: float = 1e-5) -> None:
        super().__init__(affine=affine, eps=eps)
        self.groups = checks.integer("GroupNorm", "groups", groups)

    def forward(self, x: Tensor) -> Tensor:
        return autograd.group_norm(x, self.groups, self.scale, self.bias, eps=self.eps)


class LayerNorm(_Norm):
    """Normalizes over `axis` and all later axes."""

    _ranks = tuple(range(1, checks.MOST_AXES + 1))

    @with_hints
    def __init__(self, *, axis: int = -1, affine: bool = True, eps: float = 1e-5) -> None:
        super().__init__(affine=affine, eps=eps)
        self.axis = axis

    def _parameter_shape(self, x: Tensor) -> Shape:
        return x.shape[checks.axis("LayerNorm", self.axis, x.shape) :]

    def forward(self, x: Tensor) -> Tensor:
        return autograd.layer_norm(x, self.scale, self.bias, axis=self.axis, eps=self.eps)
