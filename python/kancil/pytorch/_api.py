"""The public functions, which import PyTorch only when they are called."""

from __future__ import annotations

from typing import Any

from kancil._extras import require
from kancil.device import Device
from kancil.model import Model
from kancil.tensor._tensor import device_or_default


def from_module(module: Any, example_inputs: Any, *, device: Device | None = None) -> Model:
    """A Model with a copy of the module's parameters and buffers, under PyTorch's names.

    It starts in the module's mode, and has both. Its `forward` takes Tensors of any shapes in the
    place of `example_inputs`, and returns what the module's does. An op that Kancil lacks raises
    NotImplementedError.
    """
    torch = require("torch", "pytorch")
    from kancil.pytorch._module import TorchModel

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_module: needs a torch.nn.Module, not {type(module).__name__}")
    examples = example_inputs if isinstance(example_inputs, list | tuple) else [example_inputs]
    if not examples or not all(map(torch.is_tensor, examples)):
        kinds = [type(x).__name__ for x in examples]
        raise TypeError(f"from_module: example_inputs must be PyTorch's tensors, not {kinds}")
    module = getattr(module, "_orig_mod", module)  # of torch.compile
    return TorchModel(module, examples, device_or_default("from_module", device))


def state_dict(net: Model) -> dict[str, Any]:
    """Copies of the weights of a Model that `from_module` made, as `load_state_dict` takes them."""
    require("torch", "pytorch")
    from kancil.pytorch._module import TorchModel

    if not isinstance(net, TorchModel):
        raise TypeError(
            f"state_dict: needs a Model that from_module made, not {type(net).__name__}"
        )
    return net._state_dict()
