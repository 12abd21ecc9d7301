"""A segment as a node of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kancil import _core
from kancil._engine.ir import Shape
from kancil._graph.paused import Paused
from kancil.pytorch._nodes import Foreign, Unsupported, in_pytorch
from kancil.pytorch._segment import Segment
from kancil.pytorch._transfer import as_array, to_pytorch


def run_in_pytorch(segment: Segment, tensors: Sequence[Foreign]) -> list[Foreign]:
    values = segment.constants | {x.node: t for x, t in zip(segment.inputs, tensors, strict=True)}
    for node in segment.nodes:
        values[node] = in_pytorch(node, values)
    return [values[y.node] for y in segment.outputs]


def saved_through_hooks() -> bool:
    """Such as a checkpoint's. They are there to free memory, and check no versions."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class Training:
    """Calls a segment that has gradients. `leave` reports work that goes to PyTorch, or raises."""

    def __init__(self, segment: Segment, leave: Callable[[str], None]) -> None:
        self.segment, self.leave = segment, leave
        self.expected = segment.differentiable  # the results that had gradients last time

    def arguments(self, tensors: Sequence[Foreign], seed: int) -> list[_core.Array]:
        program = self.segment.for_gradients_of(self.expected).program
        return self.segment.arguments(program, dict(enumerate(tensors)), seed)

    def start(self, results: Shape, arguments: list[_core.Array]) -> Paused:
        program, operands, _ = self.segment.for_gradients_of(results)
        return Paused(program, arguments, operands)

    def differentiably(self, tensors: Sequence[Foreign], dys: Sequence[Foreign]) -> list[Foreign]:
        if self.segment.draws:
            raise Unsupported(
                "kancil: a second derivative through random draws, such as dropout's, needs the "
                "uncompiled module"
            )
        self.leave("a second derivative")
        # Aliases keep a gradient from also flowing between two inputs, one made from the other.
        xs = [t.view_as(t) for t in tensors]
        pairs = zip(run_in_pytorch(self.segment, xs), dys, strict=True)
        ys, given = zip(*((y, dy) for y, dy in pairs if dy is not None), strict=True)
        wanted = [x for x in xs if x.requires_grad]
        found = iter(torch.autograd.grad(ys, wanted, given, create_graph=True, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in xs]


class Kancil(torch.autograd.Function):  # type: ignore[misc]
    """Backward uses up its arena, so another backward runs forward again, with the same seed."""

    @staticmethod
    def forward(ctx: Any, training: Training, *tensors: Foreign) -> tuple[Foreign, ...]:
        segment, expected = training.segment, training.expected
        segment.for_gradients_of(expected)
        ctx.training, ctx.seed = training, segment.seed()
        arguments = training.arguments(tensors, ctx.seed)
        paused = training.start(expected, arguments)
        results, paused.handed = segment.results(paused.handed), []
        keeps = not saved_through_hooks()
        ctx.arguments, ctx.paused = (arguments, {expected: paused}) if keeps else (None, {})
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        pairs = zip(results, segment.outputs, strict=True)
        ctx.mark_non_differentiable(*(t for t, y in pairs if not y.differentiable))
        return results

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a compiled step calls backward
    def backward(ctx: Any, *dys: Foreign) -> tuple[Foreign, ...]:
        training, segment = ctx.training, ctx.training.segment
        given = tuple(i for i in segment.differentiable if dys[i] is not None)
        dxs = [None] * len(segment.inputs)
        paused, arguments, ctx.paused = ctx.paused.get(given), ctx.arguments, {}
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.arguments = None
        if not given:
            return None, *dxs
        if torch.is_grad_enabled():
            return None, *training.differentiably(ctx.saved_tensors, dys)
        if paused is None:
            arguments = arguments or training.arguments(ctx.saved_tensors, ctx.seed)
            paused = training.start(given, arguments)
            training.expected = given
        native = segment.device._native
        answers = [_core.upload(native, as_array(dys[i], segment.outputs[i].order)) for i in given]
        del arguments
        arrays = paused.finish(answers)
        for i in reversed(segment.for_gradients_of(given).reached):
            port = segment.inputs[i]
            dxs[i] = to_pytorch(arrays.pop(), segment.device, port.dtype, port.order)
        return None, *dxs
