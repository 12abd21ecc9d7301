"""PyTorch's modules as Models. `torch.compile(module, backend="kancil")` needs none of this."""

from kancil._engine import hints as _hints
from kancil.pytorch._api import from_module, state_dict

__all__ = ["from_module", "state_dict"]

_hints.module_hints(globals())
