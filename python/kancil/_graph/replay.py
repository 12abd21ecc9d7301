"""A model's recorded steps: which one fits a call, and tracing a new one when none does."""

from __future__ import annotations

import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from kancil import _core
from kancil._engine.mode import current
from kancil._engine.watched import same
from kancil._graph.graph import Graph
from kancil._graph.hoisted import Packed
from kancil._graph.limit import Budget
from kancil._graph.program import Program
from kancil._graph.shelf import CAPACITY, Shelf
from kancil._graph.step import Call, Step
from kancil.device import get_default_device

# How many calls pay for one trace that guards in vain, or for one program that is not used again.
_PERIOD = 32
_MOST_PINNED = 4
_DIFFERENTIATED = "the caller may differentiate through it. Use no_grad(), pass x.data"
_UNMADE = (
    "This call ran eagerly, since a layer had yet to make its parameters. The next one is "
    "recorded, and planned to fit."
)
_NOT_PLAIN = "an argument is an array or an object that no guard can compare. Pass a tensor"


@dataclass
class _History:
    """Of the calls in one mode."""

    traced: bool = False
    idle_layers: int = 0
    misses: int = 0  # in a row
    debt: int = 0  # in calls
    pinned: int = 0  # traces in which a number could not be an input


class _Collector:
    enabled = property(lambda _: True, lambda _, on: gc.enable() if on else gc.disable())


def _unlock_in_child() -> None:
    """The thread that held a lock is not in the child of a fork."""
    for replayer in _replayers:
        replayer._lock = threading.RLock()


_replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_in_child)


class Replayer:
    __slots__ = ("__weakref__", "_history", "_lock", "_owner", "_packed", "_shelf", "_signatures")

    def __init__(self) -> None:
        self._shelf, self._packed = Shelf(), Packed()
        self._signatures: weakref.WeakKeyDictionary[Program, object] = weakref.WeakKeyDictionary()
        self._owner: Callable[[], object] = type(None)
        self._history = {False: _History(), True: _History()}
        self._lock = threading.RLock()
        _replayers.add(self)

    @property
    def recorded(self) -> list[Step]:
        """The most recently used first."""
        return self._shelf.steps

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replayer, ()

    def call(self, call: Call, eagerly: Callable[[], Any], unmade: Callable[[], int]) -> Any:
        """`unmade` counts the layers that have yet to make their parameters."""
        # A replay leaves no tape, so it cannot serve a caller who will differentiate through it.
        differentiated = (current.gradients and not call.training) or (
            current.gradients is not False
            and any(t.stores_grad or t._follows_parameters() for t in call.tensors)
        )
        if not call.plain or differentiated:
            if call.limit:
                raise RuntimeError(
                    f"memory_limit={call.limit} holds only for recorded calls, and this one cannot "
                    f"be recorded: {_DIFFERENTIATED if differentiated else _NOT_PLAIN}, or compile "
                    "without the limit"
                )
            return eagerly()
        history = self._history[call.training]
        with self._lock:
            if self._owner() is not call.owner:
                self._adopt(call.owner)
            history.debt -= history.debt > 0
            step = self._shelf.fitting(call)
            if step:
                history.misses = 0
            elif not call.limit and unmade() > history.idle_layers:
                # Initializers may read their input.
                try:
                    result = eagerly()
                except MemoryError as error:
                    history.idle_layers = unmade()
                    error.add_note(_UNMADE)
                    raise
                history.idle_layers = unmade()
                return result
            elif (
                call.limit
                or (history.debt < CAPACITY * _PERIOD and self._shelf.admits(call))
                or self._is_cramped()
            ):
                step = self._trace(call, history)
            if step:
                self._shelf.keep(step)
                if step.serial:
                    return step.run(call)
        return step.run(call) if step else eagerly()

    def _is_cramped(self) -> bool:
        """Whether a step had to be cut to fit, so that an eager call would not."""
        return any(step.program.main.arena < step.program.main.unlimited for step in self.recorded)

    def _adopt(self, owner: object) -> None:
        """A shallow copy of a model shares this object. Guards hold the model's attributes, this
        among them, so they are dropped with the model.
        """
        recorded = self.recorded
        recorded.clear()
        self._owner = weakref.ref(owner, lambda _: recorded.clear())

    def _trace(self, call: Call, history: _History) -> Step:
        siblings = [other for other in self.recorded if other.key == call.key]
        history.misses += bool(siblings)
        guarded = not siblings or history.misses < 2 * CAPACITY or history.misses % _PERIOD == 0
        # Each collection would walk the whole graph so far, and find nothing.
        with (
            _core.Setting(_Collector(), "enabled", False, None, None)
            if gc.isenabled()
            else nullcontext()
        ):
            step = Step(call, functools.partial(self._plan, call), guarded, history.traced)
            general = siblings and self._with_inputs(call, step, siblings[0], history)
        history.traced = True
        if general:
            return general
        known = (
            any(other.numbers == step.numbers for other in siblings) or len(siblings) >= CAPACITY
        )
        reused = any(other.program is step.program for other in self.recorded)
        if step.fetched or (known and not reused):
            history.debt += _PERIOD
        return step

    def _with_inputs(self, call: Call, step: Step, last: Step, history: _History) -> Step | None:
        """The same step, with the numbers that have changed since the last as inputs."""
        free = {
            i
            for i, pair in enumerate(zip(last.numbers, step.numbers, strict=True))
            if not same(*pair)
        }
        if not free or step.guards is None or step.has_hosts or history.pinned >= _MOST_PINNED:
            return None
        try:
            general = Step(call, functools.partial(self._plan, call), True, False, free)
        except Exception:  # it has just run with the real numbers
            history.pinned += 1
            return None
        return general if general.takes_numbers(call) else None

    def _plan(self, call: Call, graph: Graph, layouts: list[Any]) -> Program:
        """A body that runs again mostly gives the same graph, with other constants."""
        wanted = graph.signature(), layouts, call.training, call.limit
        for step in self.recorded:
            if self._signatures[step.program] == wanted:
                return step.program
        device = graph.nodes[0].device if graph.nodes else get_default_device()
        program = Program(
            graph, layouts, device, not call.training, Budget(call.limit), self._packed
        )
        self._signatures[program] = wanted
        return program
