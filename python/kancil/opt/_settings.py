"""An optimizer's numbers as tensors, so that a recorded step sees them change."""

from __future__ import annotations

from kancil import tensor
from kancil._engine.dispatch import immediately
from kancil._engine.mode import setting
from kancil.device import Device
from kancil.tensor import Tensor

Key = str | tuple[str, str]  # a setting, or a glob and a setting of its group


class Numbers:
    def __init__(self) -> None:
        self._tensors: dict[Key, Tensor] = {}
        self._values: dict[Key, float] = {}
        self.stamp: object = None  # of `Changes`, when the values were last sent

    def send(self, values: dict[Key, float], stamp: object) -> None:
        if values != self._values:
            with immediately(), setting("written", None):
                for key, value in values.items():
                    if key not in self._tensors:
                        self._tensors[key] = tensor.from_numpy([float(value)])
                    elif value != self._values.get(key):
                        self._tensors[key].copy_from_numpy([float(value)])
            self._values = values
        self.stamp = stamp

    def move(self, device: Device) -> None:
        with immediately():
            for t in self._tensors.values():
                t.to_device(device)

    def __getitem__(self, key: Key) -> Tensor:
        return self._tensors[key]
