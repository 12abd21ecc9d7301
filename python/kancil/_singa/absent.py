"""SINGA's modules and devices that Kancil leaves out."""

from __future__ import annotations

from typing import NoReturn

_INSTEAD = {
    "kancil.singa_wrap": "kancil.handles for the handles and the Cpu* functions, and "
    "kancil.tensor and kancil.autograd for math on tensors",
    "kancil.image_tool": "kancil.data to read and augment images",
    "kancil.snapshot": "a Model's save_states and load_states",
    "kancil.utils": "padding='same_upper' or 'same_lower' for padding, and tqdm for progress",
}


class Absent:
    """A finder that, being asked last, says what to import instead."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in _INSTEAD:
            raise ModuleNotFoundError(f"Kancil has no module {name}: use {_INSTEAD[name]}")


def create_cuda_gpu(*args: object, **kwargs: object) -> NoReturn:
    """Raises, since Kancil has only CPU devices."""
    raise NotImplementedError("Kancil runs on CPUs only: use device.create_cpu_device()")


create_cuda_gpu_on = create_cuda_gpus = create_cuda_gpus_on = create_cuda_gpu
get_num_gpus = get_gpu_ids = get_gpu_mem_size = device_query = create_cuda_gpu
create_opencl_device = get_num_opencl_platforms = get_num_opencl_devices = create_cuda_gpu
