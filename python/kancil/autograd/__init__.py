"""Differentiable functions, and the backward pass.

`training` is the mode of code outside any Model. It starts False, and can be assigned.
A class beside a function is an `Operator` that takes the tensors when called, and gives a tuple.
"""

from kancil._engine import hints as _hints
from kancil._singa import operators as _operators
from kancil._singa.by_handle import batchnorm_2d, conv2d, pooling_2d
from kancil._singa.helpers import (
    add_all,
    axis_helper,
    back_broadcast,
    ctensor2numpy,
    infer_dependency,
)
from kancil._singa.operators import *  # noqa: F403
from kancil.autograd import _flag as _flag
from kancil.autograd import _functions
from kancil.autograd._attention import attention
from kancil.autograd._boxes import nms
from kancil.autograd._conv import col2im, conv, conv_transpose, im2col
from kancil.autograd._elementwise import (
    _and,
    _not,
    _or,
    _xor,
    add,
    cast,
    clip,
    div,
    dropout,
    equal,
    greater,
    identity,
    less,
    max,
    mean,
    min,
    mul,
    negative,
    pow,
    relu,
    sub,
    sum,
)
from kancil.autograd._engine import (
    backward,
    enable_grad,
    grad,
    gradients,
    no_grad,
)
from kancil.autograd._functions import *  # noqa: F403
from kancil.autograd._index import (
    argmax,
    argmin,
    constant_of_shape,
    embedding,
    gather,
    gather_elements,
    nonzero,
    onehot,
    pad,
    reduce_max,
    reduce_min,
    scatter_elements,
    shape,
    slice,
    sort,
    topk,
    where,
)
from kancil.autograd._loss import (
    bce_with_logits,
    binary_cross_entropy,
    cross_entropy,
    dice_loss,
    focal_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    ranking_loss,
    softmax_cross_entropy,
)
from kancil.autograd._math import (
    add_bias,
    cossim,
    cumsum,
    gemm,
    matmul,
    normalize,
    reduce_mean,
    reduce_sum,
    softmax,
)
from kancil.autograd._norm import batch_norm, group_norm, instance_norm, layer_norm
from kancil.autograd._operator import Operator
from kancil.autograd._pool import adaptive_avg_pool, avg_pool, globalaveragepool, max_pool, upsample
from kancil.autograd._sampling import affine_grid, grid_sample
from kancil.autograd._shape import (
    cat,
    depth_to_space,
    expand,
    flatten,
    reshape,
    roll,
    space_to_depth,
    split,
    stack,
    tile,
    transpose,
)
from kancil.tensor._base import Dummy
from kancil.tensor._einsum import einsum
from kancil.tensor._rearrange import squeeze, unsqueeze
from kancil.tensor._reduce import log_softmax, logsumexp

__all__ = [
    "Dummy",
    "Operator",
    "_and",
    "_not",
    "_or",
    "_xor",
    "adaptive_avg_pool",
    "add",
    "add_all",
    "add_bias",
    "affine_grid",
    "argmax",
    "argmin",
    "attention",
    "avg_pool",
    "axis_helper",
    "back_broadcast",
    "backward",
    "batch_norm",
    "batchnorm_2d",
    "bce_with_logits",
    "binary_cross_entropy",
    "cast",
    "cat",
    "clip",
    "col2im",
    "constant_of_shape",
    "conv",
    "conv2d",
    "conv_transpose",
    "cossim",
    "cross_entropy",
    "ctensor2numpy",
    "cumsum",
    "depth_to_space",
    "dice_loss",
    "div",
    "dropout",
    "einsum",
    "embedding",
    "enable_grad",
    "equal",
    "expand",
    "flatten",
    "focal_loss",
    "gather",
    "gather_elements",
    "gemm",
    "globalaveragepool",
    "grad",
    "gradients",
    "greater",
    "grid_sample",
    "group_norm",
    "huber_loss",
    "identity",
    "im2col",
    "infer_dependency",
    "instance_norm",
    "l1_loss",
    "layer_norm",
    "less",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "max_pool",
    "mean",
    "min",
    "mse_loss",
    "mul",
    "negative",
    "nms",
    "no_grad",
    "nonzero",
    "normalize",
    "onehot",
    "pad",
    "pooling_2d",
    "pow",
    "ranking_loss",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "relu",
    "reshape",
    "roll",
    "scatter_elements",
    "shape",
    "slice",
    "softmax",
    "softmax_cross_entropy",
    "sort",
    "space_to_depth",
    "split",
    "squeeze",
    "stack",
    "sub",
    "sum",
    "tile",
    "topk",
    "training",
    "transpose",
    "unsqueeze",
    "upsample",
    "where",
]  # fmt: skip
__all__ += _operators.__all__
__all__ += _functions.__all__

training: bool

_hints.module_hints(globals())
