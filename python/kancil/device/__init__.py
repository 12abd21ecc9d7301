"""Devices: a thread count, a precision, a memory pool, a kernel cache and a random state.

`default_device` is `get_default_device()`.
"""

from kancil._engine import hints as _hints
from kancil._singa.absent import (
    create_cuda_gpu,
    create_cuda_gpu_on,
    create_cuda_gpus,
    create_cuda_gpus_on,
    create_opencl_device,
    device_query,
    get_gpu_ids,
    get_gpu_mem_size,
    get_num_gpus,
    get_num_opencl_devices,
    get_num_opencl_platforms,
)
from kancil.device._device import (
    CacheInfo,
    Device,
    create_cpu_device,
    enable_lazy_alloc,
    get_default_device,
)

__all__ = [
    "CacheInfo",
    "Device",
    "create_cpu_device",
    "create_cuda_gpu",
    "create_cuda_gpu_on",
    "create_cuda_gpus",
    "create_cuda_gpus_on",
    "create_opencl_device",
    "device_query",
    "enable_lazy_alloc",
    "get_default_device",
    "get_gpu_ids",
    "get_gpu_mem_size",
    "get_num_gpus",
    "get_num_opencl_devices",
    "get_num_opencl_platforms",
]


def __getattr__(name: str) -> Device:
    if name == "default_device":
        return get_default_device()
    raise _hints.no_attribute(f"module {__name__!r}", __name__, name, __all__)


_hints.module_hints(globals())
