"""ConvNeXt and ConvNeXt V2."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from kancil import autograd, layer
from kancil.layer._base import parameter
from kancil.models._base import Classifier, Form, added, drop_rates, dropping, head, pooled
from kancil.tensor import Tensor
from kancil.tensor._math import unary

_EPS = 1e-6
_LAST, _FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class _ChannelNorm(layer.LayerNorm):
    def _parameter_shape(self, x: Tensor) -> tuple[int, ...]:
        return x.shape[1:2]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(_LAST)).transpose(_FIRST)


class _ResponseNorm(layer.Layer):
    """Weighs each channel of (N, H, W, C) by its length against the others'."""

    def initialize(self, x: Tensor) -> None:
        self.weight, self.bias = parameter(x, x.shape[-1:]), parameter(x, x.shape[-1:])

    def forward(self, x: Tensor) -> Tensor:
        length = unary("root", (x**2).sum((1, 2), keepdims=True))
        return x * (self.weight * length / (length.mean(-1, keepdims=True) + _EPS) + 1) + self.bias


class Mlp(layer.Layer):
    def __init__(self, width: int, normalizes: bool = False) -> None:
        self.fc1, self.grn = layer.Linear(4 * width), _ResponseNorm() if normalizes else None
        self.fc2 = layer.Linear(width)

    def forward(self, x: Tensor) -> Any:
        x = autograd.gelu(self.fc1(x))
        return self.fc2(self.grn(x) if self.grn else x)


class _Block(layer.Layer):
    def __init__(self, width: int, v2: bool, drop: float) -> None:
        self.conv_dw = layer.Conv2d(width, 7, padding=3, group=width)
        self.norm, self.mlp = layer.LayerNorm(eps=_EPS), Mlp(width, v2)
        self.drop_path = dropping(drop)

    def initialize(self, x: Tensor) -> None:
        self.gamma = None if self.mlp.grn else parameter(x, x.shape[1:2]).set_value(1e-6)

    def forward(self, x: Tensor) -> Any:
        y = self.mlp(self.norm(self.conv_dw(x).transpose(_LAST)))
        return added((y * self.gamma if self.gamma else y).transpose(_FIRST), x, self.drop_path)


class _InTurn(layer.Layer):
    """A Sequential whose layers have names."""

    def __init__(self, **layers: layer.Layer) -> None:
        self._order = tuple(layers)
        self.register_layers(layers)

    def forward(self, x: Tensor) -> Any:
        for name in self._order:
            x = getattr(self, name)(x)
        return x


class ConvNeXt(Classifier):
    def __init__(self, form: Form, depths: tuple[int, ...], width: int, v2: bool) -> None:
        super().__init__(form)
        self.stem = layer.Sequential(layer.Conv2d(width, 4, stride=4), _ChannelNorm(eps=_EPS))
        stages, rates = list[_InTurn](), drop_rates(form, sum(depths))
        for i, depth in enumerate(depths):
            halving = [_ChannelNorm(eps=_EPS), layer.Conv2d(width << i, 2, stride=2)] if i else []
            blocks = layer.Sequential(*(_Block(width << i, v2, next(rates)) for _ in range(depth)))
            stages.append(_InTurn(downsample=layer.Sequential(*halving), blocks=blocks))
        self.stages = layer.Sequential(*stages)
        self.head: layer.Layer = layer.Identity()
        if not form.features_only:
            self.head = _InTurn(norm=layer.LayerNorm(eps=_EPS), fc=head(form.classes))

    def _maps(self, x: Tensor) -> Iterator[Tensor]:
        x = self.stem(x)
        for stage in self.stages:
            yield (x := stage(x))

    def forward_head(self, x: Tensor) -> Any:
        return self.head(pooled(x))


_SIZES = {
    "atto": ((2, 2, 6, 2), 40),
    "femto": ((2, 2, 6, 2), 48),
    "pico": ((2, 2, 6, 2), 64),
    "nano": ((2, 2, 8, 2), 80),
    "tiny": ((3, 3, 9, 3), 96),
    "small": ((3, 3, 27, 3), 96),
    "base": ((3, 3, 27, 3), 128),
    "large": ((3, 3, 27, 3), 192),
    "xlarge": ((3, 3, 27, 3), 256),
}
FAMILY = {
    f"convnext{'v2' * v2}_{size}": partial(ConvNeXt, depths=depths, width=width, v2=v2)
    for v2 in (False, True)
    for size, (depths, width) in _SIZES.items()
    if not (v2 and size == "xlarge")
}
