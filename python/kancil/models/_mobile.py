"""MobileNetV2, MobileNetV3, EfficientNet and EfficientNetV2: stages of inverted residuals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from kancil import autograd, layer
from kancil.models._base import (
    Classifier,
    Form,
    added,
    conv,
    drop_rates,
    dropping,
    head,
    norm,
    pooled,
)
from kancil.tensor import Tensor


class _Row(NamedTuple):
    """Some equal blocks, of which only the first has the stride."""

    kind: str  # a key of _CONVOLUTIONS
    count: int  # type: ignore[assignment]
    kernel: int
    stride: int
    expansion: float
    channels: int
    excites: bool = False
    activation: str | None = None  # if it is not the network's


class _Design(NamedTuple):
    stem: int
    stages: list[list[_Row]]
    features: int
    activation: str
    v3: bool = False  # hard gates, and the last convolution after the pooling


# For each kind of block, its convolutions' names, of which the last projects.
_CONVOLUTIONS = {
    "separable": ("conv_dw", "conv_pw"),
    "inverted": ("conv_pw", "conv_dw", "conv_pwl"),
    "fused": ("conv_exp", "conv_pwl"),
    "plain": ("conv",),
}


def _rounded(channels: float) -> int:
    """To a multiple of 8, and down by no more than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 * (nearest < 0.9 * channels)


