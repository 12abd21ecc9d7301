"""Attention, which never holds all the scores at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kancil._engine import checks
from kancil._engine.dispatch import apply
from kancil._engine.ir import (
    Backward,
    Gradients,
    Kept,
    Op,
    Shape,
    Spec,
    Specs,
    int32,
    no_second_derivative,
)
from kancil._ops.create import Random, zeros_like
from kancil._ops.pointwise import broadcast_shapes, sum_to

MASKS = 4  # the first mask's place among the inputs


@dataclass(frozen=True)
class RandomKey(Random):
    """Counts as a draw, but gives only the key from which a kernel makes that draw's numbers."""

    shape: Shape = (2,)
    distribution: str = "key"
    a: float = 0.0
    b: float = 0.0

    def infer(self, xs: Specs) -> Specs:
        return Spec(self.shape, int32), xs[0]


def _pitch(keys: int) -> int:
    """As `pitch_of` in cpp/kernels/attention/attention.h."""
    return (-(-keys // 16) | 1) * 16


def worth_keeping(k: Shape, v: Shape) -> bool:
    """Whether the weights take no more memory than q, k, v and y, and a tile holds all the keys.

    Keeping them saves one product of seven, and memory stays linear in the tokens.
    """
    return _pitch(k[-2]) <= min(2 * (k[-1] + v[-1]), _pitch(1024))


def scores_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2] or not q[-1]:
        raise ValueError(
            "attention: needs q (..., queries, width), k (..., keys, width) and "
            f"v (..., keys, value width), with a width of at least 1, not {q}, {k} and {v}"
        )
    batch = broadcast_shapes("attention", q, k, -2)
    return (*broadcast_shapes("attention", (*batch, *q[-2:]), v, -2), q[-2], k[-2])


@dataclass(frozen=True)
class Attention(Op):
    """Takes (q, k, v, scale, masks..., a RandomKey if there is dropout) to y, and for backward to
    each query's peak and share, and the weights if it keeps them.
    """

    kernel = "attention"
    # What each mask does to the scaled scores, in turn: one of "+-*/", "&" as `MASK`, or "?",
    # which is int32 and gives -inf where it is 0.
    masks: str = ""
    causal: bool = False
    dropout: tuple[float, ...] = ()  # a weight's chance to stay, and its factor if it does
    keeps_weights: bool = False  # not if it is causal
    strict: bool = False  # a row of -inf gives NaN, as softmax does, in place of zeros
    checks_mask: bool = False  # it raises if the first mask's values belie its dtype

    def infer(self, xs: Specs) -> Specs:
        checks.floats("attention", xs[:MASKS])
        q, k, v = (x.shape for x in xs[:3])
        *rows, keys = scores = scores_shape(q, k, v)
        for mask in xs[MASKS : MASKS + len(self.masks)]:
            pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
            if len(mask.shape) > len(scores) or any(m not in (1, n) for m, n in pairs):
                raise ValueError(
                    f"attention: the mask's shape {mask.shape} must broadcast to the scores', "
                    f"{scores}, which ends in (queries, keys)"
                )
        widths = (v[-1], 2, _pitch(keys))[: 2 + self.keeps_weights]
        return tuple(Spec((*rows, width)) for width in widths)

    def keeps(self) -> Kept:
        inputs = MASKS + len(self.masks) + bool(self.dropout)
        return tuple(range(inputs)), tuple(range(2 + self.keeps_weights))

    def backward(self, wants: Sequence[bool], learned: int = -1) -> AttentionBackward:
        return AttentionBackward(
            self.masks, self.causal, self.dropout, self.keeps_weights, tuple(wants), learned
        )

    def gradient(self, c: Backward) -> Gradients:
        if c.taped:
            raise no_second_derivative("attention", ". Write it as products and a softmax")
        needs = [*c.needs[:3], bool(self.masks) and c.needs[MASKS]]
        # Softmax ignores what is added to a whole row.
        learns = needs[3] and c.x[MASKS].shape[-1:] == c.x[1].shape[-2:-1]
        *dxs, dmask = apply(self.backward(needs[:3], 0 if learns else -1), *c.x, *c.y, c.dy)
        return [
            *(sum_to(dx, c.x[i].shape) if needs[i] else None for i, dx in enumerate(dxs)),
            None,
            dmask if learns else zeros_like(c.x[MASKS]) if needs[3] else None,
        ]


@dataclass(frozen=True)
class AttentionBackward(Op):
    """Takes Attention's inputs and outputs, then dy, to the gradients of q, k, v and one mask.

    The first three have the whole batch's shape. Those that are not wanted are empty.
    """

    kernel = "attention_backward"
    masks: str
    causal: bool
    dropout: tuple[float, ...]
    keeps_weights: bool
    wants: tuple[bool, ...]
    learned: int  # which mask, or -1. It is added, and has a value for each key

    def infer(self, xs: Specs) -> Specs:
        shapes = [(*xs[-1].shape[:-2], *x.shape[-2:]) for x in xs[:3]]
        shapes.append(xs[MASKS + self.learned].shape)
        wanted = zip(shapes, (*self.wants, self.learned >= 0), strict=True)
        return tuple(Spec(shape if wants else (0,)) for shape, wants in wanted)
