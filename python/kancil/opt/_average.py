"""An exponential moving average of a network's weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kancil import autograd
from kancil._engine import checks
from kancil._engine.dispatch import immediately, transaction
from kancil._engine.hints import with_hints
from kancil._engine.ir import float32
from kancil._engine.mode import current
from kancil.layer import Layer
from kancil.tensor import Tensor
from kancil.tensor._base import detached


class _Link(weakref.ref[Layer]):
    """Weak, since the network may hold its average. A copy of both links the copies."""

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return _Link, (self(),)


def _followed(net: Layer) -> dict[str, Tensor]:
    """Its parameters and buffers."""
    return {
        prefix + key: t
        for prefix, layer, members in net._walk_layers()
        for key, t in members.items()
        if isinstance(t, Tensor) and not isinstance(layer, EMA)
        if t._is_parameter or key in layer._buffers
    }


class EMA(Layer):
    """Follows a network's parameters and buffers: average = decay * average + (1 - decay) * value.

    The averages start at the present values, or if those are not made yet, at the first update's.
    A model that holds the EMA saves them. Otherwise, list it among `save_states`' optimizers.
    """

    @with_hints
    def __init__(self, net: Layer, decay: float = 0.999) -> None:
        if not isinstance(net, Layer):
            raise TypeError(f"EMA: needs a model or a layer, not {type(net).__name__}")
        self._net, self.decay = _Link(net), decay
        self._averages()

    @property
    def decay(self) -> float:
        """It can be assigned."""
        return self._decay

    @decay.setter
    def decay(self, decay: float) -> None:
        self._decay = checks.real("EMA", "decay", decay, 0, 1)
        self._changed("decay")

    def _network(self) -> Layer:
        if (net := self._net()) is None:
            raise RuntimeError("EMA: its network is gone; give copy_to another")
        return net

    def _averages(self) -> dict[str, Tensor]:
        """By the network's names. Those that are missing start now."""
        net, own = self._net(), vars(self)
        for name, t in {} if net is None else _followed(net).items():
            if name not in self._buffers or own[name].shape != t.shape:
                with immediately():
                    own[name] = detached(t).deepcopy()
                own[name].copy_from(t)
                self._buffers = tuple(dict.fromkeys([*self._buffers, name]))
                self._changed(name)
                current.scope.repeat()
        return {name: own[name] for name in self._buffers}

    def _expect(self, prefix: str, names: set[str]) -> None:
        if any(name.startswith(prefix) for name in names):
            self._averages()

    def update(self) -> None:
        """Takes in the present values. Call it after each update, in the step or outside."""
        current.scope.watch(self)
        current.scope.watch(net := self._network())
        with transaction(commit_nested=False), autograd.no_grad():
            averages = self._averages()
            for name, t in _followed(net).items():
                old = averages[name]
                old.copy_from(old + (t - old) * (1 - self.decay) if t.dtype == float32 else t)

    def copy_to(self, net: Layer | None = None) -> None:
        """Writes the averages into its network, or into another with the same names."""
        targets, averages = _followed(self._network() if net is None else net), self._averages()
        if missing := [name for name in targets if name not in averages]:
            raise ValueError(f"copy_to: the EMA has no {missing[:3]}")
        if not targets:
            raise ValueError("copy_to: the network has no parameters yet: call its compile([x])")
        self._assign("copy_to", targets, averages)

    @contextmanager
    def applied(self) -> Iterator[Any]:
        """In this `with` block the network has the averages. Then it gets its own values back."""
        targets = _followed(net := self._network())
        own = {name: t.deepcopy() for name, t in targets.items()}
        try:
            self.copy_to()
            yield net
        finally:
            self._assign("applied", targets, own)
