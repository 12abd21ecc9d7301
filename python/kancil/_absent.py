"""SINGA's modules that Kancil leaves out."""

from __future__ import annotations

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
