"""Schedules: functions from the step count to a setting, written in tensor ops."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from kancil import autograd, tensor
from kancil._engine import checks
from kancil._engine.dispatch import apply
from kancil._engine.mode import current
from kancil._engine.watched import Watched
from kancil._ops.update import Count
from kancil.tensor import Tensor


class Step(Tensor):
    """A step count. Past 2^24 float32 rounds it, and `_rest` is what the rounding has left out."""

    _rest: Tensor | None = None


def counted(step: Tensor, count: Count) -> Step:
    rest = getattr(step, "_rest", None) or tensor.zeros(step.shape, step.device)
    high, low = apply(count, step.as_type("float")._value, rest._value)
    result = Step._of(high)
    result._rest = Tensor._of(low)
    return result


class DecayScheduler(Watched):
    """Subclasses define `call`, from the step count to the value, both Tensors of shape (1,).

    Times a number, it is a schedule again. `float(optimizer.lr)` is the rate of the next update.
    """

    _reader: Callable[[], Any] = type(None)

    def __init__(self, init_value: float) -> None:
        self.init_value = checks.real(type(self).__name__, "init_value", init_value)

    def __call__(self, step: Tensor) -> Any:
        current.scope.watch(self)
        return self.call(step)

    def call(self, step: Tensor) -> Tensor:
        """The value at that step."""
        raise NotImplementedError(f"{type(self).__name__} has no call method")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def __float__(self) -> float:
        """Its value at the next update of the optimizer that it was last taken from."""
        optimizer = self._reader()
        with autograd.no_grad():
            return float(self(tensor.zeros((1,)) if optimizer is None else optimizer._step()))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    def __mul__(self, factor: float) -> DecayScheduler:
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        return self._passed_on(_Scaled(self, factor))

    def _passed_on(self, schedule: DecayScheduler) -> DecayScheduler:
        """A multiple is read at the same optimizer's step."""
        vars(schedule)["_reader"] = self._reader
        return schedule

    def __rmul__(self, factor: float) -> DecayScheduler:
        return self * factor

    def __truediv__(self, divisor: float) -> DecayScheduler:
        return self * (1 / divisor)

    def __eq__(self, other: object) -> bool:
        """With a number, in float32, which is what an update uses."""
        if not isinstance(other, numbers.Real):
            return NotImplemented
        return math.isclose(float(self), other, rel_tol=2**-23)

    __hash__ = object.__hash__

    def __lt__(self, other: float) -> bool:
        return float(self) < float(other)

    def __gt__(self, other: float) -> bool:
        return float(self) > float(other)

    def __le__(self, other: float) -> bool:
        return float(self) <= float(other)

    def __ge__(self, other: float) -> bool:
        return float(self) >= float(other)


class _Scaled(DecayScheduler):
    def __init__(self, schedule: DecayScheduler, factor: float) -> None:
        self.schedule, self.factor = schedule, checks.real("lr", "the factor", factor, 0)

    @property
    def init_value(self) -> float:  # type: ignore[override]
        return self.schedule.init_value * self.factor

    def call(self, step: Tensor) -> Any:
        return self.schedule(step) * self.factor

    def __mul__(self, factor: float) -> DecayScheduler:
        return self._passed_on(self.schedule * (self.factor * factor))


class Constant(DecayScheduler):
    """`init_value` at every step."""

    def call(self, step: Tensor) -> Tensor:
        return tensor.from_numpy([float(self.init_value)], step.device)

    def __float__(self) -> float:
        return float(self.init_value) if type(self) is Constant else super().__float__()

    def __mul__(self, factor: float) -> DecayScheduler:
        plain = type(self) is Constant and isinstance(factor, int | float)
        return Constant(self.init_value * factor) if plain else super().__mul__(factor)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.init_value})"


