"""Makes the mean of the ranks' losses equal the loss of one process that had all their samples.

Each rank's mean over its own samples is weighed by its share of all. A sum needs no weight. Which
of the two a term is shows in the gradient that reaches it, however the user has written it.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kancil._engine.dispatch import download, run, upload
from kancil._engine.ir import Gradients, Op, Spec, Value
from kancil._engine.mode import current
from kancil._engine.tape import Node, ancestry, walk
from kancil._ops.create import filled
from kancil._ops.pointwise import MUL, Sum
from kancil._ops.softmax import CrossEntropy
from kancil._ranks import world
from kancil.tensor import Tensor
from kancil.tensor._base import OpNode


class _Past(NamedTuple):
    """What lies behind a node."""

    rows: frozenset[int]  # the first extents of the inputs that are data
    pooled: bool  # whether samples have been reduced already


class _Term(NamedTuple):
    """The op that reduces a part of the loss to one number."""

    op: Op | None  # None if it is neither a sum nor a cross-entropy
    x: Spec
    past: _Past
    labels: int  # how many inputs beside x decide the count


def _op(node: Node) -> Op | None:
    return node._op if isinstance(node, OpNode) else None


def _inputs(node: Node) -> Sequence[Value]:
    return node._saved_values()[: len(node._edges)] if isinstance(node, OpNode) else ()


def _pasts(root: Node) -> dict[Node, _Past]:
    pasts: dict[Node, _Past] = {}
    for node in ancestry(root):
        rows, pooled = set[int](), False
        for edge, x in zip(node._edges, _inputs(node), strict=False):
            if not edge or (edge.parameter is None and not edge.node._edges):
                rows.update(x.shape[:1])
        for earlier in (edge.node for edge in node._edges if edge):
            op, past = _op(earlier), pasts[earlier]
            rows |= past.rows
            pools = isinstance(op, CrossEntropy) or (isinstance(op, Sum) and 0 in op.axes)
            pooled |= past.pooled or pools
        pasts[node] = _Past(frozenset(rows), pooled)
    return pasts


def _terms(root: Node) -> dict[Node, _Term]:
    """Those with data behind them, earliest first."""
    pasts, terms, seen, stack = _pasts(root), {}, {root}, [root]
    while stack:
        node = stack.pop()
        op, xs = _op(node), _inputs(node)
        if isinstance(op, Sum | CrossEntropy) and xs:
            uneven = isinstance(op, CrossEntropy) and (op.ignore_index or len(xs) > 2)
            terms[node] = _Term(op, xs[0].spec, pasts[node], len(xs) - 1 if uneven else 0)
        elif xs and all(x.spec.size == 1 for x in xs):
            fresh = {edge.node for edge in node._edges if edge} - seen
            seen |= fresh
            stack += fresh
        else:
            terms[node] = _Term(None, Spec(()), pasts[node], 0)
    order = sorted(terms, key=lambda node: node._serial)
    return {node: terms[node] for node in order if terms[node].past.rows}


def _count(term: _Term, given: Sequence[Value]) -> float:
    """What a mean divides by."""
    if not isinstance(term.op, CrossEntropy):
        return term.x.size
    positions = term.x.size // term.x.shape[1]
    if not given or given[0].spec.size != positions:
        return positions
    labels, *weight = (download(x).reshape(-1) for x in given)
    labels = labels[np.isin(labels, term.op.ignore_index, invert=True)].astype(np.int64)
    return float(weight[0][labels].sum(dtype=np.float64)) if weight else labels.size


def _alike(values: NDArray[Any]) -> bool:
    return not np.ptp(values) > 1e-4 * np.abs(values).max()


def _unequal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"DistOpt: the ranks' batches differ in size, and their samples cannot be made to weigh "
        f"equally, since {reason}. Give the ranks batches of one size, or make the loss a sum of "
        "means over the batch"
    )


def _is_mean(counts: NDArray[Any], slopes: NDArray[Any], rows: NDArray[Any]) -> bool:
    held = counts > 0
    if not _alike((slopes * counts)[held]):
        return False
    if held.all() or not _alike(slopes[held]):
        return True
    # Only the empty ranks can tell. There a sum has its usual slope, or none if it is a mean times
    # the batch size. A single sample's sum is its mean.
    usual = np.allclose(slopes, slopes[held][0], 1e-4, 0) and min(counts.max(), rows.max()) > 1
    return not usual and bool(slopes[~held].any())


def _weight(term: _Term, counts: NDArray[Any], slopes: NDArray[Any], rows: NDArray[Any]) -> float:
    """From every rank's count, gradient for one counted value, and batch size."""
    if np.ptp(counts):
        if _is_mean(counts, slopes, rows):
            return float(counts[world().rank] / counts.mean())
        if np.ptp(rows) and not _alike(slopes[counts > 0]):
            raise _unequal(f"the loss is no mean or sum of their {counts.tolist()} values")
    elif np.ptp(rows) and (term.op is None or term.past.pooled):
        raise _unequal("the loss hides how it reduces the batch")
    return 1


