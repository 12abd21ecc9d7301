"""ONNX's dtypes. Tensors hold them all in float32 or int32, so each value's own is kept beside."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper

DType: TypeAlias = np.dtype[Any]

_NAMES = ["BOOL", "FLOAT16", "FLOAT", "DOUBLE"]
_NAMES += [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_BY_CODE = {c: helper.tensor_dtype_to_np_dtype(c) for c in map(TensorProto.DataType.Value, _NAMES)}
_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint32", "uint64")))


def from_code(where: str, code: int) -> DType:
    if code not in _BY_CODE:
        name = {number: name for name, number in TensorProto.DataType.items()}.get(code, code)
        raise NotImplementedError(f"{where} has dtype {name}, not one of {', '.join(_NAMES)}")
    return _BY_CODE[code]


def is_wide(dtype: DType | None) -> bool:
    """Whether it has values that a tensor cannot hold."""
    return dtype in _WIDE


def is_wide_integer(dtype: DType | None) -> bool:
    return dtype is not None and dtype.kind != "f" and is_wide(dtype)


def fits(array: np.ndarray[Any, Any]) -> bool:
    """Whether a tensor can hold its values exactly."""
    if not (is_wide(array.dtype) and array.size):
        return True
    if array.dtype.kind != "f":
        return bool(array.min() >= -(2**31) and array.max() < 2**31)
    with np.errstate(all="ignore"):
        return np.array_equal(array.astype(np.float32), array, equal_nan=True)


@functools.cache
def _sources(op: str, opset: int) -> list[int | DType | None]:
    """For each output, its only dtype, or the position of an input that has the same."""
    schema = onnx.defs.get_schema(op, opset)
    inputs = [formal.type_str for formal in schema.inputs]
    fixed = {"tensor(bool)": np.dtype(bool), "tensor(int64)": np.dtype(np.int64)}
    sources: list[int | DType | None] = []
    for formal in schema.outputs:
        if len(formal.types) == 1:
            sources.append(fixed.get(min(formal.types)))
        else:
            sources.append(inputs.index(formal.type_str) if formal.type_str in inputs else None)
    return sources


def of_output(
    op: str, opset: int, attributes: dict[str, Any], inputs: Sequence[DType | None], i: int
) -> DType | None:
    """A sequence has the dtype of its tensors. None means that the file does not tell."""
    if op == "Cast":
        return from_code("the result of a Cast", attributes["to"])
    if op in ("Constant", "ConstantOfShape"):
        name, value = next(iter(attributes.items()), ("value_float", 0))
        return np.dtype(np.float32) if name.startswith("value_float") else np.asarray(value).dtype
    if op == "QuantizeLinear" and not (inputs[2:] and inputs[2] is not None):
        return from_code(
            "the result of QuantizeLinear", attributes.get("output_dtype") or TensorProto.UINT8
        )
    if op == "DequantizeLinear":
        return inputs[1]
    if op == "If":
        branch = attributes["then_branch"]
        return branch.dtypes.get(branch.outputs[i]) if branch.outputs[i:] else None
    if "Sequence" in op and op != "SequenceLength":
        return inputs[op == "SequenceInsert"] if inputs else None
    sources = _sources(op, opset)
    source = sources[min(i, len(sources) - 1)]
    return inputs[source] if isinstance(source, int) else source
