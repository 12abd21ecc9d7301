"""Gives a normalization's gradient kernel the pointwise ops that make its dy.

That kernel normalizes x again, so what follows from the normalized value need not be kept for it.
"""

from __future__ import annotations

from dataclasses import replace

from kancil._engine.ir import Spec, Value
from kancil._graph.graph import Graph, Node
from kancil._graph.passes import terms
from kancil._graph.passes.rewrite import Rewriter, work_of
from kancil._ops.expression import Fused
from kancil._ops.norm import Norm, NormBackward
from kancil._ops.pointwise import Unary


def _pairs(graph: Graph) -> dict[Node, Node]:
    """Each norm that has our own kernels, with the first node after it that takes its gradient."""
    pairs: dict[Node, Node] = {}
    waiting: dict[tuple[object, ...], Node] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Norm) and op.is_ours(node.device):
            x, scale, _, *frozen = node.inputs
            waiting[op.groups, op.eps, x, scale, *frozen, *node.outputs[1:]] = node
        elif isinstance(op, NormBackward):
            x, _, *parameters = node.inputs
            if norm := waiting.pop((op.groups, op.eps, x, *parameters), None):
                pairs[norm] = node
    return pairs


def _again(edit: Rewriter, value: Value, normalized: Value) -> list[Node]:
    """The nodes that make `value` from nothing but the normalized value and numbers, if any do."""
    found: set[Node] = set()
    waiting = [value]
    while waiting:
        x = waiting.pop()
        node = edit.producers.get(x)
        if x is normalized or node in found or (x.spec.size == 1 and x.spec != normalized.spec):
            continue
        if not node or not terms.is_pointwise(node) or x.spec != normalized.spec:
            return []
        if len(found) == terms.MOST_AGAIN:
            return []
        found.add(node)
        waiting += node.inputs
    return sorted(found, key=edit.order.__getitem__)


def _complete(edit: Rewriter, run: list[Node], normalized: Value) -> list[Node]:
    """The run, after what it can compute again."""
    again = {n for x in terms.operands_of(run, normalized) for n in _again(edit, x, normalized)}
    made = {node.outputs[0]: node for node in again}

    def shortened(node: Node) -> Node:
        """A clip's input lies between the bounds where its result does."""
        clip = made.get(node.inputs[0])
        op = clip.op if clip else None
        if clip and type(op) is Unary and op.function == "clip" and not op.closed:
            inputs = [clip.inputs[0], *node.inputs[1:]]
            return replace(node, inputs=inputs) if node.op == op.backward() else node
        return node

    first = sorted(again - set(run), key=edit.order.__getitem__)
    copies = [replace(node, work=(f"{node.labels[0]} again",)) for node in first]
    whole = sorted(
        zip([*first, *run], [*copies, *map(shortened, run)], strict=True),
        key=lambda pair: edit.order[pair[0]],
    )
    return terms.needed([node for _, node in whole], run[-1].outputs)


def _run_before(edit: Rewriter, back: Node, normalized: Value) -> list[Node]:
    """The most nodes that make dy, of which nothing but dy is read elsewhere."""
    dy = back.inputs[1]
    run: list[Node] = []
    waiting = {edit.producers.get(dy)}
    while nodes := [node for node in waiting if node]:
        waiting.remove(node := max(nodes, key=edit.order.__getitem__))
        y = node.outputs[0]
        if (
            terms.is_pointwise(node)
            and edit.is_free(node)
            and (y.spec, node.device, edit.epoch[node]) == (dy.spec, back.device, edit.epoch[back])
            and (y is dy or all(reader in run for reader in edit.readers[y]))
            and terms.fits(_complete(edit, [node, *run], normalized), normalized)
        ):
            run.insert(0, node)
            waiting.update(map(edit.producers.get, node.inputs))
    return run


def _give(edit: Rewriter, norm: Node, back: Node) -> None:
    assert isinstance(norm.op, Norm) and isinstance(back.op, NormBackward)
    (x, dy, *parameters), normalized = back.inputs, norm.outputs[0]
    run = _run_before(edit, back, normalized)
    shared = len(edit.readers[dy]) > 1
    if not run or dy in (x, *parameters):
        return
    # Others who read dy must find it where it was made.
    at = run[-1] if shared else back
    if edit.order[at] < edit.order[norm]:
        return
    whole = _complete(edit, run, normalized)
    prologue, operands = terms.expression(whole, [dy], normalized, extras=0 if shared else 1)
    affine = Value(Spec((x.shape[0] if norm.op.groups else 1, 2, x.shape[1])), norm.device)
    op = replace(norm.op, keeps_affine=True)
    edit.replace(norm, [], replace(norm, op=op, outputs=[*norm.outputs, affine]))
    inputs, outputs = [x, affine, *parameters, *operands], back.outputs + [dy] * shared
    work: tuple[str, ...] = ("norm again",) * any(normalized in node.inputs for node in whole)
    work += work_of([*whole, back])
    edit.replace(
        at, [*run, back], Node(Fused(back.op, prologue), inputs, outputs, back.device, work)
    )


def give_prologues(graph: Graph) -> None:
    edit = Rewriter(graph)
    for norm, back in _pairs(graph).items():
        _give(edit, norm, back)
    edit.finish()
