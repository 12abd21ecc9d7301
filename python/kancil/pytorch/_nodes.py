"""What this package reads from the nodes of PyTorch's graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

Node: TypeAlias = Any  # torch.fx.Node
Foreign: TypeAlias = Any  # torch.Tensor


class Unsupported(NotImplementedError):
    """Kancil cannot do this as PyTorch would."""


class Mode(NamedTuple):
    """The state of the thread in which an op runs."""

    gradients: bool
    autocast: Any  # its dtype, or None

    @classmethod
    def now(cls) -> Mode:
        casts = torch.is_autocast_enabled("cpu")
        return cls(torch.is_grad_enabled(), torch.get_autocast_dtype("cpu") if casts else None)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self == Mode.now():
            return function(*args, **kwargs)
        with (
            torch.set_grad_enabled(self.gradients),
            torch.autocast("cpu", self.autocast, self.autocast is not None),
        ):
            return function(*args, **kwargs)


def example(node: Node) -> Any:
    """A fake of the node's result: its shape, dtype, strides and storage."""
    return node.meta.get("val")


def examples(node: Node) -> list[Foreign]:
    found = example(node)
    return [
        t for t in (found if isinstance(found, list | tuple) else [found]) if torch.is_tensor(t)
    ]


def name_of(op: Any) -> str:
    """An ATen op's name without its overload, and that of its pure form if it works in place."""
    if not isinstance(op, torch._ops.OpOverload):
        return str(getattr(op, "__name__", op))
    name: str = op.overloadpacket.__name__
    if op.namespace != "aten":
        return f"{op.namespace}.{name}"
    if name.startswith("__"):
        return name.replace("__i", "__", op._schema.is_mutable)
    return name.removesuffix("_")


def has_tag(op: Any, tag: str) -> bool:
    return getattr(torch.Tag, tag) in getattr(op, "tags", ())


def is_random(node: Node) -> bool:
    return has_tag(node.target, "nondeterministic_seeded")


def named_arguments(node: Node) -> dict[str, Any]:
    """In the order of the op's schema, with its defaults."""
    schema = node.target._schema.arguments
    given = dict(zip((a.name for a in schema), node.args, strict=False)) | node.kwargs
    return {a.name: given.get(a.name, a.default_value) for a in schema}


def memory_order(t: Foreign) -> tuple[int, ...]:
    """Its axes from the outermost in memory, or as they come if it has gaps or repeats."""
    axes = tuple(range(t.dim()))
    order = tuple(sorted(axes, key=lambda i: -t.stride(i)))
    return order if not t.is_contiguous() and t.permute(order).is_contiguous() else axes


def in_pytorch(node: Node, values: Mapping[Node, Any]) -> Any:
    """Runs the node there. One that `writes`, to `out` or its first argument, is given a copy."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)

    def run() -> Any:
        if "out" in kwargs:
            return node.target(*args, **kwargs | {"out": kwargs["out"].clone()})
        given = (args[0].clone(), *args[1:]) if node.meta.get("writes") else args
        if has_tag(node.target, "inplace_view"):
            given = (args[0].view_as(args[0]), *args[1:])
        return node.target(*given, **kwargs)

    return node.meta["mode"].call(run)
