"""Optimizer steps. They take (parameter, its state..., gradient, settings) to the first ones, new.

The settings are: rate, gradient scale, weight decay, step count, then the optimizer's own.
"""

from __future__ import annotations

from dataclasses import dataclass

from kancil import _checks
from kancil._ir import Op, Specs


@dataclass(frozen=True)
class _Step(Op):
    def infer(self, xs: Specs) -> Specs:
        _checks.floats(self.kernel, xs)
        for x in xs[1:-1]:
            if x.shape != xs[0].shape:
                raise ValueError(
                    f"{self.kernel}: a parameter of shape {xs[0].shape} needs a gradient and "
                    f"state of that shape, not {x.shape}"
                )
        return xs[:-2]


@dataclass(frozen=True)
class SgdStep(_Step):
    """Its own settings are momentum and dampening. Without state there is no momentum."""

    kernel = "sgd"
    nesterov: bool


@dataclass(frozen=True)
class AdamStep(_Step):
    """Its own settings are beta_1, beta_2 and epsilon. `decoupled` decay bypasses the moments."""

    kernel = "adam"
    decoupled: bool = False


@dataclass(frozen=True)
class RmsPropStep(_Step):
    """Its own settings are rho and epsilon."""

    kernel = "rmsprop"


@dataclass(frozen=True)
class AdaGradStep(_Step):
    """Its own setting is epsilon."""

    kernel = "adagrad"
