"""An optimizer's settings. Their numbers are tensors, so that a recorded step sees them change."""

from __future__ import annotations

import math
import weakref
from types import MappingProxyType
from typing import Any, ClassVar

from kancil import autograd, tensor
from kancil._engine import checks
from kancil._engine.dispatch import immediately, run
from kancil._engine.ir import Changes, Op, float32
from kancil._engine.mode import current, setting
from kancil._engine.watched import MISSING, Watched, same
from kancil._ops.shape import alias
from kancil._ops.update import Within
from kancil.device import Device
from kancil.opt import _groups
from kancil.opt._groups import Groups
from kancil.opt._ledger import Ledger
from kancil.opt._schedulers import Constant, DecayScheduler, Step
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

Key = str | tuple[str, str]  # a setting, or a glob and a setting of its group


class Numbers:
    def __init__(self) -> None:
        self._tensors: dict[Key, Tensor] = {}
        self._values: dict[Key, float] = {}
        self.stamp: object = None  # of `Changes`, when the values were last sent

    def send(self, values: dict[Key, float], stamp: object) -> None:
        if values != self._values:
            with immediately(), setting("written", None):
                for key, value in values.items():
                    if key not in self._tensors:
                        self._tensors[key] = tensor.from_numpy([float(value)])
                    elif value != self._values.get(key):
                        self._tensors[key].copy_from_numpy([float(value)])
            self._values = values
        self.stamp = stamp

    def move(self, device: Device) -> None:
        with immediately():
            for t in self._tensors.values():
                t.to_device(device)

    def __getitem__(self, key: Key) -> Tensor:
        return self._tensors[key]


class Settings(Watched):
    """The part of an Optimizer that checks its settings, and gives their values to an update."""

    # The settings, in the order that the kernel reads them, each with its largest value.
    _limits: ClassVar[dict[str, float]] = {"lr": math.inf}
    _guarded: tuple[object, object] = None, None
    _baked = False  # whether a recorded body has ever assigned a setting
    _ledger: Ledger
    _setting_tensors: Numbers
    _step_rest: Tensor
    step_counter: Tensor
    clip_norm: float | None

    @property
    def lr(self) -> Any:
        """The schedule of the rate. A number or a schedule can be assigned, as by `lr *= 0.5`."""
        if "lr" not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no lr: call Optimizer.__init__")
        vars(schedule := vars(self)["lr"])["_reader"] = weakref.ref(self)
        return schedule

    @lr.setter
    def lr(self, schedule: Any) -> None:
        vars(self)["lr"] = schedule

    @property
    def groups(self) -> Groups | None:
        """Read-only, so that each change is checked: assign a new dict."""
        views = {glob: MappingProxyType(group) for glob, group in self._groups.items()}
        return MappingProxyType(views) if views else None

    @groups.setter
    def groups(self, groups: Groups | None) -> None:
        op = type(self).__name__
        if groups and type(self)._rule is Settings._rule:
            raise TypeError(f"{op}: groups needs a built-in update, but this class has its own")
        self._groups = {} if groups is None else _groups.checked(op, groups)

    def __setattr__(self, name: str, value: Any) -> None:
        op = type(self).__name__
        if name == "clip_norm" and value is not None:
            value = checks.real(op, name, value, 1e-30)
        elif name in self._limits and type(value) is Constant:
            checks.real(op, name, value.init_value, 0, self._limits[name])
        elif name in self._limits and not isinstance(value, DecayScheduler):
            value, old = checks.real(op, name, value, 0, self._limits[name]), vars(self).get(name)
            value = old if type(old) is Constant and old.init_value == value else Constant(value)
        if name not in (*self._limits, "clip_norm", "groups"):
            return super().__setattr__(name, value)
        # Recorded steps read numbers from tensors, and `_form` guards all else about a setting.
        if not (
            current.scope.records and "_groups" in vars(self) and name in (*vars(self), "groups")
        ):
            if not same(vars(self).get(name, MISSING), value):
                object.__setattr__(self, name, value)
                Changes.note()
            return
        # A replay's tensors would have the body's last value from the start.
        self._baked = True
        before = current.scope.ask(self._guard)
        if name != "groups" and value is not vars(self)[name]:
            current.scope.assigned(self, name, vars(self)[name])
        object.__setattr__(self, name, value)
        Changes.note()
        if self._guard() != before:
            current.scope.repeat()

    def _rule(self) -> tuple[Op, tuple[str, ...]]:
        """The op that updates a parameter, and the kinds of its state."""
        raise NotImplementedError(f"{type(self).__name__} has no apply method")

    def _plain_settings(self) -> dict[Key, float]:
        """The settings that are plain numbers."""
        own = vars(self)
        values: dict[Key, float] = {
            name: own[name].init_value for name in self._limits if type(own.get(name)) is Constant
        }
        for name, value in values.items():
            if not 0 <= value < self._limits[str(name)]:
                checks.real(type(self).__name__, str(name), value, 0, self._limits[str(name)])
        if self.clip_norm is not None:
            values["clip_norm"] = self.clip_norm
        for glob, group in self._groups.items():
            values |= {(glob, key): value for key, value in group.items()}
        return values

    def _form(self) -> tuple[Any, ...]:
        """What a recorded step takes from the optimizer, other than through tensors."""
        own = vars(self)
        return (
            (None, ()) if type(self)._rule is Settings._rule else self._rule(),
            [type(own.get(name)) is Constant or own.get(name) for name in self._limits],
            self.clip_norm is None,
            [(glob, *group) for glob, group in self._groups.items()],
            self._baked and self._plain_settings(),
        )

    def _send(self) -> None:
        if (stamp := Changes.stamp) is not self._setting_tensors.stamp and not self._baked:
            self._setting_tensors.send(self._plain_settings(), stamp)

    def _guard(self) -> tuple[Any, ...]:
        """`_form`, worked out again only after a change."""
        if (stamp := Changes.stamp) is not self._guarded[0]:
            vars(self)["_guarded"] = stamp, self._form()
        return self._guarded[1], self._ledger.successors()

    def _watch(self) -> None:
        current.scope.watch(self)
        if current.scope.records:
            current.scope.ask(self._guard)

    def _number(self, key: Key) -> Tensor:
        if self._baked:
            return tensor.from_numpy([float(self._plain_settings()[key])], self.step_counter.device)
        return self._setting_tensors[key]

    def _step(self) -> Step:
        step = Step._of(alias(self.step_counter._value))
        step._rest = self._step_rest
        return step

    def _setting(self, name: str) -> Tensor:
        schedule = getattr(self, name)
        if type(schedule) is Constant:
            return self._number(name)
        with autograd.no_grad():
            value = schedule(self._step())
            check_tensors(f"the schedule of {name}", value)
            check = Within(f"{type(self).__name__}: {name}", self._limits[name])
            return Tensor._of(run(check, value.reshape(1).as_type(float32)._value))
