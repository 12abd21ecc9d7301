"""Whether a file that declares one batch size keeps the samples of another apart.

Its shapes are worked out for both. Wherever they differ, they must do so along one axis, in
proportion to the batch, and no node may work along that axis or fold it into those before it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from kancil._engine.ir import Shape, Spec, Specs, Value
from kancil._engine.mode import setting
from kancil._graph.record import Recording
from kancil.device import Device
from kancil.sonnx import _math_ops, _network_ops, _quantized
from kancil.sonnx._node import Call, Pieces
from kancil.sonnx._shape_ops import pads_of, running_axis
from kancil.sonnx._steps import Body, Run, Step
from kancil.tensor import Tensor

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_DESCRIBING = ("Shape", "Size", "SequenceLength", "If")
# Their attribute `axis` has this default.
_ALONG_AN_AXIS = {
    **dict.fromkeys(["Concat", "Split", "SplitToSequence", "ConcatFromSequence"], 0),
    **dict.fromkeys(["Gather", "GatherElements", "ScatterElements"], 0),
    **dict.fromkeys(["Softmax", "LogSoftmax", "LpNormalization", "LayerNormalization"], -1),
    "TopK": -1,
}
_ON_IMAGES = _network_ops.OPS.keys() - {"Gemm", "MatMul", "Dropout"}
# These do not count axes from the front, or are checked for it.
_ELEMENTWISE = {op for op in _math_ops.OPS | _quantized.OPS if not op.startswith(("Reduce", "Arg"))}
_ON_ROWS = ("Identity", "Dropout", "MatMul", "Softmax", "LogSoftmax")


class _Seen(NamedTuple):
    inputs: list[tuple[int, Shape]]  # each with its position
    outputs: list[Shape]
    across: Container[int]  # the axes of the first input along which the node works


def _across(n: Call) -> Container[int]:
    if n.op == "ConcatFromSequence":
        rank = len(n.pieces()[0].shape)
        return () if n.get("new_axis") else (n.get("axis") % rank,)
    if n.op in _ALONG_AN_AXIS:
        old = n.op.endswith("Softmax") and n.opset < 13
        axis = n.axis(1 if old else _ALONG_AN_AXIS[n.op])
        onward = old or n.op == "LayerNormalization"
        return range(axis, len(n.operand(0).shape)) if onward else (axis,)
    if n.op in _ON_IMAGES:
        return range(1, len(n.operand(0).shape))
    if n.op in ("GatherND", "ScatterND"):
        return range(first := n.get("batch_dims", 0), first + n.operand(1).shape[-1])
    if n.op == "Slice":
        steps, rank = n.setting(4, "", ()), len(n.operand(0).shape)
        axes = n.setting(3, "axes", range(len(steps)))
        return [axis % rank for axis, step in zip(axes, steps, strict=False) if step != 1]
    if n.op == "CumSum":
        return (running_axis(n),)
    if n.op == "Pad":
        return [i % len(n.operand(0).shape) for i, pad in enumerate(pads_of(n)) if pad]
    return ()


def _shapes(value: Any) -> list[Shape]:
    return [x.shape for x in (value if isinstance(value, Pieces) else [value]) if x is not None]


def _trace(
    body: Body, specs: Mapping[str, Spec], names: Sequence[str], device: Device
) -> tuple[dict[Step, _Seen], list[Shape]]:
    """What each node is given and gives, and the shapes of the results. It computes nothing."""
    seen: dict[Step, _Seen] = {}

    def watch(step: Step, n: Call, results: Sequence[Any]) -> None:
        read = n.inputs[:1] if n.op == "CastLike" else n.inputs
        if n.op.startswith("Sequence") or n.op in _DESCRIBING:
            seen[step] = _Seen([], [], ())
        else:
            inputs = [(i, shape) for i, x in enumerate(read) for shape in _shapes(x)]
            seen[step] = _Seen(inputs, [s for y in results for s in _shapes(y)], _across(n))

    scope = Recording()
    with setting("scope", scope), setting("training", False), setting("gradients", False):
        given = {k: Tensor._of(scope.argument(Value(spec, device))) for k, spec in specs.items()}
        ys = body.run(given, names, Run(device, False, watch))
    return seen, [shape for y in ys for shape in _shapes(y)[:1]]


def _axis(before: Shape, after: Shape, ratio: Fraction) -> int | None:
    """The one that holds the samples."""
    if before == after:
        return None
    if len(before) < 2 and after == (ratio, *before):  # a Squeeze without axes drops a batch of 1
        return 0
    axes = [i for i, (m, n) in enumerate(zip(before, after, strict=False)) if m != n]
    if len(before) != len(after) or len(axes) > 1 or before[axes[0]] * ratio != after[axes[0]]:
        raise ValueError(f"turns {before} into {after}")
    return axes[0]


def _compare(op: str, old: _Seen, new: _Seen, ratio: Fraction) -> None:
    if (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs)):
        raise ValueError("works along the batch")
    ends = [_axis(*pair, ratio) for pair in zip(old.outputs, new.outputs, strict=True)]
    for (i, before), (_, shape) in zip(old.inputs, new.inputs, strict=True):
        if (axis := _axis(before, shape, ratio)) is None:
            continue
        if len(before) < len(shape) and op not in _ELEMENTWISE and (i or op not in _ON_ROWS):
            raise ValueError(f"is given {shape} in place of {before}")
        if (i == 0 or op == "Concat") and axis in new.across:
            raise ValueError(f"works along the batch, which is axis {axis} of {shape}")
        for end, result in zip(ends, new.outputs, strict=True):
            if end is None:
                kept = False
            elif op in _RESHAPING:
                kept = math.prod(shape[:axis]) == math.prod(result[:end])
            else:
                kept = result[end] == shape[axis]
            if not kept:
                raise ValueError(f"mixes the samples of {shape} in a result of shape {result}")


_PASSED: WeakKeyDictionary[Body, set[object]] = WeakKeyDictionary()


def check_batch(
    body: Body,
    inputs: tuple[str, ...],
    declared: Specs,
    given: Specs,
    names: tuple[str, ...],
    device: Device,
) -> None:
    """The two sets of inputs differ in some first extents."""
    if (given, names) in _PASSED.setdefault(body, set()):
        return
    sizes = {(a.shape[0], b.shape[0]) for a, b in zip(declared, given, strict=True) if a != b}
    fixed, batch = min(sizes)
    try:
        if not fixed or any(m * batch != n * fixed for m, n in sizes):
            raise ValueError(f"the inputs have shapes {[spec.shape for spec in given]}")
        (old, expected), (new, results) = (
            _trace(body, dict(zip(inputs, specs, strict=True)), names, device)
            for specs in (declared, given)
        )
        for step, seen in new.items():
            try:
                if step not in old:
                    raise ValueError("runs only then")
                _compare(step.op_type, old[step], seen, Fraction(batch, fixed))
            except ValueError as error:
                raise ValueError(f"{step.title()} {error}") from None
        for name, before, after in zip(names, expected, results, strict=False):
            if before != after and before[:1] == after[:1] == (fixed,):
                raise ValueError(f"{name!r} has shape {after}")
    except (ValueError, RuntimeError) as error:
        cause = "its shapes depend on values" if Value.absence in str(error) else error
        raise ValueError(
            f"the ONNX model has a batch of {fixed} built in, and for one of {batch}, {cause}. "
            "Export it with a dynamic batch"
        ) from None
    _PASSED[body].add((given, names))
