"""Attention as ONNX nodes, written out in the form that a recorded step recognizes again."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from kancil import autograd
from kancil._engine.dispatch import immediately
from kancil._graph.graph import Node
from kancil._graph.record import Recording
from kancil._ops.attention import MASKS, Attention
from kancil._ops.pointwise import COMPARISONS, Binary, Expand
from kancil._ops.shape import Reshape, Strided, Transpose
from kancil.sonnx._writer import Writer
from kancil.tensor import Tensor, ones


def attention(
    w: Writer, op: Attention, node: Node, q: str, k: str, v: str, scale: str, *rest: str
) -> str:
    if op.dropout:
        raise NotImplementedError("export: attention ran with dropout. Run it in eval mode")
    *leading, row, column = range(len(node.inputs[1].shape))
    scores = w("Mul", w("MatMul", q, w("Transpose", k, perm=(*leading, column, row))), scale)
    if not (op.masks or op.causal):
        return w("MatMul", w("Softmax", scores, axis=-1), v)
    zero, never = w.floats(0), w.floats(-math.inf)
    bias = rest[0] if op.masks else zero
    if op.masks == "?":
        bias = w("Where", w("Cast", bias, to=TensorProto.BOOL), zero, never)
    if op.causal:
        queries, keys = (np.arange(x.shape[-2], dtype=np.int32) for x in node.inputs[:2])
        bias = w(
            "Where",
            w("Less", w("Unsqueeze", w.store(queries), w.ints([1])), w.store(keys)),
            never,
            bias,
        )
    # A query that sees no key gives zeros, where Softmax would give NaN.
    blind = w("Equal", w("ReduceMax", w("Expand", bias, w.ints([1])), w.ints([-1])), never)
    weights = w("Softmax", w("Add", scores, w("Where", blind, zero, bias)), axis=-1)
    return w("Where", blind, zero, w("MatMul", weights, v))


def check_masks(scope: Recording) -> None:
    """Raises for a mask that a call would refuse, since the file cannot check its values."""
    makers = scope.graph.producers()
    for node in scope.graph.nodes:
        if not (isinstance(node.op, Attention) and node.op.checks_mask):
            continue
        maker = makers.get(value := node.inputs[MASKS])
        while maker and type(maker.op) in (Expand, Reshape, Strided, Transpose):
            maker = makers.get(maker.inputs[0])
        with immediately():
            if maker and isinstance(maker.op, Binary) and maker.op.function in COMPARISONS:
                mask = ones((1,), value.device)  # even if it is all 0 for the example
            else:
                try:
                    mask = Tensor._constant(scope._evaluate([value])[0]).reshape(-1)
                except ValueError:  # the example's values may be placeholders
                    continue
            keys = ones((len(mask), 1), value.device)
            autograd.attention(ones((1, 1), value.device), keys, keys, mask=mask)
