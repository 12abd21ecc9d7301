"""The oracle's functions again, by PyTorch, under the names of the case table."""

import math
import operator
from functools import partial

import torch
from torch.nn import functional as F

from oracle.windows import Windows, extents, per_axis


def _pad(x, pairs, value=0.0):
    return F.pad(x, [n for pair in reversed(pairs) for n in pair], value=value)


def _pairs(padding, spatial, outputs, spans, strides):
    """(begin, end) for each axis, where "same" padding must give `outputs` windows."""
    if not isinstance(padding, str):
        return [per_axis(pad, 2) for pad in per_axis(padding, len(spatial))]
    axes = zip(spatial, outputs, spans, strides, strict=True)
    totals = [max((count - 1) * s + span - n, 0) for n, count, span, s in axes]
    order = 1 if padding == "same_upper" else -1
    return [(total // 2, (total + 1) // 2)[::order] for total in totals]


def _window_pairs(x, kernel, stride, padding, dilation):
    spatial, strides = x.shape[2:], per_axis(stride, x.ndim - 2)
    outputs = [math.ceil(n / s) for n, s in zip(spatial, strides, strict=True)]
    spans = extents(per_axis(kernel, len(spatial)), dilation)
    return _pairs(padding, spatial, outputs, spans, strides)


def im2col(x, kernel, stride=1, padding=0, dilation=1):
    rank = x.ndim - 2
    x = _pad(x, _window_pairs(x, kernel, stride, padding, dilation))
    if rank == 2:
        return F.unfold(x, kernel, dilation, 0, stride)
    axes = zip(*(per_axis(value, rank) for value in (kernel, stride, dilation)), strict=True)
    for axis, (k, s, d) in enumerate(axes, start=2):
        x = x.unfold(axis, (k - 1) * d + 1, s)[..., ::d]
    return x.flatten(2, rank + 1).flatten(3).transpose(2, 3).flatten(1, 2)


def col2im(cols, spatial_shape, kernel, **geometry):
    channels = cols.shape[1] // math.prod(per_axis(kernel, len(spatial_shape)))
    image = cols.new_zeros((len(cols), channels, *spatial_shape), requires_grad=True)
    return torch.autograd.grad(im2col(image, kernel, **geometry), image, cols, create_graph=True)[0]


def conv(x, W, b, stride, padding, dilation, group):
    if x.ndim > 5:
        columns = im2col(x, W.shape[2:], stride, padding, dilation)
        positions = Windows(x.shape[2:], W.shape[2:], stride, padding, dilation).positions
        return F.conv1d(columns, W.flatten(1)[..., None], b, groups=group).unflatten(2, positions)
    x = _pad(x, _window_pairs(x, W.shape[2:], stride, padding, dilation))
    return getattr(F, f"conv{x.ndim - 2}d")(x, W, b, stride, 0, dilation, group)


def conv_transpose(x, W, b, stride, padding, dilation, group, output_padding=0):
    strides = per_axis(stride, x.ndim - 2)
    same = [n * s for n, s in zip(x.shape[2:], strides, strict=True)]
    pairs = _pairs(padding, same, x.shape[2:], extents(W.shape[2:], dilation), strides)
    function = getattr(F, f"conv_transpose{x.ndim - 2}d")
    y = function(x, W, b, stride, 0, output_padding, group, dilation)
    return _pad(y, [(-begin, -end) for begin, end in pairs])


def _pool(name, x, kernel, stride, padding, fill, **options):
    """Pads by hand only where PyTorch's own padding cannot do it."""
    pool = partial(getattr(F, f"{name}{x.ndim - 2}d"), kernel_size=kernel, stride=stride, **options)
    pairs = _window_pairs(x, kernel, stride, padding, options.get("dilation", 1))
    axes = list(zip(x.shape[2:], per_axis(kernel, x.ndim - 2), pairs, strict=True))
    if all(begin == end <= k // 2 and n >= k for n, k, (begin, end) in axes):
        return pool(x, padding=[begin for begin, _ in pairs])
    y = pool(_pad(x, pairs, fill))
    if options.get("count_include_pad") is False:
        y = y / pool(_pad(torch.ones_like(x), pairs)).clamp(min=1e-9)
    starts = zip(axes, per_axis(stride, x.ndim - 2), strict=True)
    return y[..., *(slice(math.ceil((n + begin) / s)) for (n, _, (begin, _)), s in starts)]


def pool(name, fill, x, kernel, padding, stride=None, **options):
    return _pool(name, x, kernel, stride or kernel, padding, fill, **options)


def batch_norm(x, scale, bias, mean, var, momentum=0.9, eps=1e-5, frozen=False):
    return F.batch_norm(x, mean, var, scale, bias, not frozen, momentum, eps)


def group_norm(x, groups, scale, bias, eps):
    y, shape = torch.group_norm(x, groups, eps=eps), (-1,) + (1,) * (x.ndim - 2)
    y = y if scale is None else y * scale.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def upsample(x, mode, scale=None, size=None, align_corners=None):
    if mode == "linear":
        mode = ["linear", "bilinear", "trilinear"][x.ndim - 3]
    scale = scale and [float(factor) for factor in per_axis(scale, x.ndim - 2)]
    return F.interpolate(x, size, scale, mode, align_corners)


def globalaveragepool(x, data_format):
    axis = 1 if data_format == "channels_first" else -1
    return getattr(F, f"adaptive_avg_pool{x.ndim - 2}d")(x.movedim(axis, 1), 1).movedim(1, axis)


def split(x, axis, parts, keep):
    return torch.cat([x.split(parts, axis)[i] for i in keep], axis)


def index(x, key):
    for axis, k in enumerate(key):
        x = x[(slice(None),) * axis + (k,)]
        x = x.unsqueeze(axis) if isinstance(k, int) else x
    return x


def gemm(A, B, C, alpha=1, beta=1, transA=0, transB=0):
    C = A.new_zeros(()) if C is None else C
    return torch.addmm(C, A.T if transA else A, B.T if transB else B, alpha=alpha, beta=beta)


def softmax(x, axis, flatten):
    return x.flatten(axis).softmax(-1).reshape(x.shape) if flatten else x.softmax(axis)


def softmax_cross_entropy(x, t, weight, label_smoothing, ignore_index=None):
    t = t / t.sum(1, keepdim=True) if t.shape == x.shape else t.long()
    ignored = -100 if ignore_index is None else ignore_index
    return F.cross_entropy(x, t, weight, ignore_index=ignored, label_smoothing=label_smoothing)[
        None
    ]


def slice_axes(x, starts, ends, axes, steps):
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        x = gather(x, torch.tensor(range(x.shape[axis])[slice(*bounds)]), axis)
    return x


def gather(x, indices, axis):
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def scatter_elements(x, indices, updates, axis, reduction):
    """One update at a time, since PyTorch gives a gradient even to those that are replaced."""
    write = torch.scatter_add if reduction == "add" else torch.scatter
    places = indices.long() % x.shape[axis]
    for place, update in zip(places.split(1, axis), updates.split(1, axis), strict=True):
        x = write(x, axis, place, update)
    return x


def pad(x, mode, pads, constant):
    pairs = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    if mode == "constant":
        return _pad(x, pairs, constant)
    for axis, ((begin, end), n) in enumerate(zip(pairs, x.shape, strict=True)):
        i = torch.arange(-begin, n + end)
        mirrored = n - 1 - (i % max(2 * n - 2, 1) - (n - 1)).abs()
        x = gather(x, {"edge": i.clamp(0, n - 1), "wrap": i % n, "reflect": mirrored}[mode], axis)
    return x


def _swap_channel_parts(x, parts):
    return x.unflatten(1, parts).transpose(1, 2).flatten(1, 2)


def depth_to_space(x, size, mode):
    return F.pixel_shuffle(_swap_channel_parts(x, (size**2, -1)) if mode == "DCR" else x, size)


def space_to_depth(x, size, mode):
    y = F.pixel_unshuffle(x, size)
    return _swap_channel_parts(y, (-1, size**2)) if mode == "DCR" else y


def binary_cross_entropy(x, t):
    return -(t * (x + 1e-4).log() + (1 - t) * (1.0001 - x).log()).sum()[None] / len(x)


_ACTIVATIONS = {
    "relu6": F.relu6,
    "leaky": partial(F.leaky_relu, negative_slope=0.1),
    "logistic": torch.sigmoid,
    "swish": F.silu,
    **{name: getattr(F, name) for name in ["relu", "tanh", "elu", "hardswish", "mish", "gelu"]},
}


def _activated(function):
    return lambda *xs, activation, **kw: _ACTIVATIONS[activation.lower()](function(*xs, **kw))


def attention(q, k, v, mask=None, *, causal, scale):
    """PyTorch takes a mask or is_causal, and wants the scores to have the mask's axes."""
    q = q.expand(*torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v))), -1, -1)
    if mask is not None and causal:
        seen = torch.ones(q.shape[-2], k.shape[-2], dtype=bool).tril()
        mask = mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
    if mask is not None:
        mask, causal = torch.atleast_2d(mask), False
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


