"""The initializers, and the fans that scale them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kancil._engine import checks
from kancil._engine.dispatch import download, upload
from kancil._engine.ir import Shape, Value
from kancil._engine.mode import current
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors


def _shape(op: str, t: Tensor, fewest_axes: int = 0) -> Shape:
    check_tensors(op, t)
    checks.floats(op, (t._slot.value.spec,))
    if t.ndim() < fewest_axes:
        raise ValueError(f"{op}: needs {fewest_axes} or more axes, not shape {t.shape}")
    return t.shape


def _fans(t: Tensor) -> tuple[float, float]:
    _shape("initializer", t)
    if t.ndim() == 2:
        return t.shape[0], t.shape[1]
    if 3 <= t.ndim() <= 5:
        return t.shape[1] * math.prod(t.shape[2:]), t.shape[0] * math.prod(t.shape[2:])
    return math.sqrt(t.size()), math.sqrt(t.size())


def _normal(t: Tensor, gain: float, fan: float) -> None:
    t.gaussian(0, math.sqrt(gain / max(fan, 1)))


def _uniform(t: Tensor, gain: float, fan: float) -> None:
    bound = math.sqrt(3 * gain / max(fan, 1))
    t.uniform(-bound, bound)


def he_normal(t: Tensor) -> None:
    """Normal, with variance 2 / fan_in."""
    _normal(t, 2, _fans(t)[0])


def he_uniform(t: Tensor) -> None:
    """Uniform, with variance 2 / fan_in."""
    _uniform(t, 2, _fans(t)[0])


def lecun_normal(t: Tensor) -> None:
    """Normal, with variance 1 / fan_in."""
    _normal(t, 1, _fans(t)[0])


def lecun_uniform(t: Tensor) -> None:
    """Uniform, with variance 1 / fan_in."""
    _uniform(t, 1, _fans(t)[0])


def glorot_normal(t: Tensor) -> None:
    """Normal, with variance 2 / (fan_in + fan_out)."""
    _normal(t, 2, sum(_fans(t)))


def glorot_uniform(t: Tensor) -> None:
    """Uniform, with variance 2 / (fan_in + fan_out)."""
    _uniform(t, 2, sum(_fans(t)))


def eye(t: Tensor) -> None:
    """Ones on the diagonal of a matrix, which need not be square, and zeros elsewhere."""
    if len(_shape("eye", t)) != 2:
        raise ValueError(f"eye: needs a matrix, not shape {t.shape}")
    t.copy_from_numpy(np.eye(t.shape[0], t.shape[1], dtype=np.float32))


def orthogonal(t: Tensor, gain: float = 1.0) -> None:
    """`gain` times a random matrix with orthonormal rows or columns, whichever are fewer.

    Axes after the first count as one.
    """
    rows, *rest = _shape("orthogonal", t, 2)
    gain, columns = checks.real("orthogonal", "gain", gain), math.prod(rest)

    def orthonormalized(xs: Sequence[Value]) -> list[Value]:
        q, r = np.linalg.qr(download(xs[0]).astype(np.float64))
        # The factorization's own choice of signs is biased.
        q *= gain * np.copysign(1, np.diagonal(r))
        return [upload(q.astype(np.float32), xs[0].device)]

    noise = Tensor((max(rows, columns), min(rows, columns)), t.device).gaussian(0, 1)._value
    tall = Tensor._of(current.scope.host(orthonormalized, [noise], (noise.spec,))[0])
    t.copy_data(tall.T() if rows < columns else tall)


def xavier(t: Tensor) -> None:
    """Uniform, with variance 2 / (shape[0] + shape[1])."""
    _uniform(t, 2, sum(_shape("xavier", t, 2)[:2]))


def glorot(t: Tensor) -> None:
    """Normal, with variance 2 / (shape[0] + shape[1])."""
    _normal(t, 2, sum(_shape("glorot", t, 2)[:2]))


def msra(t: Tensor) -> None:
    """Normal, with variance 2 / shape[0]."""
    _normal(t, 2, _shape("msra", t, 1)[0])


def gaussian(t: Tensor, fan_in: float = 0, fan_out: float = 0) -> None:
    """Normal, with variance 2 over the mean of the fans that are not 0."""
    _shape("gaussian", t)
    fan_in = checks.real("gaussian", "fan_in", fan_in, 0)
    fan_out = checks.real("gaussian", "fan_out", fan_out, 0)
    if not (fan_in or fan_out):
        raise ValueError("gaussian: needs fan_in or fan_out, but both are 0")
    t.gaussian(0, math.sqrt((4 if fan_in and fan_out else 2) / (fan_in + fan_out)))
