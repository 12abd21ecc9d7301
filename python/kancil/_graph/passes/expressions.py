"""Grows expressions from runs of pointwise ops, around a normalization or around nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kancil._engine.ir import Op, Spec, Value, float32
from kancil._graph.graph import Graph, Node, Store
from kancil._graph.passes.fuse_norm import is_ours
from kancil._graph.passes.rewrite import Rewriter
from kancil._ops.expression import MOST_OPERANDS, MOST_TERMS, Pointwise, Term, text
from kancil._ops.norm import Norm, NormBackward
from kancil._ops.pointwise import ADD, Binary, Expand, Unary

Run = list[Node]  # in program order, all with results of one shape
_MOST_NORM_OPERANDS = 6  # a link of a chain takes 16 tensors


def _is_pointwise(node: Node) -> bool:
    return (
        isinstance(node.op, Unary | Binary | Expand)
        and node.device.precision == "float32"
        and all(value.spec.dtype == float32 for value in node.inputs)
        and node.outputs[0].spec.size > 0
    )


def _operands(run: Run) -> list[Value]:
    made = {node.outputs[0] for node in run}
    return list(dict.fromkeys(x for node in run for x in node.inputs if x not in made))


def _constants(graph: Graph) -> set[Value]:
    """What follows from the weights alone."""
    stored = {node.op.slot for node in graph.nodes if isinstance(node.op, Store)}
    constants = {value for value, slot in graph.sources.items() if slot not in stored}
    for node in graph.nodes:
        if isinstance(node.op, Op) and node.inputs and constants.issuperset(node.inputs):
            constants.update(node.outputs)
    return constants


def _runs(graph: Graph, hoists: bool) -> dict[Node, Run]:
    """Each pointwise node's run. A run can wait for its last node, since nothing outside it reads
    its results before that. With `hoists`, work on the weights alone has runs of its own.
    """
    runs: dict[Node, Run] = {}
    growing: dict[Value, Run] = {}
    order = {node: i for i, node in enumerate(graph.nodes)}
    constants = _constants(graph) if hoists else set()

    def kind(node: Node) -> object:
        return node.outputs[0].spec, node.device, node.outputs[0] in constants

    for node in graph.nodes:
        if not isinstance(node.op, Op):  # it may change what a waiting run would read
            growing.clear()
        run, pointwise = [node], _is_pointwise(node)
        for earlier in {id(r): r for x in node.inputs if (r := growing.get(x))}.values():
            joined = sorted(earlier + run, key=order.__getitem__)
            if (
                pointwise
                and kind(earlier[0]) == kind(node)
                and len(joined) <= MOST_TERMS
                and len(_operands(joined)) <= MOST_OPERANDS
            ):
                run = joined
            for member in earlier:
                del growing[member.outputs[0]]
        if pointwise:
            runs.update(dict.fromkeys(run, run))
            growing.update((member.outputs[0], run) for member in run)
    return runs


def _expression(run: Run, operands: Sequence[Value], results: Sequence[Value]) -> str:
    numbers = {value: i for i, value in enumerate([*operands, *(n.outputs[0] for n in run)])}
    terms = []
    for node in run:
        assert isinstance(node.op, Unary | Binary | Expand)
        (y,) = node.outputs
        place = results.index(y) if y in results else -1
        terms.append(Term(node.op, tuple(numbers[x] for x in node.inputs), place))
    return text(terms)


def _results(edit: Rewriter, run: Run, inside: Sequence[Node | None]) -> list[Value]:
    values = [node.outputs[0] for node in run]
    return [y for y in values if any(reader not in inside for reader in edit.readers[y])]


def _from_the_norm_alone(run: Run, normalized: Value) -> Run:
    """The part of a run that reads nothing else large, and so is cheap to compute again."""
    known, part = {normalized}, []
    for node in run:
        if all(x in known or x.spec.size == 1 for x in node.inputs):
            known.add(node.outputs[0])
            part.append(node)
    return part


def _needed(part: Run, run: Run) -> Run:
    wanted, needed = set(_operands(run)), []
    for node in reversed(part):
        if node.outputs[0] in wanted:
            wanted.update(node.inputs)
            needed.append(node)
    return needed[::-1]


def _is_compiled(run: Run) -> bool:
    """Whether a norm's own loops have it: a sum, a clip, or both."""
    rest = run[run[0].op == ADD :]
    return not rest or (len(rest) == 1 and getattr(rest[0].op, "function", "") == "clip")


