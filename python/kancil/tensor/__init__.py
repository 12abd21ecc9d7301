"""Tensors, and functions that make, convert and combine them. All are differentiated.

`float32` and `int32` are the dtypes. No tensor has SINGA's `float16`.
"""

from kancil._engine.ir import float16, float32, int32
from kancil.tensor._functions import (
    bernoulli,
    concatenate,
    contiguous,
    copy_data_to_from,
    copy_from_numpy,
    einsum,
    from_dlpack,
    from_numpy,
    from_raw_tensor,
    from_raw_tensors,
    gaussian,
    ones,
    ones_like,
    product,
    random,
    repeat,
    reshape,
    sizeof,
    tensordot,
    to_host,
    to_numpy,
    transpose,
    uniform,
    zeros,
    zeros_like,
)
from kancil.tensor._math import (
    abs,
    add,
    add_column,
    add_row,
    average,
    axpy,
    ceil,
    div,
    eltwise_mult,
    eq,
    exp,
    ge,
    gt,
    le,
    log,
    lt,
    mult,
    pow,
    sigmoid,
    sign,
    softmax,
    sqrt,
    square,
    sub,
    sum,
    sum_columns,
    sum_rows,
    tanh,
)
from kancil.tensor._tensor import Tensor

__all__ = [
    "CTensor", "PlaceHolder", "Tensor", "abs", "add", "add_column", "add_row", "average", "axpy",
    "bernoulli", "ceil", "concatenate", "contiguous", "copy_data_to_from", "copy_from_numpy", "div",
    "einsum", "eltwise_mult", "eq", "exp", "float16", "float32", "from_dlpack", "from_numpy",
    "from_raw_tensor", "from_raw_tensors", "gaussian", "ge", "gt", "int32", "le", "log", "lt",
    "mult", "ones", "ones_like", "pow", "product", "random", "repeat", "reshape", "sigmoid", "sign",
    "sizeof", "softmax", "sqrt", "square", "sub", "sum", "sum_columns", "sum_rows", "tanh",
    "tensordot", "to_host", "to_numpy", "transpose", "uniform", "zeros", "zeros_like",
]  # fmt: skip

PlaceHolder = CTensor = Tensor
