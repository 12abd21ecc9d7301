"""The case table: every op, its float64 reference, and the calls to try it on."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hypothesis import strategies as st

from kancil import autograd, layer, tensor
from kancil.layer._activation import activation_function
from oracle import (
    arithmetic,
    convolution,
    elementwise,
    losses,
    movement,
    normalization,
    pooling,
    sampling,
)
from oracle.attention import attention
from oracle.bound import Result
from oracle.elementwise import activated

from . import attention_draws, draws, everyday_draws, window_draws
from .draws import NONZERO, POSITIVE, PROBABILITY, WIDE


@dataclass(frozen=True)
class Row:
    name: str
    run: Callable
    reference: Callable
    calls: st.SearchStrategy
    #: This row's part of a sweep, relative to the others.
    share: int = 1
    training: bool = True
    #: Whether it runs as recorded inference, and so has no gradients.
    recorded: bool = False


def op(reference, calls, share=1, name=None):
    """The row for the `autograd` function that has the reference's name."""

    def run(*arguments, **options):
        return getattr(autograd, reference.__name__)(*arguments, **options)

    return Row(name or reference.__name__, run, reference, calls, share)


def _apply(module, x, **tensors):
    """Calls a layer with the given tensors in place of its own."""
    module.initialize(x)
    for name, value in tensors.items():
        if value is not None:
            assert getattr(module, name).shape == value.shape
            setattr(module, name, value)
    return module(x)


def _conv_layer(family, x, W, b, *, padding, **options):
    outputs = W.shape[0] if family == "Conv" else W.shape[1] * options["group"]
    options |= {"pad_mode": padding.upper()} if isinstance(padding, str) else {"padding": padding}
    kind = getattr(layer, f"{family}{x.ndim() - 2}d")
    return _apply(kind(outputs, W.shape[2:], bias=b is not None, **options), x, W=W, b=b)


def _batch_norm_layer(x, scale, bias, mean, var, **options):
    module = getattr(layer, f"BatchNorm{x.ndim() - 2}d")(**options)
    return _apply(module, x, scale=scale, bias=bias, running_mean=mean, running_var=var)


def _linear(x, W, b):
    return _apply(layer.Linear(W.shape[1], bias=b is not None), x, W=W, b=b)


def _upsample(x, **options):
    return layer.Upsample(**options)(x)


def _cat(*xs, axis):
    return autograd.cat(list(xs), axis)


def _split(x, axis, parts, keep):
    pieces = autograd.split(x, axis, parts)
    return autograd.cat([pieces[i] for i in keep], axis)


def _assign(x, value, key):
    y = x * 1.0
    y[key] = value
    return y


def _cross_entropy(x, t, weight, **options):
    return autograd.softmax_cross_entropy(x, t, weight=weight, **options)


def _attention(q, k, v, mask=None, **options):
    return autograd.attention(q, k, v, mask=mask, **options)


def _kept_attention(q, k, v, keep, **options):
    return attention(q, k, v, keep=keep, **options)


def _fused(x, W, b, addend, *, activation, **options):
    y = autograd.conv(x, W, b, **options)
    return activation_function("conv", activation)(y if addend is None else y + addend)


@activated
def _fused_reference(x, W, b, addend, **options):
    y = convolution.conv(x, W, b, **options).output
    return Result(y if addend is None else y + addend, None)


def _in_place(update, a, b):
    target = a * 1.0
    assert update(target, b) is target
    return target


def _arithmetic(reference, plain, in_place, left=WIDE, right=WIDE):
    name, calls = reference.__name__, partial(draws.binary, left, right)
    yield op(reference, calls(), share=2)
    yield Row(f"{name}_operator", plain, reference, calls(scalars=True))
    if in_place:
        updates = calls(scalars=True, in_place=True)
        yield Row(f"{name}_in_place", partial(_in_place, in_place), reference, updates)


_BATCH_NORM_LAYER_CALLS = draws.batch_norm(
    draws.maps(), activation=window_draws.ACTIVATION_NAMES, frozen=st.sampled_from([False, True])
)

_DOMAINS = {
    **dict.fromkeys(["asin", "acos", "atanh"], ("uniform", -0.98, 0.98)),
    **dict.fromkeys(["sign", "ceil", "floor", "round", "rounde"], ("quarters",)),
    "acosh": ("uniform", 1.05, 9.0),
    "reciprocal": NONZERO,
}

