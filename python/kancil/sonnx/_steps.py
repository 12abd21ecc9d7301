"""An imported graph as a list of steps, and running them."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper

from kancil.device import Device
from kancil.sonnx import _dtypes
from kancil.sonnx._dtypes import DType
from kancil.sonnx._files import read_tensor
from kancil.sonnx._fold import fold, folds
from kancil.sonnx._node import Call, Operand
from kancil.sonnx._quantized import KEEPING_CODES
from kancil.sonnx._table import OPS
from kancil.tensor import Tensor, float32, int32

_BYTES = frozenset(map(np.dtype, ("int8", "uint8")))
DTypes: TypeAlias = MutableMapping[str, DType | None]


@dataclass(frozen=True)
class Run:
    """What the nodes of one run share."""

    device: Device
    literal: bool  # whether the file, and not a model's mode, says what trains
    watch: Callable[[Step, Call, Sequence[Any]], None] | None = None  # sees each node's results
    uploads: dict[int, Tensor | None] = field(default_factory=dict)


@dataclass(eq=False)
class Step:
    """A node. An input or output that is left out has the name ""."""

    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int
    _input_dtypes: list[DType | None] = field(repr=False)
    _dtype: DType | None = field(repr=False)
    _origin: str = field(repr=False)  # the call that PyTorch made it for
    _memo: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, node: NodeProto, opset: int, dtypes: DTypes) -> Step:
        """Adds those of its outputs to `dtypes`."""
        op, inputs, outputs = node.op_type, node.input[:], node.output[:]
        attributes = {a.name: _attribute(a, opset, dtypes) for a in node.attribute}
        given = [dtypes.get(name) for name in inputs]
        made = [_dtypes.of_output(op, opset, attributes, given, i) for i in range(len(outputs))]
        dtypes.update(pair for pair in zip(outputs, made, strict=True) if pair[0])
        origin = "".join(e.value for e in node.metadata_props if e.key.endswith(".fx_node"))
        return cls(node.name, op, inputs, outputs, attributes, opset, given, made[0], origin)

    def branches(self) -> dict[str, Body]:
        if self.op_type != "If":
            return {}
        return {name: v for name, v in self.attributes.items() if isinstance(v, Body)}

    def reads(self) -> list[str]:
        inner = [name for body in self.branches().values() for name in body.reads()]
        return [*filter(None, self.inputs), *inner]

    def run(self, values: Mapping[str, Any], wanted: list[bool], run: Run) -> Sequence[Any]:
        try:
            attributes = self.attributes | {
                name: functools.partial(body.branch, values, run)
                for name, body in self.branches().items()
            }
            inputs = [values[name] if name else None for name in self.inputs]
            for i, dtype in enumerate(() if self.op_type in KEEPING_CODES else self._input_dtypes):
                if dtype in _BYTES and isinstance(x := inputs[i], Tensor) and x.dtype == float32:
                    inputs[i] = x.as_type(int32)
            call = Call(
                *(self.op_type, self.opset, attributes, inputs, self._input_dtypes, self._dtype),
                *(wanted, run.device, run.literal, run.uploads, self._memo),
            )
            results = fold(self, call) if folds(call) else call.results(OPS[self.op_type](call))
            if any(wanted[len(results) :]):
                raise NotImplementedError(f"only {len(results)} of its outputs are supported")
            if run.watch:
                run.watch(self, call, results)
            return results
        except (ValueError, TypeError, NotImplementedError, LookupError, ArithmeticError) as error:
            kind = next((k for k in (TypeError, NotImplementedError) if isinstance(error, k)), None)
            raise (kind or ValueError)(f"{self.title()}: {error}") from error
        except Exception as error:
            error.add_note(f"in {self.title()}")
            raise

    def title(self) -> str:
        return f"ONNX node {self.name or ', '.join(self.outputs)!r} ({self.op_type})"


Use: TypeAlias = tuple[Step, int]  # an input of a node


def _attribute(attribute: AttributeProto, opset: int, dtypes: DTypes) -> Any:
    if attribute.HasField("t"):
        return read_tensor(attribute.t)
    if attribute.HasField("g"):
        return Body(attribute.g, opset, ChainMap({}, dtypes))
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


class Body:
    """A model's graph, or a branch within it."""

    def __init__(self, graph: GraphProto, opset: int, dtypes: DTypes) -> None:
        arrays = {t.name: read_tensor(t) for t in graph.initializer}
        for value in graph.input:
            if code := value.type.tensor_type.elem_type:
                dtypes[value.name] = _dtypes.from_code(value.name, code)
        dtypes.update({name: array.dtype for name, array in arrays.items()})
        self.steps = [Step.of(node, opset, dtypes) for node in graph.node]
        self.stored: dict[str, Operand] = dict(arrays)
        # Stored values that an exporter worked out from a parameter: its name, and how.
        self.views: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {}
        self.dtypes = dtypes
        self.outputs = [value.name for value in graph.output]

    def reads(self) -> list[str]:
        return [*(name for step in self.steps for name in step.reads()), *self.outputs]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.branches().values():
                yield from body.all_steps()

    def tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.stored.items() if isinstance(t, Tensor)}

    def rewired(self, names: Mapping[Use, str]) -> Body:
        """A copy in which those inputs, which may be one past a node's last, read those names."""
        body = copy.copy(self)
        body.stored, body.steps = dict(self.stored), []
        for step in self.steps:
            inputs = [names.get((step, i), name) for i, name in enumerate(step.inputs)]
            inputs += filter(None, [names.get((step, len(inputs)))])
            inner = {key: branch.rewired(names) for key, branch in step.branches().items()}
            body.steps.append(
                dataclasses.replace(step, inputs=inputs, attributes=step.attributes | inner)
            )
        return body

    def run(self, given: Mapping[str, Operand], names: Sequence[str], run: Run) -> list[Any]:
        """Runs what the named values need, and drops each of the others after its last use."""
        values: dict[str, Any] = {**self.stored, **given}
        values |= {name: view(values[source]) for name, (source, view) in self.views.items()}
        run.uploads.update(dict.fromkeys(map(id, self.stored.values())))
        return self._compute(values, names, run)

    def branch(self, outer: Mapping[str, Any], run: Run) -> list[Any]:
        read = {name: outer[name] for name in self.reads() if name in outer}
        return self._compute(read | self.stored, self.outputs, run)

    def _compute(self, values: dict[str, Any], names: Sequence[str], run: Run) -> list[Any]:
        plan, live = [], set(names)
        for step in reversed(self.steps):
            wanted = [name in live and name not in values for name in step.outputs]
            if any(wanted):
                last = set(step.reads()) - live
                live |= last
                plan.append((step, wanted, last))
        for step, wanted, last in reversed(plan):
            results = step.run(values, wanted, run)
            for name, result, keep in zip(step.outputs, results, wanted, strict=False):
                if keep and result is not None:
                    values[name] = result
            for name in last:
                values.pop(name, None)
        return [values[name] for name in names]
