"""Runs what lies between quantizing and dequantizing on the codes themselves.

New nodes are added beside the old ones, and whatever is then unread is dropped.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from kancil._engine.ir import Op, Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes.rewrite import drop_dead_nodes
from kancil._ops import int8
from kancil._ops.conv import Conv, ConvBackwardData
from kancil._ops.create import Fill
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import ADD, Expand, Unary
from kancil._ops.pool import AveragePool, GlobalAverage, MaxPool
from kancil._ops.shape import Concat, Reshape, Transpose

_MOST_TERMS = 2**31 // (255 * 128)  # of a sum that fits in 32 bits
_MOST_PHASES, _MOST_POOLED = 512, 2**23


class _Grid(NamedTuple):
    scale: float
    zero: float

    def bounds(self, low: float, high: float) -> tuple[float, float]:
        low, high = (round(min(max(x / self.scale + self.zero, 0), 255)) for x in (low, high))
        return low, high


class _Coded(NamedTuple):
    codes: Value
    grid: _Grid


class _Layer(NamedTuple):
    op: int8.Int8Conv  # with a float32 result
    inputs: list[Value]

    def onto(self, grid: _Grid, bounds: tuple[float, float]) -> int8.Int8Conv:
        scaling = self.op.scaling[0] / grid.scale, 1 / grid.scale, grid.zero
        return replace(self.op, scaling=scaling, bounds=bounds)


class _Rewriting:
    def __init__(self, graph: Graph) -> None:
        self.makers, self.readers = graph.producers(), graph.readers()
        self.nodes: list[Node] = []
        self.coded: dict[Value, _Coded] = {}  # how each such value of the old graph is held
        self.repeated: dict[Value, _Grid] = {}  # floats that are copies of a grid's values
        self.layers: dict[Value, _Layer] = {}
        self.rounded: dict[Value, tuple[_Layer, _Grid, tuple[float, float]]] = {}  # by codes

    def emit(self, op: Op, *xs: Value) -> Value:
        self.nodes.append(Node.of(op, xs, self.device))
        return self.nodes[-1].outputs[0]

    def visit(self, node: Node) -> None:
        op, self.device = node.op, node.device
        if not (node.outputs and all(x.spec.size for x in node.inputs + node.outputs)):
            return self.nodes.append(node)
        y, x = node.outputs[0], self.coded.get(node.inputs[0]) if node.inputs else None
        if isinstance(op, int8.Quantize):
            codes = self.quantized(node.inputs[0], _Grid(op.a, op.b + 128 * op.signed), y)
            x = _Coded(codes, _Grid(1, 128 * op.signed))
        elif isinstance(op, int8.Dequantize):
            own = _Grid(1, 128 * op.signed)
            codes = x.codes if x and x.grid == own else self.converted(node.inputs[0], own, y)
            x = _Coded(codes, _Grid(op.a, op.b + own.zero))
        elif x and type(op) in (Reshape, Transpose):
            x = x._replace(codes=self.emit(op, x.codes))  # type: ignore[arg-type]
        elif x and self.is_plain_maximum(node):
            x = x._replace(codes=self.emit(_pooling(op), x.codes))
        else:
            if type(op) in (Expand, Reshape) and (x or node.inputs[0] in self.repeated):
                self.repeated[y] = x.grid if x else self.repeated[node.inputs[0]]
            elif layer := self.layer(node):
                self.layers[y] = layer
                node = Node(layer.op, layer.inputs, [y], node.device)
            return self.nodes.append(node)
        self.coded[y] = x
        self.nodes.append(Node(int8.FromCodes(y.shape, *x.grid), [x.codes], [y], node.device))

    def is_plain_maximum(self, node: Node) -> bool:
        """Its positions are not wanted, and no window lies wholly in the padding."""
        op = node.op
        if type(op) is not MaxPool or self.readers[node.outputs[1]] or max(op.dilation) > 1:
            return False
        narrow = all(
            pad < k for pad, k in zip(op.pad_begin + op.pad_end, op.window * 2, strict=True)
        )
        return narrow and math.prod(op.window) <= _MOST_POOLED

    def converted(self, x: Value, grid: _Grid, read_as: Value) -> Value:
        near = [read_as, *(y for n in self.readers[read_as] if n for y in n.outputs)]
        rows = any(n and isinstance(n.op, Matmul) for value in near for n in self.readers[value])
        return self.emit(int8.ToCodes(x.shape, *grid, rows), x)

    def quantized(self, given: Value, grid: _Grid, y: Value) -> Value:
        x, limits = given, (-math.inf, math.inf)
        if (node := self.makers.get(x)) and type(node.op) is Unary and node.op.function == "clip":
            x, limits = node.inputs[0], (node.op.a, node.op.b)
        bounds, node = grid.bounds(*limits), self.makers.get(x)
        if layer := self.layers.get(x):
            codes = self.emit(layer.onto(grid, bounds), *layer.inputs)
            self.rounded[codes] = layer, grid, bounds
            return codes
        if x in self.coded:
            return self.summed([self.coded[x]], grid, bounds)
        if not (node and node.inputs and all(part in self.coded for part in node.inputs)):
            return self.converted(given, grid, y)
        op, parts = node.op, [self.coded[part] for part in node.inputs]
        if op == ADD and node.inputs[0].spec == node.inputs[1].spec:
            return self.joined(node, parts, grid, bounds) or self.summed(parts, grid, bounds)
        gains = tuple(part.grid.scale / grid.scale for part in parts)
        if isinstance(op, Concat) and op.axis == 1:
            shifts = tuple(grid.zero - k * x.grid.zero for k, x in zip(gains, parts, strict=True))
            return self.emit(
                int8.Int8Concat(x.shape, gains, shifts, bounds), *(p.codes for p in parts)
            )
        if type(op) is GlobalAverage and 3 <= len(x.shape) <= 5:
            ones, zeros = x.shape[2:], (0,) * len(x.shape[2:])
            op = AveragePool(x.shape, node.inputs[0].shape[2:], ones, ones, zeros, zeros)
        if type(op) is AveragePool and bounds == (0, 255) and math.prod(op.window) <= _MOST_POOLED:
            mean = replace(_pooling(op), gain=gains[0], zero=parts[0].grid.zero, shift=grid.zero)
            return self.emit(mean, parts[0].codes)
        return self.converted(given, grid, y)

    def summed(self, parts: list[_Coded], grid: _Grid, bounds: tuple[float, float]) -> Value:
        if [part.grid for part in parts] == [grid] and bounds == (0, 255):
            return parts[0].codes
        gains = tuple(part.grid.scale / grid.scale for part in parts)
        shift = grid.zero - sum(k * part.grid.zero for k, part in zip(gains, parts, strict=True))
        op = int8.Int8Sum(parts[0].codes.shape, gains, (shift,), bounds)
        return self.emit(op, *(part.codes for part in parts))

    def joined(
        self, node: Node, parts: list[_Coded], grid: _Grid, bounds: tuple[float, float]
    ) -> Value | None:
        """A sum inside the layer that makes one of its terms, if nothing else reads that."""
        for x, own, other in zip(node.inputs, parts, parts[::-1], strict=True):
            alone = len(self.readers[x]) == len(self.readers[self.makers[x].inputs[0]]) == 1
            if alone and own.codes in self.rounded:
                layer, first, limits = self.rounded[own.codes]
                a, b = own.grid.scale / grid.scale, other.grid.scale / grid.scale
                shift = grid.zero - a * own.grid.zero - b * other.grid.zero
                op = replace(layer.onto(first, bounds), sum=(*limits, a, b, shift))
                return self.emit(op, *layer.inputs, other.codes)
        return None

    def layer(self, node: Node) -> _Layer | None:
        if node.op == ADD:
            return self.biased(node)
        op = node.op
        if type(op) not in (Conv, ConvBackwardData, Matmul):
            return None
        (x, w, *bias), shape = node.inputs, node.outputs[0].shape
        maker = self.makers.get(w)
        if not (maker and isinstance(maker.op, int8.Weights) and maker.op.largest <= 128):
            return None
        if isinstance(op, Matmul):
            form, axis, fits = (
                "turned_" * op.transpose_b + "rows",
                int(not op.transpose_b),
                not op.transpose_a,
            )
            channels, fits, window = shape[-1], fits and len(w.shape) == 2, dict[str, Any]()
        else:
            form, axis = ("conv", 0) if isinstance(op, Conv) else ("transposed", 1)
            window = {k: vars(op)[k] for k in ("stride", "dilation", "pad_begin", "groups")}
            channels, fits = (
                shape[1],
                len(shape) <= 5 and math.prod(window["stride"]) <= _MOST_PHASES,
            )
        codes, scales = maker.inputs
        by_channel = scales.spec.size == 1 or scales.shape[axis] == scales.spec.size
        if not (fits and by_channel and w.spec.size // channels <= _MOST_TERMS):
            return None
        grid = self.repeated.get(x)
        if not (given := _Coded(self.converted(x, grid, x), grid) if grid else self.coded.get(x)):
            return None
        scales = self.emit(Reshape((1, scales.spec.size)), scales)
        if scales.spec.size < channels:
            scales = self.emit(
                Expand((channels // scales.spec.size, scales.spec.size)), scales, scales
            )
        scales = self.emit(Reshape((channels,)), scales)
        bias = bias or [self.emit(Fill((channels,), x.spec.dtype, 0), scales)]
        how = given.grid.zero, maker.op.largest <= 64, (given.grid.scale, 1, 0)
        return _Layer(
            int8.Int8Conv(shape, form, *how, **window), [given.codes, codes, scales, *bias]
        )

    def biased(self, node: Node) -> _Layer | None:
        """A layer with one more bias, as transposed convolutions and some products have theirs."""
        x, bias = node.inputs
        if not (layer := self.layers.get(x)) or len(self.readers[x]) > 1:
            return None
        own = layer.inputs[3]
        trailing = 0 if layer.op.form.endswith("rows") else len(x.shape) - 2
        if node.outputs[0].spec != x.spec or bias.spec.size != own.spec.size:
            return None
        if bias.shape[-1 - trailing :] != (own.spec.size, *[1] * trailing):
            return None
        total = self.emit(ADD, own, self.emit(Reshape(own.shape), bias))
        return layer._replace(inputs=[*layer.inputs[:3], total])


def _pooling(op: Any) -> int8.Int8Pool:
    return int8.Int8Pool(**{k: v for k, v in vars(op).items() if k != "backward"})


def run_on_codes(graph: Graph) -> bool:
    """Returns whether the graph has anything quantized."""
    if not any(isinstance(node.op, int8.Dequantize) for node in graph.nodes):
        return False
    rewriting = _Rewriting(graph)
    for node in graph.nodes:
        rewriting.visit(node)
    graph.nodes = rewriting.nodes
    drop_dead_nodes(graph)
    return True