ROWS = [
    op(convolution.conv, window_draws.conv(), share=24),
    op(convolution.conv, window_draws.conv_allowed(), share=24, name="conv_allowed"),
    op(convolution.conv, window_draws.conv_strided(), share=3, name="conv_strided"),
    op(convolution.conv, window_draws.conv_dilated(), share=3, name="conv_dilated"),
    op(convolution.conv, window_draws.conv_overhanging(), share=12, name="conv_overhanging"),
    op(convolution.conv, window_draws.conv_3x3(), share=8, name="conv_3x3"),
    op(convolution.conv, window_draws.conv_1x1(), share=4, name="conv_1x1"),
    op(convolution.conv, window_draws.conv_depthwise(), share=8, name="conv_depthwise"),
    op(convolution.conv, window_draws.conv(st.just(4)), name="conv_4d"),
    op(convolution.conv_transpose, window_draws.conv_transpose(), share=14),
    Row(
        "conv_layer",
        partial(_conv_layer, "Conv"),
        activated(convolution.conv),
        window_draws.with_activation(window_draws.conv()),
        share=4,
    ),
    Row(
        "conv_transpose_layer",
        partial(_conv_layer, "ConvTranspose"),
        activated(convolution.conv_transpose),
        window_draws.with_activation(window_draws.conv_transpose()),
        share=2,
    ),
    op(convolution.im2col, window_draws.im2col(), share=2),
    op(convolution.col2im, window_draws.col2im(), share=2),
    op(normalization.batch_norm, draws.batch_norm(), share=8),
    op(normalization.batch_norm, draws.batch_norm(frozen=st.just(True)), 2, "batch_norm_frozen"),
    Row(
        "batch_norm_eval",
        autograd.batch_norm,
        partial(normalization.batch_norm, frozen=True),
        draws.batch_norm(),
        share=2,
        training=False,
    ),
    Row(
        "batch_norm_layer",
        _batch_norm_layer,
        activated(normalization.batch_norm),
        _BATCH_NORM_LAYER_CALLS,
        share=6,
    ),
    op(normalization.instance_norm, draws.instance_norm(), share=4),
    op(normalization.group_norm, draws.group_norm(), share=4),
    op(normalization.layer_norm, draws.layer_norm(), share=4),
    op(pooling.max_pool, window_draws.max_pool(), share=8),
    op(pooling.avg_pool, window_draws.avg_pool(), share=6),
    op(pooling.globalaveragepool, window_draws.globalaveragepool(), share=2),
    Row("upsample", _upsample, pooling.upsample, window_draws.upsample(), share=5),
    Row("cat", _cat, movement.cat, draws.cat(), share=3),
    Row("split", _split, movement.split, draws.split(), share=2),
    op(movement.reshape, draws.reshape(), share=2),
    op(movement.flatten, draws.flatten()),
    op(movement.transpose, draws.transpose(), share=2),
    Row("index", lambda x, key: x[key], movement.index, draws.index(), share=2),
    Row("slice", autograd.slice, movement.slice_axes, draws.slice_axes()),
    Row("gather", lambda x, i, axis: autograd.gather(x, axis, i), movement.gather, draws.gather()),
    op(movement.gather_elements, draws.elements()),
    op(movement.scatter_elements, draws.elements(scatter=True), share=2),
    op(movement.pad, draws.pad(), share=2),
    op(movement.tile, draws.tile()),
    Row("repeat", tensor.repeat, movement.repeat, draws.repeat()),
    op(movement.depth_to_space, draws.blocks(deep=True)),
    op(movement.space_to_depth, draws.blocks(deep=False)),
    op(movement.reduce_max, draws.reduction()),
    op(movement.reduce_min, draws.reduction()),
    op(arithmetic.where, draws.where()),
    op(arithmetic.max, draws.binary()),
    op(arithmetic.min, draws.binary()),
    op(arithmetic.mean, draws.binary()),
    op(arithmetic.prelu, draws.binary()),
    op(arithmetic.cossim, draws.pair(st.tuples(draws.BATCHES, draws.CHANNELS), NONZERO)),
    op(arithmetic.matmul, draws.matmul(), share=3),
    op(arithmetic.matmul, draws.matmul_long(), share=10, name="matmul_long"),
    Row("matmul_operator", operator.matmul, arithmetic.matmul, draws.matmul()),
    op(arithmetic.gemm, draws.gemm(), share=8),
    op(arithmetic.add_bias, draws.add_bias()),
    Row("linear_layer", _linear, arithmetic.gemm, draws.linear(), share=3),
    *_arithmetic(arithmetic.add, operator.add, operator.iadd),
    *_arithmetic(arithmetic.sub, operator.sub, operator.isub),
    *_arithmetic(arithmetic.mul, operator.mul, operator.imul),
    *_arithmetic(arithmetic.div, operator.truediv, operator.itruediv, right=NONZERO),
    *_arithmetic(arithmetic.pow, operator.pow, None, POSITIVE, NONZERO),
    Row("pow_integer", operator.pow, arithmetic.pow, draws.integer_power()),
    op(arithmetic.reduce_sum, draws.reduction(), share=3),
    op(arithmetic.reduce_mean, draws.reduction(), share=2),
    op(elementwise.relu, draws.unary(), share=2),
    op(elementwise.clip, draws.unary(min=st.sampled_from([0, -1.5]), max=st.sampled_from([6, 1]))),
    op(elementwise.leakyrelu, draws.unary(a=st.sampled_from([0.2, 0.0, -0.5, 2.0]))),
    op(elementwise.elu, draws.unary(alpha=st.sampled_from([0.5, 2.0]))),
    op(elementwise.sigmoid, draws.unary()),
    op(elementwise.tanh, draws.unary()),
    op(elementwise.exp, draws.unary()),
    op(elementwise.log, draws.unary(POSITIVE)),
    op(elementwise.sqrt, draws.unary(POSITIVE)),
    op(elementwise.abs, draws.unary()),
    op(elementwise.negative, draws.unary()),
    op(elementwise.softplus, draws.unary()),
    op(elementwise.logsigmoid, draws.unary()),
    op(elementwise.erf, draws.unary(("normal",))),
    op(elementwise.swish, draws.unary()),
    op(elementwise.hardswish, draws.unary()),
    op(elementwise.mish, draws.unary()),
    op(elementwise.gelu, draws.unary()),
    op(elementwise.selu, draws.unary(alpha=st.just(0.5), gamma=st.just(2.0))),
    op(elementwise.hardsigmoid, draws.unary(alpha=st.just(-0.5), gamma=st.just(0.25))),
    *(op(elementwise.plain(f), draws.unary(_DOMAINS.get(f, WIDE))) for f in elementwise.PLAIN),
    op(losses.softmax, draws.softmax(), share=3),
    Row("attention", _attention, attention, attention_draws.attention(), share=8),
    Row("attention_keep", _attention, _kept_attention, attention_draws.attention(True), share=3),
    Row(
        "softmax_cross_entropy",
        _cross_entropy,
        losses.softmax_cross_entropy,
        draws.softmax_cross_entropy(),
        share=6,
    ),
    op(losses.bce_with_logits, draws.elementwise_loss(("uniform", 0.0, 1.0))),
    op(losses.cross_entropy, draws.elementwise_loss(PROBABILITY, PROBABILITY)),
    op(losses.binary_cross_entropy, draws.elementwise_loss(PROBABILITY, PROBABILITY)),
    op(losses.ranking_loss, draws.pair(fill=("quarters",), M=0.625)),
    op(losses.l1_loss, draws.elementwise_loss()),
    op(losses.mse_loss, draws.elementwise_loss()),
    Row(
        "huber_loss",
        partial(autograd.huber_loss, delta=1.5),
        losses.huber_loss,
        draws.elementwise_loss(),
    ),
    Row(
        "weighted_bce",
        partial(autograd.bce_with_logits, pos_weight=2.5, reduction="none"),
        partial(losses.weighted_bce, pos_weight=2.5),
        draws.elementwise_loss(PROBABILITY),
    ),
    op(losses.focal_loss, everyday_draws.labelled(gamma=st.sampled_from([2.0, 1.5]))),
    op(losses.dice_loss, everyday_draws.labelled(batch=st.booleans(), background=st.booleans())),
    op(losses.log_softmax, everyday_draws.along()),
    op(losses.logsumexp, everyday_draws.along(keepdims=True)),
    op(arithmetic.cumsum, everyday_draws.along()),
    op(arithmetic.normalize, everyday_draws.along(NONZERO)),
    Row("var", partial(tensor.Tensor.var, keepdims=True), arithmetic.var, everyday_draws.along()),
    Row("std", partial(tensor.Tensor.std, keepdims=True), arithmetic.std, everyday_draws.along()),
    Row("mod", operator.mod, arithmetic.mod, draws.binary(("quarters",), ("halves",))),
    Row(
        "einsum",
        lambda *xs, equation: autograd.einsum(equation, *xs),
        arithmetic.einsum,
        everyday_draws.einsum(),
    ),
    Row(
        "stack", lambda *xs, axis: autograd.stack(xs, axis), movement.stack, everyday_draws.stack()
    ),
    op(movement.roll, everyday_draws.roll()),
    Row("topk", lambda *given: autograd.topk(*given).values, movement.topk, everyday_draws.topk()),
    Row("picks", lambda x, i, j: x[i, None, ..., j], movement.picks, everyday_draws.picks()),
    Row("assign", _assign, movement.assign, everyday_draws.assign()),
    op(pooling.adaptive_avg_pool, everyday_draws.adaptive_avg_pool()),
    op(sampling.grid_sample, everyday_draws.grid_sample(), share=3),
    op(sampling.affine_grid, everyday_draws.affine_grid()),
]
RECORDED_ROWS = [
    Row("conv_recorded", _fused, _fused_reference, window_draws.conv_fused(), 12, False, True),
    Row(
        "linear_recorded",
        autograd.gemm,
        arithmetic.gemm,
        draws.linear() | draws.gemm(),
        4,
        False,
        True,
    ),
]
BY_NAME = {row.name: row for row in ROWS + RECORDED_ROWS}
