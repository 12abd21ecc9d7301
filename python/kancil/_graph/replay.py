"""A model's recorded steps: which one fits a call, and recording a new one when none does."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from kancil._dispatch import transaction
from kancil._graph.graph import Host
from kancil._graph.program import Program
from kancil._graph.record import Recording
from kancil._graph.structure import map_leaves, put_tensors, signature, take_tensors
from kancil._ir import Slot, Value
from kancil._mode import current, setting
from kancil._tape import Edge, Replayed
from kancil._watched import Watched
from kancil.device import get_default_device
from kancil.tensor import Tensor

CAPACITY = 8
_MOST_ESCAPES = 3  # in a row, before a model is left to run eagerly


class _Recorded:
    """The program's results are the returned tensors, then changed arguments, then escapes."""

    def __init__(
        self, key: object, body: Any, call: Any, tensors: list[Tensor], training: bool
    ) -> None:
        self.key, self.training = key, training
        self.escaped: list[Slot] = []
        self._result: Any = None
        self._changed: list[int] = []
        # For each returned tensor, the parameters behind it; None if eager mode would not track it.
        self._origins: list[list[Edge | None] | None] = []
        scope = Recording()
        try:
            with setting("scope", scope):
                self._trace(scope, body, call, tensors)
        except BaseException as error:
            scope.forget_tape()
            # What eager mode would have committed before the same error takes effect.
            if scope.committed and error.args != (Value.absence,):
                del scope.graph.nodes[scope.committed :], scope.graph.results[:]
                self._changed, self._origins, self._result = [], [], None
                self._plan(scope, tensors, training)
                self.replay(tensors)
            raise
        scope.forget_tape()
        scope.known.clear()
        self.escaped = scope.escaped()
        self._plan(scope, tensors, training)

    def _trace(self, scope: Recording, body: Any, call: Any, tensors: list[Tensor]) -> None:
        """Runs the body on stand-ins. Only Values outlive this function, not its Tensors."""
        map_leaves(call, lambda leaf: scope.watch(leaf) if isinstance(leaf, Watched) else None)
        stand_ins = [Tensor._of(scope.argument(t._slot.value)) for t in tensors]
        for stand_in, t in zip(stand_ins, tensors, strict=True):
            stand_in.requires_grad = t.requires_grad
        args, kwargs = put_tensors(call, stand_ins)
        self._result, outputs, _ = take_tensors(body(*args, **kwargs))
        graph = scope.graph
        self._changed = [i for i, t in enumerate(stand_ins) if t._value is not graph.arguments[i]]
        parameters = [p._edge() for p in scope.guards.parameters()]
        self._origins = [
            parameters * y._follows_parameters() if y.creator._edges else None for y in outputs
        ]
        outputs += [stand_ins[i] for i in self._changed]
        graph.results = [scope.use(t._value) for t in outputs]
        scope.commit()

    def _plan(self, scope: Recording, tensors: list[Tensor], training: bool) -> None:
        graph = scope.graph
        graph.results += [slot.value for slot in self.escaped]
        scope.guards.seal(list(graph.sources.values()))
        self.guards, self._refreshers = scope.guards, list(scope.refreshers)
        self.ahead = scope.ahead
        # An Operator keeps the values of one call, and state must pass from one call to the next.
        self.serial = bool(scope.writes) or any(isinstance(node.op, Host) for node in graph.nodes)
        # An argument among these would be changed under one name and read under another.
        self.reserved = scope.used if self._changed else set(scope.writes)
        device = graph.nodes[0].device if graph.nodes else get_default_device()
        layouts = [t._slot.value.memory().layout for t in tensors]
        self.program = Program(graph, layouts, device, not training)

    def replay(self, tensors: list[Tensor]) -> Any:
        for refresh in self._refreshers:
            refresh()
        values = iter(self.program.run([t._slot.value.memory().share() for t in tensors]))
        outputs = [Tensor._of(next(values)) for _ in self._origins]
        for y, parameters in zip(outputs, self._origins, strict=True):
            if parameters is not None:
                y._creator = Replayed()
                y._creator._link(parameters + [t._edge() for t in tensors], 1)
        for i in self._changed:
            tensors[i]._overwrite(next(values))
        for slot in self.escaped:
            slot.value = next(values)
        return put_tensors(self._result, outputs)


def _unlock_in_child() -> None:
    """The thread that held a lock is not in the child of a fork."""
    for replayer in _replayers:
        replayer._lock = threading.RLock()


_replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_in_child)


class Replayer:
    def __init__(self) -> None:
        self.recorded: list[_Recorded] = []  # the most recently used first
        self._lock = threading.RLock()
        _replayers.add(self)
        self._escapes = {False: 0, True: 0}  # by mode
        self._idle_layers = {False: 0, True: 0}

    def __deepcopy__(self, memo: object) -> Replayer:
        return Replayer()

    def call(
        self, body: Any, training: bool, args: Any, kwargs: Any, unmade: Callable[[], int]
    ) -> Any:
        """`unmade` counts the layers that have yet to make their parameters."""

        def eagerly() -> Any:
            with transaction():
                return body(*args, **kwargs)

        call, tensors, plain = take_tensors((args, kwargs))
        # A replay leaves no tape, so it cannot serve a caller who will differentiate through it.
        differentiated = (current.gradients and not training) or (
            current.gradients is not False
            and any(t.stores_grad or t._follows_parameters() for t in tensors)
        )
        slots = {t._slot for t in tensors}
        aliased = len(slots) < len(tensors)
        if not plain or differentiated or aliased or self._escapes[training] >= _MOST_ESCAPES:
            return eagerly()
        key = (
            body,  # a shallow copy of the model shares this object
            training,
            current.gradients,
            signature(call),
            [(t._slot.value.memory().layout, t.device, t.requires_grad) for t in tensors],
        )
        with self._lock:
            step = next((r for r in self.recorded if r.key == key and r.guards.hold()), None)
            if step is None and unmade() > self._idle_layers[training]:
                # Initializers may read their input, and draw random numbers in the step's order.
                result = eagerly()
                self._idle_layers[training] = unmade()
                return result
            if step is None:
                step = _Recorded(key, body, call, tensors, training)
                self._count_escape(training, bool(step.escaped))
                # Steps of the other mode may have baked in what this body has just assigned.
                if step.guards.body_assigned:
                    self.recorded = [r for r in self.recorded if r.training == training]
            if not step.escaped:
                self.recorded = [step, *(r for r in self.recorded if r is not step)][:CAPACITY]
            try:
                if not slots.isdisjoint(step.reserved):
                    return eagerly()
                if step.serial:
                    return step.replay(tensors)
            finally:
                step.ahead.clear()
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