class ExponentialDecay(DecayScheduler):
    """init_value * decay_rate ** (step / decay_steps), with a whole exponent if `staircase`."""

    def __init__(
        self, init_value: float, decay_steps: float, decay_rate: float, staircase: bool = False
    ) -> None:
        super().__init__(init_value)
        self.decay_steps = checks.real("ExponentialDecay", "decay_steps", decay_steps, 1)
        self.decay_rate = checks.real("ExponentialDecay", "decay_rate", decay_rate, 0)
        self.staircase = bool(staircase)

    def call(self, step: Tensor) -> Tensor:
        if self.staircase:
            return self.init_value * self.decay_rate ** counted(
                step, Count(period=self.decay_steps)
            )
        return self.init_value * self.decay_rate ** (step / self.decay_steps)


class StepDecay(DecayScheduler):
    """Multiplies by `decay_rate` every `decay_steps` steps or, given a list, at each step in it."""

    def __init__(
        self, init_value: float, decay_steps: int | Sequence[int], decay_rate: float = 0.1
    ) -> None:
        super().__init__(init_value)
        steps = checks.integers("StepDecay", "decay_steps", decay_steps, 1, checks.LARGEST)
        self.decay_steps = steps if checks.is_sequence(decay_steps) else steps[0]
        self.decay_rate = checks.real("StepDecay", "decay_rate", decay_rate, 0)

    def call(self, step: Tensor) -> Tensor:
        if isinstance(self.decay_steps, int):
            drops: Tensor = counted(step, Count(period=self.decay_steps))
        else:
            passed = (counted(step, Count(1 - at)) > 0 for at in self.decay_steps)
            drops = sum(passed, tensor.zeros_like(step))
        return self.init_value * self.decay_rate**drops


class CosineDecay(DecayScheduler):
    """Half a cosine from `init_value` to `final_value` over `decay_steps`; then it stays there."""

    def __init__(self, init_value: float, decay_steps: float, final_value: float = 0) -> None:
        super().__init__(init_value)
        self.decay_steps = checks.real("CosineDecay", "decay_steps", decay_steps, 1)
        self.final_value = checks.real("CosineDecay", "final_value", final_value, 0)

    def call(self, step: Tensor) -> Tensor:
        left = counted(step, Count(self.decay_steps, sign=-1)) / self.decay_steps
        # This is (1 + cos) / 2, without the cancellation near the end.
        share = autograd.sin(left * (math.pi / 2)) ** 2
        return share * self.init_value + (1 - share) * self.final_value


class PolynomialDecay(DecayScheduler):
    """From `init_value` to `final_value` as (1 - step / decay_steps) ** power; then it stays."""

    def __init__(
        self, init_value: float, decay_steps: float, final_value: float = 0, power: float = 1.0
    ) -> None:
        super().__init__(init_value)
        self.decay_steps = checks.real("PolynomialDecay", "decay_steps", decay_steps, 1)
        self.final_value = checks.real("PolynomialDecay", "final_value", final_value, 0)
        self.power = checks.real("PolynomialDecay", "power", power, 0)

    def call(self, step: Tensor) -> Tensor:
        share = (counted(step, Count(self.decay_steps, sign=-1)) / self.decay_steps) ** self.power
        return share * self.init_value + (1 - share) * self.final_value


class Warmup(DecayScheduler):
    """Rises in `warmup_steps` equal steps to the first value of `schedule`, then starts that.

    `schedule` may be a number.
    """

    def __init__(self, schedule: float | DecayScheduler, warmup_steps: int) -> None:
        if not isinstance(schedule, DecayScheduler):
            schedule = Constant(checks.real("Warmup", "schedule", schedule, 0))
        self.schedule = schedule
        self.warmup_steps = checks.integer("Warmup", "warmup_steps", warmup_steps, 0)

    @property
    def init_value(self) -> float:
        """That of `schedule`."""
        return self.schedule.init_value

    @init_value.setter
    def init_value(self, value: float) -> None:
        self.schedule.init_value = value

    def call(self, step: Tensor) -> Tensor:
        share = autograd.clip((step + 1) / max(self.warmup_steps, 1), None, 1)
        value: Tensor = self.schedule(counted(step, Count(-self.warmup_steps)))
        return share * value
