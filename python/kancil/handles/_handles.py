"""The handles, and each one's forward and backward functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kancil._engine import checks
from kancil._engine.dispatch import apply, run
from kancil._engine.ir import Backward, Shape, Spec, Value
from kancil._engine.mode import setting
from kancil._engine.tape import GRADIENT
from kancil._ops.conv import Conv, ConvBackwardData, convolution, pack_weight
from kancil._ops.norm import Norm, NormBackward
from kancil._ops.pointwise import ADD, Unary, channel_sums
from kancil._ops.pool import AveragePool, MaxPool, pooling
from kancil._ops.shape import alias, reshape
from kancil.autograd._conv import Padding, Sizes
from kancil.autograd._norm import batch_statistics_norm, check_input, shaped
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors, mark
from kancil.tensor._gaps import gaps_if_tracked

_FORWARD = (
    "a result of kancil.handles, which puts nothing on the tape. Use autograd.conv2d, batchnorm_2d "
    "or pooling_2d; if it is meant as a constant, take its `.data`"
)


class _WindowHandle:
    def _describe(self, x: Shape, kernel: Shape, stride: Shape, pad_begin: Shape) -> None:
        """Sets SINGA's fields, which speak of the last two axes."""
        self.batchsize, self.channels = x[:2]
        self.kernel_h, self.kernel_w = (1, *kernel)[-2:]
        self.stride_h, self.stride_w = (1, *stride)[-2:]
        self.pad_h, self.pad_w = (0, *pad_begin)[-2:]


