"""A run that hands control back at each host step, and keeps its arena meanwhile."""

from __future__ import annotations

from itertools import takewhile

from kancil import _core
from kancil._graph.program import Operands, Program


class Paused:
    """Of a foreign graph without state. It waits at the first host step, whose inputs are `handed`.

    The only other host step has no operands, and comes before the results are copied out. By then
    the arguments are done with, so the results can take their memory.
    """

    def __init__(self, program: Program, arguments: list[_core.Array], operands: Operands) -> None:
        self._bound, self._pause = program.main, _core.Pause()
        self._externals = [*arguments, *(slot.value.memory() for slot in operands.late)]
        self.handed: list[_core.Array] = []
        self._bound.replay(self._externals, self._take, self._pause)

    def _take(self, index: int, arrays: list[_core.Array]) -> list[_core.Array]:
        self.handed = arrays
        return []

    def finish(self, answers: list[_core.Array]) -> list[_core.Array]:
        """Takes the first host step's outputs, which are plain, to the results, once."""
        bound = self._bound
        bound.replay(self._externals, lambda *_: answers, self._pause)
        # A step that was fitted to a limit may make a result again from them.
        last = takewhile(lambda step: not step.host, reversed(bound.steps))
        read = {block.root() for step in last for block in step.inputs}
        pairs = zip(self._externals, bound.externals, strict=True)
        needed = [array if block in read else None for array, block in pairs]
        del self._externals, pairs
        return bound.replay(needed, lambda *_: [], self._pause)
