"""Which of a model's recordings are kept, and which new shapes are worth one."""

from __future__ import annotations

from collections import OrderedDict

from kancil._engine.ir import Specs
from kancil._graph.step import Call, Step

CAPACITY = 8  # for one set of shapes
_MOST_STEPS, _MOST_KERNELS = 128, 10_000  # over all shapes, once there are more than CAPACITY
_MOST_UNPROVEN = 2  # new shapes are recorded at once until so many have yet to come again
_REMEMBERED = 256  # shapes that ran eagerly
_LARGE_ARENA = 512 << 20  # planning costs little beside such a step, and saves much memory


def _input_size(shapes: tuple[bool, Specs]) -> int:
    return sum(spec.size for spec in shapes[1]) or 1


class Shelf:
    def __init__(self) -> None:
        self.steps: list[Step] = []  # the most recently used first
        self._calls = 0
        self._sightings: OrderedDict[object, int] = OrderedDict()
        self._unproven: dict[bool, set[object]] = {False: set(), True: set()}

    def fitting(self, call: Call) -> Step | None:
        self._calls += 1
        if unproven := self._unproven[call.training]:
            unproven.discard(call.shapes())
        return next((step for step in self.steps if step.fits(call)), None)

    def _is_full(self, spare: int) -> bool:
        kernels = sum(len(program.main.steps) for program in {s.program for s in self.steps})
        count = len(self.steps) + spare
        return count > CAPACITY and (count > _MOST_STEPS or kernels > _MOST_KERNELS)

    def admits(self, call: Call) -> bool:
        """Whether to record a call that nothing fits, or else to run it eagerly."""
        shapes, unproven = call.shapes(), self._unproven[call.training]
        if any(step.shapes == shapes for step in self.steps):
            return True
        seen = self._sightings[shapes] = self._sightings.pop(shapes, 0) + 1
        if len(self._sightings) > _REMEMBERED:
            self._sightings.popitem(last=False)
        last = next((step for step in self.steps if step.key[0] == call.training), None)
        growth = _input_size(shapes) / _input_size(last.shapes) if last else 0
        if last and last.program.quantized:  # an eager call would compute in float32
            return True
        if last and last.program.main.unlimited * growth > _LARGE_ARENA:
            return True
        if self._is_full(spare=1):  # then one must have fallen out of use
            idle = self._calls - self.steps[-1].used > 4 * len(self.steps)
            return not last or (seen >= CAPACITY and idle)
        if seen == 1 and len(unproven) < _MOST_UNPROVEN:
            unproven.add(shapes)
            return True
        return seen > 1

    def keep(self, step: Step) -> None:
        step.used = self._calls
        if self.steps and self.steps[0] is step:
            return
        if step in self.steps:
            self.steps.remove(step)
            return self.steps.insert(0, step)
        self._sightings.pop(step.shapes, None)
        same = step.program, step.key, step.numbers
        self.steps[:] = [step, *(x for x in self.steps if (x.program, x.key, x.numbers) != same)]
        if len(alike := [other for other in self.steps if other.shapes == step.shapes]) > CAPACITY:
            # Losing a step whose program lives on costs only a trace.
            programs = [other.program for other in alike]
            spare = [other for other in alike[1:] if programs.count(other.program) > 1]
            self.steps.remove((spare or alike)[-1])
        if self._is_full(spare=0):
            self.steps.pop()
