"""Running a layer, or any method of one, in the mode of the Model that owns it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from kancil._engine.claims import serve
from kancil._engine.ir import Slot
from kancil._engine.mode import current, is_training, saves_gradients, setting
from kancil._engine.tree import Tree, slots_within

Method = Callable[..., Any]

_NOTHING = object()

# What a call has written in place. It is state even if nobody declared it so.
stepped: weakref.WeakSet[Slot] = weakref.WeakSet()


class Written(set[Slot]):
    """The slots that a model's call writes in place, and the other ways in which it keeps state."""

    def __init__(self) -> None:
        self.replaced: list[tuple[Tree, str, Slot]] = []  # attributes given another tensor
        self.visitors: list[Tree] = []  # the layers that it calls and that no model holds


class _Switches:
    """Numbers the times at which modes are set."""

    _latest = 0

    def next(self) -> int:
        self._latest += 1
        return self._latest

    def pass_beyond(self, number: int) -> None:
        """That of a model from another process."""
        self._latest = max(self._latest, number)


switches = _Switches()


class Training:
    """Whether it runs in training mode."""

    def __get__(self, layer: Any, owner: type) -> Any:
        if layer is None:
            return self
        if layer._own_mode is not None:
            return layer._own_mode and not current.dry_run
        models = [] if current.owner is not None else layer._nearest_models()
        return _deciding(models, None)._training if models else is_training()


def _deciding(models: list[Any], caller: Any) -> Any:
    """Which of the Models that hold a layer gives it its mode.

    The owner does, unless another holder has been switched since, or calls it in eval mode.
    """
    owner = models[0]
    if len(models) == 1 or caller is owner:
        return owner
    if id(caller) in map(id, models):
        return owner if caller._training and owner._switched > caller._switched else caller
    return max(models, key=lambda model: model._switched)


def _trains(layer: weakref.ref[Tree], caller: weakref.ref[Tree] | None) -> bool | None:
    alive = layer()
    models = [] if alive is None else alive._nearest_models()
    return _deciding(models, None if caller is None else caller())._training if models else None


def _needs_claim() -> bool:
    return not (current.reader or is_training() or current.scope.records)


def served(method: Method, layer: Tree, args: Any, kwargs: Any) -> Any:
    """Runs an outermost call. In eval mode, no other thread's update comes between its reads."""
    if not _needs_claim():
        return method(layer, *args, **kwargs)
    return serve(lambda: slots_within(layer), lambda: method(layer, *args, **kwargs))


def _outside_a_step(method: Method, layer: Any, args: Any, kwargs: Any) -> Any:
    written: set[Slot] = set()
    with setting(
        "written", written if layer._initialized or method.__name__ == "forward" else None
    ):
        result = served(method, layer, args, kwargs)
    stepped.update(written)
    return result


def in_owners_mode(plain: Method) -> Method:
    @functools.wraps(plain)
    def in_own_mode(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with (
            setting("caller_trains", current.gradients is None and saves_gradients()),
            setting("training", self._own_mode and not current.dry_run),
        ):
            return plain(self, *args, **kwargs)

    @functools.wraps(plain)
    def wrapper(self: Any = _NOTHING, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Tree):  # a plain function, called through the class
            return plain(**kwargs) if self is _NOTHING else plain(self, *args, **kwargs)
        method = plain if self._own_mode is None else in_own_mode
        models = self._nearest_models()
        if not models and current.owner is None and _needs_claim():
            return served(method, self, args, kwargs)
        if not models and isinstance(written := current.written, Written):
            written.visitors.append(self)
        if not models or (len(models) == 1 and models[0] is current.owner):
            return method(self, *args, **kwargs)
        caller = current.owner if current.model is None else current.model
        model = _deciding(models, caller)
        reference = None if caller is None else weakref.ref(caller)
        current.scope.ask(functools.partial(_trains, weakref.ref(self), reference))
        with setting("owner", model):
            if current.training is None:
                return _outside_a_step(method, self, args, kwargs)
            # Eval mode stops dropout and running statistics, but not the caller's gradients.
            with (
                setting("caller_trains", current.caller_trains or is_training()),
                setting("training", model._training and not current.dry_run),
            ):
                return method(self, *args, **kwargs)

    return wrapper
