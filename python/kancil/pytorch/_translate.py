"""Runs a node of PyTorch's graph on Kancil's tensors."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from kancil._engine.dispatch import immediately
from kancil._engine.ir import Spec, Value
from kancil._engine.mode import saves_gradients, setting
from kancil._graph.record import Recording
from kancil.device import Device
from kancil.pytorch import (  # noqa: F401
    _math_ops,
    _network_ops,
    _reduction_ops,
    _resampling_ops,
    _shape_ops,
)
from kancil.pytorch._nodes import (
    Foreign,
    Node,
    Unsupported,
    example,
    examples,
    name_of,
    named_arguments,
)
from kancil.pytorch._table import DTYPES, NARROW, Site, need
from kancil.pytorch._table import TABLE as TABLE
from kancil.pytorch._transfer import to_kancil
from kancil.tensor import Tensor
from kancil.tensor._base import detached

# The result tells what they ask for, or they ask for nothing that changes it.
_IGNORED = frozenset(
    """dtype layout device pin_memory memory_format non_blocking copy cudnn_enabled implicit
    sparse_grad out""".split()  # noqa: SIM905
)


def spec_of(t: Foreign) -> Spec:
    need(t.dtype in DTYPES, str(t.dtype).removeprefix("torch."))
    need(t.device.type == "cpu" and t.layout == torch.strided, f"a {t.layout} tensor on {t.device}")
    return Spec(tuple(t.shape), DTYPES[t.dtype])


def constant(t: Foreign, device: Device) -> Tensor:
    """A float64 number takes the dtype of the tensors that it meets."""
    t = t.float() if t.dtype == torch.float64 and not t.dim() else t
    spec_of(t)
    return Tensor._constant(to_kancil(t, device))


class Translation:
    """A node, read once, so that running it calls nothing of PyTorch's."""

    def __init__(self, node: Node, device: Device) -> None:
        self.node, op, results = node, node.target, examples(node)
        self._specs = list(map(spec_of, results))
        need(name_of(op) in TABLE and (results or op is operator.getitem), "")
        self._function = TABLE[name_of(op)]
        named = named_arguments(node) if hasattr(op, "_schema") else {}
        dtypes = {k: example(x).dtype for k, x in named.items() if isinstance(x, torch.fx.Node)}
        first = results[0] if results else torch.empty(0)
        need(first.dtype not in NARROW or self._function in _shape_ops.MOVING, f"{first.dtype}")
        need(not named.get("sparse_grad"), "a sparse gradient")
        if isinstance(indices := named.get("indices"), list | tuple):
            need(all(example(x).dtype != torch.uint8 for x in indices if x), "a mask of uint8")
        self._site = Site(
            op,
            name_of(op),
            tuple(first.shape),
            first.dtype,
            dtypes,
            device,
            bool(node.meta["mode"].autocast),
        )
        kept = [(k, x) for k, x in named.items() if k not in _IGNORED]
        self._args = [x for _, x in kept[:1]] if named else list(node.args)
        self._kwargs = dict(kept[1:])

    def __call__(self, values: Mapping[Node, Any]) -> Any:
        def given(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return list(map(given, x))
            return values[x] if isinstance(x, torch.fx.Node) else x

        follows = self.node.meta["differentiable"]
        kwargs = {name: given(x) for name, x in self._kwargs.items()}
        # The op's own arguments say whether it trains.
        with setting("gradients", follows and saves_gradients()), setting("training", True):
            y = self._function(self._site, *given(self._args), **kwargs)
        ys = y if isinstance(y, list | tuple) else [y] * (y is not None)
        need([Spec(t.shape, t.dtype) for t in ys] == self._specs, "these shapes or dtypes")
        return y if follows or not isinstance(y, Tensor) else detached(y)


def refusal(node: Node, constants: Mapping[Node, Foreign], device: Device) -> str | None:
    """What keeps the node in PyTorch, found by translating it for nothing."""
    if node.target is operator.getitem:
        return None
    try:
        with immediately(), setting("scope", scope := Recording()):
            values = {
                x: constant(constants[x], device)
                if x in constants
                else Tensor._of(scope.argument(Value(spec_of(example(x)), device)))
                for x in node.all_input_nodes
            }
            Translation(node, device)(values)
    except (Unsupported, ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        return name_of(node.target) + (f" ({error})" if str(error) else "")
    return None
