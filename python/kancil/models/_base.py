"""What the ready-made networks share."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil import autograd, layer
from kancil.model import Model
from kancil.model._stepping import check_optimizer
from kancil.models._config import Inputs
from kancil.tensor import Tensor


class Form(NamedTuple):
    """What may differ between two networks of one architecture."""

    name: str
    classes: int
    channels: int | None = None
    features_only: bool = False
    drop_path: float = 0


class Network(Model):
    def train_one_batch(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        check_optimizer(self)
        loss = self.loss(out := self.forward(x), y)
        self.optimizer(loss)
        return out, loss

    def loss(self, out: Tensor, y: Tensor) -> Tensor:
        """The cross-entropy. Assign another function of (output, target) to train on that."""
        return autograd.softmax_cross_entropy(out, y)


class Classifier(Network):
    """What `create` and the other classifiers' functions return.

    `preprocessing` has the `mean`, `std`, `side`, `crop` and `interpolation` of its weights.
    """

    preprocessing = Inputs()
    _pooling = "avg"  # timm's word for it
    _settled = True  # whether its parameters are on the device of its first input

    def __init__(self, form: Form) -> None:
        self._form, self.num_classes = form, form.classes

    def _maps(self, x: Tensor) -> Iterator[Tensor]:
        raise NotImplementedError

    def _finished(self, x: Tensor) -> Any:
        return x

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            return x
        if self._form.channels and x.shape[1:2] != (self._form.channels,):
            raise ValueError(
                f"{self._form.name}: it was made with in_channels={self._form.channels}, "
                f"but the input has shape {x.shape}"
            )
        if not self._settled:
            self.device_check(x, *self._held_tensors().values())
            self._settled = True
        return x

    def feature_maps(self, x: Tensor) -> list[Tensor]:
        """The last map of each size, from the largest down. A ViT gives its last three blocks'."""
        return list(self._maps(self._checked(x)))

    def forward_features(self, x: Tensor) -> Any:
        """What the head is given, before pooling: a map, or a ViT's tokens."""
        for y in self._maps(self._checked(x)):  # noqa: B007
            pass
        return self._finished(y)

    def forward_head(self, x: Tensor) -> Any:
        """The logits from `forward_features`, or with num_classes=0, the pooled features."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Any:
        if self._form.features_only:
            return self.feature_maps(x)
        return self.forward_head(self.forward_features(x))

    def preprocess(self, *paths: str | os.PathLike[str]) -> NDArray[np.float32]:
        """Image files as a batch: resized, cropped and normalized as its weights expect."""
        from kancil.data._images import centre_cropped

        given, channels = self.preprocessing, self._form.channels or 3
        if channels not in (1, 3) or not paths:
            raise ValueError(
                f"preprocess: needs files, for 1 or 3 channels, not {len(paths)} for {channels}"
            )
        how = (channels, given.side, given.side), given.crop, given.interpolation, given.squashes
        pixels = np.stack([centre_cropped(path, *how) for path in paths]).astype(np.float32)
        mean, std = (np.array(x, np.float32).reshape(channels, -1).mean(1) for x in given[:2])
        return (pixels / 255 - mean[:, None, None]) / std[:, None, None]  # type: ignore[no-any-return]


def conv(
    channels: int, kernel: int, stride: int = 1, group: int = 1, same: bool = False
) -> layer.Conv2d:
    """`same` is TensorFlow's padding."""
    padding = "same_upper" if same else kernel // 2
    return layer.Conv2d(channels, kernel, stride=stride, padding=padding, group=group, bias=False)


def norm(activation: str | None = None, eps: float = 1e-5) -> layer.BatchNorm2d:
    return layer.BatchNorm2d(momentum=0.1, activation=activation, eps=eps)


def pooled(x: Tensor) -> Tensor:
    return autograd.flatten(autograd.globalaveragepool(x))


def head(classes: int) -> layer.Layer:
    return layer.Linear(classes) if classes else layer.Identity()


def drop_rates(form: Form, blocks: int) -> Iterator[float]:
    """From 0 in the first block up to `drop_path` in the last."""
    return (form.drop_path * i / max(blocks - 1, 1) for i in range(blocks))


def dropping(rate: float) -> layer.Layer | None:
    return layer.DropPath(rate) if rate else None


def added(branch: Tensor, x: Tensor, drop: layer.Layer | None) -> Any:
    return (drop(branch) if drop else branch) + x
