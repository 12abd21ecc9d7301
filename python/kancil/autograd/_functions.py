"""The pointwise functions that have a formula of their own. docs/adding-an-op.md adds one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import run
from kancil._ops.create import scalar
from kancil._ops.formula import Formula, curving
from kancil._ops.pointwise import MUL, ROWS, Binary, Row, Unary
from kancil._ops.rows import straight
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors
from kancil.tensor._combine import combine
from kancil.tensor._math import unary

__all__ = [
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "elu", "erf",
    "exp", "floor", "gelu", "hardsigmoid", "hardswish", "leakyrelu", "log", "logsigmoid", "mish",
    "prelu", "reciprocal", "round", "rounde", "selu", "sigmoid", "sign", "sin", "sinh", "softplus",
    "softsign", "sqrt", "swish", "tan", "tanh",
]  # fmt: skip


def _bell(x: Formula) -> Formula:
    """The sigmoid's slope."""
    return x("sigmoid") * (-x)("sigmoid")


def _mish_curve(x: Formula, a: float, b: float) -> Formula:
    gate, rise = x("softplus")("tanh"), x("sigmoid")
    return (1 - gate**2) * rise * (2 + x * (1 - rise - 2 * gate * rise))


@Row(onnx="LeakyRelu alpha", curve=straight)
def leakyrelu(x: Tensor, a: float = 0.01) -> Tensor:
    """x where it is positive, else a * x."""
    return unary("leakyrelu", x, checks.real("leakyrelu", "a", a))


@Row(onnx="Elu alpha", curve=curving(lambda x, a, b: a * x("clip", -math.inf, 0)("exp") * (x <= 0)))
def elu(x: Tensor, alpha: float = 1) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return unary("elu", x, checks.real("elu", "alpha", alpha))


@Row(
    onnx="Selu alpha gamma",
    curve=curving(lambda x, a, b: a * b * x("clip", -math.inf, 0)("exp") * (x <= 0)),
)
def selu(x: Tensor, alpha: float = 1.67326, gamma: float = 1.0507) -> Tensor:
    """gamma * elu(x, alpha)."""
    return unary(
        "selu", x, checks.real("selu", "alpha", alpha), checks.real("selu", "gamma", gamma)
    )


@Row(reads="output", onnx="Sigmoid", curve=curving(lambda y, a, b: 1 - 2 * y))
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return unary("sigmoid", x)


@Row(
    onnx=lambda w, node, x: w("Neg", w("Softplus", w("Neg", x))),
    curve=curving(lambda x, a, b: -_bell(x)),
)
def logsigmoid(x: Tensor) -> Tensor:
    """log(sigmoid(x)), which stays finite where the sigmoid is 0."""
    return unary("logsigmoid", x)


@Row(onnx="HardSigmoid alpha beta", curve=straight)
def hardsigmoid(x: Tensor, alpha: float = 0.2, gamma: float = 0.5) -> Tensor:
    """clip(alpha * x + gamma, 0, 1)."""
    op = "hardsigmoid"
    return unary(op, x, checks.real(op, "alpha", alpha), checks.real(op, "gamma", gamma))


@Row(reads="output", onnx="Tanh", curve=curving(lambda y, a, b: -2 * y))
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return unary("tanh", x)


@Row(onnx="Softplus", curve=curving(lambda x, a, b: _bell(x)))
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return unary("softplus", x)


@Row(onnx="Softsign", curve=curving(lambda x, a, b: -2 * x("sign") * (1 + x("abs")) ** -3))
def softsign(x: Tensor) -> Tensor:
    """x / (1 + abs(x))."""
    return unary("softsign", x)


