"""An imported graph as a list of steps, and running them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper

from kancil.device import Device
from kancil.sonnx._files import read_tensor
from kancil.sonnx._node import Call, Operand
from kancil.sonnx._table import FOLDABLE, OPS
from kancil.tensor import Tensor


@dataclass(eq=False)
class Step:
    """A node. An input or output that is left out has the name ""."""

    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int
    _proto: bytes = field(repr=False, default=b"")
    _evaluator: Any = field(repr=False, default=None)

    @classmethod
    def of(cls, node: NodeProto, opset: int) -> Step:
        attributes = {a.name: _attribute(a, opset) for a in node.attribute}
        proto = node.SerializeToString() if node.op_type in FOLDABLE else b""
        return cls(node.name, node.op_type, [*node.input], [*node.output], attributes, opset, proto)

    def __deepcopy__(self, memo: object) -> Step:
        return self

    def branches(self) -> dict[str, Body]:
        return {name: v for name, v in self.attributes.items() if isinstance(v, Body)}

    def reads(self) -> list[str]:
        inner = [name for body in self.branches().values() for name in body.reads()]
        return [*filter(None, self.inputs), *inner]

    def run(
        self, values: Mapping[str, Operand], wanted: list[bool], device: Device, literal: bool
    ) -> Sequence[Operand | None]:
        inputs = [values[name] if name else None for name in self.inputs]
        try:
            if self._proto and not any(isinstance(x, Tensor) for x in inputs):
                return self._fold(inputs)
            attributes = self.attributes | {
                name: functools.partial(body.run, values, body.outputs, device, literal)
                for name, body in self.branches().items()
            }
            call = Call(self.op_type, self.opset, attributes, inputs, wanted, device, literal)
            result = OPS[self.op_type](call)
            results = [result] if isinstance(result, Tensor | np.ndarray) else result
            if any(wanted[len(results) :]):
                raise NotImplementedError(f"only {len(results)} of its outputs are supported")
            return results
        except (ValueError, TypeError, NotImplementedError, LookupError, ArithmeticError) as error:
            kind = next((k for k in (TypeError, NotImplementedError) if isinstance(error, k)), None)
            raise (kind or ValueError)(f"{self._title()}: {error}") from error
        except Exception as error:
            error.add_note(f"in {self._title()}")
            raise

    def _title(self) -> str:
        return f"ONNX node {self.name or ', '.join(self.outputs)!r} ({self.op_type})"

    def _fold(self, inputs: Sequence[Operand | None]) -> list[Operand]:
        if self._evaluator is None:
            from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

            node = NodeProto.FromString(self._proto)
            node.input[:] = [name and f"x{i}" for i, name in enumerate(node.input)]
            ends = [
                [helper.make_empty_tensor_value_info(name) for name in names if name]
                for names in (node.input, node.output)
            ]
            graph = helper.make_graph([node], "constant", ends[0], ends[1])
            self._evaluator = ReferenceEvaluator(graph, opsets={"": self.opset})
        feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in self._evaluator.run(None, feeds)]


def _attribute(attribute: AttributeProto, opset: int) -> Any:
    if attribute.HasField("t"):
        return read_tensor(attribute.t)
    if attribute.HasField("g"):
        return Body(attribute.g, opset)
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


class Body:
    """A model's graph, or a branch within it."""

    def __init__(self, graph: GraphProto, opset: int) -> None:
        self.steps = [Step.of(node, opset) for node in graph.node]
        self.stored: dict[str, Operand] = {t.name: read_tensor(t) for t in graph.initializer}
        self.outputs = [value.name for value in graph.output]

    def reads(self) -> list[str]:
        return [*(name for step in self.steps for name in step.reads()), *self.outputs]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.branches().values():
                yield from body.all_steps()

    def run(
        self, given: Mapping[str, Operand], names: Sequence[str], device: Device, literal: bool
    ) -> list[Operand]:
        """Runs what the named values need, and drops each of the others after its last use."""
        values = {**self.stored, **given}
        plan, live = [], set(names)
        for step in reversed(self.steps):
            wanted = [name in live and name not in values for name in step.outputs]
            if any(wanted):
                last = set(step.reads()) - live
                live |= last
                plan.append((step, wanted, last))
        for step, wanted, last in reversed(plan):
            results = step.run(values, wanted, device, literal)
            for name, result, keep in zip(step.outputs, results, wanted, strict=False):
                if keep and result is not None:
                    values[name] = result
            for name in last:
                values.pop(name, None)
        return [values[name] for name in names]
