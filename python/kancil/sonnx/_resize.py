"""Importing Resize: along each axis, every output is a weighted sum of a few inputs."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from kancil import autograd
from kancil._engine import checks
from kancil._engine.dispatch import check_size
from kancil._engine.ir import Spec
from kancil._ops.pool import Upsample
from kancil.sonnx._node import Array, Call, Function, like
from kancil.tensor import Tensor, float32
from kancil.tensor._base import call


class _Axis(NamedTuple):
    old: int
    new: int
    scale: float
    crop: tuple[float, float] = (0, 1)


def _mode(n: Call) -> str:
    mode = n.get("mode", "nearest").replace("bilinear", "linear")
    return checks.choice(n.op, "mode", mode, ("nearest", "linear", "cubic"))


def _transform(n: Call) -> str:
    default = "asymmetric" if n.opset < 11 else "half_pixel"
    return str(n.get("coordinate_transformation_mode", default))


def _axes(n: Call) -> list[_Axis]:
    shape, old = n.operand(0).shape, n.opset < 11
    chosen = [checks.axis(n.op, axis, shape) for axis in n.get("axes", range(len(shape)))]
    lengths = [shape[axis] for axis in chosen]
    scales, sizes = n.setting(1 if old else 2, "scales"), n.setting(3, "")
    if len(sizes or scales or ()) != len(chosen) or min(sizes or scales) <= 0 or 0 in lengths[1:]:
        raise ValueError(f"needs a positive scale or size for each of the axes {chosen} of {shape}")
    crops = [(0.0, 1.0)] * len(chosen)
    if _transform(n) == "tf_crop_and_resize":
        roi = n.setting(1, "", [])
        crops = list(zip(roi[: len(chosen)], roi[len(chosen) :], strict=True))
    policy = n.get("keep_aspect_ratio_policy", "stretch")
    if not sizes:
        # In float32, as exporters and other runtimes find it: 10 * 0.7 is 7.
        sizes = [int(np.float32(m) * np.float32(s)) for m, s in zip(lengths, scales, strict=True)]
    else:
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(chosen)
            sizes = [math.floor(length * scales[0] + 0.5) for length in lengths]
    axes = [_Axis(length, length, 1) for length in shape]
    for i, axis in enumerate(chosen):
        axes[axis] = _Axis(lengths[i], sizes[i], scales[i], crops[i])
    check_size(n.op, Spec(tuple(axis.new for axis in axes)))
    return axes


def _coordinates(transform: str, axis: _Axis) -> Array:
    """Where each output lies in the input."""
    old, new, scale, (begin, end) = axis
    out = np.arange(new, dtype=np.float64)
    centred = (out + 0.5) / scale - 0.5
    across = out * (old - 1) / max(new - 1, 1)
    rules = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (old - new / scale) / 2,
        "pytorch_half_pixel": centred * (new > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "asymmetric": out / scale,
        "align_corners": across,
        "tf_crop_and_resize": begin * (old - 1)
        + (end - begin) * (across if new > 1 else across + (old - 1) / 2),
    }
    # Rounding keeps a coordinate that is exactly on a cell or a border from falling short of it.
    return rules[checks.choice("Resize", "the transformation", transform, rules)].round(9)


def _taps(n: Call, axis: _Axis, at: Array) -> tuple[Array, Array]:
    """The inputs of each output and their weights, both of shape (taps, outputs)."""
    if _mode(n) == "nearest":
        at = at.astype(np.float32)  # scales are no more exact, and a tie must stay one
        rules = {
            "round_prefer_floor": np.ceil(at - 0.5),
            "round_prefer_ceil": np.floor(at + 0.5),
            "floor": np.floor(at),
            "ceil": np.ceil(at),
        }
        before_11 = "floor" if axis.scale >= 1 else "ceil"
        rule = n.get("nearest_mode", before_11 if n.opset < 11 else "round_prefer_floor")
        places = rules[checks.choice(n.op, "nearest_mode", rule, rules)][None]
        return places.clip(0, axis.old - 1).astype(int), np.ones(places.shape)
    sharpness = min(axis.scale, 1) if n.get("antialias") else 1
    reach = math.ceil((1 if _mode(n) == "linear" else 2) / sharpness)
    places = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = abs(places - at) * sharpness, n.get("cubic_coeff_a", -0.75)
    if _mode(n) == "linear":
        weights = np.maximum(1 - d, 0)
    else:
        near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    if n.get("exclude_outside"):
        weights *= (places >= 0) & (places < axis.old)
    total = weights.sum(0)
    return places.clip(0, axis.old - 1).astype(int), weights / np.where(total, total, 1)


def _one_kernel(n: Call, axes: list[_Axis]) -> Upsample | None:
    """The upsampling op, if it reads the same inputs with the same weights."""
    mode, transform, spatial = _mode(n), _transform(n), axes[2:]
    plain = all(axis.old == axis.new and axis.scale == 1 for axis in axes[:2])
    if not (plain and 1 <= len(spatial) <= 3) or mode == "cubic" or transform.startswith("tf_crop"):
        return None
    corners = mode == "linear" and transform == "align_corners"
    steps = [(a.old - 1) / max(a.new - 1, 1) if corners else 1 / a.scale for a in spatial]
    for axis, step in zip(spatial, steps, strict=True):
        at, out = _coordinates(transform, axis), np.arange(axis.new)
        if mode == "nearest":
            ours = np.floor(out * step * (1 + 1e-15)).clip(0, axis.old - 1)
            same = np.array_equal(_taps(n, axis, at)[0][0], ours)
        else:
            smooths = n.get("antialias") and axis.scale < 1
            same = not smooths and (corners or np.allclose(at, (out + 0.5) * step - 0.5, 0, 1e-8))
        if not same:
            return None
    return Upsample(tuple(axis.new for axis in axes), mode, tuple(steps), corners)


def _resize(n: Call) -> Tensor:
    x, axes, transform = n.tensor(), _axes(n), _transform(n)
    if x.dtype == float32 and (op := _one_kernel(n, axes)):
        return call(op, x)
    given, inside = x, np.array(True)
    for i, axis in enumerate(axes):
        if axis == _Axis(axis.old, axis.old, 1):
            continue
        at, shape = _coordinates(transform, axis), (axis.new, *[1] * (len(axes) - i - 1))
        places, weights = _taps(n, axis, at)
        terms = [autograd.gather(x, i, n.constant(row)) for row in places]
        if len(terms) > 1:
            terms = [t * n.constant(w.reshape(shape)) for t, w in zip(terms, weights, strict=True)]
        x = functools.reduce(autograd.add, terms)
        if transform == "tf_crop_and_resize":
            inside = inside & ((at >= 0) & (at <= axis.old - 1)).reshape(shape)
    if not inside.all():
        outside = like(n.constant(n.get("extrapolation_value", 0.0)), x)
        x = autograd.where(x, outside, n.constant(inside))
    return like(x, given)


OPS: dict[str, Function] = {"Resize": _resize, "Upsample": _resize}
