"""Public PyTorch models, unchanged and with random weights. `tools/get_public_models` gets them."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SITE = Path(__file__).parents[2] / "build" / "public"
CONVOLUTIONAL, VOLUMES, ATTENTION = "2-D convolutional", "3-D", "with attention"


def library(name: str) -> Any:
    if str(SITE) not in sys.path:
        sys.path.append(str(SITE))
    return importlib.import_module(name)


@dataclass(frozen=True)
class Public:
    """`small` is an input for tests. One with a `kind` is also timed, on an input of `shape`."""

    build: Callable[[], Any]
    small: tuple[int, ...] = (3, 3, 64, 64)
    kind: str = ""
    shape: tuple[int, ...] = (16, 3, 224, 224)


def _timm(name: str, **given: Any) -> Callable[[], Any]:
    return lambda: library("timm").create_model(name, **given)


def _torchvision(name: str, **given: Any) -> Callable[[], Any]:
    return lambda: library("torchvision.models").get_model(name, **given)


def _monai(name: str, *args: Any, **given: Any) -> Callable[[], Any]:
    return lambda: getattr(library("monai.networks.nets"), name)(*args, **given)


def _smp(name: str, encoder: str = "resnet18") -> Callable[[], Any]:
    return lambda: library("segmentation_models_pytorch").create_model(name, encoder, None, 3, 4)


def _transformers(
    name: str, task: str = "ForImageClassification", **given: Any
) -> Callable[[], Any]:
    def build() -> Any:
        found = library("transformers")
        return getattr(found, name + task)(getattr(found, f"{name}Config")(**given))

    return build


_FULL, _HALF, _PATCH = (2, 3, 224, 224), (3, 3, 128, 128), (2, 1, 32, 32, 32)
_SCAN, _CLIP = (1, 1, 64, 64, 64), (2, 3, 4, 32, 32)
_TINY = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 64}
_STRIDES = [1, 2, 2, 2]

PUBLIC = {
    "timm.resnet18": Public(_timm("resnet18"), kind=CONVOLUTIONAL),
    "timm.efficientnet_b0": Public(_timm("efficientnet_b0"), kind=CONVOLUTIONAL),
    "timm.convnext_atto": Public(_timm("convnext_atto"), kind=CONVOLUTIONAL),
    "timm.vit_tiny": Public(_timm("vit_tiny_patch16_224"), _FULL, ATTENTION),
    "timm.swin_tiny": Public(
        _timm("swin_tiny_patch4_window7_224"), _FULL, ATTENTION, (8, 3, 224, 224)
    ),
    "timm.mobilevit_xs": Public(_timm("mobilevit_xs"), _HALF, ATTENTION, (8, 3, 256, 256)),
    "timm.mobilenetv3_small": Public(_timm("mobilenetv3_small_100")),
    "timm.mobilenetv2": Public(_timm("mobilenetv2_100")),
    "timm.resnext50": Public(_timm("resnext50_32x4d"), shape=(8, 3, 224, 224)),
    "timm.tf_efficientnet_lite0": Public(_timm("tf_efficientnet_lite0"), (3, 3, 70, 70)),
    "timm.regnety_002": Public(_timm("regnety_002")),
    "timm.resnest14d": Public(_timm("resnest14d")),
    "timm.ghostnet_100": Public(_timm("ghostnet_100")),
    "timm.nf_resnet26": Public(_timm("nf_resnet26")),
    "timm.convnextv2_atto": Public(_timm("convnextv2_atto")),
    "timm.repvgg_a0": Public(_timm("repvgg_a0")),
    "timm.poolformer_s12": Public(_timm("poolformer_s12")),
    "timm.mixer_s32": Public(_timm("mixer_s32_224"), _FULL),
    "timm.levit_128s": Public(_timm("levit_128s"), (4, 3, 224, 224)),
    "timm.pvt_v2_b0": Public(_timm("pvt_v2_b0")),
    "timm.xcit_nano": Public(_timm("xcit_nano_12_p16_224")),
    "timm.eva02_tiny": Public(_timm("eva02_tiny_patch14_224"), _FULL),
    "timm.maxvit_pico": Public(_timm("maxvit_pico_rw_256"), (2, 3, 256, 256)),
    "torchvision.resnet50": Public(_torchvision("resnet50"), kind=CONVOLUTIONAL),
    "torchvision.mobilenet_v2": Public(_torchvision("mobilenet_v2"), kind=CONVOLUTIONAL),
    "torchvision.r3d_18": Public(_torchvision("r3d_18"), _CLIP, VOLUMES, (2, 3, 8, 112, 112)),
    "torchvision.vgg11_bn": Public(_torchvision("vgg11_bn")),
    "torchvision.densenet121": Public(_torchvision("densenet121")),
    "torchvision.shufflenet_v2": Public(_torchvision("shufflenet_v2_x0_5")),
    "torchvision.squeezenet": Public(_torchvision("squeezenet1_1")),
    "torchvision.googlenet": Public(_torchvision("googlenet", init_weights=False), _HALF),
    "torchvision.swin_t": Public(_torchvision("swin_t")),
    "torchvision.vit_b_32": Public(_torchvision("vit_b_32", image_size=64)),
    "torchvision.lraspp": Public(_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None)),
    "monai.unet": Public(
        _monai("UNet", 3, 1, 3, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2),
        _PATCH,
        VOLUMES,
        (2, 1, 96, 96, 96),
    ),
    "monai.dynunet": Public(
        _monai("DynUNet", 3, 1, 3, [3] * 4, _STRIDES, _STRIDES[1:]), _PATCH, VOLUMES, _SCAN
    ),
    "monai.segresnet": Public(_monai("SegResNet", init_filters=16), _PATCH, VOLUMES, _SCAN),
    "monai.basic_unet": Public(_monai("BasicUNet"), _PATCH),
    "monai.attention_unet": Public(_monai("AttentionUnet", 3, 1, 2, (8, 16, 32), (2, 2)), _PATCH),
    "monai.unetr": Public(_monai("UNETR", 1, 2, 32, 8, 96, 192, 3), _PATCH),
    "monai.swin_unetr": Public(_monai("SwinUNETR", 1, 2, feature_size=12), _SCAN),
    "smp.unet": Public(_smp("unet", "resnet34"), kind=CONVOLUTIONAL, shape=(4, 3, 256, 256)),
    "smp.fpn": Public(_smp("fpn")),
    "smp.deeplabv3plus": Public(_smp("deeplabv3plus")),
    "smp.pspnet": Public(_smp("pspnet")),
    "smp.linknet": Public(_smp("linknet")),
    "smp.segformer": Public(_smp("segformer", "mit_b0")),
    "transformers.segformer": Public(
        _transformers("Segformer", "ForSemanticSegmentation"),
        kind=ATTENTION,
        shape=(8, 3, 256, 256),
    ),
    "transformers.vit": Public(_transformers("ViT", **_TINY)),
    "transformers.dinov2": Public(_transformers("Dinov2", **_TINY), (2, 3, 70, 84)),
    "transformers.beit": Public(_transformers("Beit", use_relative_position_bias=True, **_TINY)),
    "transformers.clip": Public(_transformers("CLIPVision", "Model", **_TINY)),
    "transformers.convnext": Public(_transformers("ConvNext", depths=[1] * 4)),
    "transformers.swinv2": Public(_transformers("Swinv2", depths=[2] * 4, embed_dim=24), _FULL),
}
TIMED = [name for name, model in PUBLIC.items() if model.kind]
