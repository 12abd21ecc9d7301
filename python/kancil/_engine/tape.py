"""The record of which op made which tensor, and the backward walk over it."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from kancil._engine.dispatch import run
from kancil._engine.ir import Gradients, Value
from kancil._ops.pointwise import ADD

next_serial = itertools.count().__next__


class Edge(NamedTuple):
    """One output of a node. `parameter` is the tensor itself if it had `stores_grad`."""

    node: Node
    output: int
    parameter: Any = None


class Gap(NamedTuple):
    """What lies behind a value that was computed off the tape. It keeps none of that alive."""

    trains: bool  # whether a parameter does
    leaves: frozenset[weakref.ref[Node]] | None  # or None for any
    serial: int  # no later node does


Gaps = Mapping[str, Gap]  # by their cause, as the error gives it
GRADIENT = (
    "a gradient that is not on the tape, so a penalty on it cannot train. Get it from "
    "autograd.grad with create_graph=True; if it is meant as a constant, take its `.data`"
)


class Node:
    """One application of an op. Alone it is a leaf: the origin of a tensor that no op made."""

    _edges: Sequence[Edge | None] = ()
    _output_count = 1
    _serial = -1
    _released = False
    _trains = False  # whether a parameter lies behind it
    _gaps: Gaps = types.MappingProxyType({})
    _after_gap = False  # whether it, or a node behind it, has gaps
    _weighted = False  # after a gap: whether an input is a parameter, even a frozen one

    def _link(self, edges: Sequence[Edge | None], output_count: int) -> None:
        self._edges = edges
        self._output_count = output_count
        self._serial = next_serial()
        trains = after_gap = False
        for edge in edges:
            if edge:
                trains = trains or edge.parameter is not None or edge.node._trains
                after_gap = after_gap or edge.node._after_gap
        self._trains, self._after_gap = trains, after_gap

    def _pull(self, dys: Sequence[Value | None], needs: Sequence[bool]) -> Gradients:
        """The gradients of the leading inputs. Those that are not needed may be None."""
        return ()

    def _saved_values(self) -> Sequence[Value]:
        return ()

    def _release(self) -> None:
        self._released = True

    def _check(self) -> None:
        """Raises if a gradient cannot pass through."""
        if self._released:
            raise RuntimeError(
                "backward: an earlier pass has freed the values that this one needs; "
                "give that pass retain=True to keep them"
            )


class Cut(Node):
    """Stands for ops that ran on a tracked tensor outside training mode, and so saved nothing."""

    def _check(self) -> None:
        raise RuntimeError(
            "backward: part of the forward pass ran in eval mode, which saves nothing for it. "
            "Run that part under autograd.enable_grad(), or under no_grad() to make it a constant"
        )


class Replayed(Node):
    """Stands for the ops behind a result of a recorded step, which leaves no tape."""

    def _check(self) -> None:
        raise RuntimeError(
            "backward: the results of a recorded step cannot be differentiated. Call the optimizer "
            "inside train_one_batch, take `.data` for a constant, or compile with use_graph=False"
        )


class Changed(Value):
    absence: ClassVar[str] = (
        "backward needs a tensor's value from the forward pass, but it has been changed in place "
        "since: change it after backward, or change a clone()"
    )


def ancestry(root: Node) -> list[Node]:
    """The node and all behind it, earliest first."""
    seen, stack = {root}, [root]
    while stack:
        for edge in stack.pop()._edges:
            if edge and edge.node not in seen:
                seen.add(edge.node)
                stack.append(edge.node)
    return sorted(seen, key=lambda node: node._serial)


def _nodes_to_visit(root: Node, wanted: Callable[[Edge], bool]) -> dict[Node, list[bool]]:
    """The nodes that lead to a wanted edge, earliest first, with the inputs through which."""
    needs: dict[Node, list[bool]] = {}
    for node in ancestry(root):
        through = [e is not None and (e.node in needs or wanted(e)) for e in node._edges]
        if any(through):
            node._check()
            needs[node] = through
    return needs


def walk(
    root: Edge,
    seed: Value,
    wanted: Callable[[Edge], bool],
    retain: bool,
    pull: Callable[[Node, list[Value | None], list[bool]], Gradients] | None = None,
) -> Iterator[tuple[Edge, Value]]:
    """Yields each wanted edge with its gradient, once nothing is left to add to it or read it."""
    needs = _nodes_to_visit(root.node, wanted)
    targets = {root[:2]: root} if wanted(root) else {}
    last_use: dict[object, Node] = {}
    for node in reversed(needs):
        last_use.update(dict.fromkeys(node._saved_values(), node))
        for edge in node._edges:
            if edge and wanted(edge):
                targets[edge[:2]] = edge
            if edge:
                last_use[edge[:2]] = node
    due: dict[Node | None, list[Edge]] = defaultdict(list)
    for key, edge in targets.items():
        held = None if edge.parameter is None else edge.parameter._slot.value
        readers = [last_use[use] for use in (key, held) if use in last_use]
        due[min(readers, key=lambda node: node._serial, default=None)].append(edge)
    # An output's sum is dropped when both its node and the caller have had it.
    takers = {(node, i): 1 for node in needs for i in range(node._output_count)}
    for key in targets:
        takers[key] = takers.get(key, 0) + 1
    sums = {root[:2]: seed}
    del last_use, seed

    def take(key: tuple[Node, int]) -> Value | None:
        takers[key] -= 1
        return sums.get(key) if takers[key] else sums.pop(key, None)

    def visit(node: Node) -> None:
        dys = [take((node, i)) for i in range(node._output_count)]
        step = functools.partial(pull, node) if pull else node._pull  # which DistOpt may replace
        dxs = step(dys, needs[node]) if any(dys) else ()
        if not retain:
            node._release()
        for edge, needed, dx in zip(node._edges, needs[node], dxs, strict=False):
            if edge and needed and dx:
                sums[edge[:2]] = run(ADD, sums[edge[:2]], dx) if edge[:2] in sums else dx

    for step in (None, *reversed(needs)):
        if step:
            visit(step)
        for edge in due.get(step, ()):
            if gradient := take(edge[:2]):
                yield edge, gradient
