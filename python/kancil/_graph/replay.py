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
from kancil._graph.graph import Graph
from kancil._graph.limit import Budget
from kancil._graph.program import Program
from kancil._graph.step import Call, Step
from kancil.device import get_default_device

CAPACITY = 8
# How many calls pay for one trace that guards in vain, or for one program that is not used again.
_PERIOD = 32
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


class _Collector:
    enabled = property(lambda _: True, lambda _, on: gc.enable() if on else gc.disable())


def _unlock_in_child() -> None:
    """The thread that held a lock is not in the child of a fork."""
    for replayer in _replayers:
        replayer._lock = threading.RLock()


_replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_in_child)


class Replayer:
    __slots__ = ("__weakref__", "_history", "_lock", "_owner", "_signatures", "recorded")

    def __init__(self) -> None:
        self.recorded: list[Step] = []  # the most recently used first
        self._signatures: weakref.WeakKeyDictionary[Program, object] = weakref.WeakKeyDictionary()
        self._owner: Callable[[], object] = type(None)
        self._history = {False: _History(), True: _History()}
        self._lock = threading.RLock()
        _replayers.add(self)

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
            step = next((step for step in self.recorded if step.fits(call)), None)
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
            elif history.debt < CAPACITY * _PERIOD or call.limit or self._is_cramped():
                step = self._trace(call, history)
            if step:
                self._remember(step)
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
        history.misses += 1
        guarded = history.misses <= 2 * CAPACITY or history.misses % _PERIOD == 0
        # Each collection would walk the whole graph so far, and find nothing.
        with (
            _core.Setting(_Collector(), "enabled", False, None, None)
            if gc.isenabled()
            else nullcontext()
        ):
            step = Step(call, functools.partial(self._plan, call), guarded, history.traced)
        history.traced = True
        known = any(other.key == step.key for other in self.recorded)
        reused = any(other.program is step.program for other in self.recorded)
        if step.fetched or (known and not reused):
            history.debt += _PERIOD
        return step

    def _plan(self, call: Call, graph: Graph, layouts: list[Any]) -> Program:
        """A body that runs again mostly gives the same graph, with other constants."""
        wanted = graph.signature(), layouts, call.training, call.limit
        for step in self.recorded:
            if self._signatures[step.program] == wanted:
                return step.program
        device = graph.nodes[0].device if graph.nodes else get_default_device()
        program = Program(graph, layouts, device, not call.training, Budget(call.limit))
        self._signatures[program] = wanted
        return program

    def _remember(self, step: Step) -> None:
        if self.recorded and self.recorded[0] is step:
            return
        steps = [step] + [
            other
            for other in self.recorded
            if (other.program, other.key) != (step.program, step.key)
        ]
        if len(steps) > CAPACITY:
            # Losing a step whose program lives on costs only a trace.
            programs = [other.program for other in steps]
            spare = [other for other in steps[1:] if programs.count(other.program) > 1]
            steps.remove((spare or steps)[-1])
        self.recorded[:] = steps
