"""Marks the nodes that a thread will take one sample through, and gives them their kernels.

They are neighbouring convolutions that do little for each value of a tensor too large for the
cache. A batch norm between two is split into its sums, which join the first, and the rest.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from itertools import pairwise

from kancil import _core
from kancil._engine.dispatch import describe
from kancil._engine.ir import Op, Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import NewNodes, Rewriter
from kancil._ops import conv
from kancil._ops.expression import Fused, anchor_of
from kancil._ops.norm import Moments, Norm, NormBackward
from kancil._ops.pointwise import ADD, MUL, Binary, Sum, Unary
from kancil._ops.shape import Reshape

# In values. A smaller batch stays in the last cache anyway, and a larger sample does not.
_LEAST_BATCH, _LEAST_SAMPLE, _MOST_SAMPLE = 1_000_000, 1 << 15, 2_000_000
_MOST_NARROW = 96  # channels on one side of a 1x1 convolution, beyond which it hides its fetches
_LEAST_USES = 2  # a sample over the weights, since each has its own copy of their gradient
_BUSY = 0.85  # of the threads' time

_Role = _core.Role
_WEIGHTS = conv.ConvBackwardWeights | conv.PointwiseBackwardParameters
_CONVOLUTIONS = conv.Conv | conv.ConvBackwardData | conv.ConvBackward | _WEIGHTS


def _is_wide(x: Value) -> bool:
    """Whether it is large, and its samples keep the threads busy."""
    batch, threads = x.shape[0], x.device.threads
    return (
        (x.device.precision, x.device.kernels) == ("float32", "auto")
        and x.spec.size >= _LEAST_BATCH
        and _LEAST_SAMPLE <= x.spec.size / batch <= _MOST_SAMPLE
        and batch >= max(2, _BUSY * threads * math.ceil(batch / threads))
    )


def filters_of(node: Node) -> Value:
    return node.outputs[0] if isinstance(node.op, _WEIGHTS) else node.inputs[1]


def _is_depthwise(node: Node | None) -> bool:
    op = anchor_of(node.op) if node else None
    return bool(
        node and isinstance(op, _CONVOLUTIONS) and filters_of(node).shape[:2] == (op.groups, 1)
    )


def _is_thin(node: Node) -> bool:
    """Whether it is a depthwise or a narrow 1x1 convolution, of a wide tensor or to one."""
    op = anchor_of(node.op)
    if not isinstance(op, _CONVOLUTIONS) or op.onednn:
        return False
    w = filters_of(node)
    maps = node.inputs[0], node.inputs[1] if isinstance(op, _WEIGHTS) else node.outputs[0]
    wide = max(maps, key=lambda x: x.spec.size)
    pointwise = op.groups == 1 == math.prod(w.shape[2:] + op.stride) and not any(op.pad_begin)
    return (
        (_is_depthwise(node) or (pointwise and min(w.shape[:2]) <= _MOST_NARROW))
        and len(wide.shape) > 2
        and _is_wide(wide)
        and _LEAST_USES * w.spec.size * wide.shape[0] <= wide.spec.size
    )


def _can_link(node: Node) -> bool:
    op = anchor_of(node.op)
    frozen = isinstance(op, Norm | NormBackward) and op.frozen and not op.onednn
    if frozen or isinstance(op, Moments):
        return len(node.inputs[0].shape) > 2 and _is_wide(node.inputs[0])
    return _is_thin(node)


def _statistics(x: Value, mean: Value, variance: Value) -> list[Node]:
    nodes = NewNodes(x.device, Node.of(Moments(x.shape[1]), [x], x.device))
    (means, variances), average = nodes[0].outputs, Sum((0,), 1 / x.shape[0])
    centre = nodes.run(average, means)
    gaps = nodes.run(Binary("sub"), means, centre)
    spread = nodes.run(average, nodes.run(ADD, variances, nodes.run(MUL, gaps, gaps)))
    nodes.run(Reshape(mean.shape), centre, result=mean)
    nodes.run(Reshape(mean.shape), spread, result=variance)
    return nodes


def _gradient(back: Node, op: NormBackward) -> list[Node]:
    """As if the statistics were constants, and then their part, which is a frozen norm of x."""
    (x, _, scale, mean, variance), (dx, dscale, dbias) = back.inputs[:5], back.outputs[:3]
    first, direct = replace(op, frozen=True), Value(dx.spec, dx.device)
    whole = replace(back.op, anchor=first) if isinstance(back.op, Fused) else first
    nodes = NewNodes(x.device, replace(back, op=whole, outputs=[direct, *back.outputs[1:]]))
    deviation = nodes.run(Unary("sqrt"), nodes.run(Unary("affine", 1, op.eps), variance))
    gain = nodes.run(Binary("div"), scale, deviation)
    share = nodes.run(Unary("affine", -x.shape[1] / x.spec.size), gain)
    slope, level = nodes.run(MUL, share, dscale), nodes.run(MUL, share, dbias)
    rest = nodes.run(Norm(0, op.eps, frozen=True), x, slope, level, mean, variance)
    nodes.run(ADD, rest, direct, result=dx)
    return nodes


def _split(edit: Rewriter, norm: Node, op: Norm) -> None:
    x, (y, mean, variance, *affine) = norm.inputs[0], norm.outputs
    while (reader := next(iter(edit.readers[y]), None)) and type(reader.op) is Unary:
        y = reader.outputs[0]
    if not (reader and isinstance(reader.op, conv.Conv) and reader.inputs[0] is y):
        return
    if not (_is_depthwise(reader) or _is_depthwise(edit.producers.get(x))):
        return
    backs = [r for r in edit.readers[mean] if r and isinstance(anchor_of(r.op), NormBackward)]
    if not (_is_thin(reader) and _is_wide(x)) or len(backs) != 1:
        return
    (back,), wanted = backs, NormBackward(0, op.eps)
    if anchor_of(back.op) == wanted and back.inputs[0] is x:
        frozen = replace(op, frozen=True)
        inputs, outputs = [*norm.inputs, mean, variance], [norm.outputs[0], *affine]
        edit.replace(
            norm, [], *_statistics(x, mean, variance), Node(frozen, inputs, outputs, x.device)
        )
        edit.replace(back, [], *_gradient(back, wanted))


def split_norms(graph: Graph) -> None:
    edit = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(op := node.op, Norm) and not (op.groups or op.frozen or op.onednn):
            _split(edit, node, op)
    edit.finish()


def _maps(node: Node) -> set[Value]:
    return {x for x in node.inputs + node.outputs if len(x.shape) > 2 and x.spec.size}


def mark_links(graph: Graph) -> None:
    """Those that share a tensor with the node before or after them, light ones aside.

    A run needs a depthwise convolution. Products alone were timed as slower by samples.
    """
    heavy = [n for n in graph.nodes if any(8 * x.spec.size > _LEAST_BATCH for x in _maps(n))]
    runs = [heavy[:1]]
    for a, b in pairwise(heavy):
        if not (_maps(a) & _maps(b) and _can_link(a) and _can_link(b)):
            runs.append([])
        runs[-1].append(b)
    for run in runs:
        if len(run) > 1 and any(map(_is_depthwise, run)):
            for node in run:
                node.by_samples = True


def _roles(node: Node) -> list[_core.Role]:
    op, first = anchor_of(node.op), node.inputs[0]
    fused = node.op if isinstance(node.op, Fused) else None
    around = [e for e in ((fused.prologue, fused.epilogue) if fused else ()) if e]
    inputs = [_Role.shared] * (len(node.inputs) - sum(e.operands for e in around))
    others = _Role.shared if isinstance(op, Norm) else _Role.summed
    outputs = [others] * (len(node.outputs) - sum(len(e.extras) for e in around))
    inputs[0] = _Role.batched
    if isinstance(op, _WEIGHTS) or (
        isinstance(op, NormBackward) and not (fused and fused.prologue)
    ):
        inputs[1] = _Role.batched
    if isinstance(op, conv.ConvBackward):
        inputs[2] = _Role.batched
    if not isinstance(op, _WEIGHTS):
        batched = 2 if isinstance(op, Moments) else 1
        outputs[:batched] = [_Role.batched] * batched
    for x in node.inputs[len(inputs) :]:
        varies = len(x.shape) == len(first.shape) and x.shape[0] > 1
        inputs.append(_Role.batched if varies else _Role.shared)
    return inputs + outputs + [_Role.batched] * (len(node.outputs) - len(outputs))


@functools.cache
def _single() -> _core.Device:
    return _core.Device(1, False, False, 1024)


def kernel_for(node: Node, layouts: list[_core.Layout]) -> _core.Kernel | None:
    op = node.op
    anchor = anchor_of(op)
    if isinstance(anchor, _CONVOLUTIONS):
        own = replace(anchor, own=True)
        op = replace(op, anchor=own) if isinstance(op, Fused) else own
    assert isinstance(op, Op)
    _, request = describe(op, tuple(x.spec for x in node.inputs))
    return _core.per_sample(_single(), node.device._native.threads, request, layouts, _roles(node))
