"""Convolution layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from kancil import autograd
from kancil._engine import checks
from kancil._engine.hints import with_hints
from kancil._engine.ir import Shape, Spec
from kancil._ops.conv import convolution
from kancil._ops.window import explicit_padding, slide
from kancil.autograd._conv import Padding, Sizes
from kancil.handles import ConvHandle
from kancil.layer._activation import activation_function
from kancil.layer._arguments import as_read, check_once, check_width
from kancil.layer._base import Layer, check_rank, first_input, parameter
from kancil.tensor import Tensor

_BY_KEYWORD = ". For (out_channels, kernel_size), give the rest by keyword, as in stride=2"


_PADDING_MODES = {"zeros": "", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def layer_padding(op: str, padding: Any, pad_mode: str, rank: int) -> Padding:
    """Layers also take SINGA's forms: a `pad_mode`, or flat (begin, end) pairs."""
    mode = checks.choice(op, "pad_mode", pad_mode, ("notset", "same_upper", "same_lower"))
    if mode != "notset":
        return mode
    if isinstance(padding, str):
        return checks.choice(op, "padding", padding, ("same_upper", "same_lower"))
    if checks.is_sequence(padding) and len(padding) == 2 * rank:
        padding = list(zip(padding[::2], padding[1::2], strict=True))
    return explicit_padding(op, padding, rank)


class _Convolution(Layer):
    _rank: ClassVar[int]
    output_padding: Sizes | None = None
    _stated_channels: int | None = None
    _reading = ""
    W: Tensor
    b: Tensor | None

    @with_hints
    def __init__(
        self,
        *args: Any,
        nb_kernels: int | None = None,
        kernel_size: Sizes | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        padding_mode: str = "zeros",
        dilation: Sizes = 1,
        group: int = 1,
        bias: bool = True,
        pad_mode: str = "NOTSET",
        activation: str | None = "NOTSET",
        cudnn_prefer: object = None,
        workspace_MB_limit: object = None,
    ) -> None:
        op, rank = type(self).__name__, self._rank
        named = [size for size in (nb_kernels, kernel_size) if size is not None]
        sizes: list[Any] = [*args, *named]
        if not 2 <= len(sizes) <= (3 if named else 5) or (args and nb_kernels and not kernel_size):
            raise TypeError(
                f"{op}: takes (out, kernel) or at most (in, out, kernel, stride, padding) by "
                f"position, of which the last may be kernel_size=, but was given {tuple(sizes)}"
            )
        out, kernel, *more = sizes
        if more:
            names = ("in_channels", "out_channels", "kernel_size", "stride", "padding")
            given = dict(zip(names, sizes, strict=False))
            op = self._reading = as_read(op, **given)
            check_once(
                op,
                stride="stride" in given and stride != 1,
                padding="padding" in given and padding != 0,
            )
            if sizes[0] is not None:
                self._stated_channels = checks.integer(op, "in_channels", sizes[0])
            out, kernel = checks.integer(op, "out_channels", sizes[1]), sizes[2]
            stride, padding = given.get("stride", stride), given.get("padding", padding)
        self.nb_kernels = checks.integer(op, "nb_kernels", out)
        self.kernel_size = checks.per_axis(op, "kernel_size", kernel, rank)
        self.stride = checks.per_axis(op, "stride", stride, rank)
        self.dilation = checks.per_axis(op, "dilation", dilation, rank)
        self.padding = layer_padding(op, padding, pad_mode, rank)
        self.padding_mode = checks.choice(op, "padding_mode", padding_mode, _PADDING_MODES)
        self.group = checks.integer(op, "group", group)
        self.bias, self.activation = checks.flag(op, "bias", bias), activation
        activation_function(op, activation)

    def _weight_shape(self, channels: int) -> Shape:
        if self.output_padding is None:
            return self.nb_kernels, channels // self.group, *self.kernel_size
        return channels, self.nb_kernels // self.group, *self.kernel_size

    def initialize(self, x: Tensor) -> None:
        op = type(self).__name__
        check_rank(self, x, self._rank + 2)
        check_width(self._reading, self._stated_channels, x.shape, _BY_KEYWORD)
        if x.shape[1] % self.group or self.nb_kernels % self.group:
            raise ValueError(
                f"{op}: group={self.group} must divide both the {x.shape[1]} input channels "
                f"and the {self.nb_kernels} kernels"
            )
        weight = Spec(self._weight_shape(x.shape[1]))
        settings = (self.stride, self.padding, self.dilation, self.group, self.output_padding)
        convolution(op, (Spec(x.shape), weight), *settings)
        fans = weight.size / self.nb_kernels + self.nb_kernels
        self.in_channels = x.shape[1]
        self.W = parameter(x, weight.shape).gaussian(0, (2 / fans) ** 0.5)
        self.b = parameter(x, (self.nb_kernels,)) if self.bias else None

    @functools.cached_property
    def handle(self) -> ConvHandle:
        """The layer's settings for `handles`. The layer itself does not read it."""
        if self.padding_mode != "zeros":
            raise AttributeError(f"{type(self).__name__}: a handle cannot hold a padding_mode")
        return ConvHandle(
            first_input(self),
            self.kernel_size,
            self.stride,
            self.padding,
            self.in_channels,
            self.nb_kernels,
            self.bias,
            self.group,
            dilation=self.dilation,
            transposed=self.output_padding is not None,
            output_padding=self.output_padding or 0,
        )

    def _convolve(self, x: Tensor) -> Tensor:
        settings: dict[str, Any] = {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "group": self.group,
        }
        if self.padding_mode != "zeros":
            check_rank(self, x, self._rank + 2)
            geometry = self.kernel_size, self.stride, self.padding, self.dilation
            window = slide(type(self).__name__, x.shape[2:], *geometry)
            pads = [0, 0, *window.pad_begin, 0, 0, *window.pad_end]
            x, settings["padding"] = autograd.pad(x, _PADDING_MODES[self.padding_mode], pads), 0
        if self.output_padding is None:
            y = autograd.conv(x, self.W, self.b, **settings)
        else:
            y = autograd.conv_transpose(
                x, self.W, self.b, output_padding=self.output_padding, **settings
            )
        return activation_function(type(self).__name__, self.activation)(y)

    def forward(self, x: Any) -> Any:
        return self._convolve(x)


