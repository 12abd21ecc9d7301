"""LeNet, ResNet, MobileNetV2 and U-Net."""

from __future__ import annotations

from typing import Any

from kancil import autograd, layer
from kancil._engine import checks
from kancil.model import Model
from kancil.tensor import Tensor


class _Classifier(Model):
    def train_one_batch(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self.optimizer is None:
            raise RuntimeError("training needs an optimizer: call set_optimizer() first")
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss)
        return out, loss


def _conv(channels: int, kernel: int, stride: int = 1, group: int = 1) -> layer.Conv2d:
    return layer.Conv2d(
        channels, kernel, stride=stride, padding=kernel // 2, group=group, bias=False
    )


def _norm(activation: str | None = None) -> layer.BatchNorm2d:
    return layer.BatchNorm2d(momentum=0.1, activation=activation)


def _pooled(x: Tensor) -> Tensor:
    return autograd.flatten(autograd.globalaveragepool(x))


class _LeNet(_Classifier):
    def __init__(self, num_classes: int) -> None:
        self.conv1 = layer.Conv2d(20, 5, activation="relu")
        self.conv2 = layer.Conv2d(50, 5, activation="relu")
        self.fc1, self.fc2 = layer.Linear(500), layer.Linear(num_classes)

    def forward(self, x: Tensor) -> Any:
        x = autograd.max_pool(self.conv1(x), 2)
        x = autograd.max_pool(self.conv2(x), 2)
        return self.fc2(autograd.relu(self.fc1(autograd.flatten(x))))


class _Residual(layer.Layer):
    """Two 3x3 convolutions, or as a bottleneck, one between two 1x1 convolutions."""

    def __init__(self, width: int, stride: int, bottleneck: bool, projects: bool) -> None:
        plan = [(width, 3, stride), (width, 3, 1)]
        if bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self._depth = len(plan)
        for i, settings in enumerate(plan, 1):
            setattr(self, f"conv{i}", _conv(*settings))
            setattr(self, f"bn{i}", _norm("relu" if i < len(plan) else None))
        self.downsample = None
        if projects:
            self.downsample = layer.Sequential(_conv(plan[-1][0], 1, stride), _norm())

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self._depth + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(y))
        return autograd.relu(y + (self.downsample(x) if self.downsample else x))


class _ResNet(_Classifier):
    def __init__(self, classes: int, depths: list[int], bottleneck: bool, small: bool) -> None:
        self._small, self._architecture = small, "resnet50" if bottleneck else "resnet18"
        self.conv1, self.bn1 = _conv(64, 3) if small else _conv(64, 7, 2), _norm("relu")
        for i, depth in enumerate(depths):
            blocks = [_Residual(64 << i, 2 if i else 1, bottleneck, bottleneck or i > 0)]
            blocks += [_Residual(64 << i, 1, bottleneck, False) for _ in range(depth - 1)]
            setattr(self, f"layer{i + 1}", layer.Sequential(*blocks))
        self.fc = layer.Linear(classes)

    def forward(self, x: Tensor) -> Any:
        x = self.bn1(self.conv1(x))
        if not self._small:
            x = autograd.max_pool(x, 3, stride=2, padding=1)
        for i in range(1, 5):
            x = getattr(self, f"layer{i}")(x)
        return self.fc(_pooled(x))


def _conv_relu6(channels: int, kernel: int, stride: int = 1, group: int = 1) -> layer.Sequential:
    return layer.Sequential(_conv(channels, kernel, stride, group), _norm("relu6"))


class _InvertedResidual(layer.Layer):
    def __init__(self, before: int, after: int, stride: int, expansion: int) -> None:
        wide = before * expansion
        widen = [_conv_relu6(wide, 1)] if expansion > 1 else []
        self._adds = stride == 1 and before == after
        self.conv = layer.Sequential(
            *widen, _conv_relu6(wide, 3, stride, wide), _conv(after, 1), _norm()
        )

    def forward(self, x: Tensor) -> Any:
        return x + self.conv(x) if self._adds else self.conv(x)


class _MobileNetV2(_Classifier):
    _architecture = "mobilenet_v2"

    def __init__(self, num_classes: int) -> None:
        blocks: list[layer.Layer] = [_conv_relu6(32, 3, 2), _InvertedResidual(32, 16, 1, 1)]
        before = 16
        for after, count, stride in [
            (24, 2, 2),
            (32, 3, 2),
            (64, 4, 2),
            (96, 3, 1),
            (160, 3, 2),
            (320, 1, 1),
        ]:
            for i in range(count):
                blocks.append(_InvertedResidual(before, after, 1 if i else stride, 6))
                before = after
        self.features = layer.Sequential(*blocks, _conv_relu6(1280, 1))
        # The dropout is off until its ratio is assigned.
        self.classifier = layer.Sequential(layer.Dropout(0), layer.Linear(num_classes))

    def forward(self, x: Tensor) -> Any:
        return self.classifier(_pooled(self.features(x)))


def _double_conv(width: int) -> layer.Sequential:
    return layer.Sequential(
        *(x for _ in range(2) for x in (_conv(width, 3), _norm(), layer.ReLU()))
    )


class _UNet(_Classifier):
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


def lenet(num_classes: int = 10) -> Model:
    """Two 5x5 convolutions of 20 and 50 channels, and a hidden layer of 500, for 28x28 images."""
    return _LeNet(checks.integer("lenet", "num_classes", num_classes))


def resnet18(num_classes: int = 1000, small_input: bool = False) -> Model:
    """ResNet-18. `small_input`, for images of about 32x32, has a 3x3 stem and no max pool."""
    classes = checks.integer("resnet18", "num_classes", num_classes)
    return _ResNet(classes, [2, 2, 2, 2], False, small_input)


def resnet50(num_classes: int = 1000) -> Model:
    """ResNet-50, with the stride on each bottleneck's 3x3 convolution."""
    classes = checks.integer("resnet50", "num_classes", num_classes)
    return _ResNet(classes, [3, 4, 6, 3], True, False)


def mobilenet_v2(num_classes: int = 1000) -> Model:
    """MobileNetV2 at width 1."""
    return _MobileNetV2(checks.integer("mobilenet_v2", "num_classes", num_classes))


def unet(num_classes: int) -> Model:
    """A U-Net of widths 32 to 256, which labels each pixel. Sizes are multiples of 8."""
    return _UNet(checks.integer("unet", "num_classes", num_classes))
