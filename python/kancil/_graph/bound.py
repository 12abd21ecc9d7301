"""Steps with their memory planned, and the call into C++."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from kancil import _core
from kancil._engine.dispatch import HostFunction, plain_layout, profiles
from kancil._engine.ir import Value
from kancil._graph.limit import FREE, Budget, within_limits
from kancil._graph.passes import memory
from kancil._graph.passes.steps import Block, Form, Step
from kancil.device import Device


class Bound:
    """Steps with a place for every block."""

    def __init__(
        self,
        device: Device,
        steps: list[Step],
        externals: Sequence[Block],
        written: Collection[Block],
        results: Sequence[Form],
        budget: Budget = FREE,
        unmade: Collection[Block] = (),
    ) -> None:
        """`unmade` are the externals that have yet to take their memory."""
        outside = [*externals, *(form.block for form in results)]
        places: dict[Block | Step, tuple[int, int]] = {b: (i, 0) for i, b in enumerate(outside, 1)}
        arena = memory.arrange(steps, set(outside))
        self.unlimited = arena.bytes
        beside = sum(block.layout.bytes for block in (*unmade, *outside[len(externals) :]))
        arena = within_limits(arena, set(outside), budget, device, beside)
        self.device, self.steps, self.externals = device, arena.steps, externals
        self.lives, self.arena = arena.lives, arena.bytes
        places.update((holder, (0, offset)) for holder, offset in arena.offsets.items())

        def place(block: Block) -> tuple[int, int]:
            region, offset = places[block.root()]
            return region, offset + block.start()

        native = [
            _core.Step(
                step.device._native,
                step.kernel,
                [*map(place, step.inputs)],
                [*map(place, step.outputs)],
                places.get(step, (0, 0))[1],
            )
            for step in self.steps
        ]
        self._native = _core.Program(
            device._native,
            native,
            self.arena,
            [block.layout for block in externals],
            [block in written for block in externals],
            [form.layout for form in results],
        )

    def run(
        self, externals: list[_core.Array], hosts: Sequence[HostFunction] = ()
    ) -> list[_core.Array]:
        """`hosts` are the functions of the host steps, in order."""
        return self.replay(externals, functools.partial(self._call_host, iter(hosts)))

    def replay(
        self,
        externals: Sequence[_core.Array | None],
        host: Callable[[int, list[_core.Array]], list[_core.Array]],
        pause: _core.Pause | None = None,
    ) -> list[_core.Array]:
        watching, first = profiles(self.device), pause.step if pause else 0
        results, clock = self._native.replay(externals, host, bool(watching), pause)
        for profile in watching:
            for step, start, end in zip(self.steps[first:], clock, clock[1:], strict=False):
                profile._add(step.name, step.kernel, start, end)
        return results

    def _call_host(
        self, hosts: Iterator[HostFunction], index: int, arrays: list[_core.Array]
    ) -> list[_core.Array]:
        node = self.steps[index].host
        assert node
        ys = next(hosts)(
            [Value(x.spec, x.device, a) for x, a in zip(node.inputs, arrays, strict=True)]
        )
        if [y.spec for y in ys] != [y.spec for y in node.outputs]:
            raise RuntimeError(
                f"an Operator gave shapes {[y.shape for y in ys]}, but was recorded with "
                f"{[y.shape for y in node.outputs]}: shapes that depend on values need "
                "use_graph=False"
            )
        return [y.memory().arrange(y.device._native, plain_layout(y.spec)) for y in ys]
