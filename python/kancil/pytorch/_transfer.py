"""Moves values between PyTorch's tensors and Kancil's.

Kancil copies what it is given, since some kernels read past a buffer's end, and lends its results.
"""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray

from kancil import _core
from kancil._engine.dispatch import upload
from kancil._engine.ir import Shape, Value
from kancil._ops.shape import inverse
from kancil.device import Device
from kancil.pytorch._nodes import Foreign


def as_array(t: Foreign, order: Shape = ()) -> NDArray[Any]:
    """Its values as float32 or int32, in row-major order after that permutation."""
    t = (t.detach().permute(order) if order else t.detach()).resolve_neg()
    if t.dtype == torch.int64 and t.numel():
        low, high = map(int, t.aminmax())
        if not -(2**31) <= low <= high < 2**31:
            raise OverflowError(f"int64 values from {low} to {high} do not fit in int32")
    if t.dtype != torch.float32:
        t = t.float() if t.is_floating_point() or t.dtype == torch.bool else t.int()
    return t.contiguous().numpy()  # type: ignore[no-any-return]


def to_kancil(t: Foreign, device: Device) -> Value:
    return upload(as_array(t), device)


def to_pytorch(array: _core.Array, device: Device, dtype: Any, order: Shape = ()) -> Foreign:
    """Undoes the permutation. The result is no view, and shares its memory with no other array."""
    layout = array.layout
    move = _core.download if layout.storage == _core.Storage.int32 else _core.lend
    values = move(device._native, array).reshape(layout.shape)
    t = torch.from_numpy(values.transpose(inverse(order)) if order else values)
    return t if t.dtype == dtype else t.to(dtype)
