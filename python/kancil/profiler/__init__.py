"""Where the time goes: every kernel that ran, eagerly or in a recorded step."""

from kancil.profiler._profile import Profile, Step, profile

__all__ = ["Profile", "Step", "profile"]
