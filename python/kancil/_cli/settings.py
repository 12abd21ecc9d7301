"""The settings of a training run: each comes from its option, the resumed run or its default."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kancil._cli import options
from kancil._cli.networks import NETWORKS

SMALL_SET = 10_000


class _Setting(NamedTuple):
    parse: Callable[[str], Any]
    default: Any
    metavar: str | None  # None for a switch
    help: str = ""
    fixed: bool = True  # whether a resumed run must keep it


_SETTINGS = {
    "data": _Setting(
        Path,
        None,
        "PATH",
        "a folder of IDX files, plain or gzipped (default: built-in handwritten digits)",
        fixed=False,
    ),
    "model": _Setting(options.one_of(NETWORKS), "convnet", "NAME", ", ".join(NETWORKS)),
    "epochs": _Setting(
        options.count,
        None,
        "N",
        f"(default: 5, or 20 with fewer than {SMALL_SET:,} training images)",
        fixed=False,
    ),
    "batch_size": _Setting(options.count, 64, "N"),
    "lr": _Setting(
        options.number(float, "a positive number", lambda x: 0 < x < math.inf),
        0.05,
        "X",
        "the peak learning rate",
    ),
    "momentum": _Setting(
        options.number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1), 0.9, "X"
    ),
    "weight_decay": _Setting(
        options.number(float, "a number that is 0 or more", lambda x: 0 <= x < math.inf), 5e-4, "X"
    ),
    "seed": _Setting(
        options.number(int, "an integer from 0 to 2**32 - 1", lambda n: 0 <= n < 2**32),
        0,
        "N",
        "fixes the initial weights and the order of the images",
    ),
    "precision": _Setting(
        options.one_of(["float32", "bfloat16"]),
        "float32",
        "NAME",
        "float32, or bfloat16 for mixed precision",
        fixed=False,
    ),
    "threads": _Setting(options.count, None, "N", "(default: as `kancil info` reports)", False),
    "eager": _Setting(
        lambda text: options.one_of(["True", "False"])(text) == "True",
        False,
        None,
        "run op by op instead of replaying a recorded step",
        fixed=False,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """An option that is not given stays None, until `complete`."""
    for name, (parse, default, metavar, text, _) in _SETTINGS.items():
        if metavar is None:
            parser.add_argument(_option(name), action="store_true", default=None, help=text)
        else:
            text += "" if default is None else f" (default: {default})"
            parser.add_argument(_option(name), type=parse, metavar=metavar, help=text)


def complete(args: argparse.Namespace, resumed: dict[str, Any] | None = None) -> None:
    """Fills in the options that were not given. `resumed` is what `as_json` gave that run."""
    for name, setting in _SETTINGS.items():
        given, value = getattr(args, name), setting.default
        if resumed is not None:
            value = _parse_saved(name, resumed)
            if setting.fixed and given not in (None, value):
                raise ValueError(
                    f"the run began with {_option(name)} {value}, and cannot go on with {given}"
                )
        setattr(args, name, value if given is None else given)


def as_json(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in _SETTINGS}
    return {k: str(v.absolute()) if isinstance(v, Path) else v for k, v in values.items()}


def _parse_saved(name: str, saved: dict[str, Any]) -> Any:
    if name not in saved:
        raise ValueError(f"{name} is missing")
    if saved[name] is None and _SETTINGS[name].default is None:
        return None
    try:
        return _SETTINGS[name].parse(str(saved[name]))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{name}: {error}") from None


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")
