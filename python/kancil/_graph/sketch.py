"""Making a network's parameters, and checking its shapes, without computing anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kancil._engine.dispatch import check_size
from kancil._engine.ir import Shape, Spec, Value
from kancil._engine.mode import setting
from kancil._graph.record import Recording
from kancil.device import Device
from kancil.tensor import Tensor


def sketch(forward: Callable[..., Any], shapes: Sequence[Shape], device: Device) -> Any:
    """What `forward` returns, in eval mode. Its tensors have only shapes."""
    scope = Recording()
    for shape in shapes:
        check_size("the input", Spec(shape))
    with (
        setting("scope", scope),
        setting("dry_run", True),
        setting("training", False),
        setting("gradients", False),
    ):
        return forward(*(Tensor._of(scope.argument(Value(Spec(x), device))) for x in shapes))
