"""Running backward, and choosing whether to save for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from kancil._engine import checks
from kancil._engine.ir import Value
from kancil._engine.mode import setting
from kancil._engine.tape import GRADIENT, Edge, Gaps, Node, walk
from kancil._ops.create import filled
from kancil._ops.shape import alias, reshape
from kancil.autograd._taping import Taping
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors, gradient_seed, mark
from kancil.tensor._gaps import check_gaps, gaps_from


def enable_grad() -> AbstractContextManager[None]:
    """Saves values for backward on this thread, whatever the mode."""
    return setting("gradients", True)


def no_grad() -> AbstractContextManager[None]:
    """Saves nothing for backward on this thread: results are constants."""
    return setting("gradients", False)


def _start(
    op: str, y: Tensor, dy: Tensor | float | None, inputs: Sequence[Node] | None
) -> tuple[Edge, Value]:
    check_tensors(op, y)
    root = y._edge()
    if root:
        check_gaps(op, root.node, inputs)
    if root is None or not (root.node._edges or root.node in (inputs or ()) or y.stores_grad):
        raise RuntimeError(
            f"{op}: nothing was saved when this tensor was made. Compute it in training mode "
            "(Model.train(), or autograd.training = True) or under autograd.enable_grad()"
        )
    return root, gradient_seed(1.0 if dy is None else dy, y._value, op)


def _gradient_gaps(y: Tensor, dy: Tensor | float | None) -> Gaps:
    return gaps_from(GRADIENT, y, *[dy] if isinstance(dy, Tensor) else [])


def backward(
    y: Tensor, dy: Tensor | float | None = None, *, retain: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields (parameter, gradient) for each tensor with `stores_grad` that `y` depends on.

    `y` holds one element. A parameter is yielded after its last use, so it can be updated at once.
    Saved values are freed along the way unless `retain`.
    """
    return backward_to(y, dy, retain, lambda parameter: True)


def backward_to(
    y: Tensor, dy: Tensor | float | None, retain: bool, wanted: Callable[[Tensor], bool]
) -> Iterator[tuple[Tensor, Tensor]]:
    """`backward`, for the `wanted` parameters alone."""

    def trains(edge: Edge) -> bool:
        p = edge.parameter
        return p is not None and p.stores_grad and wanted(p)

    root, seed = _start("backward", y, dy, None)
    if y.size() != 1:
        raise ValueError(
            f"backward: y must hold one element, not shape {y.shape}; autograd.grad takes any"
        )
    pairs = walk(root, seed, trains, retain)
    gaps = _gradient_gaps(y, dy)
    return ((edge.parameter, mark(Tensor._of(alias(dx)), gaps)) for edge, dx in pairs)


def gradients(y: Tensor, dy: Tensor | float | None = None) -> dict[int, Tensor]:
    """`backward`'s gradients, by the `id` of their parameter."""
    return {id(parameter): gradient for parameter, gradient in backward(y, dy)}


def grad(
    y: Tensor,
    inputs: Sequence[Tensor],
    dy: Tensor | float | None = None,
    *,
    retain: bool = False,
    create_graph: bool = False,
) -> list[Tensor]:
    """The gradient of sum(y * dy) for each of `inputs`; zeros for one that `y` does not use.

    With `create_graph` the gradients can be differentiated in turn, and nothing is freed.
    """
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    check_tensors("grad", *inputs)
    keys = []
    for x in inputs:
        if (edge := x._edge()) is None:
            raise ValueError(
                f"grad: the input of shape {x.shape} is not a float32 tensor with requires_grad"
            )
        keys.append(edge[:2])
    root, seed = _start("grad", y, dy, [node for node, _ in keys])
    wanted = set(keys)
    if checks.flag("grad", "create_graph", create_graph):
        taping = Taping()
        with setting("scope", taping):
            if isinstance(dy, Tensor):
                seed = reshape(taping.own(dy), y.shape)
            found = list(walk(root, seed, lambda e: e[:2] in wanted, True, taping.pull))
        made: Callable[[Value], Tensor] = taping.tensor
    else:
        found, gaps = (
            list(walk(root, seed, lambda e: e[:2] in wanted, retain)),
            _gradient_gaps(y, dy),
        )

        def made(dx: Value) -> Tensor:
            return mark(Tensor._of(alias(dx)), gaps)

    by_key = {edge[:2]: dx for edge, dx in found}
    return [
        made(by_key[key]) if key in by_key else Tensor._of(filled(x._value.spec, 0, x.device))
        for key, x in zip(keys, inputs, strict=True)
    ]
