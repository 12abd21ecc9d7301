"""What the running thread is doing: training or not, saving for backward or not, and for whom."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kancil._dispatch import Scope
    from kancil.profiler import Profile


class Mode(threading.local):
    default_training = False  # shared by all threads; it governs code outside any Model
    training: bool | None = None  # the innermost Model's mode
    gradients: bool | None = None  # set by enable_grad and no_grad
    dry_run = False  # inside Model.compile
    profiles: tuple[Profile, ...] = ()
    scope: Scope


current = Mode()


def is_training() -> bool:
    return Mode.default_training if current.training is None else current.training


def saves_gradients() -> bool:
    return is_training() if current.gradients is None else current.gradients


@contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    outer = getattr(current, name)
    try:
        setattr(current, name, value)
        yield
    finally:
        setattr(current, name, outer)