class ConvHandle(_WindowHandle):
    """Settings of a convolution over 1 to 3 spatial axes, in the forms that `autograd.conv` takes.

    The weight is (out, in / groups, kernel...), or (in, out / groups, kernel...) if `transposed`.
    """

    def __init__(
        self,
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Padding,
        in_channels: int,
        out_channels: int,
        bias: bool,
        groups: int = 1,
        *,
        dilation: Sizes = 1,
        transposed: bool = False,
        output_padding: Sizes = 0,
    ) -> None:
        op = "ConvHandle"
        check_tensors(op, input)
        rank = checks.spatial_rank(op, input.shape)
        output_padding = 0 if output_padding is None else output_padding
        transposed = checks.flag(op, "transposed", transposed)
        if not transposed and any(checks.per_axis(op, "output_padding", output_padding, rank, 0)):
            raise ValueError(f"{op}: output_padding {output_padding} needs transposed=True")
        self.group = checks.integer(op, "groups", groups)
        self.num_filters = checks.integer(op, "out_channels", out_channels)
        self.bias_term = checks.flag(op, "bias", bias)
        sides = (checks.integer(op, "in_channels", in_channels), self.num_filters)
        if sides[0] % self.group or sides[1] % self.group:
            raise ValueError(f"{op}: groups={groups} must divide both channel counts, {sides}")
        first, second = sides if transposed else sides[::-1]
        kernel = checks.per_axis(op, "kernel_size", kernel_size, rank)
        self._weight = (first, second // self.group, *kernel)
        self._settings = (stride, padding, dilation, groups, output_padding if transposed else None)
        checked = self._op(op, input, None)
        self._describe(input.shape, kernel, checked.stride, checked.pad_begin)

    def _op(self, name: str, x: Tensor, W: Tensor | None) -> Conv | ConvBackwardData:
        weight = Spec(self._weight) if W is None else W._value.spec
        if weight.shape != self._weight:
            raise ValueError(
                f"{name}: the handle needs a weight {self._weight}, not {weight.shape}"
            )
        return convolution(name, (x._value.spec, weight), *self._settings, onednn=True)


class BatchNormHandle:
    """Settings of a batch norm. `momentum` is the new batch's weight in the running statistics."""

    def __init__(self, momentum: float, input: Tensor, eps: float = 1e-5) -> None:
        check_input("BatchNormHandle", input, 2, 5)
        self.factor = checks.real("BatchNormHandle", "momentum", momentum, 0, 1)
        self.eps = checks.real("BatchNormHandle", "eps", eps, 0)
        self.batchsize, self.channels = input.shape[:2]


class PoolingHandle(_WindowHandle):
    """Settings of a max or average pooling. An average leaves the padding out."""

    def __init__(
        self,
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Padding,
        is_max: bool = True,
    ) -> None:
        check_tensors("PoolingHandle", input)
        self.is_max_pooling = checks.flag("PoolingHandle", "is_max", is_max)
        self._settings = (kernel_size, stride, padding)
        op = self._op(input)
        self._describe(input.shape, op.window, op.stride, op.pad_begin)
        self.pooled_height, self.pooled_width = (1, *op.shape[2:])[-2:]

    def _op(self, x: Tensor) -> AveragePool:
        return pooling(MaxPool if self.is_max_pooling else AveragePool, x.shape, *self._settings)


def _check(name: str, handle: object, kind: type, *tensors: Tensor) -> None:
    if not isinstance(handle, kind):
        raise TypeError(f"{name}: needs a {kind.__name__}, not {type(handle).__name__}")
    check_tensors(name, *tensors)
    checks.floats(name, tuple(t._value.spec for t in tensors))


def _off_the_tape(y: Tensor, *inputs: Tensor | None) -> Tensor:
    return mark(y, gaps_if_tracked(_FORWARD, *filter(None, inputs)))


def _check_dy(name: str, dy: Tensor, shape: Shape) -> None:
    if dy.shape != shape:
        raise ValueError(f"{name}: dy must have the output's shape {shape}, not {dy.shape}")


def _deliver(
    name: str, gradients: Sequence[Value], into: Sequence[Tensor | None], *inputs: Tensor
) -> list[Tensor]:
    """Wraps each gradient, or adds it to its target. No target changes unless all can."""
    totals = []
    slots = [target._slot for target in into if isinstance(target, Tensor)]
    if len(set(slots)) < len(slots):
        raise ValueError(f"{name}: accumulate_into needs a tensor of its own for each gradient")
    for gradient, target in zip(gradients, into, strict=True):
        if target is not None:
            _check(name, target, Tensor, target)
            if target.shape != gradient.shape:
                raise ValueError(
                    f"{name}: accumulate_into must have the gradient's shape {gradient.shape}, "
                    f"not {target.shape}"
                )
        totals.append(alias(gradient) if target is None else run(ADD, gradient, target._value))
    gaps = gaps_if_tracked(GRADIENT, *inputs)
    return [
        t._overwrite(v) if t else mark(Tensor._of(v), gaps)
        for v, t in zip(totals, into, strict=True)
    ]


def CpuConvForward(x: Tensor, W: Tensor, b: Tensor | None, handle: ConvHandle) -> Tensor:
    """y. A bias that is given is added, unless it is an empty tensor."""
    name = "CpuConvForward"
    _check(name, handle, ConvHandle, x, W, *[b] if b is not None else [])
    op = handle._op(name, x, W)
    if W.stores_grad:
        pack_weight(op, x._value, W._value)
    if b is None or b.is_empty():
        return _off_the_tape(Tensor._of(run(op, x._value, W._value)), x, W)
    bias = shaped(name, "b", b.data, x, op.shape[1:2])._value
    if isinstance(op, Conv):
        return _off_the_tape(Tensor._of(run(op, x._value, W._value, bias)), x, W, b)
    bias = reshape(bias, (b.size(), *[1] * (x.ndim() - 2)))
    return _off_the_tape(Tensor._of(run(ADD, run(op, x._value, W._value), bias)), x, W, b)


def _conv_gradient(
    name: str, index: int, dy: Tensor, x: Tensor, W: Tensor, handle: ConvHandle, into: Tensor | None
) -> Tensor:
    _check(name, handle, ConvHandle, dy, x, W)
    op = handle._op(name, x, W)
    _check_dy(name, dy, op.shape)
    context = Backward([x._value, W._value], [], [dy._value], [index == 0, index == 1])
    gradient = op.gradient(context)[index]
    assert gradient is not None
    return _deliver(name, [gradient], [into], dy, x if index else W)[0]


def CpuConvBackwardx(
    dy: Tensor, W: Tensor, x: Tensor, handle: ConvHandle, *, accumulate_into: Tensor | None = None
) -> Tensor:
    """dx. Only the shape of `x` is used."""
    return _conv_gradient("CpuConvBackwardx", 0, dy, x, W, handle, accumulate_into)


def CpuConvBackwardW(
    dy: Tensor, x: Tensor, W: Tensor, handle: ConvHandle, *, accumulate_into: Tensor | None = None
) -> Tensor:
    """dW. Only the shape of `W` is used."""
    return _conv_gradient("CpuConvBackwardW", 1, dy, x, W, handle, accumulate_into)


def CpuConvBackwardb(
    dy: Tensor, b: Tensor, handle: ConvHandle, *, accumulate_into: Tensor | None = None
) -> Tensor:
    """db, shaped like `b`."""
    name = "CpuConvBackwardb"
    _check(name, handle, ConvHandle, dy, b)
    if dy.ndim() < 3 or not dy.shape[1] == b.size() == handle.num_filters:
        raise ValueError(
            f"{name}: dy {dy.shape} and b {b.shape} must both have the handle's "
            f"{handle.num_filters} output channels"
        )
    return _deliver(name, [reshape(channel_sums(dy._value), b.shape)], [accumulate_into], dy)[0]


def _batch_norm(name: str, handle: BatchNormHandle, frozen: bool, *xs: Tensor) -> list[Tensor]:
    _check(name, handle, BatchNormHandle, *xs)
    op = Norm(0, handle.eps, frozen, onednn=True)
    with setting("gradients", False):
        results = batch_statistics_norm(name, op, xs[0], list(xs[1:]), handle.factor)
        statistics = [t.reshape(xs[3].shape) for t in results[1:]]
    return [_off_the_tape(results[0], *xs[:3]), *statistics]


def CpuBatchNormForwardTraining(
    handle: BatchNormHandle,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """(y, the batch's mean, its biased variance). It updates the running statistics."""
    name = "CpuBatchNormForwardTraining"
    y, mean, var = _batch_norm(name, handle, False, x, scale, bias, running_mean, running_var)
    return y, mean, var


def CpuBatchNormForwardInference(
    handle: BatchNormHandle,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
) -> Tensor:
    """y, from the running statistics."""
    name = "CpuBatchNormForwardInference"
    return _batch_norm(name, handle, True, x, scale, bias, running_mean, running_var)[0]


def CpuBatchNormBackwardx(
    handle: BatchNormHandle,
    y: Tensor | None,
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor | None = None,
    *,
    invstd: Tensor | None = None,
    frozen: bool = False,
    accumulate_into: Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(dx, dscale, dbias), from the saved mean and either `var` or `invstd` = 1 / sqrt(var + eps).

    If `frozen`, the statistics were constants rather than the batch's own. `y` is not used.
    `accumulate_into` is a triple, with None where a new tensor is wanted.
    """
    name = "CpuBatchNormBackwardx"
    spread = var or invstd
    if spread is None or (var and invstd):
        raise ValueError(f"{name}: needs exactly one of var and invstd")
    _check(name, handle, BatchNormHandle, dy, x, scale, bias, mean, spread)
    check_input(name, x, 2, 5)
    _check_dy(name, dy, x.shape)
    into: Any = [None] * 3 if accumulate_into is None else accumulate_into
    if not isinstance(into, list | tuple) or len(into) != 3:
        raise ValueError(f"{name}: accumulate_into must be a triple for (dx, dscale, dbias)")
    named = {"scale": scale, "bias": bias, "mean": mean, "var" if var else "invstd": spread}
    gain, _, centre, width = (
        shaped(name, key, t.data, x, x.shape[1:2])._value for key, t in named.items()
    )
    if invstd:
        # 1 / invstd^2 already holds eps.
        width = run(Unary("square"), run(Unary("reciprocal"), width))
    op = NormBackward(
        0, 0.0 if invstd else handle.eps, checks.flag(name, "frozen", frozen), onednn=True
    )
    dx, dscale, dbias = apply(op, x._value, dy._value, gain, centre, width)
    results = _deliver(
        name, [dx, reshape(dscale, scale.shape), reshape(dbias, bias.shape)], into, dy, x, scale
    )
    return results[0], results[1], results[2]


def CpuPoolingForward(handle: PoolingHandle, x: Tensor) -> Tensor:
    """y, the maximum or the mean of each window."""
    _check("CpuPoolingForward", handle, PoolingHandle, x)
    return _off_the_tape(Tensor._of(run(handle._op(x), x._value)), x)


def CpuPoolingBackward(
    handle: PoolingHandle,
    dy: Tensor,
    x: Tensor,
    y: Tensor | None,
    *,
    accumulate_into: Tensor | None = None,
) -> Tensor:
    """dx. The maxima are found again in `x`, so one handle serves any number of calls."""
    name = "CpuPoolingBackward"
    _check(name, handle, PoolingHandle, dy, x)
    op = handle._op(x)
    _check_dy(name, dy, op.shape)
    outputs = apply(op, x._value) if handle.is_max_pooling else []
    (gradient,) = op.gradient(Backward([x._value], outputs, [dy._value], [True]))
    assert gradient is not None
    return _deliver(name, [gradient], [accumulate_into], dy)[0]