def _weights(terms: Sequence[_Term], xs: Sequence[Value]) -> list[Value]:
    """`xs` is the loss, each term's gradient, and then their labels and class weights."""
    job, dys, rest = world(), xs[1 : 1 + len(terms)], iter(xs[1 + len(terms) :])
    own = np.zeros((3, len(terms)))
    for i, (term, dy) in enumerate(zip(terms, dys, strict=True)):
        count = _count(term, [next(rest) for _ in range(term.labels)])
        scale = term.op.scale if isinstance(term.op, Sum) else 1 / (count or 1)
        own[:, i] = count, scale * download(dy).sum(), sum(term.past.rows)
    outline = [len(terms), own[2, :1].sum(), zlib.crc32(own[::2].tobytes())]
    lengths, rows, codes = job.gather(np.array(outline), "the sizes of the batches").T
    weights = [1.0] * len(terms)
    if np.ptp(lengths):
        if np.ptp(rows):
            raise _unequal("their losses have different terms")
    elif np.ptp(codes):
        table = job.gather(own, "the sizes of the loss's terms")
        weights = [_weight(term, *table[:, :, i].T) for i, term in enumerate(terms)]
    pairs = zip((xs[0], *dys), (1, *weights), strict=True)
    return [upload(np.full(x.shape, weight, np.float32), xs[0].device) for x, weight in pairs]


def _weigh(loss: Tensor) -> dict[Node, Value]:
    root, value = loss._edge(), loss._value
    if root is None or loss.size() != 1:
        return {}  # for backward to refuse
    terms = _terms(root.node)
    seed = filled(value.spec, 1, value.device)
    reached = {e.node: dy for e, dy in walk(root, seed, lambda e: e.node in terms, True)}
    terms = {node: term for node, term in terms.items() if node in reached}
    xs = [value, *(reached[node] for node in terms)]
    specs = tuple(x.spec for x in xs)
    xs += [x for node, term in terms.items() for x in _inputs(node)[1 : 1 + term.labels]]
    _, *weights = current.scope.host(functools.partial(_weights, [*terms.values()]), xs, specs)
    return dict(zip(terms, weights, strict=True))


def _pull_weighed(
    node: Node, weight: Value, dys: Sequence[Value | None], needs: Sequence[bool]
) -> Gradients:
    return type(node)._pull(node, [dys[0] and run(MUL, dys[0], weight), *dys[1:]], needs)


@contextmanager
def weighed(loss: Tensor) -> Iterator[None]:
    """A backward pass from `loss` inside the block gives each term this rank's weight."""
    weights = _weigh(loss)
    try:
        for node, weight in weights.items():
            vars(node)["_pull"] = functools.partial(_pull_weighed, node, weight)
        yield
    finally:
        for node in weights:
            vars(node).pop("_pull", None)
