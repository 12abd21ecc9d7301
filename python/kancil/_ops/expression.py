"""A fusion as a value: a short expression, which a kernel applies to tiles in cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kancil import _core
from kancil._engine.ir import Op, Shape, Specs
from kancil._ops.pointwise import Binary, Expand, Sum, Unary, UnaryBackward, row_of

MOST_OPERANDS = 11  # a sum counts as one
MOST_TERMS = 40


class Term(NamedTuple):
    """Its arguments number the values: what an anchor makes, the operands, and then the terms."""

    op: Unary | Binary | Expand | Sum
    arguments: tuple[int, ...]
    output: int  # its place among the results, or -1

    def native(self, shares: int) -> _core.Term:
        op, (left, right, *_) = self.op, (*self.arguments, -1)
        if isinstance(op, Sum):
            return _core.Term("sum", False, op.scale, 0, left, right, self.output, shares)
        a, b = (op.a, op.b) if isinstance(op, Unary) else (0, 0)
        gradient = isinstance(op, UnaryBackward)
        return _core.Term(op.function, gradient, a, b, left, right, self.output, shares)


class Expression(NamedTuple):
    operands: int
    terms: tuple[Term, ...]
    extras: Specs  # the outputs that it adds to its op's

    def _shared(self, index: int) -> int:
        """The value of f(x), if this term is f's gradient at x and can compute both; else -1."""
        op, (x, *dy), _ = self.terms[index]
        if not isinstance(op, UnaryBackward) or row_of(op.function).reads != "input":
            return -1
        read = set(dy)
        for i in reversed(range(index)):
            earlier, value = self.terms[i], 1 + self.operands + i
            if earlier[:2] == (Unary(op.function, op.a, op.b), (x,)) and value not in read:
                return value
            read.update(earlier.arguments)
        return -1

    def native(self) -> _core.Expression:
        terms = [term.native(self._shared(i)) for i, term in enumerate(self.terms)]
        return _core.Expression(self.operands, len(self.extras), terms)


@dataclass(frozen=True)
class Pointwise(Op):
    """An expression with no anchor. Its operands broadcast to `shape`."""

    kernel = "expression"
    expression: Expression
    shape: Shape
    results: Specs

    def attributes(self) -> dict[str, object]:
        return {"expression": self.expression.native(), "shape": self.shape}

    def infer(self, xs: Specs) -> Specs:
        return self.results


@dataclass(frozen=True)
class Fused(Op):
    """An op with expressions around it. Their operands follow its inputs, and their extra results
    its outputs. The epilogue's first result takes the place of the op's.
    """

    anchor: Op
    prologue: Expression | None = None
    epilogue: Expression | None = None

    @property
    def kernel(self) -> str:  # type: ignore[override]
        return self.anchor.kernel

    def _expressions(self) -> dict[str, Expression]:
        both = {"prologue": self.prologue, "epilogue": self.epilogue}
        return {name: expression for name, expression in both.items() if expression}

    def attributes(self) -> dict[str, object]:
        return self.anchor.attributes() | {k: e.native() for k, e in self._expressions().items()}

    def infer(self, xs: Specs) -> Specs:
        around = self._expressions().values()
        own = self.anchor.infer(xs[: len(xs) - sum(e.operands for e in around)])
        return *own, *(spec for e in around for spec in e.extras)


def anchor_of(op: object) -> object:
    return op.anchor if isinstance(op, Fused) else op
