"""The `activation=` keyword of convolution and batch norm layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kancil import autograd
from kancil._engine import checks
from kancil.autograd._elementwise import relu6
from kancil.tensor import Tensor

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": autograd.relu,
    "relu6": relu6,
    "leaky": partial(autograd.leakyrelu, a=0.1),
    "logistic": autograd.sigmoid,
    "tanh": autograd.tanh,
    "elu": autograd.elu,
    "swish": autograd.swish,
    "hardswish": autograd.hardswish,
    "mish": autograd.mish,
    "gelu": autograd.gelu,
    "notset": lambda x: x,
}


def activation_function(op: str, name: str | None) -> Callable[[Tensor], Tensor]:
    return _FUNCTIONS[
        checks.choice(op, "activation", "notset" if name is None else name, _FUNCTIONS)
    ]
