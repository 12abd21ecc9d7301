"""The networks in Kancil: those of `kancil.models`, and more as a user would write them.

They use only what the first release has, so that `--against` can run them on any commit since.
"""

from collections.abc import Callable, Sequence

from benchmarks.networks import (
    CONVNEXT_STAGES,
    EFFICIENTNET_STAGES,
    NETWORKS,
    NORM_MOMENTUM,
    RESNET1D_WIDTHS,
    RESNET3D_GROUPS,
    RESNET3D_WIDTHS,
    UNET3D_WIDTHS,
    VGG_STAGES,
    VIT_DEPTH,
    VIT_HEADS,
    VIT_WIDTH,
)
from kancil import autograd, layer, model, models, tensor
from kancil.tensor import Tensor

_Binary = Callable[[Tensor, Tensor], Tensor]


def build(name: str) -> model.Model:
    return _BUILDERS[name](NETWORKS[name].outputs)


class _Stack(model.Model):
    def __init__(self, layers: list[layer.Layer], loss: _Binary) -> None:
        super().__init__()
        self.body, self.loss = layer.Sequential(*layers), loss

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x)

    def train_one_batch(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        out = self.body(x)
        loss = self.loss(out, target)
        self.optimizer(loss)
        return out, loss


class _Joined(layer.Layer):
    def __init__(self, join: _Binary, layers: list[layer.Layer]) -> None:
        super().__init__()
        self.join, self.branch = join, layer.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(x, self.branch(x))


class _Function(layer.Layer):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _concatenated(x: Tensor, new: Tensor) -> Tensor:
    return autograd.cat([x, new], 1)


def _conv(out: int, kernel: int, stride: int = 1, group: int = 1) -> layer.Layer:
    return layer.Conv2d(out, kernel, stride=stride, padding=kernel // 2, group=group, bias=False)


def _norm_relu() -> list[layer.Layer]:
    return [layer.BatchNorm2d(momentum=NORM_MOMENTUM), layer.ReLU()]


def vgg(classes: int) -> model.Model:
    """VGG-16 with batch norm, in its form for 32x32 images."""
    layers = []
    for stage in VGG_STAGES:
        for out in stage:
            layers += [_conv(out, 3), *_norm_relu()]
        layers.append(layer.MaxPool2d(2))
    return _Stack([*layers, layer.Flatten(), layer.Linear(classes)], layer.SoftMaxCrossEntropy())


def image_to_image(channels: int) -> model.Model:
    """The style-transfer generator: two steps down, five residual blocks, two steps up."""

    def normed(*convs: layer.Layer) -> list[layer.Layer]:
        return [part for conv in convs for part in (conv, layer.InstanceNorm2d(), layer.ReLU())]

    def up(out: int) -> layer.Layer:
        return layer.ConvTranspose2d(out, 3, stride=2, padding=1, output_padding=1, bias=False)

    layers = [
        *normed(_conv(32, 7), _conv(64, 3, 2), _conv(128, 3, 2)),
        *(_Joined(autograd.add, normed(_conv(128, 3), _conv(128, 3))[:-1]) for _ in range(5)),
        *normed(up(64), up(32)),
        layer.Conv2d(channels, 7, padding=3, activation="tanh"),
    ]
    return _Stack(layers, autograd.l1_loss)


def densenet(classes: int) -> model.Model:
    """DenseNet-BC of depth 40 and growth rate 12."""
    width = 24
    layers = [_conv(width, 3)]
    for block in range(3):
        if block > 0:
            width //= 2
            layers += [*_norm_relu(), _conv(width, 1), layer.AvgPool2d(2)]
        for _ in range(6):
            branch = [*_norm_relu(), _conv(48, 1), *_norm_relu(), _conv(12, 3)]
            layers.append(_Joined(_concatenated, branch))
            width += 12
    layers += [*_norm_relu(), layer.GlobalAvgPool(), layer.Linear(classes)]
    return _Stack(layers, layer.SoftMaxCrossEntropy())


def _mean(*axes: int, keep: bool = False) -> layer.Layer:
    return _Function(lambda x: autograd.reduce_mean(x, axes, keep))


def _permute(*order: int) -> layer.Layer:
    return _Function(lambda x: autograd.transpose(x, order))


def efficientnet(classes: int) -> model.Model:
    """EfficientNet-B0."""

    def normed(conv: layer.Layer) -> list[layer.Layer]:
        return [conv, layer.BatchNorm2d(momentum=NORM_MOMENTUM), _Function(autograd.swish)]

    width = 32
    layers = normed(_conv(width, 3, 2))
    for expansion, out, depth, stride, kernel in EFFICIENTNET_STAGES:
        for index in range(depth):
            inner = width * expansion
            squeeze = [_mean(2, 3, keep=True), layer.Conv2d(width // 4, 1)]
            excite = [_Function(autograd.swish), layer.Conv2d(inner, 1), layer.Sigmoid()]
            block = [
                *(normed(_conv(inner, 1)) if expansion > 1 else []),
                *normed(_conv(inner, kernel, 1 if index else stride, inner)),
                _Joined(autograd.mul, squeeze + excite),
                *normed(_conv(out, 1))[:-1],
            ]
            layers += [_Joined(autograd.add, block)] if index else block
            width = out
    layers += [*normed(_conv(1280, 1)), _mean(2, 3), layer.Linear(classes)]
    return _Stack(layers, layer.SoftMaxCrossEntropy())


class _TokenLinear(layer.Linear):
    """Over the last axis, whatever the leading ones."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.reshape((-1, x.shape[-1]))).reshape((*x.shape[:-1], -1))


class _Gain(layer.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = tensor.ones((width,)).set_value(0.1)
        self.scale.requires_grad = self.scale.stores_grad = True

    def initialize(self, x: Tensor) -> None:
        self.scale.to_device(x.device)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


def _mlp(width: int) -> list[layer.Layer]:
    hidden = [_TokenLinear(4 * width), _Function(autograd.gelu)]
    return [layer.LayerNorm(), *hidden, _TokenLinear(width)]


def convnext(classes: int) -> model.Model:
    """ConvNeXt-Atto."""

    def channels_last(*layers: layer.Layer) -> list[layer.Layer]:
        return [_permute(0, 2, 3, 1), *layers, _permute(0, 3, 1, 2)]

    layers: list[layer.Layer] = []
    for width, depth in CONVNEXT_STAGES:
        if layers:
            layers += [*channels_last(layer.LayerNorm()), layer.Conv2d(width, 2, stride=2)]
        else:
            layers += [layer.Conv2d(width, 4, stride=4), *channels_last(layer.LayerNorm())]
        for _ in range(depth):
            depthwise = layer.Conv2d(width, 7, padding=3, group=width)
            branch = [depthwise, *channels_last(*_mlp(width), _Gain(width))]
            layers.append(_Joined(autograd.add, branch))
    return _Stack([*layers, _mean(2, 3), layer.Linear(classes)], layer.SoftMaxCrossEntropy())


def _attend(x: Tensor) -> Tensor:
    """From each token's query, key and value, side by side."""
    count, tokens, _ = x.shape
    q, k, v = (
        autograd.transpose(part.reshape((count, tokens, VIT_HEADS, -1)), (0, 2, 1, 3))
        for part in autograd.split(x, 2, [VIT_WIDTH] * 3)
    )
    scores = q @ autograd.transpose(k, (0, 1, 3, 2)) * q.shape[-1] ** -0.5
    heads = autograd.softmax(scores, 3) @ v
    return autograd.transpose(heads, (0, 2, 1, 3)).reshape((count, tokens, VIT_WIDTH))


def vit(classes: int) -> model.Model:
    """ViT-Ti/16, with mean pooling."""
    layers = [
        layer.Conv2d(VIT_WIDTH, 16, stride=16),
        _Function(lambda x: x.reshape((x.shape[0], VIT_WIDTH, -1))),
        _permute(0, 2, 1),
    ]
    for _ in range(VIT_DEPTH):
        attention = [_TokenLinear(3 * VIT_WIDTH), _Function(_attend), _TokenLinear(VIT_WIDTH)]
        for branch in ([layer.LayerNorm(), *attention], _mlp(VIT_WIDTH)):
            layers.append(_Joined(autograd.add, branch))
    layers += [layer.LayerNorm(), _mean(1), layer.Linear(classes)]
    return _Stack(layers, layer.SoftMaxCrossEntropy())


def unet3d(classes: int) -> model.Model:
    """nnU-Net's plain network, four levels deep."""

    def once(out: int, stride: int = 1) -> list[layer.Layer]:
        conv = layer.Conv3d(out, 3, stride=stride, padding=1)
        return [conv, layer.InstanceNorm3d(), _Function(autograd.leakyrelu)]

    def level(widths: Sequence[int], stride: int) -> list[layer.Layer]:
        out, *deeper = widths
        layers = once(out, stride) + once(out)
        if deeper:
            branch = [*level(deeper, 2), layer.ConvTranspose3d(out, 2, stride=2)]
            layers += [_Joined(_concatenated, branch), *once(out), *once(out)]
        return layers

    layers = [*level(UNET3D_WIDTHS, 1), layer.Conv3d(classes, 1)]
    return _Stack(layers, layer.SoftMaxCrossEntropy())


class _Projected(layer.Layer):
    def __init__(self, branch: list[layer.Layer], shortcut: list[layer.Layer]) -> None:
        super().__init__()
        self.branch, self.shortcut = layer.Sequential(*branch), layer.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _residual_stages(
    normed: Callable[[int, int, int], list[layer.Layer]],
    widths: Sequence[int],
    kernels: tuple[int, int],
) -> list[layer.Layer]:
    """As ResNet-18's. `normed` makes a convolution and its norm, from width, kernel and stride."""
    layers: list[layer.Layer] = []
    for stage, out in enumerate(widths):
        for stride in (2 if stage else 1, 1):
            branch = [*normed(out, kernels[0], stride), layer.ReLU(), *normed(out, kernels[1], 1)]
            if stride == 1:
                layers += [_Joined(autograd.add, branch), layer.ReLU()]
            else:
                layers += [_Projected(branch, normed(out, 1, stride)), layer.ReLU()]
    return layers


def resnet3d(classes: int) -> model.Model:
    """A narrow ResNet-18 for scans, with group norm."""

    def normed(out: int, kernel: int, stride: int) -> list[layer.Layer]:
        conv = layer.Conv3d(out, kernel, stride=stride, padding=kernel // 2, bias=False)
        return [conv, layer.GroupNorm(RESNET3D_GROUPS)]

    layers = [*normed(RESNET3D_WIDTHS[0], 3, 1), layer.ReLU()]
    layers += _residual_stages(normed, RESNET3D_WIDTHS, (3, 3))
    layers += [layer.GlobalAvgPool(), layer.Linear(classes)]
    return _Stack(layers, layer.SoftMaxCrossEntropy())


def resnet1d(classes: int) -> model.Model:
    """A ResNet-18 for electrocardiograms, with 7 and 5 taps in each block."""

    def normed(out: int, kernel: int, stride: int) -> list[layer.Layer]:
        conv = layer.Conv1d(out, kernel, stride=stride, padding=kernel // 2, bias=False)
        return [conv, layer.BatchNorm1d(momentum=NORM_MOMENTUM)]

    layers = [*normed(RESNET1D_WIDTHS[0], 7, 2), layer.ReLU()]
    layers += _residual_stages(normed, RESNET1D_WIDTHS, (7, 5))
    layers += [layer.GlobalAvgPool(), layer.Linear(classes)]
    return _Stack(layers, layer.SoftMaxCrossEntropy())


_BUILDERS: dict[str, Callable[[int], model.Model]] = {
    "lenet": models.lenet,
    "resnet18": lambda classes: models.resnet18(classes, small_input=True),
    "resnet50": models.resnet50,
    "mobilenet_v2": models.mobilenet_v2,
    "vgg": vgg,
    "unet": models.unet,
    "image_to_image": image_to_image,
    "densenet": densenet,
    "efficientnet": efficientnet,
    "convnext": convnext,
    "vit": vit,
    "unet3d": unet3d,
    "resnet3d": resnet3d,
    "resnet1d": resnet1d,
}
