"""Importing quantized models. Their 8-bit values stay float32 codes while they are only moved."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper

from kancil import autograd
from kancil._engine.dispatch import immediately, upload
from kancil._ops.int8 import Dequantize, Quantize, Weights
from kancil.sonnx._node import Array, Call, Function, floating
from kancil.tensor import Tensor
from kancil.tensor._base import call

_MOVING = ("MaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity")
KEEPING_CODES = frozenset([*_MOVING, "DequantizeLinear", "Shape"])


def _lone_grid(n: Call, dtype: Any) -> tuple[float, float] | None:
    """The scale and the zero, if the host knows one of each, for bytes."""
    scale, zero = n.operand(1), np.zeros(1) if n.given(2) is None else n.given(2)
    if not (isinstance(scale, np.ndarray) and isinstance(zero, np.ndarray) and scale.size == 1):
        return None
    usual = (
        dtype in (np.uint8, np.int8) and scale.dtype == np.float32 and 1e-30 < scale.item() < 1e30
    )
    return (scale.item(), zero.item()) if usual else None


def _spread(n: Call, given: Any) -> Any:
    """Scales or zeros, shaped to broadcast."""
    shape = n.operand(0).shape
    if np.prod(given.shape) == 1:
        return given.reshape((1,) * len(shape))
    axis = n.axis(1)
    if size := n.get("block_size", 0):
        return given.repeat(size, axis)[tuple(map(slice, shape))]
    if given.shape != (shape[axis],):
        raise ValueError(f"needs a scale and a zero for axis {axis} of {shape}, not {given.shape}")
    return given.reshape([-1 if i == axis else 1 for i in range(len(shape))])


def _grid(n: Call) -> tuple[Tensor, Tensor | float]:
    zero = 0 if n.given(2) is None else floating(_spread(n, n.tensor(2)))
    return _spread(n, n.tensor(1)), zero


def _quantize(n: Call) -> Tensor:
    assert n.dtype is not None
    x, limits = floating(n.tensor()), np.iinfo(n.dtype)
    if lone := _lone_grid(n, n.dtype):
        return call(Quantize("quantize" + "_signed" * (limits.min < 0), *lone), x)
    scale, zero = _grid(n)
    return autograd.clip(autograd.rounde(x / scale) + zero, limits.min, limits.max).as_type("int")


def _stored(n: Call, codes: Array, scale: Array, zero: Any) -> Tensor:
    if not n.memo:
        if np.any(zero):
            codes = codes.astype(np.int64) - _spread(n, zero)
        low, high = int(codes.min(initial=0)), int(codes.max(initial=0))
        fits = codes.dtype != np.int32 and -128 <= low <= high < 128
        arrays = (
            codes.astype(np.int8 if fits else np.float32, copy=False),
            _spread(n, scale).astype(np.float32),
        )
        with immediately():
            n.memo["tensors"] = [Tensor._of(upload(x, n.device)) for x in arrays]
            for t in n.memo["tensors"]:
                t.requires_grad = False
        n.memo["op"] = Weights("mul", max(-low, high) if fits else 2**31)
    for t in n.memo["tensors"]:
        if t.device is not n.device:
            t.to_device(n.device)
    result: Tensor = call(n.memo["op"], *n.memo["tensors"])
    return result


def _dequantize(n: Call) -> Tensor:
    codes, scale, zero = n.operand(0), n.operand(1), n.given(2)
    stored = all(x is None or id(x) in n.uploads for x in (codes, zero)) and isinstance(
        codes, np.ndarray
    )
    if stored and isinstance(scale, np.ndarray) and not n.get("block_size"):
        return _stored(n, np.asarray(codes), scale, zero)
    if lone := _lone_grid(n, dtype := n.input_dtypes[0]):
        return call(Dequantize("dequantize", *lone, signed=dtype == np.int8), floating(n.tensor()))
    scale, shift = _grid(n)
    return (floating(n.tensor()) - shift) * scale


OPS: dict[str, Function] = {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}

# ONNX Runtime's other form has an op for each layer. Their inputs are (codes, scale, zero) for so
# many operands, and then the result's scale and zero.
_OPERANDS = {
    **dict.fromkeys(["Conv", "MatMul", "Add", "Mul"], 2),
    **dict.fromkeys(["GlobalAveragePool", "AveragePool", "Sigmoid", "LeakyRelu", "Softmax"], 1),
}
_SPELLED_OUT = {"QGemm", *(f"QLinear{op}" for op in (*_OPERANDS, "Concat", "Where"))}


def _spelled_out(node: NodeProto, opset: int) -> Iterator[NodeProto]:
    op = node.op_type.removeprefix("QLinear").removeprefix("Q")
    xs, y = node.input[:], node.output[0]
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    own_opset = attributes.pop("opset", opset)
    if attributes.pop("channels_last", 0) or (own_opset < 13) != (opset < 13):
        raise NotImplementedError(f"{node.op_type} {y!r} has channels last, or another opset")
    if op == "Concat":
        inputs, operands, grid, bias = list[str](), xs[2:], xs[:2], []
    elif op == "Gemm":
        inputs, operands, grid, bias = [], xs[:6], xs[7:], xs[6:7]
    else:
        first, end = (1, 7) if op == "Where" else (0, 3 * _OPERANDS[op])
        inputs, operands, grid, bias = xs[:first], xs[first:end], xs[end : end + 2], xs[end + 2 :]
    for i in range(0, len(operands), 3):
        by_rows = op == "Conv" or attributes.get("transB") or (i == 0 and op in ("MatMul", "Gemm"))
        inputs.append(f"{y}#{i}")
        yield helper.make_node(
            "DequantizeLinear", operands[i : i + 3], inputs[-1:], axis=0 if by_rows else -1
        )
    if any(bias):
        inputs.append(f"{y}#bias")
        yield helper.make_node("Mul", [operands[1], operands[4]], [f"{y}#scale"])
        yield helper.make_node("DequantizeLinear", [*bias, f"{y}#scale"], inputs[-1:], axis=-1)
    if op == "Gemm":  # its alpha scales the bias too
        attributes["beta"] = attributes.get("alpha", 1.0)
    yield helper.make_node(op, inputs, [f"{y}#float" if any(grid) else y], node.name, **attributes)
    if any(grid):
        yield helper.make_node("QuantizeLinear", [f"{y}#float", *grid], [y])


def in_pairs(model: ModelProto, opset: int) -> ModelProto:
    """With each of those ops as a float one between DequantizeLinear and QuantizeLinear."""
    if not any(node.op_type in _SPELLED_OUT for node in model.graph.node):
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for node in model.graph.node:
        try:
            copy.graph.node.extend(
                _spelled_out(node, opset) if node.op_type in _SPELLED_OUT else [node]
            )
        except IndexError:
            raise ValueError(
                f"ONNX node {node.name!r} ({node.op_type}) lacks inputs or outputs"
            ) from None
    return copy
