"""What values a network's tensors take, and how much its outputs feel an error in each.

The gradient of a random projection of the outputs tells that for all tensors at once: an error e
where the gradient is g adds (g e)^2 to the outputs' expected squared error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kancil import autograd
from kancil._engine.mode import setting
from kancil.device import Device
from kancil.inference._network import Array, Network
from kancil.sonnx._backend import SingaRep
from kancil.sonnx._node import as_tensor
from kancil.sonnx._steps import Run
from kancil.tensor import Tensor, float32, from_numpy

_SAMPLED = 1 << 17  # values of each tensor
_SHARES = np.geomspace(1, 1 / 16, 25)  # of the widest range, that are tried
_USUAL_SHARE, _BEYOND_USUAL = 90, 2  # a range is at most twice what holds 90% of the samples
_FAR_SHARE, _BEYOND_FAR = 99.9, 16  # and at most 16 times what holds all but a few values


def _limit(sizes: Array) -> float:
    """Samples of a larger size are outliers."""
    return float(_BEYOND_USUAL * np.percentile(sizes, _USUAL_SHARE, method="lower") or np.inf)


class Grid(NamedTuple):
    scale: np.float32
    zero: int
    damage: float  # to the outputs, as a share of their squares. NaN if nothing tells it

    def rounded(self, x: Array) -> Array:
        return np.asarray(np.rint(x / self.scale).clip(-self.zero, 255 - self.zero) * self.scale)


@dataclass
class Seen:
    """Of one tensor."""

    values: list[Array] = field(default_factory=list)
    weights: list[Array] = field(default_factory=list)
    ends: list[Array] = field(default_factory=list)  # each sample's least and largest value
    # For each sample and channel, sums of 1, the values, their squares and the gradient's squares.
    sums: dict[int, list[Array]] = field(default_factory=dict)

    def add(self, x: Tensor, slope: Tensor, count: int, rng: np.random.Generator) -> None:
        if x.ndim() < 2:
            x, slope = x.reshape(1, -1), slope.reshape(1, -1)
        values, squares = x.numpy(), slope * slope
        picks = rng.integers(values.size, size=count) if count < values.size else slice(None)
        self.values.append(values.ravel()[picks])
        self.weights.append(squares.numpy().ravel()[picks] * (values.size / len(self.values[-1])))
        rows = values.reshape(len(values), -1)
        self.ends.append(np.stack([rows.min(1), rows.max(1)], 1))
        for axis in self.sums:
            others = [i for i in range(1, x.ndim()) if i != axis % x.ndim()]
            parts = [(t.sum(others) if others else t).numpy() for t in (x, x * x, squares)]
            ones = np.full_like(parts[0], values.size / parts[0].size)
            self.sums[axis].append(np.stack([ones, *parts], 1))

    def moments(self, axis: int) -> tuple[Array, Array, Array]:
        """Each channel's mean and variance, and the sum of its gradient's squares."""
        sums, sizes = np.concatenate(self.sums[axis]), np.abs(np.concatenate(self.ends)).max(1)
        count, total, squares = sums[sizes <= _limit(sizes), :3].sum(0, dtype=float)
        slopes = sums[:, 3].sum(0, dtype=float)
        return total / count, np.maximum(squares / count - (total / count) ** 2, 0), slopes

    def grid(self, energy: float) -> Grid:
        """The one that harms the outputs least, within a range that outliers cannot stretch."""
        values, weights, ends = map(np.concatenate, (self.values, self.weights, self.ends))
        ends = np.maximum(ends * (-1, 1), 0)
        far = (
            np.percentile(np.abs(values[values != 0]), _FAR_SHARE, method="lower")
            if values.any()
            else 0
        )
        limit = min(_limit(ends.max(1)), _BEYOND_FAR * far or np.inf)
        low, high = np.minimum(ends.max(0), limit)
        inside = (values != 0) & (np.abs(values) <= limit)
        values, weights = values[inside], weights[inside]
        # A value that no gradient reached may matter for the next input.
        steady = weights + (weights.mean() if weights.any() else 1)
        # Zeros tell no range, and a threshold or an argmax passes no gradient.
        energy = energy if weights.any() else math.nan

        def fitted(below: float, above: float) -> tuple[float, float, float, Grid]:
            scale = np.float32(max((below + above) / 255, 1e-20) if below + above else 1)
            grid = Grid(scale, round(below / scale), 0)
            errors = (grid.rounded(values) - values) ** 2
            return (
                float(errors @ steady),
                below,
                above,
                grid._replace(damage=float(errors @ weights) / energy),
            )

        above = min(fitted(low, high * share) for share in _SHARES)[2]
        return min(fitted(low * share, above) for share in _SHARES[: None if low else 1])[3]


def observe(
    net: Network, axes: dict[str, set[int]], chunks: Sequence[Sequence[Array]], device: Device
) -> tuple[dict[str, Seen], float]:
    """For the tensors in `axes`, which has their channel axes. Also the outputs' squares."""
    seen = {name: Seen(sums={axis: [] for axis in each}) for name, each in axes.items()}
    rep, rng, spreads = SingaRep(net.proto(), device), np.random.default_rng(0), list[Array]()
    for chunk in chunks:
        with autograd.enable_grad(), setting("training", False):
            given = {k: from_numpy(x, device) for k, x in zip(net.inputs, chunk, strict=True)}
            found = rep._body.run(given, [*net.outputs, *seen], Run(device, False))
            results = [as_tensor(y, device) for y in found]
            outputs = [y for y in results[: len(net.outputs)] if y.dtype == float32]
            tensors = dict(zip(seen, results[len(net.outputs) :], strict=True))
            signs = [from_numpy(rng.choice([-1.0, 1.0], y.shape), device) for y in outputs]
            if not outputs:
                raise ValueError("quantize: needs a float output, by which to judge the damage")
            total = autograd.sum(*((y * r).sum() for y, r in zip(outputs, signs, strict=True)))
            tensors = {name: t for name, t in tensors.items() if t._edge() and t.size()}
            slopes = autograd.grad(total, [*tensors.values()])
        spreads.append(_spreads([y.numpy() for y in outputs]))
        for (name, t), slope in zip(tensors.items(), slopes, strict=True):
            seen[name].add(t.data, slope.data, _SAMPLED // len(chunks) + 1, rng)
            if not np.isfinite(seen[name].ends[-1]).all():
                raise ValueError("quantize: the float network makes NaN or infinity of the batches")
    sizes = np.concatenate(spreads)
    energy = float(np.square(np.minimum(sizes, _limit(sizes))).sum())
    return {name: x for name, x in seen.items() if x.values}, energy or 1.0


def _spreads(outputs: Sequence[Array]) -> Array:
    """Each sample's norm. A shift of all of an output, as of logits, does not count."""
    count = math.gcd(*(len(y) if y.ndim > 1 else 1 for y in outputs))
    rows = [y.astype(float).reshape(count, -1) for y in outputs]
    centred = [y - y.mean(1, keepdims=True) if y.shape[1] > 8 else y for y in rows]
    return np.asarray(np.linalg.norm(np.concatenate(centred, 1), axis=1))
