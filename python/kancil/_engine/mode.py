"""What the running thread is doing: training or not, saving for backward or not, and for whom."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from kancil import _core

if TYPE_CHECKING:
    from kancil._engine.dispatch import Scope
    from kancil._engine.ir import Slot
    from kancil.profiler import Profile

T = TypeVar("T")


class Mode(threading.local):
    default_training = False  # shared by all threads; it governs code outside any Model
    model: Any = None  # the innermost Model whose forward or step is running
    owner: Any = None  # the Model whose layer or method is running
    training: bool | None = None  # within a `model`, the mode that `owner` had on entry
    caller_trains = False  # a training step is passing through a layer that is in eval mode
    names: Any = None  # what layers are named from, if not from their outermost owner
    gradients: bool | None = None  # set by enable_grad and no_grad
    dry_run = False  # inside Model.compile
    step: Any = None  # the running `train_one_batch` of a Model with hooks, outside its forward
    reader: Any = None  # the claim of the eval-mode call that is running
    written: set[Slot] | None = None  # the lasting slots that the running Model has written
    profiles: tuple[Profile, ...] = ()
    scope: Scope


current = Mode()


def is_training() -> bool:
    if current.training is not None:
        return current.training
    return Mode.default_training if current.owner is None else bool(current.owner._training)


def saves_gradients() -> bool:
    if current.gradients is not None:
        return current.gradients
    if current.training is None:
        return Mode.default_training or is_training()
    return current.training or current.caller_trains


class setting(_core.Setting):
    """Sets a field of the thread's mode for a `with` block, or for each call of a function."""

    def __init__(self, name: str, value: object, given: object = None) -> None:
        super().__init__(current, name, value, given, None)
        self._field = name, value

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> T:
            with setting(*self._field):
                return function(*args, **kwargs)

        return wrapper
