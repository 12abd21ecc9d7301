"""Gives the copies of a layer that has no parameters yet the same first weights."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from kancil._engine.dispatch import download, upload
from kancil._engine.tree import flatten
from kancil.device import Device, get_default_device
from kancil.tensor import Tensor

if TYPE_CHECKING:
    from kancil.layer._base import Layer


class FirstDraws:
    """Where the random generators stood when the first of the copies made its parameters."""

    def __init__(self, key: uuid.UUID | None = None, start: Any = None, inner: Any = ()) -> None:
        self.key, self.start = key or uuid.uuid4(), start
        self.inner: dict[str, FirstDraws] = dict(inner)  # of the layers that `initialize` adds
        _known[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Within a process, a copy is the same object."""
        return _found, (self.key, self.start, self.inner)


_known: weakref.WeakValueDictionary[uuid.UUID, FirstDraws] = weakref.WeakValueDictionary()


def _found(key: uuid.UUID, *contents: Any) -> FirstDraws:
    return _known.get(key) or FirstDraws(key, *contents)


@contextmanager
def _on_devices(devices: Sequence[Device], starts: Sequence[Any]) -> Iterator[None]:
    """Numbers that are drawn a second time use up none. A device that stands there goes on."""
    before = {device._random: device._random.value for device in devices}
    for device, words in dict(zip(devices, starts, strict=True)).items():
        if np.array_equal(download(device._random.value), words):
            del before[device._random]
        else:
            device._random.value = upload(words, device)
    try:
        yield
    finally:
        for slot, value in before.items():
            slot.value = value


@contextmanager
def _in_numpy(start: Any) -> Iterator[None]:
    """As `_on_devices`, for `np.random`."""
    before = np.random.get_state()
    np.random.set_state(start)
    try:
        yield
    finally:
        if not all(map(np.array_equal, before, start)):
            np.random.set_state(before)


@contextmanager
def as_its_copies(layer: Layer, inputs: object) -> Iterator[None]:
    """For `initialize`: it draws the numbers that a copy's did, or that a copy's will."""
    if (draws := layer._first_draws) is None or layer._initialized:
        yield
        return
    given = (t.device for _, t in flatten("", inputs, "") if isinstance(t, Tensor))
    devices = get_default_device(), next(given, get_default_device())
    if draws.start is None:
        draws.start = [download(device._random.value) for device in devices], np.random.get_state()
    old = {id(below): below for below in layer._descendants()}
    vars(layer)["_first_draws"] = None  # for the `initialize` of a base class
    try:
        with _on_devices(devices, draws.start[0]), _in_numpy(draws.start[1]):
            yield
    finally:
        vars(layer)["_first_draws"] = draws
    for path, below in layer.named_layers():
        if id(below) not in old and below._awaits_input():
            own = below._first_draws or FirstDraws()
            vars(below)["_first_draws"] = draws.inner.setdefault(path, own)
