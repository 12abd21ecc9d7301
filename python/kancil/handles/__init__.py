"""The explicit API: each direction of convolution, batch norm and pooling as one call.

Nothing here is put on the tape. A handle holds settings only: shapes come from each call, and
prepared primitives from the device's cache. Every backward function takes `accumulate_into`, a
Tensor to which the gradient is added and which is then returned.
"""

from kancil._engine import hints as _hints
from kancil.handles._handles import (
    BatchNormHandle,
    ConvHandle,
    CpuBatchNormBackwardx,
    CpuBatchNormForwardInference,
    CpuBatchNormForwardTraining,
    CpuConvBackwardb,
    CpuConvBackwardW,
    CpuConvBackwardx,
    CpuConvForward,
    CpuPoolingBackward,
    CpuPoolingForward,
    PoolingHandle,
)

__all__ = [
    "BatchNormHandle",
    "ConvHandle",
    "CpuBatchNormBackwardx",
    "CpuBatchNormForwardInference",
    "CpuBatchNormForwardTraining",
    "CpuConvBackwardW",
    "CpuConvBackwardb",
    "CpuConvBackwardx",
    "CpuConvForward",
    "CpuPoolingBackward",
    "CpuPoolingForward",
    "PoolingHandle",
]

_hints.module_hints(globals())
