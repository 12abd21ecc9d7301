"""Einstein's notation, as transposes, sums and matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter

from kancil.tensor._base import as_one_op, check_tensors
from kancil.tensor._indexing import counting, picked
from kancil.tensor._rearrange import expanded, shaped
from kancil.tensor._tensor import Tensor

Labels = list[str]  # an ellipsis's axes are numbered from its end
_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


def _labels(term: str, unnamed: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *(map(str, range(-unnamed, 0)) if dots else ()), *after]


def _parsed(equation: str, xs: tuple[Tensor, ...]) -> tuple[list[Labels], Labels]:
    text = equation.replace(" ", "") if isinstance(equation, str) else "?"
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text) and len(terms) == len(xs):
        unnamed = [x.ndim() - len(t.replace(".", "")) for t, x in zip(terms, xs, strict=True)]
        inputs = [*map(_labels, terms, unnamed)]
        once = sorted(c for c, count in Counter(left).items() if count == 1 and c.isalpha())
        output = _labels(right if arrow else "".join(["...", *once]), max(unnamed))
        ranks_fit = [*map(len, inputs)] == [x.ndim() for x in xs]
        if ranks_fit and Counter(output) <= Counter(set().union(*inputs)):
            return inputs, output
    raise ValueError(
        f"einsum: {equation!r} must name each axis of the shapes {[x.shape for x in xs]}, "
        "and each of the result's once, as 'bij,bjk->bik' does"
    )


def _arranged(x: Tensor, labels: Labels, order: Labels) -> Tensor:
    return x if labels == order else x.transpose([*map(labels.index, order)])


def _alone(x: Tensor, labels: Labels, needed: set[str]) -> tuple[Tensor, Labels]:
    """Takes the diagonals, and sums over the labels that nothing else has."""
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        others = [i for i, other in enumerate(labels) if other != label]
        axes = [i for i, other in enumerate(labels) if other == label]
        index = counting(x.shape[axes[0]], x)
        x = picked(x.transpose(axes + others), dict.fromkeys(range(len(axes)), index))
        labels = [label, *(labels[i] for i in others)]
    spare = [i for i, label in enumerate(labels) if label not in needed]
    return x.sum(spare) if spare else x, [label for label in labels if label in needed]


def einsum(ops: str, *args: Tensor) -> Tensor:
    """NumPy's `einsum`, such as `einsum("bij,bjk->bik", a, b)`. It multiplies from the left."""
    check_tensors("einsum", *args)
    inputs, output = _parsed(ops, args)
    sizes: dict[str, int] = {}
    for x, labels in zip(args, inputs, strict=True):
        for label, n in zip(labels, x.shape, strict=True):
            if n != 1 and sizes.get(label, 1) not in (1, n):
                raise ValueError(
                    f"einsum: {ops!r} gives {label} two lengths in {[x.shape for x in args]}"
                )
            sizes[label] = sizes.get(label, 1) if n == 1 else n
    xs = [
        expanded(x, tuple(map(sizes.__getitem__, ls))) for x, ls in zip(args, inputs, strict=True)
    ]
    y, held = _alone(xs[0], inputs[0], set(output).union(*inputs[1:]))
    for i in range(1, len(xs)):
        later = set(output).union(*inputs[i + 1 :])
        x, own = _alone(xs[i], inputs[i], later.union(held))
        batch, inner = ([c for c in held if c in own and (c in later) == kept] for kept in (1, 0))
        rows, columns = [c for c in held if c not in own], [c for c in own if c not in held]
        b, m, k, n = (math.prod(map(sizes.__getitem__, ls)) for ls in (batch, rows, inner, columns))
        left = shaped(_arranged(y, held, batch + rows + inner), (b, m, k))
        right = shaped(_arranged(x, own, batch + inner + columns), (b, k, n))
        held = batch + rows + columns
        y = (left @ right if inner else left * right).reshape([sizes[c] for c in held])
    return as_one_op(y.transpose([*map(held.index, output)]), *args)
