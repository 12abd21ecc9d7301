"""Quantization. A code is a float32 whole number, and stands for (code - zero) * scale.

Eager calls run the first three ops, in float32. Recorded inference finds them around other ops,
and runs the rest in their place, on codes from 0 to 255 that are stored in bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kancil._engine.ir import Backward, Gradients, Op, Shape, Spec, Specs
from kancil._ops.pointwise import ROWS, Binary, Row, Unary

UNTRAINABLE = (
    "a quantized model cannot be trained or differentiated: train the float model, and quantize "
    "it again"
)
Numbers = tuple[float, ...]


class _Rounding:
    def gradient(self, c: Backward) -> Gradients:
        raise RuntimeError(UNTRAINABLE)


@dataclass(frozen=True)
class Quantize(_Rounding, Unary):
    """`a` is the scale and `b` the zero. Its function is "quantize" or "quantize_signed"."""

    @property
    def signed(self) -> bool:
        return self.function != "quantize"


@dataclass(frozen=True)
class Dequantize(_Rounding, Unary):
    signed: bool = False


@dataclass(frozen=True)
class Weights(_Rounding, Binary):
    """Stored codes times their scales, which broadcast."""

    largest: int = 127  # of the codes' sizes. One past int8 means a bias


def _grid(w: Any, op: Any) -> tuple[str, str]:
    return w.floats(op.a), w.store(np.array(op.b, np.int8 if op.signed else np.uint8))


def _write_quantize(w: Any, node: Any, x: str) -> Any:
    return w.cast(w("QuantizeLinear", x, *_grid(w, node.op)), np.float32)


def _write_dequantize(w: Any, node: Any, x: str) -> Any:
    cast = w.maker(x)
    maker = cast and cast.op_type == "Cast" and w.maker(cast.inputs[0])
    dtype = np.int8 if node.op.signed else np.uint8
    whole = (
        maker and maker.op_type == "QuantizeLinear" and w.constants[maker.inputs[2]].dtype == dtype
    )
    return w("DequantizeLinear", cast.inputs[0] if whole else w.cast(x, dtype), *_grid(w, node.op))


ROWS["quantize"] = ROWS["quantize_signed"] = Row("nothing", _write_quantize)
ROWS["dequantize"] = Row("nothing", _write_dequantize)


@dataclass(frozen=True)
class OnCodes(Op):
    shape: Shape  # of the result

    def infer(self, xs: Specs) -> Specs:
        return (Spec(self.shape),)


@dataclass(frozen=True)
class ToCodes(OnCodes):
    """It raises on NaN."""

    kernel = "to_codes"
    scale: float
    zero: float
    rows: bool  # whether a product reads them, which wants them row-major


@dataclass(frozen=True)
class FromCodes(OnCodes):
    kernel = "from_codes"
    scale: float
    zero: float


@dataclass(frozen=True)
class Int8Conv(OnCodes):
    """cpp/kernels/int8/int8.h describes its inputs and its fields."""

    kernel = "int8_conv"
    form: str
    zero: float
    narrow: bool
    scaling: Numbers
    bounds: Numbers = ()  # of the result's codes. Without them it is in float32
    sum: Numbers = ()
    stride: Shape = ()
    dilation: Shape = ()
    pad_begin: Shape = ()
    groups: int = 1
    inference: bool = True


@dataclass(frozen=True)
class Int8Sum(OnCodes):
    """The inputs times their gains, plus one shift, rounded and kept within the bounds."""

    kernel = "int8_sum"
    gains: Numbers
    shifts: Numbers
    bounds: Numbers


@dataclass(frozen=True)
class Int8Concat(Int8Sum):
    """Along axis 1, with a shift for each input."""

    kernel = "int8_concat"


@dataclass(frozen=True)
class Int8Pool(OnCodes):
    """The maximum, or with a gain, (the mean - zero) * gain + shift."""

    kernel = "int8_pool"
    window: Shape
    stride: Shape
    dilation: Shape
    pad_begin: Shape
    pad_end: Shape
    count_padding: bool = False
    gain: float = 0
    zero: float = 0
    shift: float = 0
