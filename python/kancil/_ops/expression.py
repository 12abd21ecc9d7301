"""Pointwise ops fused into one value, which a kernel applies to tiles in cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kancil._engine.ir import Op, Shape, Spec, Specs
from kancil._ops.pointwise import Binary, Expand, Unary, UnaryBackward

MOST_OPERANDS, MOST_TERMS = 8, 16  # a norm's gradient may hold two expressions' terms


class Term(NamedTuple):
    """Its arguments number the expression's operands, and then its terms."""

    op: Unary | Binary | Expand
    arguments: tuple[int, ...]
    output: int  # its place among the results, or -1

    def __str__(self) -> str:
        """As cpp/kernels/expression.h describes."""
        op = self.op
        with np.errstate(over="ignore", under="ignore"):
            constants = np.array((op.a, op.b) if isinstance(op, Unary) else (0, 0), np.float32)
        name = op.function + "'" * isinstance(op, UnaryBackward)
        numbers = *constants.view(np.uint32), *(*self.arguments, -1)[:2], self.output
        return " ".join(map(str, (name, *numbers)))


def text(terms: list[Term]) -> str:
    return "\n".join(map(str, terms))


@dataclass(frozen=True)
class Pointwise(Op):
    """An expression with no kernel around it. Its operands broadcast to `shape`."""

    kernel = "expression"
    expression: str
    shape: Shape
    outputs: int

    def infer(self, xs: Specs) -> Specs:
        return (Spec(self.shape),) * self.outputs
