"""Where the time goes: every kernel that ran, eagerly or in a recorded step."""

from kancil._engine import hints as _hints
from kancil.profiler._profile import Profile, Step, profile

__all__ = ["Profile", "Step", "profile"]

_hints.module_hints(globals())
