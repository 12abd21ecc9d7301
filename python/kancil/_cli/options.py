"""Option types."""

import argparse
import math
from collections.abc import Callable, Collection
from pathlib import Path


def number(kind: type[float], rule: str, holds: Callable[[float], bool]) -> Callable[[str], float]:
    """An argparse type for numbers of `kind` that pass `holds`, which `rule` puts in words."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not holds(value):
            raise argparse.ArgumentTypeError(f"expected {rule}, got {text!r}")
        return value

    return parse


count = number(int, "a positive integer", lambda n: 1 <= n < 2**31)


def name(text: str) -> str:
    """An unset shell variable must not stand for the current folder, or for no option."""
    if not text:
        raise argparse.ArgumentTypeError("expected a name, got ''")
    return text


def path(text: str) -> Path:
    return Path(name(text))


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return text

    return parse


def choose(args: argparse.Namespace, **defaults: object) -> None:
    """Sets those that have no value yet."""
    vars(args).update({k: v for k, v in defaults.items() if getattr(args, k) is None})
