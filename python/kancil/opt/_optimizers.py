"""The optimizers, each with its update op and its state."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from kancil._engine.hints import with_hints
from kancil._engine.ir import Op, float32
from kancil._ops.update import AdaGradStep, AdamStep, RmsPropStep, SgdStep
from kancil.opt._base import Optimizer
from kancil.opt._groups import Groups
from kancil.opt._params import Params
from kancil.opt._saving import UPDATES
from kancil.opt._schedulers import Constant, DecayScheduler

Setting = float | DecayScheduler
_BELOW_ONE = 1 - 2**-24


def _is_zero(setting: Any) -> bool:
    return type(setting) is Constant and setting.init_value == 0


class SGD(Optimizer):
    """p -= lr * d. Without momentum d = g. With it, b = momentum * b + (1 - dampening) * g, and
    d is b, or g + momentum * b if `nesterov`. The state b is called "moments".
    """

    _limits: ClassVar = {
        "lr": math.inf,
        "weight_decay": math.inf,
        "momentum": math.inf,
        "dampening": 1,
    }

    @with_hints
    def __init__(
        self,
        lr: Setting = 0.1,
        momentum: Setting = 0,
        dampening: Setting = 0,
        weight_decay: Setting = 0,
        nesterov: bool = False,
        dtype: int = float32,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        params: Params | None = None,
    ) -> None:
        super().__init__(
            lr, dtype, accumulate=accumulate, clip_norm=clip_norm, groups=groups, params=params
        )
        self.momentum, self.dampening, self.weight_decay = momentum, dampening, weight_decay
        self.nesterov = bool(nesterov)
        if nesterov and (_is_zero(self.momentum) or not _is_zero(self.dampening)):
            raise ValueError(
                f"SGD: nesterov needs momentum and no dampening, not {momentum} and {dampening}"
            )

    def _rule(self) -> tuple[Op, tuple[str, ...]]:
        return SgdStep(self.nesterov), () if _is_zero(self.momentum) else ("moments",)

    def _kinds(self) -> tuple[str, ...]:
        return ("moments",)


class RMSProp(Optimizer):
    """r = rho * r + (1 - rho) * g^2, and p -= lr * g / sqrt(r + epsilon).

    The state r is called "running_average".
    """

    _limits: ClassVar = {"lr": math.inf, "weight_decay": math.inf, "rho": 1, "epsilon": math.inf}

    @with_hints
    def __init__(
        self,
        lr: Setting = 0.1,
        rho: Setting = 0.9,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        params: Params | None = None,
    ) -> None:
        super().__init__(
            lr, accumulate=accumulate, clip_norm=clip_norm, groups=groups, params=params
        )
        self.rho, self.epsilon, self.weight_decay = rho, epsilon, weight_decay

    def _rule(self) -> tuple[Op, tuple[str, ...]]:
        return RmsPropStep(), ("running_average",)


class AdaGrad(Optimizer):
    """h += g^2, and p -= lr * g / sqrt(h + epsilon). The state h is called "history"."""

    _limits: ClassVar = {"lr": math.inf, "weight_decay": math.inf, "epsilon": math.inf}

    @with_hints
    def __init__(
        self,
        lr: Setting = 0.1,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        params: Params | None = None,
    ) -> None:
        super().__init__(
            lr, accumulate=accumulate, clip_norm=clip_norm, groups=groups, params=params
        )
        self.epsilon, self.weight_decay = epsilon, weight_decay

    def _rule(self) -> tuple[Op, tuple[str, ...]]:
        return AdaGradStep(), ("history",)


class Adam(Optimizer):
    """m = beta_1 * m + (1 - beta_1) * g and v = beta_2 * v + (1 - beta_2) * g^2. At a
    parameter's own update t, p -= lr * (m / (1 - beta_1^t)) / (sqrt(v / (1 - beta_2^t)) + epsilon).
    """

    _limits: ClassVar = {
        "lr": math.inf,
        "weight_decay": math.inf,
        "beta_1": _BELOW_ONE,
        "beta_2": _BELOW_ONE,
        "epsilon": math.inf,
    }

    @with_hints
    def __init__(
        self,
        lr: Setting = 0.1,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        params: Params | None = None,
    ) -> None:
        super().__init__(
            lr, accumulate=accumulate, clip_norm=clip_norm, groups=groups, params=params
        )
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.weight_decay = weight_decay

    def _rule(self) -> tuple[Op, tuple[str, ...]]:
        return AdamStep(), ("m", "v", UPDATES)


class AdamW(Adam):
    """Adam whose weight decay stays out of the gradient: p -= lr * weight_decay * p."""

    @with_hints
    def __init__(
        self,
        lr: Setting = 1e-3,
        beta_1: Setting = 0.9,
        beta_2: Setting = 0.999,
        epsilon: Setting = 1e-8,
        weight_decay: Setting = 0.01,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        params: Params | None = None,
    ) -> None:
        common: Any = {"accumulate": accumulate, "clip_norm": clip_norm, "groups": groups}
        super().__init__(lr, beta_1, beta_2, epsilon, weight_decay, params=params, **common)

    def _rule(self) -> tuple[Op, tuple[str, ...]]:
        return AdamStep(decoupled=True), ("m", "v", UPDATES)
