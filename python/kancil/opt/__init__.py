"""Optimizers and learning-rate schedules.

State starts at 0. All but AdamW add weight_decay * p to the gradient g of a parameter p.
"""

from kancil._engine import hints as _hints
from kancil.opt._average import EMA
from kancil.opt._base import Optimizer
from kancil.opt._distributed import DistOpt
from kancil.opt._optimizers import SGD, AdaGrad, Adam, AdamW, RMSProp
from kancil.opt._schedulers import (
    Constant,
    CosineDecay,
    DecayScheduler,
    ExponentialDecay,
    PolynomialDecay,
    StepDecay,
    Warmup,
)

__all__ = [
    "EMA",
    "SGD",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Constant",
    "CosineDecay",
    "DecayScheduler",
    "DistOpt",
    "ExponentialDecay",
    "Optimizer",
    "PolynomialDecay",
    "RMSProp",
    "StepDecay",
    "Warmup",
]

_hints.module_hints(globals())