def assign(x, value, key):
    """PyTorch's slices cannot run backwards."""
    places = [torch.tensor(range(n)[k]) for n, k in zip(x.shape, key, strict=True)]
    return x.index_put(torch.meshgrid(*places, indexing="ij"), value)


def focal_loss(x, t, gamma):
    cost = F.cross_entropy(x, t.long(), reduction="none")
    return (cost * (1 - (-cost).exp()) ** gamma).mean()[None]


def dice_loss(x, t, batch, background):
    p, target = x.softmax(1), F.one_hot(t.long(), x.shape[1]).movedim(-1, 1)
    axes = [0] * batch + [*range(2, x.ndim)]
    dice = (2 * (p * target).sum(axes) + 1e-5) / ((p + target).sum(axes) + 1e-5)
    return 1 - dice[..., 1 - background :].mean()[None]


def grid_sample(x, grid, mode, *options):
    return F.grid_sample(x, grid, mode if mode == "nearest" else f"bi{mode}", *options)


PEERS = {
    **{f.__name__: f for f in [assign, focal_loss, dice_loss, grid_sample, F.affine_grid]},
    "huber_loss": lambda x, t: F.huber_loss(x, t, delta=1.5)[None],
    "weighted_bce": lambda x, t: F.binary_cross_entropy_with_logits(
        x, t, reduction="none", pos_weight=x.new_tensor(2.5)
    ),
    "log_softmax": lambda x, axis: x.log_softmax(axis),
    "logsumexp": lambda x, axis, keepdims: x.logsumexp(axis, keepdims),
    "cumsum": lambda x, axis: x.cumsum(axis),
    "normalize": lambda x, axis: F.normalize(x, dim=axis),
    "var": lambda x, axis: x.var(axis, correction=0, keepdim=True),
    "std": lambda x, axis: x.std(axis, correction=0, keepdim=True),
    "mod": torch.remainder,
    "einsum": lambda a, b, equation: torch.einsum(equation, a, b),
    "stack": lambda *xs, axis: torch.stack(xs, axis),
    "roll": lambda x, shift, axis: x.roll(shift) if axis is None else x.roll(shift, axis),
    "topk": lambda x, k, axis, down: x.sort(stable=True, dim=axis, descending=down)[0].narrow(
        axis, 0, k
    ),
    "picks": lambda x, i, j: x[i.long(), None, ..., j.long()],
    "adaptive_avg_pool": lambda x, size: getattr(F, f"adaptive_avg_pool{len(size)}d")(x, size),
    **_ACTIVATIONS,
    **{name: getattr(torch, name) for name in ["sigmoid", "exp", "log", "sqrt", "abs", "erf"]},
    **{name: getattr(operator, name) for name in ["add", "sub", "mul", "pow", "matmul"]},
    **{f.__name__: f for f in [conv, conv_transpose, im2col, col2im, batch_norm, group_norm]},
    **{f.__name__: f for f in [upsample, globalaveragepool, split, index, gemm, softmax]},
    **{f.__name__: f for f in [slice_axes, gather, scatter_elements, pad, binary_cross_entropy]},
    **{f.__name__: f for f in [depth_to_space, space_to_depth, torch.sign, torch.reciprocal]},
    **{name: getattr(torch, name) for name in ["ceil", "floor", "sin", "cos", "tan", "sinh"]},
    **{name: getattr(torch, name) for name in ["cosh", "asin", "acos", "atan", "asinh", "acosh"]},
    "attention": attention,
    "attention_keep": lambda q, k, v, keep, **options: attention(q, k, v, keep != 0, **options),
    "atanh": torch.atanh,
    "round": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "rounde": torch.round,
    "softsign": F.softsign,
    "selu": lambda x, alpha=1.67326, gamma=1.0507: gamma * F.elu(x, alpha),
    "hardsigmoid": lambda x, alpha=0.2, gamma=0.5: (alpha * x + gamma).clamp(0, 1),
    "prelu": lambda x, slope: F.relu(x) - slope * F.relu(-x),
    "max": torch.maximum,
    "min": torch.minimum,
    "mean": lambda a, b: (a + b) / 2,
    "where": lambda x, y, condition: torch.where(condition != 0, x, y),
    "cossim": F.cosine_similarity,
    "gather_elements": lambda x, indices, axis: x.gather(axis, indices.long() % x.shape[axis]),
    "tile": lambda x, repeats: x.tile([*repeats, *[1] * (x.ndim - len(repeats))]),
    "repeat": lambda x, repeats, axis: x.repeat_interleave(torch.tensor(repeats), axis),
    "reduce_max": lambda x, axes, keepdims: x.amax(axes or (), bool(keepdims)),
    "reduce_min": lambda x, axes, keepdims: x.amin(axes or (), bool(keepdims)),
    "cross_entropy": lambda x, t: -torch.xlogy(t, x).sum()[None] / len(x),
    "ranking_loss": lambda pos, neg, M: F.relu(M - pos + neg).sum()[None] / len(pos),
    "conv_layer": _activated(conv),
    "conv_transpose_layer": _activated(conv_transpose),
    "batch_norm_layer": _activated(batch_norm),
    "batch_norm_eval": partial(batch_norm, frozen=True),
    "instance_norm": lambda x, scale, bias, eps: group_norm(x, x.shape[1], scale, bias, eps),
    "layer_norm": lambda x, scale, bias, axis, eps: F.layer_norm(
        x, x.shape[axis:], scale, bias, eps
    ),
    "max_pool": partial(pool, "max_pool", -math.inf),
    "avg_pool": partial(pool, "avg_pool", 0.0),
    "cat": lambda *xs, axis: torch.cat(xs, axis),
    "reshape": lambda x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "flatten": lambda x, axis: x.flatten(axis).reshape(-1, x.shape[axis:].numel()),
    "transpose": lambda x, shape: x.permute(shape),
    "add_bias": lambda x, b, axis: (x.T + b).T if axis else x + b,
    "div": operator.truediv,
    "negative": operator.neg,
    "reduce_sum": lambda x, axes, keepdims: x.sum(axes, bool(keepdims)),
    "reduce_mean": lambda x, axes, keepdims: x.mean(axes, bool(keepdims)),
    "clip": lambda x, min=-math.inf, max=math.inf: x.clamp(min, max),
    "leakyrelu": lambda x, a=0.01: F.leaky_relu(x, a),
    "softplus": F.softplus,
    "logsigmoid": F.logsigmoid,
    "softmax_cross_entropy": softmax_cross_entropy,
    "bce_with_logits": lambda x, t: F.binary_cross_entropy_with_logits(x, t)[None],
    "l1_loss": lambda x, t: F.l1_loss(x, t)[None],
    "mse_loss": lambda x, t: F.mse_loss(x, t)[None],
}
