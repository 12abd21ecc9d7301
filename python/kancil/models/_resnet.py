"""ResNet, ResNeXt and their wide, "d" and squeeze-excite forms."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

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


class _Excite(layer.Layer):
    def __init__(self, channels: int) -> None:
        self.fc1 = layer.Conv2d(max(8, (channels // 16 + 4) // 8 * 8), 1, activation="relu")
        self.fc2 = layer.Conv2d(channels, 1, activation="logistic")

    def forward(self, x: Tensor) -> Any:
        return x * self.fc2(self.fc1(autograd.globalaveragepool(x)))


class _Residual(layer.Layer):
    """`plan` has each convolution's channels, kernel, stride and groups."""

    def __init__(
        self,
        plan: list[tuple[int, int, int, int]],
        shortcut: layer.Layer | None,
        excites: bool,
        drop: float,
    ) -> None:
        self._depth = len(plan)
        for i, (channels, kernel, stride, groups) in enumerate(plan, 1):
            setattr(self, f"conv{i}", conv(channels, kernel, stride, groups))
            setattr(self, f"bn{i}", norm("relu" if i < len(plan) else None))
        self.se = _Excite(plan[-1][0]) if excites else None
        self.downsample, self.drop_path = shortcut, dropping(drop)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self._depth + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(y))
        y = self.se(y) if self.se else y
        return autograd.relu(added(y, self.downsample(x) if self.downsample else x, self.drop_path))


def _shortcut(channels: int, stride: int, pools: bool) -> layer.Layer:
    if not pools:
        return layer.Sequential(conv(channels, 1, stride), norm())
    pool = layer.AvgPool2d(2, ceil_mode=True) if stride > 1 else layer.Identity()
    return layer.Sequential(pool, conv(channels, 1), norm())


class ResNet(Classifier):
    """`width` is that of a group in the first bottlenecks, or 0 for blocks of two 3x3.

    The `deep` form has three convolutions for a stem, and pools before a shortcut's.
    """

    def __init__(
        self,
        form: Form,
        depths: tuple[int, ...],
        width: int = 64,
        groups: int = 1,
        *,
        deep: bool = False,
        excites: bool = False,
        small: bool = False,
    ) -> None:
        super().__init__(form)
        self._small = small
        self.conv1: layer.Layer = conv(64, 3) if small else conv(64, 7, 2)
        if deep:
            first, second = (
                [conv(32, 3, stride), norm("relu"), layer.Identity()] for stride in (2, 1)
            )
            self.conv1 = layer.Sequential(*first, *second, conv(64, 3))
        self.bn1, rates = norm("relu"), drop_rates(form, sum(depths))
        for i, depth in enumerate(depths):
            blocks, inner, out = list[_Residual](), width * groups << i, (256 if width else 64) << i
            for stride in [2 if i else 1] + [1] * (depth - 1):
                plan = [(out, 3, stride, 1), (out, 3, 1, 1)]
                if width:
                    plan = [(inner, 1, 1, 1), (inner, 3, stride, groups), (out, 1, 1, 1)]
                projects = not blocks and (width or i)
                shortcut = _shortcut(out, stride, deep) if projects else None
                blocks.append(_Residual(plan, shortcut, excites, next(rates)))
            setattr(self, f"layer{i + 1}", layer.Sequential(*blocks))
        self.fc = head(form.classes)

    def _maps(self, x: Tensor) -> Iterator[Tensor]:
        x = self.bn1(self.conv1(x))
        if not self._small:
            yield x
            x = autograd.max_pool(x, 3, stride=2, padding=1)
        for i in range(1, 5):
            yield (x := getattr(self, f"layer{i}")(x))

    def forward_head(self, x: Tensor) -> Any:
        return self.fc(pooled(x))


_SIZES = {
    18: ((2, 2, 2, 2), 0),
    26: ((2, 2, 2, 2), 64),
    34: ((3, 4, 6, 3), 0),
    50: ((3, 4, 6, 3), 64),
    101: ((3, 4, 23, 3), 64),
    152: ((3, 8, 36, 3), 64),
    200: ((3, 24, 36, 3), 64),
}
_GROUPED = (50, 32, 4), (101, 32, 4), (101, 32, 8), (101, 32, 16), (101, 32, 32), (101, 64, 4)


def _sized(size: int, **options: Any) -> partial[ResNet]:
    return partial(
        ResNet, depths=_SIZES[size][0], width=options.pop("width", _SIZES[size][1]), **options
    )


FAMILY = {
    **{f"resnet{n}": _sized(n) for n in _SIZES},
    **{f"resnet{n}d": _sized(n, deep=True) for n in _SIZES},
    **{f"wide_resnet{n}_2": _sized(n, width=128) for n in (50, 101)},
    **{f"resnext{n}_{g}x{w}d": _sized(n, groups=g, width=w) for n, g, w in _GROUPED},
    **{f"seresnet{n}": _sized(n, excites=True) for n in (18, 34, 50, 101, 152)},
    **{
        f"seresnext{n}_{g}x{w}d": _sized(n, groups=g, width=w, excites=True)
        for n, g, w in _GROUPED[:3]
    },
}
