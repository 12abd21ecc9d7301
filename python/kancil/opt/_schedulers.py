"""Schedules: functions from the step count to a setting, written in tensor ops."""

from __future__ import annotations

from typing import Any

from kancil import _checks, tensor
from kancil._mode import current
from kancil._watched import Watched
from kancil.tensor import Tensor


class DecayScheduler(Watched):
    """Subclasses define `call`, from the step count to the value, both Tensors of shape (1,)."""

    def __init__(self, init_value: float) -> None:
        self.init_value = _checks.real(type(self).__name__, "init_value", init_value)

    def __call__(self, step: Tensor) -> Any:
        current.scope.watch(self)
        return self.call(step)

    def call(self, step: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no call method")


class Constant(DecayScheduler):
    def call(self, step: Tensor) -> Tensor:
        return tensor.from_numpy([float(self.init_value)], step.device)


class ExponentialDecay(DecayScheduler):
    """init_value * decay_rate ** (step / decay_steps), with a whole exponent if `staircase`."""

    def __init__(
        self, init_value: float, decay_steps: float, decay_rate: float, staircase: bool = False
    ) -> None:
        super().__init__(init_value)
        self.decay_steps = _checks.real("ExponentialDecay", "decay_steps", decay_steps, 1)
        self.decay_rate = _checks.real("ExponentialDecay", "decay_rate", decay_rate, 0)
        self.staircase = bool(staircase)

    def call(self, step: Tensor) -> Tensor:
        exponent = step / self.decay_steps
        if self.staircase:
            exponent = exponent.as_type("int")
        return self.init_value * self.decay_rate**exponent