class Conv1d(_Convolution):
    """A convolution of (N, C, L), with `Conv2d`'s arguments."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution of (N, C, H, W): `Conv2d(out, kernel)` or `Conv2d(in, out, kernel, ...)`.

    Stride and padding may follow by position. `in`, if given, must be the input's channels.
    `W` is (out, in / group, kh, kw), and `b` is (out,) or None. `padding` may also be
    (top, bottom, left, right). `padding_mode` may be "reflect", "replicate" or "circular".
    """

    _rank = 2


class Conv3d(_Convolution):
    """A convolution of (N, C, D, H, W), with `Conv2d`'s arguments."""

    _rank = 3


class _Transposed(_Convolution):
    def __init__(self, *args: Any, output_padding: Sizes = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        op = type(self).__name__
        checks.choice(op, "padding_mode", self.padding_mode, ["zeros"])
        self.output_padding = checks.per_axis(op, "output_padding", output_padding, self._rank, 0)


class ConvTranspose1d(_Transposed):
    """A transposed convolution of (N, C, L), with `ConvTranspose2d`'s arguments."""

    _rank = 1


class ConvTranspose2d(_Transposed):
    """Takes `Conv2d`'s arguments and `output_padding`. `W` is (in, out / group, kh, kw)."""

    _rank = 2


class ConvTranspose3d(_Transposed):
    """A transposed convolution of (N, C, D, H, W), with `ConvTranspose2d`'s arguments."""

    _rank = 3


class TiedConv2d(_Convolution):
    """One `Conv2d` over a list of inputs, which may differ in size. It returns a list."""

    _rank = 2

    def initialize(self, xs: Any) -> None:
        super().initialize(self._checked(xs)[0])

    def forward(self, xs: Any) -> list[Tensor]:
        return [self._convolve(x) for x in self._checked(xs)]

    @staticmethod
    def _checked(xs: object) -> Sequence[Tensor]:
        if not isinstance(xs, list | tuple):
            raise TypeError(f"TiedConv2d: needs a list of Tensors, not {type(xs).__name__}")
        if not xs:
            raise ValueError("TiedConv2d: needs at least one input, but the list is empty")
        return xs


class SeparableConv2d(Layer):
    """A depthwise convolution, `depthwise_conv`, then a 1x1 one, `point_conv`."""

    @with_hints
    def __init__(
        self,
        nb_kernels: int,
        kernel_size: Sizes,
        *args: Any,
        stride: Sizes = 1,
        padding: Padding = 0,
        bias: bool = False,
    ) -> None:
        self.depthwise_conv = Conv2d(
            nb_kernels, kernel_size, *args, stride=stride, padding=padding, bias=bias
        )
        self.point_conv = Conv2d(self.depthwise_conv.nb_kernels, 1, bias=bias)

    def initialize(self, x: Tensor) -> None:
        check_rank(self, x, 4)
        self.depthwise_conv.nb_kernels = self.depthwise_conv.group = x.shape[1]

    def forward(self, x: Tensor) -> Any:
        return self.point_conv(self.depthwise_conv(x))
