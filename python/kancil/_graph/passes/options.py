"""Switches for the passes over a recorded step, so that tests can check each one."""

from __future__ import annotations

PASSES = (
    "dead_nodes",
    "attention",
    "fusion",
    "folded_norms",
    "expressions",
    "recompute",
    "chains",
    "samples",
    "inference",
    "constants",
    "views",
    "wishes",
    "shared_reorders",
    "in_place",
    "reuse",
)

disabled: set[str] = set()


def enabled(name: str) -> bool:
    assert name in PASSES
    return name not in disabled
