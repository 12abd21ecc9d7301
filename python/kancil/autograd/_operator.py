"""Ops that users write in Python."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from kancil._engine.dispatch import immediately
from kancil._engine.ir import Gradients, Specs, Value
from kancil._engine.mode import current, is_training, saves_gradients, setting
from kancil._engine.tape import Node
from kancil._ops.create import filled
from kancil._ops.shape import alias
from kancil.tensor import Tensor
from kancil.tensor._base import Creator, check_tensors, mark, track
from kancil.tensor._gaps import gaps_if_tracked

_HELD = (
    "a tensor that the Operator {} holds, which gets no gradient. Make it an input of the call; "
    "if it is meant as a constant, give its `.data`"
)


def _is_trained(t: Tensor) -> bool:
    return t.stores_grad or t._follows_parameters()


class Operator(Creator):
    """Subclass it with `forward(self, *xs)` and `backward(self, *dys)`, on untracked Tensors.

    Each returns a Tensor or a tuple; `backward` has a gradient, or None, for each input. Calling
    an instance returns a tuple. One instance serves one call, so `forward` may keep values on it.
    In a recorded step both methods run on every replay, and may read values on the host.
    """

    requires_grad = False

    def __init__(self, name: str | None = None) -> None:
        if name:
            self.name = name

    def forward(self, *xs: Any) -> Any:
        """The result, or a tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def backward(self, *dys: Any) -> Any:
        """From each result's gradient, each input's."""
        raise NotImplementedError(f"{type(self).__name__} has no backward method")

    def __call__(self, *xs: Tensor) -> tuple[Tensor, ...]:
        title = type(self).__name__
        check_tensors(title, *xs)
        if not xs:
            raise TypeError(f"{title}: an Operator needs at least one input Tensor")
        if self._edges and not self._released and saves_gradients():
            raise RuntimeError(
                f"{title}: this instance still holds an earlier call for backward; "
                "make a new instance for each call"
            )
        self.requires_grad = any(x.requires_grad for x in xs)
        training = is_training()
        inputs = [x._value for x in xs]
        # Tensors of a step being recorded, such as a target given to the constructor.
        held = {
            name: t._value
            for name, t in vars(self).items()
            if isinstance(t, Tensor) and t._slot.value.array is None
        }

        def forward(values: Sequence[Value]) -> list[Value]:
            for name, value in zip(held, values[len(inputs) :], strict=True):
                setattr(self, name, Tensor._of(alias(value)))
            return self._run(self.forward, values[: len(inputs)], training)

        trained = [t for t in vars(self).values() if isinstance(t, Tensor) and _is_trained(t)]
        gaps = gaps_if_tracked(_HELD.format(title), *trained) if trained else {}
        scope = current.scope
        ys = scope.host(scope.afresh(self, forward, held.keys()), [*inputs, *held.values()])
        outputs = [Tensor._of(y) for y in ys]
        track(lambda: self._remember(inputs, ys), xs, outputs)
        return tuple(mark(y, gaps) for y in outputs)

    def _remember(self, xs: Sequence[Value], ys: Sequence[Value]) -> Node:
        self._input_specs: Specs = tuple(x.spec for x in xs)
        self._outputs = [Value(y.spec, y.device) for y in ys]
        self._released = False
        return self

    def _run(self, method: Any, values: Sequence[Value], training: bool) -> list[Any]:
        with setting("gradients", False), setting("training", training):
            with immediately():
                arguments = [Tensor._of(alias(value)) for value in values]
            results = method(*arguments)
        results = results if isinstance(results, tuple | list) else [results]
        optional = method == self.backward
        check_tensors(method.__qualname__, *(r for r in results if r is not None or not optional))
        return [None if result is None else alias(result._value) for result in results]

    def _pull(self, dys: Sequence[Value | None], needs: Sequence[bool]) -> Gradients:
        specs, device = self._input_specs, self._outputs[0].device

        def checked_backward(values: Sequence[Value]) -> list[Value]:
            dxs = self._run(self.backward, values, True)
            if len(dxs) != len(specs) or any(
                needed and dx and dx.spec != spec
                for dx, spec, needed in zip(dxs, specs, needs, strict=True)
            ):
                raise ValueError(
                    f"{type(self).__name__}.backward: the inputs have shapes "
                    f"{[spec.shape for spec in specs]}, and each needs a float32 gradient like it, "
                    f"but it returned {[dx and dx.shape for dx in dxs]}"
                )
            triples = zip(dxs, specs, needs, strict=True)
            return [dx or filled(spec, 0, device) for dx, spec, needed in triples if needed]

        given = [dy or filled(y.spec, 0, device) for dy, y in zip(dys, self._outputs, strict=True)]
        wanted = tuple(itertools.compress(specs, needs))
        results = iter(current.scope.host(checked_backward, given, wanted))
        return [next(results) if needed else None for needed in needs]
