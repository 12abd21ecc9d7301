"""What all optimizers share: settings, per-parameter state, accumulation and clipping."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from kancil import _checks, autograd, tensor
from kancil._dispatch import immediately, run, transaction
from kancil._ir import Op, Slot, Value, float32
from kancil._mode import current
from kancil._ops.create import filled, zeros_like
from kancil._ops.elementwise import Length
from kancil._ops.shape import Concat
from kancil._watched import Watched
from kancil.opt import _groups
from kancil.opt._groups import Groups
from kancil.opt._schedulers import Constant, DecayScheduler
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors
from kancil.tensor._convert import dtype_code

Pairs = list[tuple[Tensor, Tensor]]
_SUMS = "accumulated"


class Optimizer(Watched):
    """`optimizer(loss)` runs backward and updates every parameter behind `loss`, or none.

    Each setting is a number or a `DecayScheduler`, and can be assigned between steps. With
    `accumulate=k`, every k-th call updates, with the mean of the k gradients; assigning another k
    drops the gradients gathered so far. `clip_norm` scales the gradients down together whenever
    their joint L2 norm is above it. `groups` maps globs over parameter names to dicts with an
    `lr_scale`, a `weight_decay` or both; where several match, a later one overrides an earlier.
    """

    # The settings, in the order that the kernel reads them, each with its largest value.
    _limits: ClassVar[dict[str, float]] = {"lr": math.inf}
    lr: Any

    def __init__(
        self,
        lr: float | DecayScheduler,
        dtype: int = float32,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        groups: Groups | None = None,
    ) -> None:
        if dtype_code(type(self).__name__, dtype) != float32:
            raise TypeError(f"{type(self).__name__}: dtype must be float32")
        self._state: dict[str, dict[Slot, tuple[Tensor, Tensor]]] = {}
        self._loaded: dict[str, dict[str, Any]] = {}
        with immediately():
            self.step_counter = tensor.zeros((1,))
            self._calls = Tensor((1,), dtype=tensor.int32)
            self._rate = tensor.zeros((1,))
        self.lr, self.accumulate, self.clip_norm = lr, accumulate, clip_norm
        self.groups = groups

    @property
    def groups(self) -> Groups | None:
        """Read-only, since a recorded step would miss a change inside it: assign a new dict."""
        views = {glob: MappingProxyType(group) for glob, group in self._groups.items()}
        return MappingProxyType(views) if views else None

    @groups.setter
    def groups(self, groups: Groups | None) -> None:
        op = type(self).__name__
        if groups and type(self)._rule is Optimizer._rule:
            raise TypeError(f"{op}: groups needs a built-in update, but this class has its own")
        self._groups = {} if groups is None else _groups.checked(op, groups)
        self._groups_checked = False

    def __setattr__(self, name: str, value: Any) -> None:
        op = type(self).__name__
        if name == "accumulate":
            value = _checks.integer(op, name, value)
            if value != vars(self).get(name, value):
                with immediately():
                    for t in (self._calls, *self._named(_SUMS).values()):
                        t.set_value(0)
        elif name == "clip_norm" and value is not None:
            value = _checks.real(op, name, value, 1e-30)
        elif name in self._limits and not isinstance(value, DecayScheduler):
            value = Constant(_checks.real(op, name, value, 0, self._limits[name]))
        # A fixed rate is a tensor that recorded steps read, so changing it records nothing anew.
        if name == "lr" and type(value) is Constant and type(vars(self).get(name)) is Constant:
            vars(self)[name] = value
            if current.scope.records:
                self._rate.copy_from_numpy([value.init_value])
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy's parameters have other slots."""
        return vars(self) | {"_state": {k: list(v.values()) for k, v in self._state.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kinds = {k: {p._slot: (p, t) for p, t in pairs} for k, pairs in state["_state"].items()}
        vars(self).update(state, _state=kinds)

    def _refresh_rate(self) -> None:
        if type(self.lr) is Constant and self._rate.item() != float(np.float32(self.lr.init_value)):
            self._rate.copy_from_numpy([self.lr.init_value])

    @property
    def lr_value(self) -> Tensor:
        """The learning rate of the next update, of shape (1,)."""
        if type(self.lr) is not Constant:
            return self._scheduled("lr")
        current.scope.refresh(self._refresh_rate)
        return self._rate

    def _scheduled(self, name: str) -> Tensor:
        with autograd.no_grad():
            value = getattr(self, name)(self.step_counter.data.deepcopy())
        check_tensors(f"the schedule of {name}", value)
        return value.reshape(1).as_type(float32)  # type: ignore[no-any-return]

    def __call__(self, loss: Tensor) -> None:
        """Backward from `loss`, then the update. Calling the optimizer does the same."""
        ours = all(
            getattr(type(self), name).__module__.startswith("kancil.")
            for name in ("call", "apply", "step")
        )
        with transaction() as scope:
            if ours:
                scope.defer_updates()
            self.call(loss)
            self.step()

    backward_and_update = __call__

    def _gradients(self, loss: Tensor) -> Pairs:
        """Each parameter behind `loss` with its gradient, before accumulation and clipping."""
        return list(autograd.backward(loss))

    def call(self, loss: Tensor) -> None:
        """Backward, then `apply` for each parameter."""
        current.scope.watch(self)
        pairs = self._gradients(loss)
        with autograd.no_grad():
            if self.accumulate > 1:
                pairs = self._accumulated(pairs)
            if not pairs:
                return
            names = [p.name for p, _ in pairs]
            if not self._groups_checked:
                _groups.warn_of_unmatched(type(self).__name__, self._groups, names)
                self._groups_checked = True
            scale = self._gradient_scale(pairs)
            if not type(self).apply.__module__.startswith("kancil."):
                scaled = self.accumulate > 1 or self.clip_norm is not None
                for p, g in pairs:
                    self.apply(p.name, p, g * scale.reshape(()) if scaled else g)
                return
            for (p, g), settings in zip(pairs, self._settings(scale, names), strict=True):
                self._update(p, g, settings)

    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        """Updates one parameter in place with this gradient, neither accumulated nor clipped."""
        check_tensors(f"{type(self).__name__}.apply", param_value, param_grad)
        current.scope.watch(self)
        scale = tensor.from_numpy([1.0], param_value.device)
        with autograd.no_grad():
            (settings,) = self._settings(scale, [param_name or param_value.name])
        self._update(param_value, param_grad, settings)

    def update(self, param: Tensor, grad: Tensor) -> None:
        """`apply`, under the parameter's own name."""
        self.apply(param.name, param, grad)

    def step(self) -> None:
        """Counts a call; `step_counter` counts those that update."""
        current.scope.watch(self)
        with autograd.no_grad():
            if self._updates_now():
                self.step_counter += 1
            if self.accumulate > 1:
                self._calls += tensor.from_numpy([1], self._calls.device)

    def _rule(self) -> tuple[Op, tuple[str, ...]]:
        """The op that updates a parameter, and the names of its state."""
        raise NotImplementedError(f"{type(self).__name__} has no apply method")

    def _update(self, p: Tensor, g: Tensor, settings: Value) -> None:
        op, names = self._rule()
        slots = [p._slot, *(self._state_of(name, p)._slot for name in names)]
        current.scope.update(op, slots, [g._value, settings])

    def _settings(self, scale: Tensor, names: Sequence[str]) -> list[Value]:
        """For each parameter, the vector that its update op reads."""
        with immediately():
            for counter in (self.step_counter, self._calls, self._rate):
                counter.to_device(scale.device)
        decay, *own = [self._setting(name) for name in self._limits if name != "lr"] or [scale]
        rate = self.lr_value

        def vector(lr_scale: float, weight_decay: float | None) -> Value:
            parts = [
                rate if lr_scale == 1 else rate * lr_scale,
                scale,
                decay if weight_decay is None else tensor.from_numpy([weight_decay], scale.device),
                self.step_counter,
                *own,
            ]
            return run(Concat(0), *(part._value for part in parts))

        chosen = [_groups.settings_for(self._groups, name) for name in names]
        vectors = {group: vector(*group) for group in dict.fromkeys(chosen)}
        return [vectors[group] for group in chosen]

    def _setting(self, name: str) -> Tensor:
        schedule = getattr(self, name)
        return schedule(self.step_counter) if type(schedule) is Constant else self._scheduled(name)

    def _updates_now(self) -> bool:
        period = self.accumulate
        return period == 1 or current.scope.decide(
            self._calls._slot, lambda n: (n + 1) % period == 0
        )

    def _accumulated(self, pairs: Pairs) -> Pairs:
        """Adds to the sums. When an update is due, it takes them out and returns them."""
        for p, g in pairs:
            total = self._state_of(_SUMS, p)
            total += g
        if not self._updates_now():
            return []
        due = []
        for p, total in self._state.get(_SUMS, {}).values():
            current.scope.read(p._slot, p)
            if p.stores_grad:
                due.append((p, total.deepcopy()))
            total._overwrite(zeros_like(total._value))
        return due

    def _gradient_scale(self, pairs: Pairs) -> Tensor:
        mean = 1 / self.accumulate
        if self.clip_norm is None:
            return tensor.from_numpy([mean], pairs[0][0].device)
        lengths = run(Concat(0), *(run(Length(), g._value) for _, g in pairs))
        norm = Tensor._of(run(Length(), lengths)) * mean
        return autograd.clip(self.clip_norm / norm, None, 1) * mean

    def _state_of(self, name: str, p: Tensor) -> Tensor:
        """State goes by the parameter's storage, so equal names do not mix it up."""
        states = self._state.setdefault(name, {})
        if p._slot not in states:
            with immediately():
                like = p._slot.value
                zeros = zeros_like(like) if like.array else filled(like.spec, 0, like.device)
                state = Tensor._of(zeros)
                state.requires_grad = False
                states[p._slot] = p, state
                self._changed("state")
                if self._loaded.get(name):
                    key = next(k for k, t in self._named(name).items() if t is state)
                    if key in self._loaded[name]:
                        state.copy_from(self._loaded[name].pop(key))
        return states[p._slot][1]

    def _named(self, name: str) -> dict[str, Tensor]:
        seen: Counter[str] = Counter()
        named = {}
        for p, state in self._state.get(name, {}).values():
            key = p._key or p.name
            seen[key] += 1
            named[key if seen[key] == 1 else f"{key}#{seen[key]}"] = state
        return named

    def get_states(self) -> dict[str, Any]:
        """`step_counter`, and for each kind of state a dict of live Tensors by parameter name."""
        states: dict[str, Any] = {"step_counter": int(self.step_counter.item())}
        if self.accumulate > 1:
            states["calls"] = self._calls.item() % self.accumulate
        own = self._rule()[1] if type(self)._rule is not Optimizer._rule else ()
        for name in dict.fromkeys([*own, *self._loaded, *self._state]):
            states[name] = {**self._loaded.get(name, {}), **self._named(name)}
        return states

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Takes what `get_states` gave. State for a parameter not yet seen waits for it.

        A parameter that is missing from a given kind of state starts that state again from 0.
        """
        copy = functools.partial(tensor.from_numpy, dev=self.step_counter.device)
        loaded: dict[str, dict[str, Any]] = {_SUMS: {}} if _SUMS in self._state else {}
        loaded |= {
            name: {key: copy(np.asarray(value, np.float32)) for key, value in values.items()}
            for name, values in states.items()
            if isinstance(values, Mapping)
        }
        with transaction():
            self.step_counter.copy_from(states["step_counter"])
            _checks.real("set_states", "step_counter", self.step_counter.item(), 0)
            self._calls.copy_from(states.get("calls", 0))
            for name, values in loaded.items():
                for key, state in self._named(name).items():
                    if key in values:
                        state.copy_from(values.pop(key))
                    else:
                        state.set_value(0)
        self._loaded = loaded
