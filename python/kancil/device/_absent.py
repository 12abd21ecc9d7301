"""SINGA's functions for devices that Kancil does not have."""

from typing import NoReturn


def create_cuda_gpu(*args: object, **kwargs: object) -> NoReturn:
    """Raises, since Kancil has only CPU devices."""
    raise NotImplementedError("Kancil runs on CPUs only: use device.create_cpu_device()")


create_cuda_gpu_on = create_cuda_gpus = create_cuda_gpus_on = create_cuda_gpu
get_num_gpus = get_gpu_ids = get_gpu_mem_size = device_query = create_cuda_gpu
create_opencl_device = get_num_opencl_platforms = get_num_opencl_devices = create_cuda_gpu
