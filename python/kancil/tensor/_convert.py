"""NumPy data as the two dtypes that tensors have."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine.dispatch import check_size
from kancil._engine.ir import Spec, float32, int32

_NAMES: dict[object, int] = {float32: float32, int32: int32, "float": float32, "int": int32}


def dtype_code(op: str, dtype: object) -> int:
    if not isinstance(dtype, int | str) or dtype not in _NAMES:
        raise TypeError(
            f"{op}: dtype must be tensor.float32 or tensor.int32, not {dtype!r}; for 16-bit "
            "arithmetic, use a device with precision='bfloat16'"
        )
    return _NAMES[dtype]


def by_value(op: str, data: ArrayLike, dtype: int | None = None) -> NDArray[Any]:
    """Without a `dtype`, integers become int32 and everything else float32."""
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{op}: needs real or bool numbers, not dtype {array.dtype}")
    check_size(op, Spec(array.shape))
    if dtype == float32 or (dtype is None and array.dtype.kind in "bf"):
        return array.astype(np.float32, copy=False)
    if array.size and not np.can_cast(array.dtype, np.int32):
        low, high = array.min().item(), array.max().item()
        if not (low >= -(2**31) and high < 2**31):
            raise ValueError(f"{op}: values from {low} to {high} do not fit in int32")
    return array.astype(np.int32, copy=False)
