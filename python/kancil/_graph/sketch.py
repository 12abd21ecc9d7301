"""Making a network's parameters, and checking its shapes, without computing anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kancil._engine.dispatch import check_size
from kancil._engine.ir import Shape, Spec, Value
from kancil._engine.mode import setting
from kancil._graph.record import Recording
from kancil.device import Device
from kancil.tensor import Tensor


@contextmanager
def sketching(scope: Recording) -> Iterator[None]:
    """Ops are only recorded, in eval mode."""
    with (
        setting("scope", scope),
        setting("dry_run", True),
        setting("training", False),
        setting("gradients", False),
    ):
        yield


def sketch(forward: Callable[..., Any], shapes: Sequence[Shape], device: Device) -> Any:
    """What `forward` returns, in eval mode. Its tensors have only shapes."""
    for shape in shapes:
        check_size("the input", Spec(shape))
    with sketching(scope := Recording()):
        return forward(*(Tensor._of(scope.argument(Value(Spec(x), device))) for x in shapes))
