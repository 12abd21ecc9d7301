"""Functions that see a layer's calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from kancil._engine.mode import current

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
