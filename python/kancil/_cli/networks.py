"""The classifiers that `--model` names."""

from collections.abc import Callable

from kancil import autograd, layer, model, models
from kancil.tensor import Tensor

_SMALL_IMAGE = 64


class _ConvNet(model.Model):
    """Three convolutions with batch norm, two poolings and two dense layers."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.features = layer.Sequential(
            _block(32), layer.MaxPool2d(2), _block(32), _block(64), layer.MaxPool2d(2)
        )
        self.classifier = layer.Sequential(
            layer.Flatten(), layer.Linear(128), layer.ReLU(), layer.Linear(num_classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.classifier(self.features(x))
        return scores

    def train_one_batch(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y, label_smoothing=0.1)
        self.optimizer(loss)
        return out, loss


def _block(channels: int) -> layer.Layer:
    return layer.Sequential(
        layer.Conv2d(channels, 3, padding=1, bias=False),
        layer.BatchNorm2d(momentum=0.1),
        layer.ReLU(),
    )


# Each takes the number of classes and the longest side of an image.
NETWORKS: dict[str, Callable[[int, int], model.Model]] = {
    "convnet": lambda classes, _: _ConvNet(classes),
    "lenet": lambda classes, _: models.lenet(classes),
    "resnet18": lambda classes, side: models.resnet18(classes, small_input=side <= _SMALL_IMAGE),
    "resnet50": lambda classes, _: models.resnet50(classes),
    "mobilenet_v2": lambda classes, _: models.mobilenet_v2(classes),
}
