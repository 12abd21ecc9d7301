"""Folds a training batch norm into the widening 1x1 convolution before it.

The statistics follow from the narrow input, so the wide tensor between the two is never made.
"""

from __future__ import annotations

import math

from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.conv import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    PointwiseBackwardParameters,
)
from kancil._ops.norm import FoldNorm, FoldNormBackward, Norm, NormBackward

_LEAST_WIDENING = 3  # the narrow tensor takes more passes than before
# What a norm costs for each value, in multiply-adds: in the last cache, and beyond it.
_NEAR, _FAR, _CACHED = 50, 150, 2_000_000
_LEAST_SIZE = 1 << 16  # of the wide tensor, to repay the work on the weights
_LEAST_POSITIONS = 16  # of a sample, since no tile of a product spans two


def _pays(conv: Node, op: Conv) -> bool:
    x, w, *bias = (value.shape for value in conv.inputs)
    wide, narrow, *window = w
    dense = op.groups == 1 and math.prod(window) == 1 == math.prod(op.stride)
    if bias or not dense or x[2:] != op.shape[2:] or any(op.pad_begin) or op.onednn:
        return False
    size = math.prod(op.shape)
    return (
        (conv.device.precision, conv.device.kernels) == ("float32", "auto")
        and size >= _LEAST_SIZE
        and math.prod(x[2:]) >= _LEAST_POSITIONS
        and 8 <= narrow <= wide / _LEAST_WIDENING
        and narrow**2 * (1.6 / wide + 2 * wide / size) <= (_FAR if size > _CACHED else _NEAR)
    )


def _fold(edit: Rewriter, conv: Node, op: Conv) -> None:
    (x, w), (y,) = conv.inputs, conv.outputs
    if len(edit.readers[y]) != 2:
        return
    norm, back = edit.readers[y]
    if not (norm and back and isinstance(norm.op, Norm)):
        return
    if back.op != NormBackward(0, norm.op.eps) or norm.op.frozen:
        return
    (_, scale, bias), (z, mean, variance) = norm.inputs, norm.outputs
    dz, (dy, dscale, dbias) = back.inputs[1], back.outputs
    if back.inputs != [y, dz, scale, mean, variance]:
        return
    if len(edit.readers[dy]) != 2 or edit.epoch[conv] != edit.epoch[norm]:
        return
    weights, data = edit.readers[dy]
    if not (weights and data and all(map(edit.is_free, (norm, back, weights, data)))):
        return
    turned = op.turned(ConvBackwardWeights, w.shape), op.turned(ConvBackwardData, x.shape)
    if (weights.op, data.op) != turned or weights.inputs + data.inputs != [x, dy, dy, w]:
        return

    fold = Node.of(FoldNorm(norm.op.eps), [x, w, scale, bias], conv.device)
    fold.outputs[3:5] = mean, variance
    centred, filters, offsets, _, _, *kept = fold.outputs
    edit.fuse(norm, [conv], fold, Node(op, [centred, filters, offsets], [z], conv.device))
    sums = Node.of(op.turned(PointwiseBackwardParameters, w.shape), [centred, dz], conv.device)
    sums.outputs[1] = dbias
    direct = Node.of(turned[1], [dz, filters], conv.device)
    inputs = [*direct.outputs, *sums.outputs, centred, w, scale, variance, *kept]
    outputs = [*data.outputs, *weights.outputs, dscale]
    rest = Node(FoldNormBackward(norm.op.eps), inputs, outputs, conv.device)
    edit.replace(back, [weights, data], sums, direct, rest)


def fold_norms(graph: Graph) -> None:
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node.op, Conv) and _pays(node, node.op):
            _fold(edit, node, node.op)
    edit.finish()