def _norms(graph: Graph) -> dict[Node, Node | None]:
    """Each of our norms, with the first node after it that takes its gradient."""
    norms: dict[Node, Node | None] = {}
    waiting: dict[tuple[Value, ...], Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Norm) and is_ours(node):
            x, scale, _, *frozen = node.inputs
            norms[node], waiting[x, scale, *frozen, *node.outputs[1:]] = None, node
        elif isinstance(node.op, NormBackward) and is_ours(node):
            x, _, *parameters = node.inputs
            if norm := waiting.pop((x, *parameters), None):
                norms[norm] = node
    return norms


def _around_norm(edit: Rewriter, runs: dict[Node, Run], node: Node, back: Node | None) -> None:
    """The normalized tensor is never stored: its gradient's kernel computes it again."""
    op = node.op
    assert isinstance(op, Norm)
    x, (normalized, *statistics) = node.inputs[0], node.outputs
    first = edit.readers[normalized][0] if edit.readers[normalized] else None
    after = runs.get(first, []) if first else []
    if not after or after[0].outputs[0].spec != x.spec or _is_compiled(after):
        return
    before = runs.get(edit.producers.get(back.inputs[1], node), []) if back else []
    again = _needed(_from_the_norm_alone(after, normalized), before)
    inside = after + before
    kept = [y for y in _results(edit, after, after) if y in _operands(again + before)]
    forward, backward = (
        [value for value in _operands(run) if value is not normalized]
        for run in (after, again + before)
    )
    y = after[-1].outputs[0]
    if (
        before is after
        or not all(map(edit.is_free, inside))
        or any(reader not in inside for reader in edit.readers[normalized])
        or {*_results(edit, after, inside), *kept} != {y}
        or max(len(forward), len(backward)) > _MOST_NORM_OPERANDS
        or not all(edit.is_ready(value, node) for value in forward)
    ):
        return
    outputs = [y, *statistics]
    if back and before:
        assert isinstance(back.op, NormBackward)
        dy = back.inputs[1]
        if before[-1].outputs[0] is not dy or _results(edit, before, [*before, back]):
            return
        samples = x.shape[0] if op.groups else 1
        outputs.append(Value(Spec((samples, 2, x.shape[1])), node.device))
        prologue = _expression(again + before, [*backward, normalized], [dy])
        inputs = [x, outputs[-1], *back.inputs[2:], *backward]
        fused = Node(replace(back.op, prologue=prologue), inputs, back.outputs, back.device)
        edit.fuse(back, before, fused)
        fused.work = (*(f"{n.labels[0]} again" for n in [node, *again]), *fused.work)
    epilogue = _expression(after, [*forward, normalized], [y])
    op = replace(op, epilogue=epilogue, keeps_affine=bool(before))
    edit.fuse(node, after, Node(op, [*node.inputs, *forward], outputs, node.device))


def fuse_around_norms(graph: Graph, hoists: bool) -> None:
    edit, runs = Rewriter(graph), _runs(graph, hoists)
    for node, back in _norms(graph).items():
        _around_norm(edit, runs, node, back)
    edit.finish()


def fuse_runs(graph: Graph, hoists: bool) -> None:
    edit = Rewriter(graph)
    for node, run in _runs(graph, hoists).items():
        if node is run[-1] and len(run) > 1 and (results := _results(edit, run, run)):
            operands = _operands(run)
            op = Pointwise(_expression(run, operands, results), results[0].shape, len(results))
            edit.fuse(node, run, Node(op, operands, results, node.device))
    edit.finish()
