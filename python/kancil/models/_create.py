"""timm's classifiers by name."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._checkpoint import files
from kancil._engine import checks, hints
from kancil._engine.dispatch import immediately
from kancil._engine.mode import setting
from kancil.layer import Conv2d
from kancil.models import _convnext, _mobile, _resnet, _vit
from kancil.models._base import Classifier, Form
from kancil.models._config import check_network, inputs_of
from kancil.models._pretrained import assign, plain_names
from kancil.models._weight_files import read_config, read_weights
from kancil.tensor import Tensor

ARCHITECTURES: dict[str, Callable[[Form], Classifier]] = {
    **_resnet.FAMILY,
    **_mobile.FAMILY,
    **_convnext.FAMILY,
    **_vit.FAMILY,
}
_HEADS = ("fc", "classifier", "head.fc", "head")

# The weights that timm takes by default, with the networks that have them.
_TAGS = {
    "a1_in1k": "resnet18 resnet34 resnet50 seresnet50",
    "bt_in1k": "resnet26 resnet26d",
    "a1h_in1k": "resnet101 resnet152 resnext50_32x4d",
    "ra2_in1k": "resnet18d resnet34d resnet50d resnet101d resnet152d resnet200d "
    "efficientnet_b3 efficientnet_b4",
    "racm_in1k": "wide_resnet50_2 seresnext50_32x4d",
    "tv_in1k": "wide_resnet101_2 resnext101_32x8d",
    "fb_ssl_yfcc100m_ft_in1k": "resnext101_32x4d",
    "fb_wsl_ig1b_ft_in1k": "resnext101_32x16d resnext101_32x32d",
    "c1_in1k": "resnext101_64x4d",
    "gluon_in1k": "seresnext101_32x4d",
    "ah_in1k": "seresnext101_32x8d",
    "lamb_in1k": "mobilenetv2_050 mobilenetv3_small_050 mobilenetv3_small_075 "
    "mobilenetv3_small_100",
    "ra_in1k": "mobilenetv2_100 mobilenetv2_140 mobilenetv2_110d "
    "mobilenetv2_120d mobilenetv3_large_100 efficientnet_b0 "
    "efficientnet_b2",
    "ra4_e3600_r240_in1k": "efficientnet_b1",
    "sw_in12k_ft_in1k": "efficientnet_b5",
    "in1k": "tf_mobilenetv3_large_075 tf_mobilenetv3_large_100 "
    "tf_mobilenetv3_small_075 tf_mobilenetv3_small_100",
    "ns_jft_in1k": "tf_efficientnet_b0 tf_efficientnet_b1 tf_efficientnet_b2 "
    "tf_efficientnet_b3 tf_efficientnet_b4 tf_efficientnet_b5 "
    "tf_efficientnet_b6 tf_efficientnet_b7",
    "in21k_ft_in1k": "tf_efficientnetv2_s tf_efficientnetv2_m tf_efficientnetv2_l",
    "d2_in1k": "convnext_atto",
    "d1_in1k": "convnext_femto convnext_pico",
    "in12k_ft_in1k": "convnext_nano convnext_tiny convnext_small",
    "fb_in22k_ft_in1k": "convnext_base convnext_large convnext_xlarge",
    "fcmae_ft_in1k": "convnextv2_atto convnextv2_femto convnextv2_pico",
    "fcmae_ft_in22k_in1k": "convnextv2_nano convnextv2_tiny convnextv2_base convnextv2_large",
    "augreg_in21k_ft_in1k": "vit_tiny_patch16_224 vit_tiny_patch16_384 vit_small_patch16_224 "
    "vit_small_patch16_384 vit_small_patch32_224 "
    "vit_small_patch32_384 vit_base_patch16_384 vit_base_patch32_224 "
    "vit_base_patch32_384 vit_large_patch16_224 vit_large_patch16_384",
    "dino": "vit_small_patch8_224",
    "augreg2_in21k_ft_in1k": "vit_base_patch8_224 vit_base_patch16_224",
    "orig_in21k": "vit_large_patch32_224",
    "orig_in21k_ft_in1k": "vit_large_patch32_384",
    "fb_in1k": "deit_tiny_patch16_224 deit_small_patch16_224 deit_base_patch16_224",
}


def names() -> list[str]:
    """Those that `create` takes."""
    return list(ARCHITECTURES)


def default_weights(name: str) -> str | None:
    tag = next((tag for tag, listed in _TAGS.items() if name in listed.split()), None)
    return tag and f"timm/{name}.{tag}"


def _source(name: str, tag: str, pretrained: object) -> str | os.PathLike[str] | None:
    if isinstance(pretrained, str | os.PathLike):
        return pretrained
    if not checks.flag("create", "pretrained", pretrained):
        return None
    if source := f"timm/{name}.{tag}" if tag else default_weights(name):
        return source
    raise ValueError(f"create: timm has no weights for {name}; give pretrained= a source")


def create(
    name: str,
    *,
    pretrained: bool | str | os.PathLike[str] = False,
    num_classes: int | None = None,
    in_channels: int = 3,
    features_only: bool = False,
    drop_path: float = 0,
) -> Classifier:
    """timm's network of that name, such as "resnet34", or with a tag, "resnet34.a1_in1k".

    `pretrained` is True, for timm's weights from the Hugging Face Hub, or a source as for
    `load_pretrained`. `num_classes` defaults to the weights' own, or else 1000. Another number
    gives a fresh head, and 0 none. With `features_only`, it returns its `feature_maps`.
    `drop_path` is the last block's ratio of stochastic depth.
    """
    op = "create"
    name, _, tag = str(name).removeprefix("timm/").partition(".")
    if name not in ARCHITECTURES:
        hint = hints.suggestion(name, ARCHITECTURES) or "."
        raise ValueError(f"{op}: there is no network {name!r}{hint} models.names() lists them")
    classes = None if num_classes is None else checks.integer(op, "num_classes", num_classes, 0)
    only = checks.flag(op, "features_only", features_only)
    form = Form(
        name,
        0 if only else 1000 if classes is None else classes,
        checks.integer(op, "in_channels", in_channels),
        only,
        checks.real(op, "drop_path", drop_path, 0, 1),
    )
    if (source := _source(name, tag, pretrained)) is None:
        return ARCHITECTURES[name](form)
    with files.naming(op, source), immediately():
        config = read_config(source)
        check_network(config, name, ARCHITECTURES[name](form)._pooling)
        saved = plain_names(read_weights(source), set())
        if classes is None and not only:
            heads = (saved[key] for head in _HEADS if (key := f"{head}.bias") in saved)
            form = form._replace(classes=next((bias.size for bias in heads), 0))
        net = ARCHITECTURES[name](form)
        net.preprocessing = inputs_of(config, net.preprocessing)
        with setting("dry_run", True), setting("gradients", False):
            net.forward(Tensor((1, in_channels, *[net.preprocessing.side // 32 * 32 or 32] * 2)))
        stem = next(path for path, x in net.named_layers() if isinstance(x, Conv2d)) + ".weight"
        if stem in saved and saved[stem].ndim == 4 and saved[stem].shape[1] == 3 != in_channels:
            saved[stem] = _for_channels(saved[stem].astype(np.float32), in_channels)
        assign(net, saved)
    net._settled = False
    return net


def _for_channels(filters: NDArray[Any], count: int) -> NDArray[Any]:
    """As in timm: one channel gets the sum of the three, and more get them in turn, scaled."""
    if count == 1:
        return filters.sum(1, keepdims=True)  # type: ignore[no-any-return]
    return np.asarray(np.take(filters, np.arange(count) % 3, 1) * (3 / count))
