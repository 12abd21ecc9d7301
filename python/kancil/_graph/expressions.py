"""Grows expressions from runs of pointwise ops, around a normalization or around nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kancil._graph.fuse_norm import is_ours
from kancil._graph.graph import Graph, Node
from kancil._graph.rewrite import Rewriter
from kancil._ir import Spec, Value, float32
from kancil._ops.elementwise import ADD, Binary, Expand, Unary
from kancil._ops.expression import MOST_OPERANDS, MOST_TERMS, Pointwise, Term, text
from kancil._ops.norm import Norm, NormBackward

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


def _runs(graph: Graph) -> dict[Node, Run]:
    """Each pointwise node's run. A run can wait for its last node, since nothing outside it reads
    its results before that.
    """
    runs: dict[Node, Run] = {}
    growing: dict[Value, Run] = {}
    order = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        run = [node]
        for earlier in {id(r): r for x in node.inputs if (r := growing.get(x))}.values():
            joined = sorted(earlier + run, key=order.__getitem__)
            if (
                _is_pointwise(node)
                and (earlier[0].outputs[0].spec, earlier[0].device)
                == (node.outputs[0].spec, node.device)
                and len(joined) <= MOST_TERMS
                and len(_operands(joined)) <= MOST_OPERANDS
            ):
                run = joined
            for member in earlier:
                del growing[member.outputs[0]]
        if _is_pointwise(node):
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


def _around_norm(edit: Rewriter, runs: dict[Node, Run], node: Node, op: Norm) -> None:
    """The normalized tensor is never stored: its gradient's kernel computes it again."""
    x, (normalized, *statistics) = node.inputs[0], node.outputs
    first = edit.readers[normalized][0] if edit.readers[normalized] else None
    after = runs.get(first, []) if first else []
    if not after or after[0].outputs[0].spec != x.spec or _is_compiled(after):
        return
    own = statistics or node.inputs[3:]
    back = next(
        (
            reader
            for reader in edit.readers[own[0]]
            if reader and isinstance(reader.op, NormBackward) and reader.inputs[0] is x
        ),
        None,
    )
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
        or not all(map(edit.is_free, [*inside, back or node]))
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


def fuse_around_norms(graph: Graph) -> None:
    edit, runs = Rewriter(graph), _runs(graph)
    for node in graph.nodes:
        if isinstance(node.op, Norm) and is_ours(node):
            _around_norm(edit, runs, node, node.op)
    edit.finish()


def fuse_runs(graph: Graph) -> None:
    edit = Rewriter(graph)
    for node, run in _runs(graph).items():
        if node is run[-1] and len(run) > 1 and (results := _results(edit, run, run)):
            operands = _operands(run)
            op = Pointwise(_expression(run, operands, results), results[0].shape, len(results))
            edit.fuse(node, run, Node(op, operands, results, node.device))
    edit.finish()
