"""The vision transformer."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil import autograd, layer
from kancil.layer._base import check_rank, parameter
from kancil.models._base import Classifier, Form, added, drop_rates, dropping, head
from kancil.models._convnext import Mlp
from kancil.tensor import Tensor
from kancil.tensor._indexing import constant

_EPS = 1e-6


def _resizing(old: int, new: int) -> NDArray[Any]:
    """Along one axis, as a matrix: bicubic, with a filter that widens to shrink."""
    step = old / new
    t = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * step) / max(step, 1)
    weights = np.where(t < 1, (1.5 * t - 2.5) * t * t + 1, -0.5 * (t - 1) * (t - 2) ** 2 * (t < 2))
    return weights / weights.sum(1, keepdims=True)  # type: ignore[no-any-return]


class _Patches(layer.Layer):
    def __init__(self, width: int, patch: int) -> None:
        self.proj = layer.Conv2d(width, patch, stride=patch)

    def forward(self, x: Tensor) -> Any:
        return self.proj(x).flatten(2).swapaxes(1, 2)


class _Attention(layer.Layer):
    def __init__(self, width: int) -> None:
        self.qkv, self.proj = layer.Linear(3 * width), layer.Linear(width)

    def forward(self, x: Tensor) -> Any:
        qkv = self.qkv(x).reshape(*x.shape[:2], 3, x.shape[2] // 64, 64).transpose((2, 0, 3, 1, 4))
        return self.proj(autograd.attention(*qkv.unbind()).swapaxes(1, 2).flatten(2))


class _Block(layer.Layer):
    def __init__(self, width: int, drop: float) -> None:
        self.norm1, self.attn = layer.LayerNorm(eps=_EPS), _Attention(width)
        self.norm2, self.mlp, self.drop_path = layer.LayerNorm(eps=_EPS), Mlp(width), dropping(drop)

    def forward(self, x: Tensor) -> Any:
        x = added(self.attn(self.norm1(x)), x, self.drop_path)
        return added(self.mlp(self.norm2(x)), x, self.drop_path)


class ViT(Classifier):
    """Its position table is for images of `side`, and is resized for others."""

    _pooling = "token"

    def __init__(self, form: Form, width: int, depth: int, patch: int, side: int) -> None:
        super().__init__(form)
        self._width, self._patch, self._cells = width, patch, side // patch
        self.preprocessing = self.preprocessing._replace(side=side)
        self.patch_embed = _Patches(width, patch)
        self.blocks = layer.Sequential(*(_Block(width, rate) for rate in drop_rates(form, depth)))
        self.norm = layer.Identity() if form.features_only else layer.LayerNorm(eps=_EPS)
        self.head = head(form.classes)

    def initialize(self, x: Tensor) -> None:
        check_rank(self, x, 4)
        self.cls_token = parameter(x, (1, 1, self._width)).gaussian(0, 1e-6)
        self.pos_embed = parameter(x, (1, 1 + self._cells**2, self._width)).gaussian(0, 0.02)

    def _positions(self, rows: int, columns: int) -> Tensor:
        old, table = self._cells, self.pos_embed
        if rows == columns == old:
            return table
        down, across = (constant("vit", _resizing(old, n), table) for n in (rows, columns))
        grid = across @ (down @ table[:, 1:].reshape(old, -1)).reshape(rows, old, -1)
        return autograd.cat([table[:, :1], grid.reshape(1, rows * columns, -1)], 1)

    def _tokens(self, x: Tensor) -> Iterator[Tensor]:
        """After each block."""
        if not self._initialized:  # if another method than forward comes first
            self.initialize(x)
        check_rank(self, x, 4)
        if any(n % self._patch for n in x.shape[2:]):
            raise ValueError(
                f"{self._form.name}: height and width must be multiples of {self._patch}, "
                f"not {x.shape[2:]}"
            )
        first = autograd.expand(self.cls_token, (len(x), 1, self._width))
        y = autograd.cat([first, self.patch_embed(x)], 1)
        y += self._positions(*(n // self._patch for n in x.shape[2:]))
        for block in self.blocks:
            yield (y := block(y))

    def _maps(self, x: Tensor) -> Iterator[Tensor]:
        for y in deque(self._tokens(x), 3):
            grid = (n // self._patch for n in x.shape[2:])
            yield y[:, 1:].swapaxes(1, 2).reshape(len(x), self._width, *grid)

    def forward_features(self, x: Tensor) -> Any:
        return self.norm(deque(self._tokens(self._checked(x)), 1)[0])

    def forward_head(self, x: Tensor) -> Any:
        return self.head(x.select(1, 0))


# The width, the depth, and the patches that it comes with.
_SIZES = {
    "tiny": (192, 12, [16]),
    "small": (384, 12, [8, 16, 32]),
    "base": (768, 12, [8, 16, 32]),
    "large": (1024, 24, [16, 32]),
}
FAMILY = {
    f"{family}_{size}_patch{patch}_{side}": partial(
        ViT, width=width, depth=depth, patch=patch, side=side
    )
    for family in ("vit", "deit")
    for size, (width, depth, patches) in _SIZES.items()
    for patch in patches
    for side in (224, 384)
    if (
        (patch, side) != (8, 384) if family == "vit" else (patch, side) == (16, 224) and depth == 12
    )
}
