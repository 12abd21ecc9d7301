"""Running a node on values that the host knows, so that the host knows its results too.

The node runs as it would on tensors, at once. Only what tensors are too narrow for differs: ops
that pick or compare values run on their ranks, and arithmetic on wide dtypes is NumPy's.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kancil._engine.dispatch import check_size, immediately
from kancil._engine.ir import Spec
from kancil._engine.mode import setting
from kancil._ops.pointwise import broadcast_shapes
from kancil.sonnx._dtypes import fits, is_wide, is_wide_integer
from kancil.sonnx._math_ops import reduced_axes
from kancil.sonnx._node import Array, Call, Pieces
from kancil.sonnx._table import FOLDABLE
from kancil.tensor import Tensor

_ALL = slice(None)
_FROM_THE_FIRST = (
    "Reshape Flatten Squeeze Unsqueeze Transpose Split SplitToSequence Slice Tile Gather "
    "GatherElements GatherND DepthToSpace SpaceToDepth Trilu ReduceMax ReduceMin Relu"
)
_BY_ORDER = "Equal Less LessOrEqual Greater GreaterOrEqual ArgMax ArgMin NonZero Sign IsInf"
# The inputs whose values an op only moves or compares.
_PICKING = {
    **dict.fromkeys(_FROM_THE_FIRST.split(), slice(1)),
    **dict.fromkeys(["Concat", "ConcatFromSequence", "Max", "Min", "Clip"], _ALL),
    **dict.fromkeys(["Pad", "ScatterElements", "ScatterND"], slice(0, 3, 2)),
    "Where": slice(1, 3),
    "OneHot": slice(2, 3),
}
_COMPARING = dict.fromkeys(_BY_ORDER.split(), _ALL)


def _quotient(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - _remainder(np.fmod, a, b)) // b


def _remainder(function: np.ufunc, a: Array, b: Array) -> Any:
    if a.dtype.kind != "f" and not b.all():
        raise ValueError("an integer is divided by 0")
    return function(a, b)


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f" or (b != np.floor(b)).any():
        return a.astype(np.float64) ** b
    if ((a == 0) & (b < 0)).any():
        raise ValueError("an integer is divided by 0")
    return a ** abs(b).astype(a.dtype) * ((b >= 0) | (abs(a) == 1))


def _elementwise(function: Callable[..., Any]) -> Callable[[Call], Any]:
    def run(n: Call) -> Any:
        xs = [np.asarray(x) for x in n.inputs]
        widen = functools.partial(broadcast_shapes, n.op)
        check_size(n.op, Spec(functools.reduce(widen, (x.shape for x in xs))))
        return function(*xs)

    return run


def _reduction(function: Callable[..., Any], term: Callable[[Array], Any] = np.asarray) -> Any:
    def run(n: Call) -> Any:
        x, axes = term(np.asarray(n.operand(0))), tuple(reduced_axes(n))
        y = function(x, axes, x.dtype, keepdims=bool(n.get("keepdims", 1)))
        count = max(math.prod(x.shape[axis] for axis in axes), 1)
        return _quotient(y, np.array(count, x.dtype)) if n.op == "ReduceMean" else y

    return run


_ARITHMETIC: dict[str, Callable[[Call], Any]] = {
    **{
        op: _elementwise(getattr(np, op.lower()))
        for op in ("Abs", "Ceil", "Exp", "Floor", "Log", "Reciprocal", "Round", "Sqrt")
    },
    "Neg": _elementwise(np.negative),
    "Add": _elementwise(np.add),
    "Sub": _elementwise(np.subtract),
    "Mul": _elementwise(np.multiply),
    "Div": _elementwise(_quotient),
    "Pow": _elementwise(_power),
    "Sum": _elementwise(lambda *xs: sum(xs)),
    "Mod": lambda n: _elementwise(
        functools.partial(_remainder, np.fmod if n.get("fmod") else np.mod)
    )(n),
    "ReduceSum": _reduction(np.sum),
    "ReduceMean": _reduction(np.sum),
    "ReduceProd": _reduction(np.prod),
    "ReduceL1": _reduction(np.sum, np.abs),
    "ReduceSumSquare": _reduction(np.sum, np.square),
    **dict.fromkeys(["Cast", "CastLike"], lambda n: np.asarray(n.operand(0)).astype(n.dtype)),
}


def _leaves(values: Sequence[Any]) -> list[Any]:
    return [x for v in values if v is not None for x in (v if isinstance(v, Pieces) else [v])]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Pieces):
        return Pieces(map(function, value))
    return None if value is None else function(value)


def folds(n: Call) -> bool:
    """Whether the node is to run on the host."""
    if n.op not in FOLDABLE:
        return False
    xs = _leaves(n.inputs[:1] if n.op == "CastLike" else n.inputs)
    arrays = [x for x in xs if isinstance(x, np.ndarray)]
    if len(arrays) == len(xs):
        # Floats that are spread over the batch must not tie an export to that size.
        return not any(x.ndim > 1 and 0 in x.strides and x.dtype.kind == "f" for x in arrays)
    if not n.literal:
        return False
    # Nothing is recorded or differentiated, so integers can be fetched and kept whole.
    if n.op in _ARITHMETIC:
        return is_wide_integer(n.dtype)
    picked = _leaves(n.inputs[_PICKING.get(n.op, _COMPARING.get(n.op, slice(0)))])
    return any(isinstance(x, np.ndarray) and x.dtype.kind != "f" and not fits(x) for x in picked)


def _computed(n: Call) -> list[Any]:
    with immediately(), setting("gradients", False), setting("dry_run", False):
        ys = n.results(FOLDABLE[n.op](dataclasses.replace(n, uploads={})))
        return [_mapped(np.asarray, y) for y in ys]


def _on_ranks(n: Call, chosen: slice) -> list[Any]:
    """Ranks are counted from that of 0, which some ops bring in or compare with."""
    arrays = _leaves(n.inputs[chosen])
    values = np.unique(np.concatenate([np.zeros(1, arrays[0].dtype), *(x.ravel() for x in arrays)]))
    zero = np.searchsorted(values, 0)
    if values.dtype.kind == "f" and values.size > 2**24:  # float32 cannot count them
        return _computed(n)

    def ranks(x: Array) -> Array:
        places = np.asarray(np.searchsorted(values, x) - zero)
        return np.where(np.isfinite(x), places, x) if x.dtype.kind == "f" else places

    def back(y: Array) -> Array:
        finite = np.isfinite(y)
        picked = np.asarray(values[np.where(finite, y, 0).astype(np.int64) + zero])
        return picked if finite.all() else np.where(finite, picked, y)

    inputs = list(n.inputs)
    inputs[chosen] = [_mapped(ranks, x) for x in inputs[chosen]]
    ys = _computed(dataclasses.replace(n, inputs=inputs))
    return [_mapped(back, y) for y in ys] if n.op in _PICKING else ys


def _is_short(x: object) -> bool:
    return x is None or (isinstance(x, np.ndarray) and x.size <= 64)


_LATEST: WeakKeyDictionary[object, tuple[object, list[Any]]] = WeakKeyDictionary()


def fold(node: object, n: Call) -> list[Any]:
    """Arithmetic on shapes repeats from call to call, so each node keeps its latest."""
    xs: Sequence[Any] = n.inputs
    if not all(map(_is_short, xs)):
        return _results(n)
    key = [x if x is None else (x.dtype, x.shape, x.tobytes()) for x in xs]
    latest, ys = _LATEST.get(node, (None, []))
    if key != latest and all(map(_is_short, ys := _results(n))):
        _LATEST[node] = key, ys
    return ys


def _results(n: Call) -> list[Any]:
    """The node's results, as arrays of their ONNX dtypes. Like tensors, float16 is float32."""
    read = 1 if n.op == "CastLike" else len(n.inputs)
    inputs = list(n.inputs)
    for i, dtype in enumerate(n.input_dtypes[:read]):
        if isinstance(inputs[i], Tensor | Pieces):
            inputs[i] = _mapped(functools.partial(np.asarray, dtype=dtype), inputs[i])
    n = dataclasses.replace(n, inputs=inputs)
    chosen = _PICKING.get(n.op, _COMPARING.get(n.op))
    # An attribute of an old opset, or a scatter's reduction, may take part as a number.
    ranked = chosen and not n.attributes.keys() & {"min", "max", "value"}
    ranked = ranked and n.get("reduction", "none") in ("none", "max", "min")
    wide = is_wide(n.dtype) or is_wide(n.input_dtypes[0])
    with np.errstate(all="ignore"):
        if n.op in _ARITHMETIC and n.dtype is not None and wide:
            ys = [np.asarray(_ARITHMETIC[n.op](n))]
        elif chosen and ranked and not all(map(fits, _leaves(inputs[chosen]))):
            ys = _on_ranks(n, chosen)
        else:
            ys = _computed(n)
        held = np.float32 if n.dtype == np.float16 else n.dtype
        return [_mapped(functools.partial(np.asarray, dtype=held), y) for y in ys]
