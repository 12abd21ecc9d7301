"""Caffe's layers, as functions of a step, its settings and its bottoms."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kancil import autograd
from kancil._engine import checks
from kancil._engine.ir import Shape
from kancil.autograd._pool import resize
from kancil.caffe._ssd import prior_box
from kancil.caffe._step import Step
from kancil.tensor import Tensor

_MOMENTUM = 0.1


def _axis(axis: int, x: Tensor) -> int:
    return checks.axis("its axis", axis, x.shape)


def _sides(p: Any, name: str, given: Any, default: int | None, rank: int) -> Shape:
    """From `NAME_h` and `NAME_w`, or from one value for all axes, or one for each."""
    given = () if given is None else given if isinstance(given, tuple) else (given,)
    if (pair := (vars(p).get(f"{name}_h"), vars(p).get(f"{name}_w"))) != (None, None):
        if given:
            raise ValueError(f"has its {name} both for all axes and by _h and _w")
        given = tuple(default if n is None else n for n in pair)
    given = given or (default,)
    if None in given or len(given) not in (1, rank):
        raise ValueError(f"needs a {name} for all of its {rank} axes or for each, not {given}")
    return checks.integers(name, "each value", given * (rank // len(given)), int(default != 0))


def _window(p: Any, rank: int) -> dict[str, Any]:
    stride, pads = _sides(p, "stride", p.stride, 1, rank), _sides(p, "pad", p.pad, 0, rank)
    return {"stride": stride, "padding": [(n, n) for n in pads]}


def _convolution(step: Step, p: Any, *xs: Tensor) -> list[Tensor]:
    if _axis(p.axis, xs[0]) != 1:
        raise ValueError(f"axis: {p.axis} is not supported")
    rank, channels = checks.spatial_rank("its input", xs[0].shape), xs[0].shape[1]
    group = channels if "Depthwise" in step.spec.type else p.group
    if group < 1 or channels % group or p.num_output % group:
        raise ValueError(f"group: {group} must divide {channels} and {p.num_output} channels")
    transposed = step.spec.type == "Deconvolution"
    first, second = (channels, p.num_output) if transposed else (p.num_output, channels)
    shape = (first, second // group, *_sides(p, "kernel", p.kernel_size, None, rank))
    w = step.blob("W", shape, xs[0], p.weight_filler)
    b = step.blob("b", (p.num_output,), xs[0], p.bias_filler) if p.bias_term else None
    how = _window(p, rank) | {"dilation": _sides(p, "dilation", p.dilation, 1, rank)}
    function = autograd.conv_transpose if transposed else autograd.conv
    return [function(x, w, b, group=group, **how) for x in xs]


def _inner_product(step: Step, p: Any, x: Tensor) -> Tensor:
    leading = x.shape[: _axis(p.axis, x)]
    shape = p.num_output, math.prod(x.shape[len(leading) :])
    w = step.blob("W", shape[::-1] if p.transpose else shape, x, p.weight_filler)
    b = step.blob("b", shape[:1], x, p.bias_filler) if p.bias_term else None
    y = autograd.gemm(x.reshape(-1, shape[1]), w, b, transB=int(not p.transpose))
    return y.reshape(*leading, p.num_output)


def _pooling(step: Step, p: Any, x: Tensor) -> Tensor:
    rank = checks.spatial_rank("its input", x.shape)
    if p.global_pooling:
        return (
            autograd.globalaveragepool(x) if p.pool == "AVE" else x.max([*range(2, 2 + rank)], True)
        )
    how = _window(p, rank) | {"ceil_mode": p.ceil_mode and p.round_mode == "CEIL"}
    kernel = _sides(p, "kernel", p.kernel_size, None, rank)
    if how["ceil_mode"] and not np.any(how["padding"]):  # Caffe keeps such a window
        sides = zip(x.shape[2:], kernel, how["stride"], strict=True)
        if any(math.ceil((n - k) / stride) * stride >= n for n, k, stride in sides):
            raise ValueError(f"its last window lies outside {x.shape}: give round_mode: FLOOR")
    if p.pool == "MAX":
        return autograd.max_pool(x, kernel, **how)
    return autograd.avg_pool(x, kernel, count_include_pad=True, **how)


def batch_norm(step: Step, p: Any, x: Tensor, scale: Step | None = None) -> Tensor:
    """With the Scale layer that follows it, if one does."""
    shape, gain, bias = (x.shape[1],), None, None
    mean = step.blob("running_mean", shape, x)
    variance = step.blob("running_var", shape, x, None, 1)
    if scale:
        gain = scale.blob("W", shape, x, (q := scale.spec.settings).filler, 1)
        bias = scale.blob("b", shape, x, q.bias_filler) if q.bias_term else None
    gain, bias = mean * 0 + 1 if gain is None else gain, mean * 0 if bias is None else bias
    if p.use_global_stats is False and not autograd.training:
        axes = [0, *range(2, x.ndim())]
        mean, variance = x.mean(axes), x.var(axes)
    how = {"momentum": _MOMENTUM, "eps": p.eps, "frozen": bool(p.use_global_stats)}
    return autograd.batch_norm(x, gain, bias, mean, variance, **how)


def _aligned(t: Tensor, axis: int, x: Tensor) -> Tensor:
    if t.size() > 1 and t.shape != x.shape[axis : axis + t.ndim()]:
        raise ValueError(f"{t.shape} does not fit {x.shape} from axis {axis} on")
    return t.reshape(*t.shape, *[1] * (x.ndim() - axis - t.ndim()))


def _scale(step: Step, p: Any, x: Tensor, other: Tensor | None = None) -> Any:
    axis, scales = _axis(p.axis, x), step.spec.type == "Scale"
    shape = x.shape[axis:][: None if p.num_axes < 0 else p.num_axes]
    other = step.blob("W", shape, x, p.filler, int(scales)) if other is None else other
    y = x * _aligned(other, axis, x) if scales else x + _aligned(other, axis, x)
    if scales and p.bias_term:
        return y + _aligned(step.blob("b", other.shape, x, p.bias_filler), axis, x)
    return y


def _by_channel(step: Step, p: Any, x: Tensor, filler: Any, usual: float) -> Tensor:
    return _aligned(
        step.blob("W", () if p.channel_shared else x.shape[1:2], x, filler, usual), 1, x
    )


def _normalize(step: Step, p: Any, x: Tensor) -> Any:
    squares = (x * x).sum([*range(1, x.ndim())] if p.across_spatial else 1, True)
    return x / (squares + p.eps).sqrt() * _by_channel(step, p, x, p.scale_filler, 1)


def _lrn(step: Step, p: Any, x: Tensor) -> Any:
    size, across = p.local_size, p.norm_region == "ACROSS_CHANNELS"
    if size % 2 == 0 or x.ndim() != 4:
        raise ValueError(f"needs an odd local_size and 4 axes, not {size} and {x.shape}")
    squares, window = ((x * x).reshape(len(x), 1, x.shape[1], -1), 1) if across else (x * x, size)
    how: dict[str, Any] = {"stride": 1, "padding": (size // 2, window // 2)}
    means = autograd.avg_pool(squares, (size, window), count_include_pad=True, **how)
    return x * (means.reshape(x.shape) * p.alpha + (p.k if across else 1)) ** -p.beta


def _mvn(step: Step, p: Any, x: Tensor) -> Any:
    axes = [*range(1 if p.across_channels else 2, x.ndim())]
    y = x - x.mean(axes, True)
    return y / (x.std(axes, True) + p.eps) if p.normalize_variance else y


def _eltwise(step: Step, p: Any, *xs: Tensor) -> Any:
    if len({x.shape for x in xs}) > 1 or len(p.coeff) not in (0, len(xs) * (p.operation == "SUM")):
        shapes = [x.shape for x in xs]
        raise ValueError(f"needs one shape, and a coeff for each term or none: {shapes}, {p.coeff}")
    terms = [x if k == 1 else x * k for x, k in itertools.zip_longest(xs, p.coeff, fillvalue=1)]
    join: Any = {"SUM": operator.add, "PROD": operator.mul, "MAX": autograd.max}[p.operation]
    return functools.reduce(join, terms)


def _slice(step: Step, p: Any, x: Tensor) -> Any:
    axis = _axis(p.axis if p.slice_dim is None else p.slice_dim, x)
    if not p.slice_point:
        return autograd.split(x, axis, None, len(step.spec.tops))
    ends = itertools.pairwise([0, *p.slice_point, x.shape[axis]])
    return autograd.split(x, axis, [b - a for a, b in ends])


def _reshape(step: Step, p: Any, x: Tensor) -> Tensor:
    start = p.axis if p.axis >= 0 else p.axis + x.ndim() + 1
    end = x.ndim() if p.num_axes == -1 else start + p.num_axes
    middle = [n or x.shape[i] for i, n in enumerate(p.shape.dim, start)]
    shape = [*x.shape[:start], *middle, *x.shape[end:]]
    # Converters write the batch of their example where they mean any.
    if step.store:
        step.single = x.shape[:1] == p.shape.dim[:1] == (1,) and not start
    if step.single:
        shape[0] = len(x)
    return x.reshape(shape)


def _crop(step: Step, p: Any, x: Tensor, like: Tensor) -> Tensor:
    axes = [*range(_axis(p.axis, x), x.ndim())]
    starts = list(p.offset if len(p.offset) > 1 else (p.offset or (0,)) * len(axes))
    ends = [start + like.shape[i] for start, i in zip(starts, axes, strict=True)]
    if min(starts) < 0 or any(end > x.shape[i] for end, i in zip(ends, axes, strict=True)):
        raise ValueError(f"cannot take {like.shape} from {x.shape} at {starts}")
    return autograd.slice(x, starts, ends, axes)


def _interp(step: Step, p: Any, x: Tensor, like: Tensor | None = None) -> Tensor:
    if p.pad_beg or p.pad_end or p.shrink_factor < 1:
        raise ValueError("pad_beg, pad_end and a shrink_factor below 1 are not supported")
    if (p.height is None) != (p.width is None):
        raise ValueError(f"needs both a height and a width, not {p.height} and {p.width}")
    size = [(n - 1) // p.shrink_factor * p.zoom_factor + 1 for n in x.shape[2:]]
    size = list(like.shape[2:]) if like is not None else [p.height, p.width] if p.height else size
    return resize(x, None, size, "linear", True)


def _argmax(step: Step, p: Any, x: Tensor) -> Tensor:
    axis = 2 if p.axis is None else _axis(p.axis, x)
    values, places = autograd.topk(x.reshape(len(x), 1, -1) if p.axis is None else x, p.top_k, axis)
    if not p.out_max_val:
        return places.as_type("float")
    return autograd.cat([places.as_type("float"), values], 1) if p.axis is None else values


def _reduction(step: Step, p: Any, x: Tensor) -> Any:
    axes = [*range(_axis(p.axis, x), x.ndim())]
    x = x.abs() if p.operation == "ASUM" else x * x if p.operation == "SUMSQ" else x
    return (x.mean(axes) if p.operation == "MEAN" else x.sum(axes)) * p.coeff


def _shuffle(step: Step, p: Any, x: Tensor) -> Tensor:
    return x.reshape(len(x), p.group, -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


def _inner(p: Any, x: Tensor) -> Any:
    return x * p.scale + p.shift


def _log_base(p: Any) -> float:
    return 1 if p.base == -1 else math.log(p.base)


LAYERS: dict[str, Callable[..., Any]] = {
    "AbsVal": lambda _, p, x: x.abs(),
    "ArgMax": _argmax,
    "Axpy": lambda _, p, a, x, y: a.reshape(*a.shape[:2], 1, 1) * x + y,
    "BatchNorm": batch_norm,
    "Bias": _scale,
    "BNLL": lambda _, p, x: autograd.softplus(x),
    "Clip": lambda _, p, x: x.clip(p.min, p.max),
    "Concat": lambda _, p, *xs: autograd.cat(xs, p.axis if p.concat_dim is None else p.concat_dim),
    "Convolution": _convolution,
    "ConvolutionDepthwise": _convolution,
    "Crop": _crop,
    "Deconvolution": _convolution,
    "DepthwiseConvolution": _convolution,
    "Dropout": lambda _, p, x: autograd.dropout(x, p.dropout_ratio),
    "Eltwise": _eltwise,
    "ELU": lambda _, p, x: autograd.elu(x, p.alpha),
    "Exp": lambda _, p, x: (_inner(p, x) * _log_base(p)).exp(),
    "Flatten": lambda _, p, x: x.flatten(p.axis, p.end_axis),
    "InnerProduct": _inner_product,
    "Interp": _interp,
    "Log": lambda _, p, x: _inner(p, x).log() / _log_base(p),
    "LRN": _lrn,
    "MVN": _mvn,
    "Normalize": _normalize,
    "Permute": lambda _, p, x: x.permute([*p.order, *sorted({*range(x.ndim())} - {*p.order})]),
    "Pooling": _pooling,
    "Power": lambda _, p, x: _inner(p, x) ** p.power,
    "PReLU": lambda step, p, x: autograd.prelu(x, _by_channel(step, p, x, p.filler, 0.25)),
    "PriorBox": lambda _, p, x, image: prior_box(p, x, image),
    "Reduction": _reduction,
    "ReLU": lambda _, p, x: (
        autograd.leakyrelu(x, p.negative_slope) if p.negative_slope else autograd.relu(x)
    ),
    "ReLU6": lambda _, p, x: x.clip(0, 6),
    "Reshape": _reshape,
    "Scale": _scale,
    "ShuffleChannel": _shuffle,
    "Sigmoid": lambda _, p, x: x.sigmoid(),
    "Silence": lambda _, p, *xs: [],
    "Slice": _slice,
    "Softmax": lambda _, p, x: x.softmax(p.axis),
    "Split": lambda step, p, x: [x] * len(step.spec.tops),
    "Swish": lambda _, p, x: autograd.swish(x) if p.beta == 1 else x * (x * p.beta).sigmoid(),
    "TanH": lambda _, p, x: x.tanh(),
    "Threshold": lambda _, p, x: x > p.threshold,
    "Tile": lambda _, p, x: autograd.cat(
        [x] * checks.integer("Tile", "tiles", p.tiles, 1, 1e4), p.axis
    ),
    "Upsample": lambda _, p, x: resize(x, p.scale, None, "nearest", False),
}
