"""The networks in Kancil: those of `kancil.models`, and three more as a user would write them."""

from collections.abc import Callable

from benchmarks.networks import NETWORKS, VGG_STAGES
from kancil import autograd, layer, model, models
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


def _conv(out: int, kernel: int, stride: int = 1) -> layer.Layer:
    return layer.Conv2d(out, kernel, stride=stride, padding=kernel // 2, bias=False)


def _norm_relu() -> list[layer.Layer]:
    return [layer.BatchNorm2d(momentum=0.1), layer.ReLU()]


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
            layers.append(_Joined(lambda x, new: autograd.cat([x, new], 1), branch))
            width += 12
    layers += [*_norm_relu(), layer.GlobalAvgPool(), layer.Linear(classes)]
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
}
