"""Values that come from tracked tensors by a way that backward cannot follow.

They may be used freely. Only a backward pass whose result would lack a term because of one raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

from kancil._engine.mode import current, saves_gradients
from kancil._engine.tape import GRADIENT, Edge, Gap, Gaps, Node, next_serial
from kancil._ops.pointwise import Binary, row_of
from kancil.tensor._base import TensorBase

_MOST_LEAVES = 16  # that a Gap lists
# An op, and which of its inputs is made of gradients.
_MOVES = ("add", False, True), ("add", True, False), ("sub", False, True)


def _function(node: Node) -> str:
    return getattr(getattr(node, "_op", None), "function", "")


def _behind(*starts: Node, passes: Callable[[Edge], bool] = lambda edge: True) -> Iterator[Node]:
    """The nodes, from `starts` back, that a gradient other than 0 can reach."""
    seen, stack = set(starts), list(starts)
    while stack:
        node = stack.pop()
        if row_of(_function(node)).stepwise:
            continue
        yield node
        for edge in node._edges:
            if edge and edge.node not in seen and passes(edge):
                seen.add(edge.node)
                stack.append(edge.node)


def merged(*all_gaps: Gaps) -> Gaps:
    result: dict[str, Gap] = {}
    for gaps in all_gaps:
        for cause, gap in gaps.items():
            other, leaves = result.get(cause, gap), None
            if gap.leaves is not None and other.leaves is not None:
                leaves = frozenset(leaf for leaf in gap.leaves | other.leaves if leaf())
            result[cause] = Gap(
                gap.trains or other.trains,
                leaves if leaves is None or len(leaves) <= _MOST_LEAVES else None,
                max(gap.serial, other.serial),
            )
    return result


def gaps_from(cause: str, *sources: TensorBase) -> Gaps:
    """For a value that is computed from `sources`, off the tape."""
    inherited: Gaps = {}
    leaves = set()
    for root in filter(None, (source._edge() for source in sources)):
        for node in _behind(root.node):
            if any(edge and edge.parameter is not None for edge in (root, *node._edges)):
                return {cause: Gap(True, None, next_serial())}
            if node._gaps:
                inherited = merged(inherited, node._gaps)
            elif not node._edges:
                leaves.add(weakref.ref(node))
    own = {cause: Gap(False, frozenset(leaves), next_serial())} if leaves else {}
    return merged(inherited, own) if inherited else own


def gaps_if_tracked(cause: str, *sources: TensorBase) -> Gaps:
    """`gaps_from` the sources that an op would put on the tape in the present mode."""
    if saves_gradients():
        return gaps_from(cause, *sources)
    if current.gradients is None:
        return gaps_from(cause, *(x for x in sources if x._follows_parameters()))
    return {}


def _hides(gap: Gap, inputs: Sequence[Node] | None) -> bool:
    """Whether one of `inputs`, or for None a parameter, may lie behind the gap."""
    if inputs is None:
        return gap.trains
    older = [node for node in inputs if node._serial < gap.serial]
    if gap.leaves is None:
        return bool(older)
    return any(weakref.ref(node) in gap.leaves for node in _behind(*older))


def _layer_inputs(nodes: Iterable[Node]) -> set[Node]:
    return {
        edge.node
        for node in nodes
        if node._weighted and not isinstance(getattr(node, "_op", None), Binary)
        if (edge := node._edges[0])
    }


def _shifts(node: Node, operand: int) -> bool:
    """Whether that operand is one number for many."""
    sizes = [value.spec.size for value in node._saved_values()]
    return bool(sizes) and sizes[operand] == 1 < sizes[-1]


def _made_of_gradients(nodes: Iterable[Node]) -> set[Node]:
    """The gradients, and what is computed from them other than by moving data, as x + g does."""
    found: set[Node] = set()
    for node in sorted(nodes, key=lambda node: node._serial):
        fed = [edge is not None and edge.node in found for edge in node._edges]
        moves = (_function(node), *fed) in _MOVES and not _shifts(node, fed.index(False))
        if GRADIENT in node._gaps or (any(fed) and not moves):
            found.add(node)
    return found


def check_gaps(op: str, root: Node, inputs: Sequence[Node] | None = None) -> None:
    """Raises if the gradient for one of `inputs`, or for None a parameter, would lack a term."""
    if not root._after_gap:
        return
    nodes = list(_behind(root, passes=lambda edge: edge.node._after_gap))
    # What a layer takes in is data, such as an adversarial example, even if a gradient moved it.
    fed = _layer_inputs(nodes)
    penalties = fed & _made_of_gradients(nodes)
    data = fed - penalties
    in_loss = set(
        _behind(root, *penalties, passes=lambda e: e.node._after_gap and e.node not in data)
    )
    for node in nodes:
        for cause, gap in node._gaps.items():
            if (cause is not GRADIENT or node in in_loss) and _hides(gap, inputs):
                raise RuntimeError(f"{op}: the result depends on {cause}")
