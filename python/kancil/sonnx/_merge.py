"""One ONNX model from the graphs that were written for several sizes of the inputs.

An extent that varies is explained by those of earlier tensors, which the file then measures.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from kancil._engine.dispatch import download
from kancil._engine.ir import Value
from kancil.sonnx._node import Array
from kancil.sonnx._writer import Extents, Writer, onnx_dtype

OPSET, IR_VERSION, BATCH = 20, 9, "batch"

Sizes = tuple[tuple[str, int], ...]  # of the free axes, by name
Series = tuple[int, ...]  # one extent, in each graph


class NotFree(ValueError):
    def __init__(self, name: str, how: str) -> None:
        what, remedy = f"the size {name!r}", "leave it out of dynamic_axes"
        if name == BATCH:
            what, remedy = "the batch size", "give dynamic_batch=False"
        super().__init__(
            f"export: {what} cannot be left free, because {how}. "
            f"Change forward, or {remedy} to fix the size"
        )


def _array(constant: Any) -> Array:
    return download(constant) if isinstance(constant, Value) else np.asarray(constant)


def _blamed(probes: Sequence[Sizes], outcomes: Sequence[object]) -> str:
    """The name of a size on which the outcome depends."""
    pairs = itertools.combinations(zip(probes, outcomes, strict=True), 2)
    causes = [set(a) - set(b) for (a, first), (b, second) in pairs if first != second]
    return min((len(cause), min(cause)) for cause in causes)[1][0]


def _compare_nodes(writers: Mapping[Sizes, Writer]) -> None:
    main, *others = writers.values()
    for other in others:
        if other.nodes != main.nodes or list(other.constants) != list(main.constants):
            pairs = zip(main.nodes, other.nodes, strict=False)
            at = next((a.op_type for a, b in pairs if a != b), "the end")
            name = _blamed([*writers], [(w.nodes, [*w.constants]) for w in writers.values()])
            raise NotFree(name, f"forward runs different ops for different sizes, from {at} on")


class _Merger:
    def __init__(self, writers: Mapping[Sizes, Writer]) -> None:
        self._probes, self._writers = [*writers], [*writers.values()]
        self.out = main = self._writers[0]
        self._nodes = main.nodes
        self._versions: dict[str, list[Any]] = {
            k: [w.constants[k] for w in self._writers] for k in main.constants
        }
        main.constants, main.nodes = {}, []
        self._axes: dict[Series, tuple[str, int]] = {}  # the first that has each series
        self._measured: dict[Series, str] = {}

    def run(self) -> Writer:
        self._note(self.out.inputs)
        for node in self._nodes:
            inputs = tuple(self._constant(x, node.op_type) for x in node.inputs)
            self.out.nodes.append(node._replace(inputs=inputs))
            self._note(node.outputs)
        return self.out

    def _note(self, names: Iterable[str]) -> None:
        for name in names:
            shapes = [w.shapes.get(name, ()) for w in self._writers]
            for axis, series in enumerate(zip(*shapes, strict=False)):
                if len(set(series)) > 1:
                    self._axes.setdefault(series, (name, axis))

    def _constant(self, name: str, reader: str) -> str:
        if name not in self._versions or name in self.out.constants:
            return name
        first, *others = versions = self._versions[name]
        if not isinstance(first, Extents):
            array = _array(first)
            if not all(
                v is first or np.array_equal(array, _array(v), equal_nan=True) for v in others
            ):
                return self._progression([*map(_array, versions)], reader)
        else:
            columns = [*zip(*(v.values for v in versions), strict=True)]
            varying = [len(set(series)) > 1 for series in columns]
            if sum(varying) > first.inferable:
                return self.out("Concat", *(self._extent(s, reader) for s in columns), axis=0)
            array = np.where(varying, -1, np.array(first.values, np.int64)).astype(np.int64)
        self.out.constants[name] = array
        return name

    def _number(self, value: int) -> str:
        return self.out.store(np.array([value], np.int64))

    def _forms(self) -> Iterator[tuple[tuple[Series, ...], int, int]]:
        """(factors, addend, divisor), simplest first: (their product + addend) // divisor."""
        for count in (1, 2, 3):
            for factors in itertools.combinations_with_replacement(self._axes, count):
                yield factors, 0, 1
        for axis, divisor in itertools.product(self._axes, range(2, 33)):
            yield from (((axis,), addend, divisor) for addend in (0, divisor - 1))

    def _extent(self, series: Series, reader: str) -> str:
        """A vector of one int64: a multiple of one of `_forms`, plus a constant."""
        if len(set(series)) == 1:
            return self._number(series[0])
        w = self.out
        for factors, addend, divisor in self._forms():
            base = [(math.prod(each) + addend) // divisor for each in zip(*factors, strict=True)]
            low, high = base.index(min(base)), base.index(max(base))
            slope = (series[high] - series[low]) // max(base[high] - base[low], 1)
            offset = series[low] - slope * base[low]
            if tuple(slope * n + offset for n in base) != series:
                continue
            y, *rest = map(self._measure, factors)
            for other in rest:
                y = w("Mul", y, other)
            steps = ("Add", addend, 0), ("Div", divisor, 1), ("Mul", slope, 1), ("Add", offset, 0)
            for op, number, neutral in steps:
                y = y if number == neutral else w(op, y, self._number(number))
            return y
        raise NotFree(_blamed(self._probes, series), f"an extent for {reader} is not linear in it")

    def _measure(self, series: Series) -> str:
        if series not in self._measured:
            name, axis = self._axes[series]
            self._measured[series] = self.out("Shape", name, start=axis, end=axis + 1)
        return self._measured[series]

    def _progression(self, arrays: list[Array], reader: str) -> str:
        """Such as `arange` of a size gives."""
        longest, w = max(arrays, key=np.size), self.out
        if longest.ndim == 1 and longest.size > 1:
            start, step = longest[0], longest[1] - longest[0]
            counts = np.arange(longest.size, dtype=longest.dtype) * step + start
            if all(np.array_equal(array, counts[: array.size]) for array in arrays):
                size = w("Squeeze", self._extent(tuple(a.size for a in arrays), reader))
                y = w.cast(w("Range", w.store(np.array(0)), size, w.store(np.array(1))), step.dtype)
                return w("Add", w("Mul", y, w.store(step)), w.store(start))
        name = _blamed(self._probes, [(a.shape, a.tobytes()) for a in arrays])
        raise NotFree(name, f"a constant that {reader} reads depends on it")


def _port(
    name: str, side: str, writers: Mapping[Sizes, Writer], labels: Mapping[int, str]
) -> onnx.ValueInfoProto:
    specs = [getattr(w, side)[name] for w in writers.values()]
    known = {tuple(n for _, n in column): column[0][0] for column in zip(*writers, strict=True)}
    shape = [
        series[0] if len(set(series)) == 1 else labels.get(axis) or known.get(series)
        for axis, series in enumerate(zip(*(spec.shape for spec in specs), strict=True))
    ]
    return helper.make_tensor_value_info(name, onnx_dtype(specs[0].dtype), shape)


def merge(
    writers: Mapping[Sizes, Writer],
    name: str,
    labels: Mapping[str, Mapping[int, str]] | None = None,
) -> ModelProto:
    """The model that is each writer's graph at that writer's sizes. `labels` name ports' axes."""
    _compare_nodes(writers)
    main = _Merger(writers).run()
    arrays = {key: _array(constant) for key, constant in main.constants.items()}
    if (size := sum(array.nbytes for array in arrays.values())) > 2000 << 20:
        raise ValueError(f"export: {size >> 20} MiB of weights pass the limit of 2000 MiB")
    inputs, outputs = (
        [_port(port, side, writers, (labels or {}).get(port, {})) for port in getattr(main, side)]
        for side in ("inputs", "outputs")
    )
    nodes = [
        helper.make_node(op, xs, ys, ys[0], **attributes) for op, xs, ys, attributes in main.nodes
    ]
    stored = [numpy_helper.from_array(array, key) for key, array in arrays.items()]
    model = helper.make_model(
        helper.make_graph(nodes, name, inputs, outputs, stored),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="kancil",
    )
    onnx.checker.check_model(model)
    return model
