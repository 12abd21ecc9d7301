"""Optimizer steps. They take (parameter, its state..., gradient, settings) to the first ones, new.

The settings are: rate, gradient scale, weight decay, step count, then the optimizer's own.
A count is two floats, a rounded one and its remainder, whose sum is exact up to 2^48.
"""

from __future__ import annotations

from dataclasses import dataclass

from kancil._engine import checks
from kancil._engine.ir import Op, Specs


@dataclass(frozen=True)
class _Step(Op):
    def infer(self, xs: Specs) -> Specs:
        checks.floats(self.kernel, xs)
        for x in self._shaped(xs):
            if x.shape != xs[0].shape:
                raise ValueError(
                    f"{self.kernel}: a parameter of shape {xs[0].shape} needs a gradient and "
                    f"state of that shape, not {x.shape}"
                )
        return xs[:-2]

    def _shaped(self, xs: Specs) -> Specs:
        return xs[1:-1]


@dataclass(frozen=True)
class SgdStep(_Step):
    """Its own settings are momentum and dampening. Without state there is no momentum."""

    kernel = "sgd"
    nesterov: bool


@dataclass(frozen=True)
class AdamStep(_Step):
    """Its own settings are beta_1, beta_2 and epsilon. `decoupled` decay bypasses the moments.

    Its last state is two counts: the steps that have updated the parameter, and the last of them.
    """

    kernel = "adam"
    decoupled: bool = False

    def _shaped(self, xs: Specs) -> Specs:
        return *xs[1:3], xs[4]


@dataclass(frozen=True)
class RmsPropStep(_Step):
    """Its own settings are rho and epsilon."""

    kernel = "rmsprop"


@dataclass(frozen=True)
class AdaGradStep(_Step):
    """Its own setting is epsilon."""

    kernel = "adagrad"


@dataclass(frozen=True)
class Count(Op):
    """From a count n to max(0, sign * n + add), or to the number of whole periods in that."""

    kernel = "count"
    add: float = 0
    sign: int = 1
    period: float = 0

    def infer(self, xs: Specs) -> Specs:
        checks.floats(self.kernel, xs)
        return xs


@dataclass(frozen=True)
class Within(Op):
    """Its input, a schedule's value, which must be finite and from 0 to `limit`."""

    kernel = "within"
    setting: str
    limit: float

    def infer(self, xs: Specs) -> Specs:
        return xs
