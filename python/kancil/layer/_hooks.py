"""Functions that see a layer's calls."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from kancil._engine.mode import current, setting
from kancil.layer._owner import Method

if TYPE_CHECKING:
    from kancil.layer._base import Layer


class Hook:
    """A hook's handle. As a context manager, it removes the hook at the end."""

    def __init__(self, layer: Layer, function: Callable[..., Any]) -> None:
        self._layer: Callable[[], Layer | None] = weakref.ref(layer)
        self.function = function
        _replace(layer, (*layer._forward_hooks, self))

    def remove(self) -> None:
        if (layer := self._layer()) is not None:
            _replace(layer, tuple(hook for hook in layer._forward_hooks if hook is not self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, Any]:
        return {"_layer": self._layer(), "function": self.function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _layer=weakref.ref(state["_layer"]))


def _replace(layer: Layer, hooks: tuple[Hook, ...]) -> None:
    layer._forward_hooks = hooks
    layer._changed("hooks")


def run_hooks(layer: Layer, inputs: tuple[Any, ...], output: Any) -> Any:
    current.scope.repeat(reads=True)
    for hook in layer._forward_hooks:
        replacement = hook.function(layer, inputs, output)
        output = output if replacement is None else replacement
    return output


@dataclass
class _Step:
    model: Layer
    hooked: bool = False


def in_step(model: Layer) -> bool:
    """Whether its own `train_one_batch` is running, where its `forward` calls the hooks."""
    return current.step is not None and current.step.model is model


def hooked_step(train_one_batch: Method, model: Layer, /, *args: Any, **kwargs: Any) -> Any:
    if in_step(model):
        return train_one_batch(model, *args, **kwargs)
    with setting("step", step := _Step(model)):
        result = train_one_batch(model, *args, **kwargs)
    if not step.hooked:
        warnings.warn(
            f"{type(model).__name__}: its forward hooks were not called, since train_one_batch "
            "did not run forward. Register them on a layer that it calls",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def hooked_forward(forward: Method, model: Layer, /, *args: Any, **kwargs: Any) -> Any:
    if not in_step(model):
        return forward(model, *args, **kwargs)
    current.step.hooked = True
    with setting("step", None):
        return run_hooks(model, args, forward(model, *args, **kwargs))
