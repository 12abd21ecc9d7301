"""SINGA's convolution, batch norm and pooling functions, which take their settings from a handle.

`odd_padding` is further padding, as (top, bottom, left, right).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kancil._engine import checks
from kancil._ops.window import explicit_padding
from kancil.autograd._conv import Padding, conv, conv_transpose
from kancil.autograd._norm import batch_norm
from kancil.autograd._pool import avg_pool, max_pool
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

if TYPE_CHECKING:
    from kancil.handles import BatchNormHandle, ConvHandle, PoolingHandle


def _check(op: str, handle: object, kind: str, *xs: Tensor) -> None:
    if kind not in (base.__name__ for base in type(handle).__mro__):
        raise TypeError(f"{op}: needs a {kind}, not {type(handle).__name__}")
    check_tensors(op, *xs)


def _padding(op: str, x: Tensor, odd: Sequence[int], padding: Padding) -> Padding:
    extra = checks.integers(op, "odd_padding", odd)
    if not any(extra):
        return padding
    if len(extra) != 4 or x.ndim() != 4:
        raise ValueError(f"{op}: odd_padding needs 4 values and 4 axes, not {odd} and {x.shape}")
    if isinstance(padding, str):
        raise ValueError(f"{op}: odd_padding {odd} cannot add to padding {padding!r}")
    pairs = zip(explicit_padding(op, padding, 2), (extra[:2], extra[2:]), strict=True)
    return [(given[0] + more[0], given[1] + more[1]) for given, more in pairs]


def conv2d(
    handle: ConvHandle,
    x: Tensor,
    W: Tensor,
    b: Tensor | None = None,
    odd_padding: Sequence[int] = (0, 0, 0, 0),
) -> Tensor:
    """`conv` or `conv_transpose` by a handle. `odd_padding` adds (top, bottom, left, right)."""
    _check("conv2d", handle, "ConvHandle", x, W)
    if W.shape != handle._weight:
        raise ValueError(f"conv2d: the handle needs a weight {handle._weight}, not {W.shape}")
    stride, padding, dilation, group, output_padding = handle._settings
    padding = _padding("conv2d", x, odd_padding, padding)
    options: Any = {"stride": stride, "padding": padding, "dilation": dilation, "group": group}
    if output_padding is None:
        return conv(x, W, b, **options)
    return conv_transpose(x, W, b, output_padding=output_padding, **options)


def batchnorm_2d(
    handle: BatchNormHandle,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
) -> Tensor:
    """`batch_norm` with a handle's momentum and eps."""
    _check("batchnorm_2d", handle, "BatchNormHandle")
    return batch_norm(
        x, scale, bias, running_mean, running_var, momentum=handle.factor, eps=handle.eps
    )


def pooling_2d(
    handle: PoolingHandle, x: Tensor, odd_padding: Sequence[int] = (0, 0, 0, 0)
) -> Tensor:
    """`max_pool` or `avg_pool` by a handle. `odd_padding` adds (top, bottom, left, right)."""
    _check("pooling_2d", handle, "PoolingHandle", x)
    kernel, stride, padding = handle._settings
    padding = _padding("pooling_2d", x, odd_padding, padding)
    return (max_pool if handle.is_max_pooling else avg_pool)(
        x, kernel, stride=stride, padding=padding
    )
