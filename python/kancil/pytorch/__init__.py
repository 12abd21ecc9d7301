"""PyTorch's models in Kancil. `torch.compile(module, backend="kancil")` needs no import of this."""

from kancil._extras import require as _require

_require("torch", "pytorch")

from kancil.pytorch._module import from_module, state_dict  # noqa: E402

__all__ = ["from_module", "state_dict"]
