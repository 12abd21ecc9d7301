"""Each primitive op as ONNX nodes. Extents that may vary go through `ints`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from kancil._engine.dispatch import download
from kancil._engine.ir import Value, int32
from kancil._graph.graph import Graph, Host, Node
from kancil._ops import (
    attention,
    conv,
    create,
    index,
    int8,
    integers,
    matmul,
    norm,
    pointwise,
    pool,
    shape,
    softmax,
)
from kancil.sonnx import _write_attention, _write_windows
from kancil.sonnx._writer import Writer, Written, onnx_dtype


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"export: forward uses {what}, which has no ONNX form")


def _pointwise(w: Writer, op: Any, node: Node, *xs: str) -> str:
    form = pointwise.row_of(op.function).onnx
    if form is None:
        raise _unsupported(op.function)
    if callable(form):
        return form(w, node, *xs)
    name, *attributes = form.split()
    return w(name, *xs, **{key: float(getattr(op, "ab"[i])) for i, key in enumerate(attributes)})


def _binary(w: Writer, op: pointwise.Binary, node: Node, *xs: str) -> str:
    if node.outputs[0].spec.dtype == int32 and op.function in integers.DIVISIONS:
        return _exact(w, op, node, *xs)
    if op.function == "floor_div" or len({x.spec.dtype for x in node.inputs}) > 1:
        xs = tuple(w.cast(x, np.float64) for x in xs)
    y = _pointwise(w, op, node, *xs)
    return _cast(w, node, y) if pointwise.row_of(op.function).stepwise else y


def _exact(w: Writer, op: integers.Exact | pointwise.Binary, node: Node, *xs: str) -> str:
    """In int64, where the least int32 over -1 cannot crash a runtime."""
    a, b = (w("Cast", x, to=TensorProto.INT64) for x in xs)
    match op.function:
        case "mod" | "fmod":
            y = w("Mod", a, b, fmod=int(op.function == "fmod"))
        case "trunc_div":
            y = w("Div", a, b)
        case "floor_div":
            inexact = w("Not", w("Equal", w("Mod", a, b), w("Mod", a, b, fmod=1)))
            y = w("Sub", w("Div", a, b), w("Cast", inexact, to=TensorProto.INT64))
        case _:
            y = _pointwise(w, op, node, a, b)
    return _cast(w, node, y)


def _integer_sum(w: Writer, op: integers.IntegerSum, node: Node, x: str) -> str:
    if not op.axes:
        return x
    total = w("ReduceSum", w("Cast", x, to=TensorProto.INT64), w.ints(op.axes))
    return _cast(w, node, w("Div", total, w.ints([op.divisor])))


def _sum(w: Writer, op: pointwise.Sum, node: Node, x: str) -> str:
    if op.term != "identity":
        x = w("Abs", x) if op.term == "abs" else w("Mul", x, x)
    count = math.prod(node.inputs[0].shape[axis] for axis in op.axes)
    # The mean of one element is its sum, so the graph for a larger batch decides.
    meant = count > 1 or any(n.op_type == "ReduceMean" for n in w.model[len(w.nodes) :][:1])
    if count and op.scale == 1 / count and meant:
        return w("ReduceMean", x, w.ints(op.axes), noop_with_empty_axes=1)
    x = w("ReduceSum", x, w.ints(op.axes), noop_with_empty_axes=1)
    return x if op.scale == 1 else w("Mul", x, w.floats(op.scale))


def _matmul(w: Writer, op: matmul.Matmul, node: Node, *xs: str) -> str:
    ranks, turned = [len(x.shape) for x in node.inputs[:2]], (op.transpose_a, op.transpose_b)
    if ranks == [2, 2]:
        return w("Gemm", *xs, transA=int(turned[0]), transB=int(turned[1]))
    sides = [
        w("Transpose", x, perm=(*range(rank - 2), rank - 1, rank - 2)) if turn else x
        for x, rank, turn in zip(xs, ranks, turned, strict=False)
    ]
    return w("Add", w("MatMul", *sides), xs[2]) if xs[2:] else w("MatMul", *sides)


def _norm(w: Writer, op: norm.Norm, node: Node, x: str, scale: str, bias: str, *rest: str) -> str:
    size = node.inputs[0].shape
    if op.frozen:
        kept = 1.0 - op.momentum  # ONNX's momentum is the weight of the old statistics
        return w("BatchNormalization", x, scale, bias, *rest, epsilon=op.eps, momentum=kept)
    if op.groups == size[1] and len(size) > 2:
        return w("InstanceNormalization", x, scale, bias, epsilon=op.eps)
    if not op.groups:
        raise ValueError(
            "export: a batch norm ran in training mode, so the file would use each batch's "
            "statistics in place of the running ones. Run it in eval mode"
        )
    grouped = w.reshape(x, (size[0], op.groups, math.prod(size[1:]) // op.groups))
    neutral = w.floats(np.ones(op.groups)), w.floats(np.zeros(op.groups))
    x = w.reshape(w("InstanceNormalization", grouped, *neutral, epsilon=op.eps), size)
    scale, bias = (w.reshape(v, (size[1], *[1] * len(size[2:]))) for v in (scale, bias))
    return w("Add", w("Mul", x, scale), bias)


def _softmax(w: Writer, op: softmax.Softmax, node: Node, x: str) -> str:
    if op.end == op.begin + 1:
        return w("Softmax", x, axis=op.begin)
    size = node.inputs[0].shape
    x = w.reshape(x, (*size[: op.begin], math.prod(size[op.begin : op.end]), *size[op.end :]))
    return w.reshape(w("Softmax", x, axis=op.begin), size)


def _strided(w: Writer, op: shape.Strided, node: Node, x: str) -> str:
    size = node.inputs[0].shape
    rows = shape.row_major_strides(size)
    if 0 in op.shape[1:]:
        return _fill(w, create.Fill(*node.outputs[0].spec, 0), node)
    starts = [
        op.offset // row % n if i else op.offset // row
        for i, (n, row) in enumerate(zip(size, rows, strict=True))
    ]
    steps = [stride // row or 1 for stride, row in zip(op.strides, rows, strict=True)]
    ends = [
        a + step * (n - 1) + (step > 0 or -1)
        for a, step, n in zip(starts, steps, op.shape, strict=True)
    ]
    ends = [end if end >= 0 else -1 - n for end, n in zip(ends, size, strict=True)]
    return w("Slice", x, w.ints(starts), w.ints(ends), w.ints(range(len(size))), w.ints(steps))


def _fill(w: Writer, op: create.Fill, node: Node, *_: str) -> str:
    value = np.array([op.value]).astype(np.int32 if op.dtype == int32 else np.float32)
    return w("ConstantOfShape", w.ints(op.shape), value=numpy_helper.from_array(value))


def _random(w: Writer, op: create.Random, node: Node, state: str) -> Sequence[str]:
    model = _fill(w, create.Fill(*node.outputs[0].spec, 0), node)
    if op.distribution == "gaussian":
        return w("RandomNormalLike", model, mean=float(op.a), scale=float(op.b)), state
    if op.distribution == "uniform":
        return w("RandomUniformLike", model, low=float(op.a), high=float(op.b)), state
    hits = w("Less", w("RandomUniformLike", model), w.floats(op.a))
    return w("Where", hits, w.floats(op.b), w.floats(0)), state


def _gather(w: Writer, op: index.Gather, node: Node, x: str, indices: str, *updates: str) -> str:
    if node.inputs[1].spec.dtype != int32:
        indices = w("Cast", indices, to=TensorProto.INT32)
    if not isinstance(op, index.Scatter):
        return w("GatherElements" if op.elements else "Gather", x, indices, axis=op.axis)
    if not op.elements:
        raise _unsupported("the gradient of gather")
    reduction = "add" if op.adds else "none"
    return w("ScatterElements", x, indices, *updates, axis=op.axis, reduction=reduction)


def _pad(w: Writer, op: shape.Pad, node: Node, x: str) -> str:
    old = node.inputs[0].shape
    after = [n - m - begin for m, n, begin in zip(old, op.shape, op.before, strict=True)]
    if op.mode == "constant":
        value = w.store(
            np.array(op.value).astype("i4" if node.inputs[0].spec.dtype == int32 else "f4")
        )
        return w("Pad", x, w.ints([*op.before, *after]), value)
    if all(max(ends) < m for m, *ends in zip(old, op.before, after, strict=True) if any(ends)):
        return w("Pad", x, w.ints([*op.before, *after]), mode=op.mode)
    for axis, (m, *ends) in enumerate(zip(old, op.before, after, strict=True)):
        if any(ends):  # ONNX Runtime goes round only once
            x = w("Gather", x, w.store(np.pad(np.arange(m), ends, op.mode)), axis=axis)  # type: ignore[call-overload]
    return x


def _weights(w: Writer, op: int8.Weights, node: Node, codes: str, scales: str) -> str:
    """Runtimes know a quantized layer by stored integers."""
    stored, each = (download(x) for x in node.inputs)
    zeros = np.zeros(each.size if each.size > 1 else (), np.int8 if op.largest <= 128 else np.int32)
    whole = stored.astype(np.float64).clip(-(2**31), 2**31 - 1) if zeros.itemsize > 1 else stored
    w.constants[codes], w.constants[scales] = whole.astype(zeros.dtype), each.reshape(zeros.shape)
    return w(
        "DequantizeLinear", codes, scales, w.store(zeros), axis=int(np.argmax(each.shape or 0))
    )


def _ranking(w: Writer, op: index.Ranking, node: Node, x: str) -> str:
    found = w.several("TopK", 2, x, w.ints([op.count]), axis=op.axis, largest=int(op.descending))
    return _cast(w, node, found[1])


def _labels(w: Writer, op: index.Labels, node: Node, t: str) -> str:
    t = _cast(w, node, t)
    for ignored in op.ignore_index:
        t = w(
            "Where",
            w("Equal", t, w.store(np.array(ignored, np.int32))),
            w.store(np.array(-1, np.int32)),
            t,
        )
    return t


def _cross_entropy(
    w: Writer, op: softmax.CrossEntropy, node: Node, x: str, t: str, *weight: str
) -> str:
    logits, labels = (v.shape for v in node.inputs[:2])
    if op.smoothing or logits == labels:
        raise _unsupported('the mean cross-entropy with soft targets, unlike reduction="none"')
    t = w.reshape(w.cast(t, np.int64), logits[:1] + logits[2:])
    ignoring = dict(zip(["ignore_index"], op.ignore_index, strict=False))
    return w.reshape(w("SoftmaxCrossEntropyLoss", x, t, *weight, **ignoring), (1,))


def _cast(w: Writer, node: Node, x: str) -> str:
    return w("Cast", x, to=onnx_dtype(node.outputs[0].spec.dtype))


# Each takes (writer, op, node, input names) to the names of its leading outputs.
_RULES: dict[type, Callable[..., str | Sequence[str]]] = {
    conv.Conv: _write_windows.conv,
    conv.ConvBackwardData: _write_windows.conv_transpose,
    conv.Im2col: _write_windows.im2col,
    conv.Col2im: _write_windows.col2im,
    pool.MaxPool: _write_windows.pool,
    pool.AveragePool: _write_windows.pool,
    pool.Upsample: _write_windows.upsample,
    pool.GlobalAverage: lambda w, op, node, x: w("GlobalAveragePool", x),
    pointwise.Unary: _pointwise,
    int8.Quantize: _pointwise,
    int8.Dequantize: _pointwise,
    int8.Weights: _weights,
    pointwise.Binary: _binary,
    pointwise.Scale: _binary,
    pointwise.Sum: _sum,
    pointwise.Expand: lambda w, op, node, x, _: w("Expand", x, w.ints(op.shape)),
    pointwise.Cast: lambda w, op, node, x: _cast(w, node, x),
    integers.Exact: _exact,
    integers.IntegerSum: _integer_sum,
    integers.IntegerMatmul: lambda w, op, node, *xs: w("MatMul", *xs),
    matmul.Matmul: _matmul,
    norm.Norm: _norm,
    norm.LayerNorm: lambda w, op, node, *xs: w(
        "LayerNormalization", *xs, axis=-len(node.inputs[1].shape), epsilon=op.eps
    ),
    softmax.Softmax: _softmax,
    attention.Attention: _write_attention.attention,
    shape.Reshape: lambda w, op, node, x: w.reshape(x, op.shape),
    shape.Transpose: lambda w, op, node, x: w("Transpose", x, perm=op.order),
    shape.Strided: _strided,
    shape.Pad: _pad,
    pointwise.RunningSum: lambda w, op, node, x: w(
        "CumSum", x, w.store(np.array(op.axis)), reverse=int(op.reverse)
    ),
    index.Ranking: _ranking,
    index.Labels: _labels,
    softmax.CrossEntropy: _cross_entropy,
    shape.Concat: lambda w, op, node, *xs: w("Concat", *xs, axis=op.axis),
    shape.Split: lambda w, op, node, x: w.several(
        "Split", len(op.parts), x, w.ints(op.parts), axis=op.axis
    ),
    create.Fill: _fill,
    create.Random: _random,
    index.Gather: _gather,
    index.Scatter: _gather,
    index.ArgExtreme: lambda w, op, node, x: _cast(
        w, node, w("ArgMax" if op.largest else "ArgMin", x, axis=op.axis)
    ),
}


def _numbered(w: Writer, stem: str, count: int) -> list[str]:
    return [w.name(f"{stem}{i}" if count > 1 else stem) for i in range(count)]


def write(graph: Graph, known: dict[Value, str], model: Sequence[Written] = ()) -> Writer:
    """`known` has the names of the parameters and running statistics."""
    w = Writer(model)
    names = dict(zip(graph.arguments, _numbered(w, "input", len(graph.arguments)), strict=True))
    w.inputs = {name: value.spec for value, name in names.items()}
    w.shapes = {name: spec.shape for name, spec in w.inputs.items()}
    outputs = _numbered(w, "output", len(graph.results))
    live, nodes = set(graph.results), []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            nodes.append(node)
    made = {y for node in nodes for y in node.outputs}

    def name_of(value: Value) -> str:
        if value not in names:
            if value in made:
                raise _unsupported("an op's statistics or positions")
            names[value] = w.store(value, known.get(value))
        return names[value]

    for node in reversed(nodes):
        op: Any = node.op
        if isinstance(op, Host):
            raise _unsupported("an Operator written in Python")
        backward = vars(op).get("backward", False)
        if type(op) not in _RULES or backward:
            raise _unsupported(op.kernel + "_backward" * backward)
        ys = _RULES[type(op)](w, op, node, *map(name_of, node.inputs))
        names.update(zip(node.outputs, [ys] if isinstance(ys, str) else ys, strict=False))
        w.shapes |= {names[y]: y.shape for y in node.outputs if y in names}
    # A result takes its output's name, unless it is an input, a constant or an earlier result.
    written, renamed = {y for node in w.nodes for y in node.outputs}, {}
    for name, value in zip(outputs, graph.results, strict=True):
        w.outputs[name] = value.spec
        if name_of(value) in written and name_of(value) not in renamed:
            renamed[name_of(value)] = name
        else:
            w.nodes.append(Written("Identity", (name_of(value),), (name,), {}))
    w.rename(renamed)
    read = {*outputs, *(x for node in w.nodes for x in node.inputs)}
    w.nodes = [x for x in w.nodes if x.op_type != "Cast" or x.outputs[0] in read]
    return w
