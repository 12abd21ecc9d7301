"""A model's recorded steps: which one fits a call, and recording a new one when none does."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kancil._dispatch import transaction
from kancil._graph.guards import Guards
from kancil._graph.program import Program
from kancil._graph.record import Recording
from kancil._graph.structure import map_leaves, put_tensors, take_tensors
from kancil._ir import Slot
from kancil._mode import current, setting
from kancil._watched import Watched
from kancil.device import get_default_device
from kancil.tensor import Tensor

CAPACITY = 8
_MOST_ESCAPES = 3  # in a row, before a model is left to run eagerly


@dataclass(eq=False)
class _Recorded:
    """The program's results are the returned tensors, then changed arguments, then escapes."""

    key: object
    guards: Guards
    refreshers: list[Callable[[], None]]
    program: Program
    result: Any
    returned: int
    changed: list[int]
    escaped: list[Slot]

    def replay(self, tensors: list[Tensor]) -> Any:
        for refresh in self.refreshers:
            refresh()
        values = self.program.run([t._slot.value.memory().share() for t in tensors])
        rest = iter(values[self.returned :])
        for i in self.changed:
            tensors[i]._overwrite(next(rest))
        for slot in self.escaped:
            slot.value = next(rest)
        return put_tensors(self.result, [Tensor._of(value) for value in values[: self.returned]])


def _trace(scope: Recording, body: Any, call: Any, tensors: list[Tensor]) -> tuple[Any, list[int]]:
    """Runs the body on stand-ins. Only Values outlive this function, not its Tensors."""
    stand_ins = [Tensor._of(scope.argument(t._slot.value)) for t in tensors]
    for stand_in, t in zip(stand_ins, tensors, strict=True):
        stand_in.requires_grad = t.requires_grad
    args, kwargs = put_tensors(call, stand_ins)
    result, outputs, _ = take_tensors(body(*args, **kwargs))
    changed = [i for i, t in enumerate(stand_ins) if t._value is not scope.graph.arguments[i]]
    scope.graph.results = [scope.use(t._value) for t in outputs + [stand_ins[i] for i in changed]]
    scope.commit()
    return result, changed


def _record(key: object, body: Any, call: Any, tensors: list[Tensor], training: bool) -> _Recorded:
    scope = Recording()
    try:
        with setting("scope", scope):
            result, changed = _trace(scope, body, call, tensors)
    finally:
        scope.forget_tape()
    scope.known.clear()
    graph, escaped = scope.graph, scope.escaped()
    returned = len(graph.results) - len(changed)
    graph.results += [slot.value for slot in escaped]
    scope.guards.seal(list(graph.sources.values()), lambda x: isinstance(x, Watched | Tensor))
    device = graph.nodes[0].device if graph.nodes else get_default_device()
    layouts = [t._slot.value.memory().layout for t in tensors]
    program = Program(graph, layouts, device, not training)
    return _Recorded(
        key, scope.guards, list(scope.refreshers), program, result, returned, changed, escaped
    )


class Replayer:
    def __init__(self) -> None:
        self.recorded: list[_Recorded] = []  # the most recently used first
        self._lock = threading.RLock()
        self._escapes = {False: 0, True: 0}  # by mode

    def __deepcopy__(self, memo: object) -> Replayer:
        return Replayer()

    def call(self, body: Any, training: bool, args: Any, kwargs: Any) -> Any:
        call, tensors, plain = take_tensors((args, kwargs))
        # A replay leaves no tape, so it cannot serve a caller who will differentiate through it.
        differentiated = (current.gradients and not training) or (
            training and any(t.stores_grad or t._follows_parameters() for t in tensors)
        )
        aliased = len({t._slot for t in tensors}) < len(tensors)
        if not plain or differentiated or aliased or self._escapes[training] >= _MOST_ESCAPES:
            with transaction():
                return body(*args, **kwargs)
        key = (
            training,
            current.gradients,
            map_leaves(call, lambda leaf: (type(leaf), leaf)),
            [(t._slot.value.memory().layout, t.device, t.requires_grad) for t in tensors],
        )
        with self._lock:
            step = next((r for r in self.recorded if r.key == key and r.guards.hold()), None)
            if step is None:
                step = _record(key, body, call, tensors, training)
                self._count_escape(training, bool(step.escaped))
            if not step.escaped:
                self.recorded = [step, *(r for r in self.recorded if r is not step)][:CAPACITY]
        return step.replay(tensors)

    def _count_escape(self, training: bool, escaped: bool) -> None:
        """A body that keeps one of its tensors has an effect that no replay would repeat."""
        self._escapes[training] = self._escapes[training] + 1 if escaped else 0
        if self._escapes[training] == _MOST_ESCAPES:
            warnings.warn(
                "this model keeps a tensor that it computes, in an attribute, a list or an "
                "Operator, so it cannot be replayed and will run eagerly: return the tensor "
                "instead, or copy it into an existing one with copy_data",
                RuntimeWarning,
                stacklevel=4,
            )
