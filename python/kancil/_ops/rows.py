"""The rows of the pointwise functions that operators and gradient rules are made of.

The functions that users call by name have theirs in autograd/_functions.py.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kancil._engine.dispatch import run
from kancil._engine.ir import Value, int32
from kancil._ops.create import scalar
from kancil._ops.pointwise import ADD, DIV, MASK, MUL, ROWS, SUB, Binary, Row, Unary, scaled


def _pow_by_base(a: Value, b: Value, y: Value, dy: Value) -> Value:
    lower = run(Binary("pow"), a, run(Unary("affine", 1, -1), b))
    return run(MUL, run(Binary("mul_or_zero"), lower, b), dy)


def _pow_by_exponent(a: Value, b: Value, y: Value, dy: Value) -> Value:
    # At 0 ** 0 the slope is taken from above, where it is 0.
    both_zero = run(MUL, *(run(Binary("equal"), v, scalar(0, v.device)) for v in (a, b)))
    return run(MUL, run(Binary("mul_or_zero"), run(Unary("log"), run(ADD, a, both_zero)), y), dy)


def _where(comparison: str, a: Value, b: Value, dy: Value) -> Value:
    return run(MASK, dy, run(Binary(comparison), a, b))


def _write_clip(w: Any, node: Any, x: str) -> Any:
    low, high = node.op.a, node.op.b
    relu = (low, high) == (0, math.inf)
    return w("Relu", x) if relu else w("Clip", x, w.floats(low), w.floats(high))


def _write_affine(w: Any, node: Any, x: str) -> Any:
    x = w("Mul", x, w.floats(node.op.a))
    return w("Add", x, w.floats(node.op.b)) if node.op.b else x


def _write_mask(w: Any, node: Any, a: str, b: str) -> Any:
    zero = w.store(np.zeros((), np.int32 if node.outputs[0].spec.dtype == int32 else np.float32))
    return w("Where", w("Equal", b, zero), zero, w("Mul", a, b))


def _write_mod(w: Any, node: Any, a: str, b: str) -> Any:
    rest = w("Mod", a, b, fmod=1)
    opposed = w("Less", w("Mul", rest, w("Sign", b)), w.floats(0))
    return w("Where", opposed, w("Add", rest, b), rest)


def straight(kept: Value, a: float, b: float) -> None:
    """The `curve` of a function whose slope is constant between its kinks."""


def _power_curve(x: Value, n: float, _: float) -> Value:
    return scaled(run(Unary("power", n - 2), x), n * (n - 1))


def _root_curve(y: Value, a: float, b: float) -> Value:
    zero = run(Binary("equal"), y, scalar(0, y.device))
    return run(DIV, run(Unary("affine", 0.5, -0.5), zero), run(Unary("square"), run(ADD, y, zero)))


_REMAINDER = (lambda a, b, y, dy: dy, lambda a, b, y, dy: run(MUL, dy, run(DIV, run(SUB, y, a), b)))

ROWS |= {
    "clip": Row("output", _write_clip, curve=straight),
    "affine": Row("nothing", _write_affine),
    "square": Row(
        "input", lambda w, node, x: w("Mul", x, x), curve=lambda x, a, b: scalar(2, x.device)
    ),
    "power": Row("input", lambda w, node, x: w("Pow", x, w.floats(node.op.a)), curve=_power_curve),
    # A square root whose gradient is 0 at 0.
    "root": Row("output", lambda w, node, x: w("Sqrt", x), curve=_root_curve),
    "half": Row(
        "input", lambda w, node, x: w.cast(w.cast(x, np.float16), np.float32), curve=straight
    ),
    "add": Row("nothing", "Add", (lambda a, b, y, dy: dy,) * 2, on_integers=True),
    "sub": Row(
        "nothing",
        "Sub",
        (lambda a, b, y, dy: dy, lambda a, b, y, dy: scaled(dy, -1)),
        on_integers=True,
    ),
    "mul": Row(
        "input",
        "Mul",
        (lambda a, b, y, dy: run(MUL, dy, b), lambda a, b, y, dy: run(MUL, dy, a)),
        on_integers=True,
    ),
    "div": Row(
        "both",
        "Div",
        (
            lambda a, b, y, dy: run(DIV, dy, b),
            lambda a, b, y, dy: scaled(run(DIV, run(MUL, dy, y), b), -1),
        ),
    ),
    "pow": Row("both", "Pow", (_pow_by_base, _pow_by_exponent)),
    "mod": Row("both", _write_mod, _REMAINDER),
    "fmod": Row("both", lambda w, node, a, b: w("Mod", a, b, fmod=1), _REMAINDER),
    "floor_div": Row(
        "nothing",
        lambda w, node, a, b: w("Floor", w("Div", a, b)),
        stepwise=True,
        on_integers=True,
    ),
    # A tie goes to the left.
    "max": Row(
        "input",
        "Max",
        (
            lambda a, b, y, dy: _where("less_equal", b, a, dy),
            lambda a, b, y, dy: _where("less", a, b, dy),
        ),
        on_integers=True,
    ),
    "min": Row(
        "input",
        "Min",
        (
            lambda a, b, y, dy: _where("less_equal", a, b, dy),
            lambda a, b, y, dy: _where("less", b, a, dy),
        ),
        on_integers=True,
    ),
    "mul_or_zero": Row(
        "input",
        _write_mask,
        (
            lambda a, b, y, dy: run(Binary("mul_or_zero"), dy, b),
            lambda a, b, y, dy: run(MUL, dy, a),
        ),
        on_integers=True,
    ),
    "sign_times": Row(slopes=(None, lambda a, b, y, dy: run(Binary("sign_times"), a, dy))),
    "less": Row("nothing", "Less", stepwise=True),
    "less_equal": Row("nothing", "LessOrEqual", stepwise=True),
    "equal": Row("nothing", "Equal", stepwise=True),
    "not_equal": Row("nothing", lambda w, node, a, b: w("Not", w("Equal", a, b)), stepwise=True),
}
