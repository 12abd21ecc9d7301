"""Tensors, and functions that make, convert and combine them. All are differentiated.

`float32` and `int32` are the dtypes. No tensor has SINGA's `float16`.
"""

from kancil._engine import hints as _hints
from kancil._engine.ir import float16, float32, int32
from kancil._singa import arithmetic as _arithmetic
from kancil._singa import methods as _methods
from kancil._singa.arithmetic import *  # noqa: F403
from kancil._singa.methods import *  # noqa: F403
from kancil.tensor._einsum import einsum
from kancil.tensor._functions import (
    arange,
    concatenate,
    from_dlpack,
    from_numpy,
    full,
    ones,
    ones_like,
    randint,
    randn,
    randn_like,
    random,
    to_numpy,
    zeros,
    zeros_like,
)
from kancil.tensor._tensor import Tensor

__all__ = [
    "Tensor",
    "arange",
    "concatenate",
    "einsum",
    "float16",
    "float32",
    "from_dlpack",
    "from_numpy",
    "full",
    "int32",
    "ones",
    "ones_like",
    "randint",
    "randn",
    "randn_like",
    "random",
    "to_numpy",
    "zeros",
    "zeros_like",
]  # fmt: skip
__all__ += _arithmetic.__all__
__all__ += _methods.__all__

_hints.module_hints(globals())
