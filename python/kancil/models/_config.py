"""What timm's config.json says of some weights."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

# timm's names, older ones too, for exactly our networks.
_ARCHITECTURES = {
    "resnet18": "((ssl|swsl|gluon)_)?resnet18(_v1b)?",
    "resnet50": "((tv|ssl|swsl|gluon)_)?resnet50(_v1b)?",
    "mobilenet_v2": "mobilenet_?v2(_100)?",
}
# The weights' shapes show these, or they matter only to the training that is over.
_HARMLESS = re.compile("num_classes|in_chans|drop_.*|zero_init_last|pretrained.*")


_FILTERS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")


class Inputs(NamedTuple):
    """What the weights were trained on, as pixels from 0 to 1. The default is ImageNet's."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    side: int = 224
    crop: float = 0.875  # the share of the resized image's shorter side that is kept
    interpolation: str = "bicubic"
    squashes: bool = False  # whether resizing makes the image square


def network_of(config: dict[str, Any]) -> str:
    """Its architecture, by the name of our function for it if we have one."""
    given = str(config.get("architecture")).partition(".")[0]
    return next((k for k, pattern in _ARCHITECTURES.items() if re.fullmatch(pattern, given)), given)


def check_network(config: dict[str, Any], network: str, pooling: str) -> None:
    """Other networks have weights of the same names and shapes, and compute something else."""
    if "architecture" in config and network_of(config) != network_of({"architecture": network}):
        raise ValueError(
            f"its config.json gives the architecture {config['architecture']!r}, "
            f"but the model is {network}"
        )
    options = {"global_pool": config.get("global_pool", pooling)} | _section(config, "model_args")
    for name, value in options.items():
        if not _HARMLESS.fullmatch(name) and (name, value) != ("global_pool", pooling):
            raise ValueError(f"its config.json gives {name} {value!r}, which {network} lacks")


def inputs_of(config: dict[str, Any], usual: Inputs) -> Inputs:
    """Older files have these keys at the top."""
    given = config | _section(config, "pretrained_cfg")
    size = given.get("input_size", [usual.side])
    if not (isinstance(size, list) and size and isinstance(size[-1], int) and 0 < size[-1] < 8192):
        raise ValueError(f"config.json: input_size must be like [3, 224, 224], not {size!r}")
    crop = given.get("crop_pct") or usual.crop
    interpolation = given.get("interpolation") or usual.interpolation
    if not (isinstance(crop, int | float) and 0.1 <= crop <= 2 and interpolation in _FILTERS):
        raise ValueError(
            f"config.json: crop_pct must be from 0.1 to 2, and interpolation one of "
            f"{', '.join(_FILTERS)}, not {crop!r} and {interpolation!r}"
        )
    return Inputs(
        _per_channel("mean", given.get("mean", usual.mean), -1),
        _per_channel("std", given.get("std", usual.std), 1e-6),
        size[-1],
        float(crop),
        interpolation,
        given.get("crop_mode") == "squash",
    )


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := config.get(name) or {}, dict):
        raise ValueError(f"config.json: {name} must be an object, not {section!r}")
    return section


def _per_channel(name: str, given: Any, low: float) -> tuple[float, ...]:
    values = given if isinstance(given, list | tuple) else [given]
    if len(values) not in (1, 3) or not all(
        isinstance(x, int | float) and low <= x <= 1 for x in values
    ):
        raise ValueError(
            f"config.json: {name} must be 1 or 3 numbers, for pixels from 0 to 1, not {given!r}"
        )
    return tuple(map(float, values)) * (3 // len(values))
