"""One layer of a net, which makes its blobs when its function first asks for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._engine.dispatch import immediately
from kancil._engine.ir import Shape
from kancil.caffe._prototxt import Spec
from kancil.layer import Layer
from kancil.layer._base import parameter
from kancil.tensor import Tensor, zeros

_MOST_WEIGHTS = 1 << 29  # which is all that a .caffemodel can hold


class Tally:
    """It stands for a Store in a first pass, whose blobs have only shapes."""

    def __init__(self) -> None:
        self._shared: set[str] = set()
        self._count = 0

    def blob(self, spec: Spec, i: int, shape: Shape, x: Tensor) -> Tensor:
        if (name := spec.blob_name(i)) not in self._shared:
            self._count += math.prod(shape)
        self._shared |= {name} - {""}
        if min(shape, default=1) < 1 or self._count > _MOST_WEIGHTS:
            raise ValueError(
                f"a blob of shape {shape} is empty, or passes the limit of 2^29 in all"
            )
        return zeros(shape, x.device)


class Store:
    """What a net's blobs are made from, while it is loaded."""

    def __init__(self, stored: Callable[[Spec, int], NDArray[Any] | None], strict: bool) -> None:
        self._stored, self._strict = stored, strict
        self._shared: dict[str, Tensor] = {}

    def blob(
        self, spec: Spec, i: int, shape: Shape, x: Tensor, filler: Any, usual: float
    ) -> Tensor:
        name = spec.blob_name(i)
        values = self._shared.get(name) if name in self._shared else self._stored(spec, i)
        if values is not None and _trimmed(values.shape) != _trimmed(shape):
            raise ValueError(f"needs a blob {i} of shape {shape}, but is given {values.shape}")
        if isinstance(values, Tensor):
            return values
        if values is None and self._strict and not (filler and filler.type == "bilinear"):
            raise ValueError(f"has no blob {i} in the weights: to train it anew, give strict=False")
        t = parameter(x, shape)
        _fill(t, filler, usual) if values is None else t.copy_from_numpy(values.reshape(shape))
        t.requires_grad = spec.rates[i : i + 1] != (0,)
        return self._shared.setdefault(name, t) if name else t


def _trimmed(shape: Shape) -> Shape:
    """The old format gives every blob four axes."""
    return tuple(np.trim_zeros(np.array(shape, np.int64) - 1, "f") + 1)


def _fill(t: Tensor, filler: Any, usual: float) -> None:
    kind = filler.type if filler else "constant"
    if kind == "constant":
        t.set_value(filler.value if filler and filler.value is not None else usual)
    elif kind == "gaussian":
        t.gaussian(filler.mean, filler.std)
    elif kind == "uniform":
        t.uniform(filler.min, filler.max)
    elif kind in ("xavier", "msra"):
        fans = [t.size() / n for n in (*t.shape, 1, 1)[:2]]
        fan = {"FAN_OUT": fans[1], "AVERAGE": sum(fans) / 2}.get(filler.variance_norm, fans[0])
        t.gaussian(0, math.sqrt((2 if kind == "msra" else 1) / fan))
    elif kind == "bilinear" and t.ndim() == 4:
        lines = [1 - abs(np.arange(n) - (n - 1) / 2) / math.ceil(n / 2) for n in t.shape[2:]]
        t.copy_from_numpy(np.broadcast_to(np.outer(*lines), t.shape))
    else:
        raise ValueError(f"the filler {kind!r} is not supported")


class Step(Layer):
    """Its blobs are `W` and `b`, or a batch norm's `running_mean` and `running_var`."""

    store: Store | Tally | None = None
    single = False  # a Reshape from one example to one, at the file's input shapes

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.names: Sequence[str] = ()

    def blob(self, name: str, shape: Shape, x: Tensor, filler: Any = None, usual: float = 0) -> Any:
        """They are asked for in the file's order."""
        if isinstance(self.store, Tally):
            self.names = (*self.names, name)
            return self.store.blob(self.spec, len(self.names) - 1, shape, x)
        if name not in self.names:
            assert self.store
            with immediately():
                t = self.store.blob(self.spec, len(self.names), shape, x, filler, usual)
                if name.startswith("running"):
                    self.register_buffer(
                        name, Tensor(data=t.numpy(), device=t.device, requires_grad=False)
                    )
                else:
                    setattr(self, name, t)
            self.names = (*self.names, name)
        return getattr(self, name)
