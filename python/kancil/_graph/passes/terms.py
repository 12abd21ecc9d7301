"""Which nodes can be terms of an expression, and the expression of a run of them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from kancil._engine.ir import Value, float32
from kancil._graph.graph import Node
from kancil._ops.expression import MOST_OPERANDS, MOST_TERMS, Expression, Term
from kancil._ops.pointwise import Binary, Expand, Sum, Unary

MOST_AGAIN = MOST_TERMS // 3  # the nodes that may be repeated to make one value again


def _on_floats(node: Node) -> bool:
    return all(x.spec.dtype == float32 and x.spec.size for x in node.inputs + node.outputs)


def is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Unary | Binary | Expand) and _on_floats(node)


def is_sum(node: Node | None) -> bool:
    return (
        node is not None
        and isinstance(node.op, Sum)
        and node.op.term == "identity"
        and node.outputs[0].spec != node.inputs[0].spec
        and _on_floats(node)
    )


def operands_of(run: Sequence[Node], made: Value | None = None) -> list[Value]:
    inner = {made, *(node.outputs[0] for node in run)}
    return list(dict.fromkeys(x for node in run for x in node.inputs if x not in inner))


def fits(run: Sequence[Node], made: Value | None = None) -> bool:
    tensors = len(operands_of(run, made)) + sum(map(is_sum, run))
    return len(run) < MOST_TERMS and tensors <= MOST_OPERANDS


def needed(run: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    wanted, kept = set(results), []
    for node in reversed(run):
        if node.outputs[0] in wanted:
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _without_expansions(run: Sequence[Node], results: Collection[Value]) -> list[Node]:
    """A function of two elements broadcasts by itself."""
    small = {node.outputs[0]: node.inputs[0] for node in run if isinstance(node.op, Expand)}
    direct = [
        Node(n.op, [small.get(x, x) for x in n.inputs], n.outputs, n.device)
        if isinstance(n.op, Binary)
        else n
        for n in run
    ]
    return needed(direct, results)


def expression(
    run: Sequence[Node], results: Sequence[Value], made: Value | None = None, extras: int = 1
) -> tuple[Expression, list[Value]]:
    """With its operands. The results from number `extras` on are outputs that its op lacks."""
    run = _without_expansions(run, results)
    operands = operands_of(run, made)
    numbers = {value: i for i, value in enumerate([made, *operands])}
    terms = [Term(Binary("left"), (0, 0), results.index(made))] if made in results else []
    for node in run:
        assert isinstance(node.op, Unary | Binary | Expand | Sum)
        (y,) = node.outputs
        place = results.index(y) if y in results else -1
        numbers[y] = 1 + len(operands) + len(terms)
        terms.append(Term(node.op, tuple(numbers[x] for x in node.inputs), place))
    specs = tuple(y.spec for y in results[extras:])
    return Expression(len(operands), tuple(terms), specs), operands
