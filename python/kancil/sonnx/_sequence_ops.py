"""Importing ops on sequences of tensors, which exporters write for `chunk`, `unbind` and lists."""

from __future__ import annotations

import numpy as np

from kancil import autograd
from kancil._engine import checks
from kancil.sonnx._node import Call, Function, Operand, Pieces


def _split(n: Call) -> Pieces:
    x, axis, parts = n.tensor(), n.axis(0), n.setting(1, "", 1)
    if not isinstance(parts, list):
        part, length = checks.integer(n.op, "split", parts), x.shape[axis]
        parts = [min(part, length - start) for start in range(0, length, part)]
    pieces = autograd.split(x, axis, parts) if parts else ()
    if n.given(1) is None and not n.get("keepdims", 1):
        return Pieces(autograd.squeeze(piece, axis) for piece in pieces)
    return Pieces(pieces)


def _concat(n: Call) -> Operand:
    xs, axis = list(map(n.constant, n.pieces())), n.get("axis")
    return autograd.cat(
        [autograd.unsqueeze(x, axis) for x in xs] if n.get("new_axis") else xs, axis
    )


def _position(n: Call, i: int, spare: int = 0) -> int:
    count = len(n.pieces())
    last = count - 1 + spare
    position = checks.integer(n.op, "position", n.scalar(i, "", last), -count, last)
    return position + count * (position < 0)


def _insert(n: Call) -> Pieces:
    xs, at = n.pieces(), _position(n, 2, spare=1)
    return Pieces((*xs[:at], n.operand(1), *xs[at:]))


def _erase(n: Call) -> Pieces:
    xs, at = n.pieces(), _position(n, 1)
    return Pieces(xs[:at] + xs[at + 1 :])


OPS: dict[str, Function] = {"SplitToSequence": _split, "ConcatFromSequence": _concat}

ON_HOST: dict[str, Function] = {
    "SequenceAt": lambda n: n.pieces()[_position(n, 1)],
    "SequenceConstruct": lambda n: Pieces(map(n.operand, range(len(n.inputs)))),
    "SequenceEmpty": lambda n: Pieces(),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda n: np.array(len(n.pieces()), np.int64),
}
