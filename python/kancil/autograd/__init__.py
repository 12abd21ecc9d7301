"""Differentiable functions, and the backward pass.

`training` is the mode of code outside any Model. It starts False, and can be assigned.
"""

import sys
from types import ModuleType

from kancil._mode import Mode, is_training
from kancil.autograd._conv import col2im, conv, conv_transpose, im2col
from kancil.autograd._engine import backward, enable_grad, grad, gradients, no_grad
from kancil.autograd._loss import bce_with_logits, l1_loss, mse_loss, softmax_cross_entropy
from kancil.autograd._math import (
    abs,
    add,
    add_bias,
    clip,
    div,
    dropout,
    elu,
    erf,
    exp,
    gelu,
    gemm,
    hardswish,
    identity,
    leakyrelu,
    log,
    matmul,
    mish,
    mul,
    negative,
    pow,
    reciprocal,
    reduce_mean,
    reduce_sum,
    relu,
    sigmoid,
    sign,
    softmax,
    softplus,
    sqrt,
    sub,
    swish,
    tanh,
)
from kancil.autograd._norm import batch_norm, group_norm, instance_norm, layer_norm
from kancil.autograd._operator import Operator
from kancil.autograd._pool import avg_pool, globalaveragepool, max_pool, upsample
from kancil.autograd._shape import cat, expand, flatten, reshape, split, transpose

__all__ = [
    "Operation",
    "Operator",
    "abs",
    "add",
    "add_bias",
    "avg_pool",
    "backward",
    "batch_norm",
    "bce_with_logits",
    "cat",
    "clip",
    "col2im",
    "conv",
    "conv_transpose",
    "div",
    "dropout",
    "elu",
    "enable_grad",
    "erf",
    "exp",
    "expand",
    "flatten",
    "gelu",
    "gemm",
    "globalaveragepool",
    "grad",
    "gradients",
    "group_norm",
    "hardswish",
    "identity",
    "im2col",
    "instance_norm",
    "l1_loss",
    "layer_norm",
    "leakyrelu",
    "log",
    "matmul",
    "max_pool",
    "mish",
    "mse_loss",
    "mul",
    "negative",
    "no_grad",
    "pow",
    "reciprocal",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "reshape",
    "sigmoid",
    "sign",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "split",
    "sqrt",
    "sub",
    "swish",
    "tanh",
    "training",
    "transpose",
    "upsample",
]

Operation = Operator
training: bool


class _Module(ModuleType):
    @property
    def training(self) -> bool:
        return is_training()

    @training.setter
    def training(self, value: bool) -> None:
        Mode.default_training = bool(value)


sys.modules[__name__].__class__ = _Module
