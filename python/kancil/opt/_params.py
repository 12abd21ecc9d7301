"""The `params` argument: the parameters to which an optimizer keeps."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from kancil._engine.ir import Slot
from kancil._engine.mode import current
from kancil._engine.tree import Tree, home
from kancil.tensor import Tensor

Params = Tree | Tensor | Iterable[Tree | Tensor] | Mapping[Any, Tree | Tensor]


class Selection:
    """A layer stands for the parameters that it has at each step."""

    def __init__(self, op: str, params: Any) -> None:
        self._items: list[Any] = [params]
        if isinstance(params, Iterable) and not isinstance(params, Tree | Tensor | str):
            self._items = list(params.values() if isinstance(params, Mapping) else params)
        if not self._items:
            raise ValueError(
                f"{op}: params is empty. A layer has parameters only after its first call or "
                "compile(), so give the layer itself"
            )
        for item in self._items:
            if not isinstance(item, Tree | Tensor):
                raise TypeError(
                    f"{op}: params must be a layer, or a list or dict of tensors or layers, "
                    f"not {type(item).__name__}"
                )
            if isinstance(item, Tensor) and not item._is_parameter:
                raise ValueError(
                    f"{op}: {item.name} in params is no parameter: set its stores_grad"
                )
        self._keys = [*map(str, params)] if isinstance(params, Mapping) else []
        self.forget()

    @functools.cached_property
    def keys(self) -> dict[Slot, str]:
        """Those of a dict of tensors, which groups may match."""
        pairs = zip(self._items, self._keys, strict=False)
        return {item._slot: key for item, key in pairs if isinstance(item, Tensor)}

    def __getstate__(self) -> dict[str, Any]:
        return {"_items": self.items(), "_keys": self._keys, "_slots": None}

    def items(self) -> list[Any]:
        alive = [item() if isinstance(item, weakref.ref) else item for item in self._items]
        return [item for item in alive if item is not None]

    def identity(self) -> tuple[list[int], list[str]]:
        return [*map(id, self.items())], self._keys

    def held_by(self, holder: Tree) -> None:
        """A layer that holds the optimizer must not be kept alive by it."""
        self._items = [
            weakref.ref(item) if isinstance(item, Tree) and holder._is_within(item) else item
            for item in self._items
        ]

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for item in self.items():
            if isinstance(item, Tree):
                current.scope.watch(item)
            found += [item] if isinstance(item, Tensor) else item.get_params().values()
        return found

    def forget(self) -> None:
        """Called at each step, since a layer may gain or lose parameters."""
        self._slots: set[Slot] | None = None

    def _has_layer_of(self, p: Tensor) -> bool:
        layer = home(p)
        return layer is not None and any(
            layer._is_within(x) for x in self.items() if isinstance(x, Tree)
        )

    def __contains__(self, p: Tensor) -> bool:
        if self._slots is None or (p._slot not in self._slots and self._has_layer_of(p)):
            self._slots = {t._slot for t in self.tensors()}
        return p._slot in self._slots
