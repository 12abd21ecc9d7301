"""A run's settings: each comes from its option, the resumed run, its default or the recipe."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from kancil import models
from kancil._cli import options
from kancil._cli.classify.networks import IMAGENET, NETWORKS, SMALL_IMAGE, is_classifier
from kancil._cli.classify.recipe import SMALL_SET
from kancil._engine import hints
from kancil.data._source import LABEL_KINDS
from kancil.data._window import MOST_SIDE


class _Setting(NamedTuple):
    parse: Callable[[str], Any]
    default: Any
    metavar: str | None  # None for a switch
    help: str = ""
    fixed: bool = True  # whether a resumed run must keep it
    optional: bool = False  # whether it may stay None
    bare: str | None = None  # what the option means without a value


def _switch(text: str) -> bool:
    return options.one_of(["True", "False"])(text) == "True"


def _model(text: str) -> str:
    if text != "nnunet" and not is_classifier(text) and not text.lower().endswith(".cfg"):
        hint = hints.suggestion(text, [*NETWORKS, *models.names()])
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one of {', '.join(NETWORKS)}, nor in kancil.models.names(){hint}"
        )
    return text


_share = options.number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)

_SETTINGS = {
    "data": _Setting(
        options.path,
        None,
        "PATH",
        "a folder with a subfolder of images for each class, with images/ and masks/, or with "
        "boxes; a CSV of files and labels; IDX, .npy or .npz files (default: built-in digits)",
        fixed=False,
        optional=True,
    ),
    "task": _Setting(
        options.one_of(["classify", "segment", "detect"]),
        None,
        "NAME",
        "classify, segment or detect (default: by the data)",
    ),
    "labels": _Setting(
        options.name,
        None,
        "COLUMNS",
        "those of a CSV that hold labels, joined by commas",
        optional=True,
    ),
    "label_kind": _Setting(
        options.one_of(LABEL_KINDS),
        None,
        "KIND",
        "classes, multi (several labels) or numbers, where the labels do not show it",
        optional=True,
    ),
    "channels": _Setting(
        options.one_of(["first", "last"]),
        None,
        "WHERE",
        "first or last: the channel axis of arrays whose shape does not show it",
        optional=True,
    ),
    "class_level": _Setting(
        options.count,
        None,
        "N",
        "how many folders down the classes are, if they could be at either of two levels",
        optional=True,
    ),
    "model": _Setting(
        _model,
        None,
        "NAME",
        f"{', '.join(NETWORKS)}, or a name of timm's such as efficientnet_b0 (default: convnet "
        f"up to {SMALL_IMAGE} pixels, else resnet18; nnunet to segment). To detect, a Darknet .cfg",
    ),
    "pretrained": _Setting(
        options.name,
        None,
        "SOURCE",
        "fine-tune ImageNet weights, or those of a safetensors file, a folder or a Hugging Face "
        "id, or for a .cfg, a .weights file",
        optional=True,
        bare=IMAGENET,
    ),
    "epochs": _Setting(
        options.count,
        None,
        "N",
        f"(default: 5, or 20 with fewer than {SMALL_SET:,} training images)",
        fixed=False,
    ),
    "steps": _Setting(
        options.count, None, "N", "updates in all, in place of --epochs", fixed=False, optional=True
    ),
    "batch_size": _Setting(
        options.count, None, "N", "over all ranks (default: 8 to 64, by the data)"
    ),
    "optimizer": _Setting(
        options.one_of(["sgd", "adamw"]),
        None,
        "NAME",
        "sgd or adamw (default: adamw for image files or with --pretrained, else sgd)",
    ),
    "lr": _Setting(
        options.number(float, "a positive number", lambda x: 0 < x < math.inf),
        None,
        "X",
        "the peak learning rate (default: by the optimizer)",
    ),
    "momentum": _Setting(_share, 0.9, "X"),
    "weight_decay": _Setting(
        options.number(float, "a number that is 0 or more", lambda x: 0 <= x < math.inf),
        None,
        "X",
        "(default: by the optimizer)",
    ),
    "image_size": _Setting(
        options.number(int, f"an integer from 1 to {MOST_SIDE}", lambda n: 1 <= n <= MOST_SIDE),
        None,
        "N",
        "the side of the square that the network sees, or to segment, the longest of a patch "
        "(default: by the images)",
        optional=True,
    ),
    "crop": _Setting(
        _share,
        None,
        "X",
        "the most that a random crop cuts off a side (default: 0.3 for image files above "
        f"{SMALL_IMAGE} pixels, else 0)",
    ),
    "flip": _Setting(
        _switch, False, None, "mirror images at random, if left and right tell no classes apart"
    ),
    "held_out": _Setting(
        options.number(float, "a number between 0 and 1", lambda x: 0 < x < 1),
        0.2,
        "X",
        "the share of each class to hold out, if the data have no such part",
    ),
    "seed": _Setting(
        options.number(int, "an integer from 0 to 2**32 - 1", lambda n: 0 <= n < 2**32),
        0,
        "N",
        "fixes the initial weights, and the order, crops and flips of the images",
    ),
    "precision": _Setting(
        options.one_of(["float32", "bfloat16"]),
        "float32",
        "NAME",
        "float32, or bfloat16 for mixed precision",
        fixed=False,
    ),
    "threads": _Setting(
        options.count, None, "N", "(default: as `kancil info` reports)", fixed=False, optional=True
    ),
    "eager": _Setting(
        _switch, False, None, "run op by op instead of replaying a recorded step", fixed=False
    ),
}


def add_arguments(parser: argparse.ArgumentParser, *names: str) -> None:
    """Adds those named, or all. An option that is not given stays None, until `complete`."""
    for name in names or _SETTINGS:
        setting = _SETTINGS[name]
        how: dict[str, Any] = {"help": setting.help}
        if setting.metavar is None:
            how["action"] = argparse.BooleanOptionalAction
        else:
            how |= {"type": setting.parse, "metavar": setting.metavar}
            how["help"] += "" if setting.default is None else f" (default: {setting.default})"
            how |= {"nargs": "?", "const": setting.bare} if setting.bare else {}
        parser.add_argument(option(name), **how)
        if name == "pretrained":
            told = "the same, as predict and convert call it"
            parser.add_argument(
                "--weights", dest=name, type=setting.parse, metavar="FILE", help=told
            )


def complete(args: argparse.Namespace, resumed: dict[str, Any] | None = None) -> None:
    """Fills in the options that were not given. `resumed` is what `from_json` gave for that run."""
    if args.epochs and args.steps:
        raise argparse.ArgumentError(None, "give --epochs or --steps, not both")
    if resumed and (args.epochs or args.steps):
        resumed = resumed | {"epochs": None, "steps": None}
    for name, setting in _SETTINGS.items():
        given = getattr(args, name)
        value = setting.default if resumed is None else resumed[name]
        if resumed is not None and setting.fixed and given not in (None, value):
            began = f"out {option(name)}" if value is None else f" {option(name)} {value}"
            raise ValueError(f"the run began with{began}, and cannot go on with {given}")
        setattr(args, name, value if given is None else given)


def as_json(values: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: values[name] for name in _SETTINGS}
    return {k: str(v.absolute()) if isinstance(v, Path) else v for k, v in chosen.items()}


def from_json(saved: dict[str, Any]) -> dict[str, Any]:
    """Checks and converts the settings, and keeps any other keys."""
    later: dict[str, Any] = dict.fromkeys(
        ["channels", "class_level", "labels", "label_kind", "steps"]
    )
    later |= {"task": "classify"}
    saved = saved | {k: saved.get(k, v) for k, v in later.items()}  # version 1 has none of them
    return saved | {name: _parse_saved(name, saved) for name in _SETTINGS}


def _parse_saved(name: str, saved: dict[str, Any]) -> Any:
    if name not in saved:
        raise ValueError(f"{name} is missing")
    if saved[name] is None and _SETTINGS[name].optional:
        return None
    try:
        return _SETTINGS[name].parse(str(saved[name]))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{name}: {error}") from None


def option(name: str) -> str:
    return "--" + name.replace("_", "-")
