"""Errors that say how a layer's arguments were read."""

from __future__ import annotations


def as_read(op: str, **arguments: object) -> str:
    given = ", ".join(map(repr, arguments.values()))
    return f"{op}({given}) is read as {', '.join(f'{k}={v!r}' for k, v in arguments.items())}"


def check_once(reading: str, **keywords: bool) -> None:
    """Each of `keywords` tells whether a setting was given both by position and by name."""
    for name, twice in keywords.items():
        if twice:
            raise TypeError(f"{reading}, but {name}= is given too")


def check_width(
    reading: str, stated: object, shape: tuple[int, ...], advice: str = "", axis: int = 1
) -> None:
    """The length that the arguments state for the input's axis, if any, must be its own."""
    if stated is not None and stated != shape[axis]:
        raise ValueError(f"{reading}, but input {shape} has {shape[axis]} on axis {axis}{advice}")
