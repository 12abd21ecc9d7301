"""Optimizers and learning-rate schedules."""

from kancil.opt._base import Optimizer
from kancil.opt._optimizers import SGD, Adam
from kancil.opt._schedulers import Constant, DecayScheduler, ExponentialDecay

__all__ = ["SGD", "Adam", "Constant", "DecayScheduler", "ExponentialDecay", "Optimizer"]
