"""Importing convolutions, pools, normalizations and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kancil import autograd
from kancil._engine import checks
from kancil._engine.mode import is_training, setting
from kancil._ops.pool import AveragePool, MaxPool, pooling
from kancil.autograd._sampling import affine_grid
from kancil.sonnx._node import Call, Function, floating, like
from kancil.tensor import Tensor
from kancil.tensor._base import call, call_all


def _window(n: Call) -> dict[str, Any]:
    """ONNX lists the begins of all axes, then their ends."""
    modes = ("notset", "valid", "same_upper", "same_lower")
    mode = checks.choice(n.op, "auto_pad", n.get("auto_pad") or "notset", modes)
    pads = n.get("pads", []) if mode == "notset" else []
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    return {
        "stride": n.get("strides", 1),
        "dilation": n.get("dilations", 1),
        "padding": mode if mode.startswith("same") else pairs or 0,
    }


def _filters(n: Call) -> Tensor:
    w = n.tensor(1)
    if tuple(n.get("kernel_shape", w.shape[2:])) != w.shape[2:]:
        raise ValueError(f"kernel_shape {n.get('kernel_shape')} contradicts weight {w.shape}")
    return w


def _bias(n: Call) -> Tensor | None:
    """PyTorch writes a missing one as an expanded zero, which no step need expand again."""
    b = n.given(2)
    return n.constant(b.copy()) if isinstance(b, np.ndarray) and 0 in b.strides else n.optional(2)


def _conv(n: Call) -> Tensor:
    group = n.get("group", 1)
    return autograd.conv(n.tensor(), _filters(n), _bias(n), group=group, **_window(n))


def _conv_transpose(n: Call) -> Tensor:
    x, w, window = n.tensor(), _filters(n), _window(n)
    rank = checks.spatial_rank(n.op, x.shape)
    extra = list(checks.per_axis(n.op, "output_padding", n.get("output_padding", 0), rank, 0))
    if wanted := n.get("output_shape"):
        strides = checks.per_axis(n.op, "strides", window["stride"], rank)
        dilations = checks.per_axis(n.op, "dilations", window["dilation"], rank)
        lower, window["padding"] = window["padding"] != "same_upper", []
        for i, size in enumerate(wanted[-rank:]):
            reach = (w.shape[2 + i] - 1) * dilations[i] + 1
            total = strides[i] * (x.shape[2 + i] - 1) + extra[i] + reach - size
            extra[i], total = extra[i] + max(-total, 0), max(total, 0)
            window["padding"].append(((total + lower) // 2, (total + 1 - lower) // 2))
    group = n.get("group", 1)
    return autograd.conv_transpose(x, w, _bias(n), output_padding=extra, group=group, **window)


def _col2im(n: Call) -> Tensor:
    return autograd.col2im(n.tensor(), n.setting(1, ""), n.setting(2, ""), **_window(n))


def _pooling(n: Call, kind: type[AveragePool]) -> AveragePool:
    return pooling(
        kind,
        n.operand(0).shape,
        n.get("kernel_shape"),
        ceil_mode=n.get("ceil_mode", 0) and n.get("auto_pad") != "VALID",
        count_padding=n.get("count_include_pad", 0),
        **_window(n),
    )


def _max_pool(n: Call) -> list[Tensor]:
    x = n.tensor()
    y, places = call_all(_pooling(n, MaxPool), floating(x))
    y = like(y, x)
    if not n.wants(1):
        return [y]
    size = x.shape[2:]
    if n.get("storage_order"):
        places = autograd.gather(
            n.constant(np.arange(math.prod(size)).reshape(size, order="F").ravel()), 0, places
        )
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(size))
    return [y, places + n.constant(planes * math.prod(size))]


def _global_max_pool(n: Call) -> Tensor:
    x = n.tensor()
    return autograd.max_pool(x, x.shape[2:])


def _batch_norm(n: Call) -> list[Tensor]:
    x, scale, bias, *running = n.tensors()
    asked = bool(n.get("training_mode", 0)) or any(n.wanted[1:])
    # Statistics that are inputs, or are computed, have nowhere to keep an update.
    literal = n.literal or not n.get("stores_statistics")
    training = asked if literal else is_training()
    # ONNX's momentum is the weight of the old statistics.
    kept, eps = n.get("momentum", 0.9), n.get("epsilon", 1e-5)
    old = [t.data.deepcopy() for t in running] if any(n.wanted[1:]) else []
    if literal and training:
        running = [t.data.deepcopy() for t in running]
    with setting("training", training):
        y = autograd.batch_norm(x, scale, bias, *running, momentum=1 - kept, eps=eps)
    if not (old and training):
        return [y, *old]
    # ONNX blends in the biased variance.
    samples, past = x.size() // x.shape[1], old[1] * kept
    return [y, running[0].clone(), past + (running[1] - past) * (1 - 1 / samples)]


def _group_norm(n: Call) -> Tensor:
    x, *affine = n.tensors()
    groups = checks.integer(n.op, "num_groups", n.get("num_groups"))
    if n.opset < 21:  # a value for each group, not each channel
        affine = [t.repeat(x.shape[1] // t.size(), 0) for t in affine]
    return autograd.group_norm(x, groups, *affine, eps=n.get("epsilon", 1e-5))


def _layer_norm(n: Call) -> list[Tensor]:
    x, scale, bias, axis = n.tensor(), n.tensor(1), n.optional(2), n.axis(-1)
    eps = n.get("epsilon", 1e-5)
    if all(t is None or t.shape == x.shape[axis:] for t in (scale, bias)):
        y = autograd.layer_norm(x, scale, bias, axis=axis, eps=eps)
    else:
        y = autograd.layer_norm(x, axis=axis, eps=eps) * scale
        y = y if bias is None else y + bias
    if not any(n.wanted[1:]):
        return [y]
    axes = list(range(axis, x.ndim()))
    mean = autograd.reduce_mean(x, axes)
    return [y, mean, 1 / autograd.sqrt(autograd.reduce_mean((x - mean) ** 2, axes) + eps)]


def _lrn(n: Call) -> Tensor:
    x, size = n.tensor(), checks.integer(n.op, "size", n.get("size"))
    checks.spatial_rank(n.op, x.shape, checks.MOST_AXES)
    # With the channels as a spatial axis, a pool finds the mean over neighbours.
    squares = (x**2).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    padding: Any = [((size - 1) // 2, size // 2), 0]
    mean = autograd.avg_pool(squares, (size, 1), stride=1, padding=padding, count_include_pad=True)
    base = mean.reshape(x.shape) * n.get("alpha", 1e-4) + n.get("bias", 1.0)
    return x * autograd.exp(autograd.log(base) * -n.get("beta", 0.75))


def _lp_normalization(n: Call) -> Tensor:
    x, p = n.tensor(), checks.integer(n.op, "p", n.get("p", 2), 1, 2)
    total = autograd.reduce_sum(abs(x) if p == 1 else x**2, n.axis(-1))
    total = total + (total == 0)
    return x / (total if p == 1 else autograd.sqrt(total))


def _softmax(n: Call) -> Tensor:
    x, old = n.tensor(), n.opset < 13
    axis = n.axis(1 if old else -1)
    if n.op == "Softmax":
        return autograd.softmax(x, axis, flatten=old)
    return autograd.log_softmax(x, list(range(axis, x.ndim() if old else axis + 1)))


def _gemm(n: Call) -> Tensor:
    a, b, c, turned = n.tensor(), n.tensor(1), n.optional(2), n.get("transB", 0)
    alpha, beta = n.get("alpha", 1), n.get("beta", 1)
    c = c if beta else None
    if a.ndim() == 2 or n.opset < 29:
        return autograd.gemm(a, b, c, alpha, beta, n.get("transA", 0), turned)
    if n.get("transA") and a.ndim() > 2:
        a = a.transpose([*range(a.ndim() - 2), -1, -2])
    y = autograd.gemm(autograd.flatten(a, -1), b, alpha=alpha, transB=turned)
    y = y.reshape(*a.shape[:-1], y.shape[1])
    return y if c is None else y + c * beta


def _matmul(n: Call) -> Tensor:
    a, b = n.tensors()
    row, column = a.ndim() == 1, b.ndim() == 1
    y = (a.reshape(1, a.size()) if row else a) @ (b.reshape(b.size(), 1) if column else b)
    if not (row or column):
        return y
    return y.reshape(y.shape[:-2] + y.shape[-2:-1] * (not row) + y.shape[-1:] * (not column))


def _dropout(n: Call) -> Sequence[Tensor]:
    x = n.tensor()
    training = bool(n.scalar(2, "", False)) if n.literal else is_training()
    ratio = float(n.scalar(1, "ratio", 0.5)) if training else 0.0
    with setting("training", training):
        if not n.wants(1):
            return [autograd.dropout(x, ratio=ratio) if ratio else x]
        ones = Tensor(x.shape, x.device, requires_grad=False).set_value(1)
        gains = autograd.dropout(ones, ratio=ratio)
    return [x * gains, gains != 0]


def _grid_sample(n: Call) -> Tensor:
    options = n.get("mode", "linear"), n.get("padding_mode", "zeros"), n.get("align_corners", 0)
    return autograd.grid_sample(n.tensor(), n.tensor(1), *options)


OPS: dict[str, Function] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Col2Im": _col2im,
    "MaxPool": _max_pool,
    "AveragePool": lambda n: call(_pooling(n, AveragePool), n.tensor()),
    "GlobalAveragePool": lambda n: autograd.globalaveragepool(n.tensor()),
    "GlobalMaxPool": _global_max_pool,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda n: autograd.instance_norm(
        *n.tensors(), eps=n.get("epsilon", 1e-5)
    ),
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _lrn,
    "LpNormalization": _lp_normalization,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Dropout": _dropout,
    "GridSample": _grid_sample,
    "AffineGrid": lambda n: affine_grid(n.tensor(), n.setting(1, ""), n.get("align_corners", 0)),
}