@Row(
    onnx=lambda w, node, x: w("Mul", x, w("Sigmoid", x)),
    curve=curving(lambda x, a, b: _bell(x) * (2 - x * (x / 2)("tanh"))),
)
def swish(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return unary("swish", x)


@Row(onnx="HardSwish", curve=curving(lambda x, a, b: (x("abs") < 3) / 3))
def hardswish(x: Tensor) -> Tensor:
    """x * clip(x + 3, 0, 6) / 6."""
    return unary("hardswish", x)


@Row(onnx="Mish", curve=curving(_mish_curve))
def mish(x: Tensor) -> Tensor:
    """x * tanh(softplus(x))."""
    return unary("mish", x)


@Row(
    onnx="Gelu",
    curve=curving(lambda x, a, b: (x**2 / -2)("exp") * (2 - x**2) / math.sqrt(2 * math.pi)),
)
def gelu(x: Tensor) -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return unary("gelu", x)


@Row(onnx="Erf", curve=curving(lambda x, a, b: (-(x**2))("exp") * x * (-4 / math.sqrt(math.pi))))
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return unary("erf", x)


@Row(reads="output", onnx="Exp", curve=curving(lambda y, a, b: Formula(scalar(1, y.value.device))))
def exp(x: Tensor) -> Tensor:
    """e to the power x."""
    return unary("exp", x)


@Row(onnx="Log", curve=curving(lambda x, a, b: -(x**-2)))
def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return unary("log", x)


@Row(reads="output", onnx="Sqrt", curve=curving(lambda y, a, b: -0.5 * y**-2))
def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return unary("sqrt", x)


@Row(reads="output", onnx="Reciprocal", curve=curving(lambda y, a, b: -2 * y))
def reciprocal(x: Tensor) -> Tensor:
    """1 / x."""
    return unary("reciprocal", x)


@Row(onnx="Abs", curve=straight)
def abs(x: Tensor) -> Tensor:
    """The absolute value."""
    check_tensors("abs", x)
    return x.__abs__()


@Row(onnx="Sign", stepwise=True)
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return unary("sign", x)


@Row(onnx="Ceil", stepwise=True)
def ceil(x: Tensor) -> Tensor:
    """Rounds up."""
    return unary("ceil", x)


@Row(onnx="Floor", stepwise=True)
def floor(x: Tensor) -> Tensor:
    """Rounds down."""
    return unary("floor", x)


def _write_round(w: Any, node: Any, x: str) -> Any:
    under_half = w.floats(np.nextafter(np.float32(0.5), np.float32(0)))
    return w("Mul", w("Sign", x), w("Floor", w("Add", w("Abs", x), under_half)))


@Row(onnx=_write_round, stepwise=True)
def round(x: Tensor) -> Tensor:
    """To the nearest whole number; halves go away from zero."""
    return unary("round", x)


@Row(onnx="Round", stepwise=True)
def rounde(x: Tensor) -> Tensor:
    """To the nearest whole number; halves go to the even one."""
    return unary("rounde", x)


@Row(onnx="Sin", curve=curving(lambda x, a, b: -x("sin")))
def sin(x: Tensor) -> Tensor:
    """The sine."""
    return unary("sin", x)


@Row(onnx="Cos", curve=curving(lambda x, a, b: -x("cos")))
def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return unary("cos", x)


@Row(onnx="Tan", curve=curving(lambda x, a, b: 2 * x("sin") * x("cos") ** -3))
def tan(x: Tensor) -> Tensor:
    """The tangent."""
    return unary("tan", x)


@Row(onnx="Asin", curve=curving(lambda x, a, b: x * ((1 - x) * (1 + x)) ** -1.5))
def asin(x: Tensor) -> Tensor:
    """The inverse sine."""
    return unary("asin", x)


@Row(onnx="Acos", curve=curving(lambda x, a, b: -x * ((1 - x) * (1 + x)) ** -1.5))
def acos(x: Tensor) -> Tensor:
    """The inverse cosine."""
    return unary("acos", x)


@Row(onnx="Atan", curve=curving(lambda x, a, b: -2 * x * (1 + x**2) ** -2))
def atan(x: Tensor) -> Tensor:
    """The inverse tangent."""
    return unary("atan", x)


@Row(onnx="Sinh", curve=curving(lambda x, a, b: x("sinh")))
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return unary("sinh", x)


@Row(onnx="Cosh", curve=curving(lambda x, a, b: x("cosh")))
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return unary("cosh", x)


@Row(onnx="Asinh", curve=curving(lambda x, a, b: -x * (1 + x**2) ** -1.5))
def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return unary("asinh", x)


@Row(onnx="Acosh", curve=curving(lambda x, a, b: -x * ((x - 1) * (x + 1)) ** -1.5))
def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return unary("acosh", x)


@Row(onnx="Atanh", curve=curving(lambda x, a, b: 2 * x * ((1 - x) * (1 + x)) ** -2))
def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return unary("atanh", x)


def _write_prelu(w: Any, node: Any, x: str, slope: str) -> Any:
    """ONNX broadcasts only the slope."""
    wide = node.outputs[0].shape
    return w("PRelu", x if wide == node.inputs[0].shape else w("Expand", x, w.ints(wide)), slope)


ROWS["prelu_slope"] = Row(
    slopes=(None, lambda a, b, y, dy: (Formula(dy) * (Formula(a) <= 0)).value)
)


@Row(
    onnx=_write_prelu,
    slopes=(
        lambda a, b, y, dy: run(MUL, run(Binary("prelu_slope"), a, b), dy),
        lambda a, b, y, dy: run(MUL, dy, run(Unary("clip", -math.inf, 0), a)),
    ),
)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """x where it is positive, else slope * x. The two broadcast."""
    check_tensors("prelu", x, slope)
    return combine("prelu", x, slope)
