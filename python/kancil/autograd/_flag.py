"""Makes `autograd.training` a property of the module."""

import sys
from types import ModuleType

from kancil._engine.mode import Mode, current, is_training


class _Module(ModuleType):
    @property
    def training(self) -> bool:
        return is_training()

    @training.setter
    def training(self, value: bool) -> None:
        current.scope.repeat()
        Mode.default_training = bool(value)


sys.modules["kancil.autograd"].__class__ = _Module
