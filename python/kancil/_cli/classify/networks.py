"""The classifiers that `--model` names."""

import warnings
from collections.abc import Callable

import numpy as np

from kancil import autograd, device, layer, model, models
from kancil._checkpoint import files
from kancil._cli.text import dimensions
from kancil._ranks import World
from kancil.models._base import Network
from kancil.models._config import Inputs, inputs_of, network_of
from kancil.models._create import default_weights
from kancil.models._weight_files import read_config
from kancil.tensor import Tensor

SMALL_IMAGE = 64
IMAGENET = "imagenet"


class _ConvNet(Network):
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

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        return autograd.softmax_cross_entropy(out, y, label_smoothing=0.1)


def _block(channels: int) -> layer.Layer:
    return layer.Sequential(
        layer.Conv2d(channels, 3, padding=1, bias=False),
        layer.BatchNorm2d(momentum=0.1),
        layer.ReLU(),
    )


# Each takes the number of classes and whether to take a form for small images.
NETWORKS: dict[str, Callable[[int, bool], model.Model]] = {
    "convnet": lambda classes, _: _ConvNet(classes),
    "lenet": lambda classes, _: models.lenet(classes),
    "resnet18": lambda classes, small: models.resnet18(classes, small_input=small),
    "resnet50": lambda classes, _: models.resnet50(classes),
    "mobilenet_v2": lambda classes, _: models.mobilenet_v2(classes),
}


def is_classifier(name: str) -> bool:
    return name in NETWORKS or name in models.names()


def build(
    name: str,
    classes: int,
    shape: tuple[int, ...],
    pretrained: bool,
    dev: device.Device,
    adapt: Callable[[model.Model, int, device.Device], model.Model],
    memory_limit: float | None = None,
) -> model.Model:
    """The network, with its parameters made, in eval mode."""
    if name in NETWORKS:
        net = NETWORKS[name](classes, max(shape[1:]) <= SMALL_IMAGE and not pretrained)
    else:
        net = models.create(name, num_classes=classes, in_channels=shape[0])
    net = adapt(net, classes, dev)
    try:
        x = Tensor((2, *shape), dev)
        net.compile([x], is_train=False, use_graph=bool(memory_limit), memory_limit=memory_limit)
    except ValueError as error:
        raise ValueError(f"{name} cannot train on {dimensions(shape)} images: {error}") from error
    return net


def head(net: model.Model) -> layer.Linear:
    return [x for x in net._descendants() if isinstance(x, layer.Linear)][-1]


def _weights(name: str, source: str) -> str:
    if source != IMAGENET:
        return source
    if weights := default_weights("mobilenetv2_100" if name == "mobilenet_v2" else name):
        return weights
    raise ValueError(f"--pretrained knows no ImageNet weights; for {name}, give it a SOURCE")


def described(name: str | None, source: str, job: World) -> tuple[str | None, Inputs]:
    """The network and the inputs that some weights are for. Only rank 0 need have them."""
    names, config = [None, *NETWORKS, *models.names()], {}
    source = _weights(name or "resnet18", source)
    with files.naming("--pretrained", source):
        if job.rank == 0:
            config = read_config(source)
        mean, std, side, *_ = inputs_of(config, Inputs())
    known = network_of(config) if network_of(config) in names else None
    facts = np.array([names.index(known), side, *mean, *std])
    index, side, *values = job.from_first(facts, "the weights' configuration").tolist()
    return name or names[int(index)], Inputs(tuple(values[:3]), tuple(values[3:]), int(side))


def start_from(net: model.Model, name: str, source: str) -> None:
    """Loads pretrained weights. The head starts at zero, so it sends no noise back into them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fresh head")
        models.load_pretrained(getattr(net, "body", net), _weights(name, source))
    for parameter in head(net).get_params().values():
        parameter.set_value(0.0)
