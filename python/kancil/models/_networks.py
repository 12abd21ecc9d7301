"""The networks that have functions of their own. MobileNetV2 has torchvision's names here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kancil import autograd, layer
from kancil._engine import checks
from kancil.model import Model
from kancil.models._base import Classifier, Form, Network, conv, head, norm, pooled
from kancil.models._mobile import V2_STAGES
from kancil.models._resnet import FAMILY
from kancil.tensor import Tensor


class _LeNet(Classifier):
    def __init__(self, num_classes: int) -> None:
        super().__init__(Form("", num_classes))
        self.conv1 = layer.Conv2d(20, 5, activation="relu")
        self.conv2 = layer.Conv2d(50, 5, activation="relu")
        self.fc1, self.fc2 = layer.Linear(500), head(num_classes)

    def _maps(self, x: Tensor) -> Iterator[Tensor]:
        for stage in self.conv1, self.conv2:
            yield (x := autograd.max_pool(stage(x), 2))

    def forward_head(self, x: Tensor) -> Any:
        return self.fc2(autograd.relu(self.fc1(autograd.flatten(x))))


def _conv_relu6(channels: int, kernel: int, stride: int = 1, group: int = 1) -> layer.Sequential:
    return layer.Sequential(conv(channels, kernel, stride, group), norm("relu6"))


class _InvertedResidual(layer.Layer):
    def __init__(self, before: int, after: int, stride: int, expansion: int) -> None:
        wide = before * expansion
        widen = [_conv_relu6(wide, 1)] if expansion > 1 else []
        self._adds = stride == 1 and before == after
        self.conv = layer.Sequential(
            *widen, _conv_relu6(wide, 3, stride, wide), conv(after, 1), norm()
        )

    def forward(self, x: Tensor) -> Any:
        return x + self.conv(x) if self._adds else self.conv(x)


class _MobileNetV2(Classifier):
    def __init__(self, num_classes: int) -> None:
        super().__init__(Form("mobilenet_v2", num_classes))
        blocks: list[layer.Layer] = [_conv_relu6(32, 3, 2), _InvertedResidual(32, 16, 1, 1)]
        before = 16
        for count, stride, after in V2_STAGES:
            for i in range(count):
                blocks.append(_InvertedResidual(before, after, 1 if i else stride, 6))
                before = after
        self.features = layer.Sequential(*blocks, _conv_relu6(1280, 1))
        # The dropout is off until its ratio is assigned.
        self.classifier = layer.Sequential(layer.Dropout(0), head(num_classes))

    def _maps(self, x: Tensor) -> Iterator[Tensor]:
        for i, block in enumerate(self.features):
            x = block(x)
            if i in (1, 3, 6, 13, 18):
                yield x

    def forward_head(self, x: Tensor) -> Any:
        return self.classifier(pooled(x))


def _double_conv(width: int) -> layer.Sequential:
    return layer.Sequential(*(x for _ in range(2) for x in (conv(width, 3), norm(), layer.ReLU())))


class _UNet(Network):
    def __init__(self, num_classes: int) -> None:
        self.down = [_double_conv(width) for width in (32, 64, 128, 256)]
        self.up = [layer.ConvTranspose2d(width, 2, stride=2) for width in (128, 64, 32)]
        self.merge = [_double_conv(width) for width in (128, 64, 32)]
        self.head = layer.Conv2d(num_classes, 1)

    def forward(self, x: Tensor) -> Any:
        if isinstance(x, Tensor) and any(n % 8 for n in x.shape[2:]):
            raise ValueError(f"unet: height and width must be multiples of 8, not {x.shape[2:]}")
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(autograd.max_pool(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(autograd.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def lenet(num_classes: int = 10) -> Classifier:
    """Two 5x5 convolutions of 20 and 50 channels, and a hidden layer of 500, for 28x28 images."""
    return _LeNet(checks.integer("lenet", "num_classes", num_classes, 0))


def resnet18(num_classes: int = 1000, small_input: bool = False) -> Classifier:
    """ResNet-18. `small_input`, for images of about 32x32, has a 3x3 stem and no max pool."""
    classes = checks.integer("resnet18", "num_classes", num_classes, 0)
    return FAMILY["resnet18"](Form("resnet18", classes), small=small_input)


def resnet50(num_classes: int = 1000) -> Classifier:
    """ResNet-50, with the stride on each bottleneck's 3x3 convolution."""
    classes = checks.integer("resnet50", "num_classes", num_classes, 0)
    return FAMILY["resnet50"](Form("resnet50", classes))


def mobilenet_v2(num_classes: int = 1000) -> Classifier:
    """MobileNetV2 at width 1."""
    return _MobileNetV2(checks.integer("mobilenet_v2", "num_classes", num_classes, 0))


def unet(num_classes: int) -> Model:
    """A U-Net of widths 32 to 256, which labels each pixel. Sizes are multiples of 8."""
    return _UNet(checks.integer("unet", "num_classes", num_classes))