class _Excite(layer.Layer):
    def __init__(self, before: int, wide: int, activation: str, v3: bool) -> None:
        narrow, self._hard = _rounded(wide / 4) if v3 else round(before / 4), v3
        self.conv_reduce = layer.Conv2d(narrow, 1, activation="relu" if v3 else activation)
        self.conv_expand = layer.Conv2d(wide, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv_expand(self.conv_reduce(autograd.globalaveragepool(x)))
        return x * (autograd.hardsigmoid(y, 1 / 6) if self._hard else autograd.sigmoid(y))


class _Block(layer.Layer):
    def __init__(self, row: _Row, before: int, design: _Design, tf: bool, drop: float) -> None:
        self._names, wide = _CONVOLUTIONS[row.kind], _rounded(before * row.expansion)
        activation = row.activation or design.activation
        for i, name in enumerate(self._names, 1):
            last, slides = i == len(self._names), name in ("conv", "conv_exp", "conv_dw")
            window = (row.kernel, row.stride) if slides else (1, 1)
            groups = wide if name == "conv_dw" else 1
            setattr(self, name, conv(row.channels if last else wide, *window, groups, tf))
            linear = last and row.kind != "plain"
            setattr(self, f"bn{i}", norm(None if linear else activation, 1e-3 if tf else 1e-5))
        self.se = _Excite(before, wide, activation, design.v3) if row.excites else None
        self._adds = row.stride == 1 and before == row.channels
        self.drop_path = dropping(drop * self._adds)

    def forward(self, x: Tensor) -> Any:
        y = x
        for i, name in enumerate(self._names, 1):
            y = self.se(y) if self.se and i == len(self._names) else y
            y = getattr(self, f"bn{i}")(getattr(self, name)(y))
        return added(y, x, self.drop_path) if self._adds else y


class MobileNet(Classifier):
    """`width` and `depth` scale the design; with `fixed_ends`, not its first and last parts.

    `tf` has the padding and the epsilon of weights that were trained in TensorFlow.
    """

    def __init__(
        self,
        form: Form,
        design: _Design,
        width: float = 1,
        depth: float = 1,
        *,
        fixed_ends: bool = False,
        tf: bool = False,
    ) -> None:
        super().__init__(form)
        before = design.stem if fixed_ends else _rounded(design.stem * width)
        eps, self._v3 = 1e-3 if tf else 1e-5, design.v3
        self.conv_stem, self.bn1 = conv(before, 3, 2, same=tf), norm(design.activation, eps)
        stages = [
            [
                row._replace(channels=_rounded(row.channels * width), stride=1 if i else row.stride)
                for row in rows
                for i in range(math.ceil(row.count * (1 if fixed else depth)))
            ]
            for number, rows in enumerate(design.stages)
            for fixed in [fixed_ends and number in (0, len(design.stages) - 1)]
        ]
        rates = drop_rates(form, sum(map(len, stages)))
        self._shrinks = [rows[0].stride > 1 for rows in stages]
        self.blocks = []
        for rows in stages:
            widths = [before, *(row.channels for row in rows)]
            pairs = zip(rows, widths, strict=False)
            self.blocks.append(
                layer.Sequential(*(_Block(*p, design, tf, next(rates)) for p in pairs))
            )
            before = widths[-1]
        self.conv_head: layer.Layer = layer.Identity()
        self.bn2: layer.Layer = layer.Identity()
        if design.v3 and not form.features_only:
            self.conv_head = layer.Conv2d(design.features, 1, activation=design.activation)
        elif not form.features_only:
            features = _rounded(design.features * (1 if fixed_ends else max(width, 1)))
            self.conv_head, self.bn2 = conv(features, 1), norm(design.activation, eps)
        self.classifier = head(form.classes)

    def _maps(self, x: Tensor) -> Iterator[Tensor]:
        x = self.bn1(self.conv_stem(x))
        for stage, shrinks in zip(self.blocks, self._shrinks, strict=True):
            if shrinks:
                yield x
            x = stage(x)
        yield x

    def _finished(self, x: Tensor) -> Any:
        return x if self._v3 else self.bn2(self.conv_head(x))

    def forward_head(self, x: Tensor) -> Any:
        if self._v3:
            return self.classifier(autograd.flatten(self.conv_head(autograd.globalaveragepool(x))))
        return self.classifier(pooled(x))


_S, _I, _F, _P = (partial(_Row, kind) for kind in _CONVOLUTIONS)

# A stage's (count, stride, channels), in MobileNetV2 and in EfficientNet, which adds a kernel.
V2_STAGES = (2, 2, 24), (3, 2, 32), (4, 2, 64), (3, 1, 96), (3, 2, 160), (1, 1, 320)
_B0_STAGES = (
    (2, 2, 24, 3),
    (2, 2, 40, 5),
    (3, 2, 80, 3),
    (3, 1, 112, 5),
    (4, 2, 192, 5),
    (1, 1, 320, 3),
)
_V2 = _Design(
    32, [[_S(1, 3, 1, 1, 16)], *([_I(n, 3, s, 6, c)] for n, s, c in V2_STAGES)], 1280, "relu6"
)
_B0 = _Design(
    32,
    [[_S(1, 3, 1, 1, 16, True)], *([_I(n, k, s, 6, c, True)] for n, s, c, k in _B0_STAGES)],
    1280,
    "swish",
)
_V3_LARGE = [
    [_S(1, 3, 1, 1, 16, False, "relu")],
    [_I(1, 3, 2, 4, 24, False, "relu"), _I(1, 3, 1, 3, 24, False, "relu")],
    [_I(3, 5, 2, 3, 40, True, "relu")],
    [_I(1, 3, 2, 6, 80), _I(1, 3, 1, 2.5, 80), _I(2, 3, 1, 2.3, 80)],
    [_I(2, 3, 1, 6, 112, True)],
    [_I(3, 5, 2, 6, 160, True)],
    [_P(1, 1, 1, 1, 960)],
]
_V3_SMALL = [
    [_S(1, 3, 2, 1, 16, True, "relu")],
    [_I(1, 3, 2, 4.5, 24, False, "relu"), _I(1, 3, 1, 3.67, 24, False, "relu")],
    [_I(1, 5, 2, 4, 40, True), _I(2, 5, 1, 6, 40, True)],
    [_I(2, 5, 1, 3, 48, True)],
    [_I(3, 5, 2, 6, 96, True)],
    [_P(1, 1, 1, 1, 576)],
]
_V3 = {
    "large": _Design(16, _V3_LARGE, 1280, "hardswish", True),
    "small": _Design(16, _V3_SMALL, 1024, "hardswish", True),
}
# EfficientNet's width and depth, from b0 up.
_SCALES = (1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1)


def _second(counts: tuple[int, ...], channels: tuple[int, ...]) -> _Design:
    """EfficientNetV2."""
    kinds = (_P, 1, 1), (_F, 2, 4), (_F, 2, 4), (_I, 2, 4), (_I, 1, 6), (_I, 2, 6), (_I, 1, 6)
    rows = zip(kinds, counts, channels, strict=False)
    stages = [[row(n, 3, stride, wider, c, row is _I)] for (row, stride, wider), n, c in rows]
    return _Design(channels[0], stages, 1280, "swish")


_SECOND = {
    "s": _second((2, 4, 4, 6, 9, 15), (24, 48, 64, 128, 160, 256)),
    "m": _second((3, 5, 5, 7, 14, 18, 5), (24, 48, 80, 160, 176, 304, 512)),
    "l": _second((4, 7, 7, 10, 19, 25, 7), (32, 64, 96, 192, 224, 384, 640)),
}
_ALSO_IN_TF = {
    **{
        f"mobilenetv3_{size}_{percent:03}": partial(MobileNet, design=design, width=percent / 100)
        for size, design in _V3.items()
        for percent in (75, 100)
    },
    **{
        f"efficientnet_b{i}": partial(MobileNet, design=_B0, width=width, depth=depth)
        for i, (width, depth) in enumerate(_SCALES)
    },
    **{f"efficientnetv2_{size}": partial(MobileNet, design=d) for size, d in _SECOND.items()},
}
FAMILY = {
    **{
        f"mobilenetv2_{percent:03}": partial(MobileNet, design=_V2, width=percent / 100)
        for percent in (35, 50, 75, 100, 140)
    },
    "mobilenetv2_110d": partial(MobileNet, design=_V2, width=1.1, depth=1.2, fixed_ends=True),
    "mobilenetv2_120d": partial(MobileNet, design=_V2, width=1.2, depth=1.4, fixed_ends=True),
    "mobilenetv3_small_050": partial(MobileNet, design=_V3["small"], width=0.5, fixed_ends=True),
    **_ALSO_IN_TF,
    **{f"tf_{name}": partial(make, tf=True) for name, make in _ALSO_IN_TF.items()},
}
