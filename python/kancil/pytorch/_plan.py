"""A pure graph for one set of shapes, divided between Kancil and PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kancil import _core
from kancil._graph.limit import Budget
from kancil.device import Device
from kancil.pytorch._function import Kancil, Training, run_in_pytorch, saved_through_hooks
from kancil.pytorch._network_ops import PRODUCTS
from kancil.pytorch._nodes import Foreign, Node, example, in_pytorch, name_of
from kancil.pytorch._pure import Pure
from kancil.pytorch._segment import Segment, Weights
from kancil.pytorch._translate import refusal


class Surroundings(NamedTuple):
    """What the plans of one graph share."""

    leave: Callable[[str], None]  # reports work that stays in PyTorch, or raises
    weights: Weights
    budget: Budget


@functools.cache
def _device(threads: int, half: bool) -> Device:
    return Device(threads=threads, precision="bfloat16" if half else "float32")


def _wants_half(node: Node) -> bool | None:
    """Only products choose."""
    if name_of(node.target) not in PRODUCTS:
        return None
    return example(node).dtype == torch.bfloat16 and _core.has_native_bf16()


class Plan:
    def __init__(self, pure: Pure, around: Surroundings) -> None:
        self._pure, self._around, self._threads = pure, around, torch.get_num_threads()
        self._steps: list[Any] = []  # nodes for PyTorch, and segments
        self._run: dict[Node, None] = {}
        self._half: bool | None = None
        self._divide()
        last = {x: i for i, step in enumerate(self._steps) for x in _reads(step)}
        lasting = {x for node in pure.views for x in node.all_input_nodes}
        lasting |= {*pure.inputs, *pure.writes.values(), *_nodes_among(pure.outputs)}
        self._done_with: list[list[Node]] = [[] for _ in self._steps]
        for node in last.keys() - lasting:
            self._done_with[last[node]].append(node)
        # The caller may write to them.
        self._lent = [x for x in lasting if x in pure.constants]

    def _divide(self) -> None:
        pure, device, refused = self._pure, _device(self._threads, False), dict[str, None]()
        # A hook on a result, or a gradient asked of it, must see what flows from its readers.
        exposed = {y for y in _nodes_among(pure.outputs) if y.meta.get("differentiable")}
        for node in pure.nodes:
            reads = self._run.keys() & node.all_input_nodes
            if node.target is operator.getitem:
                (self._run.setdefault if reads else self._steps.append)(node)
            elif (reason := refusal(node, pure.constants, device)) or "shared" in node.meta:
                refused |= {reason: None} if reason else {}
                if reads:
                    self._close()
                self._steps.append(node)
            else:
                half = _wants_half(node)
                clashes = None not in (half, self._half) and half != self._half
                if clashes or (node.meta["differentiable"] and reads & exposed):
                    self._close()
                self._run[node] = None
                self._half = self._half if half is None else half
        self._close()
        if refused:
            self._around.leave("; ".join(refused))

    def _close(self) -> None:
        if self._run:
            device = _device(self._threads, bool(self._half))
            segment = Segment(list(self._run), self._pure.constants, device, self._around.budget)
            self._steps.append(Training(segment, self._around.leave))
        self._run, self._half = {}, None

    def _compute(self, step: Training, tensors: list[Foreign]) -> Sequence[Foreign]:
        try:
            if not step.segment.differentiable:
                return step.segment.infer(tensors, self._around.weights)
            with torch.enable_grad():
                if saved_through_hooks():  # backward reads them again, maybe after a write
                    pairs = zip(step.segment.inputs, tensors, strict=True)
                    tensors = [t if "weight" in x.node.meta else t.clone() for x, t in pairs]
                return Kancil.apply(step, *tensors)  # type: ignore[no-any-return]
        except (ValueError, OverflowError) as error:
            reason = f"a part of the graph ({error})"
        # Values can pass int32. If they are wrong, such as an index, PyTorch raises its own error.
        results = run_in_pytorch(step.segment, tensors)
        self._around.leave(reason)
        return results

    def __call__(self, tensors: Sequence[Foreign]) -> list[Any]:
        pure = self._pure
        given = dict(zip(pure.inputs, tensors, strict=True))
        values = pure.constants | given | {x: pure.constants[x].clone() for x in self._lent}
        with torch.enable_grad():  # backward may need the old values
            values |= {x: given[x].clone() for x in pure.writes if x.users}
        for step, done in zip(self._steps, self._done_with, strict=True):
            if isinstance(step, Training):
                results = self._compute(step, [values[x.node] for x in step.segment.inputs])
                values.update(zip((y.node for y in step.segment.outputs), results, strict=True))
            else:
                values[step] = in_pytorch(step, values)
            for node in done:
                del values[node]
        for x, new in pure.writes.items():
            with torch.set_grad_enabled(new.meta["differentiable"] or x.meta["differentiable"]):
                (given[x].data if x in pure.statistics else given[x]).copy_(values[new])
        values |= given
        for node in pure.views:
            values[node] = in_pytorch(node, values)
        return list(torch.fx.map_arg(pure.outputs, values.__getitem__))


def _nodes_among(outputs: list[Any]) -> list[Node]:
    return [y for y in outputs if isinstance(y, torch.fx.Node)]


def _reads(step: Any) -> list[Node]:
    if isinstance(step, Training):
        return [x.node for x in step.segment.inputs]
    return step.all_input_nodes  # type: ignore[no-any-return]
