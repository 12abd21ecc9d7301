"""Control over layouts, and a view of the kernels, for tests and benchmarks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kancil import _core, profiler
from kancil._engine.ir import float32
from kancil.tensor import Tensor


def arranged(t: Tensor, name: str) -> Tensor:
    """A new leaf with the same values: plain, channels_last, blocked8, blocked16 or preferred."""
    result, native = t.data.deepcopy(), t.device._native
    if t.ndim() >= 3 and t.dtype == float32:
        result._value.memory().arrange(native, _core.Layout(t.shape, False, name, native))
    return result


@contextmanager
def trace() -> Iterator[list[profiler.Step]]:
    with profiler.profile() as profile:
        yield profile.steps
