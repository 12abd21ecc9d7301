"""Python's arithmetic on Values, for the gradient rules that are long formulas."""

from __future__ import annotations

from collections.abc import Callable

from kancil._engine.dispatch import run
from kancil._engine.ir import Shape, Value
from kancil._ops.create import scalar
from kancil._ops.pointwise import ADD, DIV, MUL, SUB, Binary, Sum, Unary
from kancil._ops.shape import reshape


class Formula:
    """Calling one with the name of a pointwise function applies that function."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __call__(self, function: str, a: float = 0, b: float = 0) -> Formula:
        return Formula(run(Unary(function, a, b), self.value))

    def _with(self, op: Binary, other: Formula | float, reflected: bool = False) -> Formula:
        value = other.value if isinstance(other, Formula) else scalar(other, self.value.device)
        return Formula(run(op, *[self.value, value][:: -1 if reflected else 1]))

    def __add__(self, other: Formula | float) -> Formula:
        return self._with(ADD, other)

    def __sub__(self, other: Formula | float) -> Formula:
        return self._with(SUB, other)

    def __rsub__(self, other: float) -> Formula:
        return self._with(SUB, other, reflected=True)

    def __mul__(self, other: Formula | float) -> Formula:
        return self._with(MUL, other)

    def __truediv__(self, other: Formula | float) -> Formula:
        return self._with(DIV, other)

    def __rtruediv__(self, other: float) -> Formula:
        return self._with(DIV, other, reflected=True)

    def __pow__(self, exponent: float) -> Formula:
        return self("square") if exponent == 2 else self("power", exponent)

    def __neg__(self) -> Formula:
        return self * -1

    def __le__(self, bound: float) -> Formula:
        return self._with(Binary("less_equal"), bound)

    def __lt__(self, bound: float) -> Formula:
        return self._with(Binary("less"), bound)

    __radd__, __rmul__ = __add__, __mul__

    def sum(self, axes: Shape, scale: float = 1) -> Formula:
        return Formula(run(Sum(axes, scale), self.value))

    def reshape(self, shape: Shape) -> Formula:
        return Formula(reshape(self.value, shape))


def curving(
    curve: Callable[[Formula, float, float], Formula],
) -> Callable[[Value, float, float], Value]:
    """A Row's `curve`, written as a formula."""
    return lambda kept, a, b: curve(Formula(kept), a, b).value
