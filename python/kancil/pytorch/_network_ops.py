"""Translations of products, convolutions, norms and attention."""

from __future__ import annotations

import math
from typing import Any

import torch

from kancil import autograd
from kancil._engine.dispatch import apply
from kancil._engine.ir import Shape, int32
from kancil._ops.matmul import Matmul
from kancil._ops.norm import Norm, RunningStatistics
from kancil.autograd._norm import check_input
from kancil.autograd._norm import shaped as vector
from kancil.pytorch._table import Site, need, times, translates
from kancil.tensor import Tensor
from kancil.tensor._base import call, call_all, detached
from kancil.tensor._rearrange import expanded, shaped

# Autocast chooses their precision.
PRODUCTS = frozenset(
    """linear matmul mm bmm mv dot vdot addmm baddbmm conv1d conv2d conv3d convolution
    conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention""".split()  # noqa: SIM905
)


@translates("linear")
def _linear(y: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x if x.ndim() > 1 else x.reshape(1, -1)
    fused = [bias] if bias is not None and bias.shape == weight.shape[:1] else []
    result = shaped(call(Matmul(), rows, weight.transpose(), *fused), y.shape)
    return result if fused or bias is None else result + bias


@translates("matmul mm bmm mv dot vdot")
def _matmul(y: Site, a: Tensor, **other: Tensor) -> Tensor:
    (b,) = other.values()
    a, b = a if a.ndim() > 1 else a.reshape(1, -1), b if b.ndim() > 1 else b.reshape(-1, 1)
    return shaped(call(Matmul(), a, b), y.shape)


@translates("addmm baddbmm")
def _addmm(y: Site, x: Tensor, beta: float, alpha: float, **sides: Tensor) -> Tensor:
    need(alpha and beta, "a factor of 0")
    product = call(Matmul(), *sides.values())
    return times(product, alpha) + times(x, beta)


def batched(x: Tensor, rank: int) -> Tensor:
    """PyTorch takes a single sample without its axis."""
    return x if x.ndim() == rank else x.reshape(1, *x.shape)


def per_axis(values: Any, rank: int) -> Shape:
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (rank if len(values) == 1 else 1)


@translates("conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv(
    y: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    padding: Shape | str,
    transposed: bool = False,
    output_padding: Shape = (0,),
    **steps: Shape,
) -> Tensor:
    x, rank = batched(x, weight.ndim()), weight.ndim() - 2
    options: dict[str, Any] = {name: per_axis(step, rank) for name, step in steps.items()}
    named = {"same": "same_upper", "valid": 0}
    options["padding"] = named[padding] if isinstance(padding, str) else per_axis(padding, rank)
    if transposed or "transpose" in y.name:
        options["output_padding"] = per_axis(output_padding, rank)
        return shaped(autograd.conv_transpose(x, weight, bias, group=groups, **options), y.shape)
    return shaped(autograd.conv(x, weight, bias, group=groups, **options), y.shape)


def _norm(x: Tensor, op: Norm, weight: Any, bias: Any, *statistics: Tensor) -> list[Tensor]:
    check_input("norm", x, 2, 5)
    need(x.size(), "an empty input")
    pair = (("scale", weight), ("bias", bias))
    vectors = [vector("norm", name, t, x, x.shape[1:2]) for name, t in pair]
    return call_all(op, x, *vectors, *map(detached, statistics))


@translates("batch_norm")
def _batch_norm(
    y: Site,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if training:
        return _norm(x, Norm(0, eps), weight, bias)[0]
    return _norm(x, Norm(0, eps, frozen=True), weight, bias, running_mean, running_var)[0]


@translates("learning_norm")
def _learning_norm(
    y: Site,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Tensor,
    var: Tensor,
    momentum: float,
    eps: float,
    by_sample: bool,
) -> list[Tensor]:
    result, *batch = _norm(x, Norm(x.shape[1] * by_sample, eps), weight, bias)
    need((samples := x.size() // batch[0].size()) > 1, "one value for each channel")
    if by_sample:
        batch = [autograd.reduce_mean(detached(t), 0, False) for t in batch]
    updated = apply(RunningStatistics(momentum, samples), *(t._value for t in (mean, var, *batch)))
    return [result, *map(Tensor._constant, updated)]


@translates("instance_norm")
def _instance_norm(
    y: Site,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    **others: Any,
) -> Tensor:
    if not use_input_stats:
        return _batch_norm(y, x, weight, bias, training=False, **others)
    return _norm(x, Norm(x.shape[1], others["eps"]), weight, bias)[0]


@translates("group_norm")
def _group_norm(
    y: Site, x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return autograd.group_norm(x, num_groups, weight, bias, eps=eps)


@translates("layer_norm")
def _layer_norm(
    y: Site,
    x: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    cudnn_enable: bool,
) -> Tensor:
    return autograd.layer_norm(x, weight, bias, axis=-len(normalized_shape), eps=eps)


@translates("rms_norm")
def _rms_norm(
    y: Site, x: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float | None
) -> Tensor:
    power = autograd.reduce_mean(x**2, [*range(-len(normalized_shape), 0)])
    x = x * autograd.reciprocal(autograd.sqrt(power + (2**-23 if eps is None else eps)))
    return x if weight is None else x * weight


@translates("_weight_norm")
def _weight_norm(y: Site, v: Tensor, g: Tensor, dim: int) -> Tensor:
    """A `dim` of -1 means that no axis is kept."""
    others = [axis for axis in range(v.ndim()) if dim == -1 or axis != dim % v.ndim()]
    return v * (g / autograd.sqrt(autograd.reduce_sum(v**2, others)))


@translates("scaled_dot_product_attention")
def _attention(
    y: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    lead = y.shape[:-2]

    def with_four_axes(x: Tensor, broadcasts: bool = False) -> Tensor:
        x = shaped(x, (1,) * (max(len(lead), 2) + 2 - x.ndim()) + x.shape)
        whole = (1,) * (2 - len(lead)) + lead
        if enable_gqa and not broadcasts and 1 < x.shape[-3] < whole[-1]:
            x = x.repeat(whole[-1] // x.shape[-3], -3)
        if not broadcasts or (len(lead) > 2 and math.prod(x.shape[:-3]) > 1):
            x = expanded(x, (*whole[:-1], x.shape[-3] if broadcasts else whole[-1], *x.shape[-2:]))
        return shaped(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))

    if attn_mask is not None:
        keeps = y.given["attn_mask"] == torch.bool
        attn_mask = with_four_axes(attn_mask.as_type(int32) if keeps else attn_mask, True)
    q, k, v = map(with_four_axes, (query, key, value))
    result = autograd.attention(
        q, k, v, mask=attn_mask, causal=is_causal, dropout=dropout_p, scale=scale
    )
    return shaped(result, y.shape)
