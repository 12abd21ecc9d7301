"""Functions that rearrange elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kancil._engine import checks
from kancil._engine.ir import Shape
from kancil._ops.pointwise import Expand
from kancil._ops.shape import Split
from kancil.tensor import Tensor, concatenate
from kancil.tensor._base import as_one_op, call, call_all, check_tensors
from kancil.tensor._rearrange import Axes, duplicated, reshaping, shaped, unsqueeze


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """In `shape`, -1 is inferred and 0 keeps the input's extent."""
    check_tensors("reshape", x)
    return call(reshaping(x.shape, shape, zero_keeps=True), x)


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    """A matrix whose rows are the axes before `axis`."""
    check_tensors("flatten", x)
    axis = checks.axis("flatten", axis, x.shape, spare=1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def transpose(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`shape` is a permutation: axis i of the result is axis shape[i] of `x`."""
    check_tensors("transpose", x)
    return x.transpose(shape)


def cat(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors along `axis`. Their dtypes and other extents must agree."""
    return concatenate(xs, axis)


def stack(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis, numbered as in the result."""
    if not isinstance(xs, list | tuple):
        raise TypeError(f"stack: needs a list of Tensors, not {type(xs).__name__}")
    check_tensors("stack", *xs)
    if len({x.shape for x in xs}) != 1:
        raise ValueError(f"stack: needs tensors of one shape, not {[x.shape for x in xs]}")
    axis = checks.integer("stack", "axis", axis, -xs[0].ndim() - 1, xs[0].ndim())
    return as_one_op(concatenate([unsqueeze(x, axis) for x in xs], axis), *xs)


def roll(x: Tensor, shift: Sequence[int] | int, axis: Axes = None) -> Tensor:
    """NumPy's `roll`: elements move by `shift` along each `axis`, or in row-major order."""
    check_tensors("roll", x)
    y = x.flatten() if axis is None else x
    shifts = checks.integers("roll", "shift", shift, -math.inf)
    axes = checks.integers("roll", "axis", 0 if axis is None else axis, -math.inf)
    if len(shifts) not in (1, len(axes)):
        raise ValueError(f"roll: needs one shift, or one for each of axis={axis}, not {shift}")
    for steps, given in zip(shifts * len(axes), axes, strict=False):
        length = y.shape[at := checks.axis("roll", given, y.shape)]
        if length and (moved := steps % length):
            y = concatenate(split(y, at, [length - moved, moved])[::-1], at)
    return as_one_op(x.clone() if y is x else shaped(y, x.shape), x)


def split(
    x: Tensor, axis: int, parts: Sequence[int] | None, num_output: int | None = None
) -> tuple[Tensor, ...]:
    """Pieces of the sizes in `parts`, or without them, `num_output` equal ones."""
    check_tensors("split", x)
    axis = checks.axis("split", axis, x.shape)
    if parts is None:
        count = checks.integer("split", "num_output", num_output, 1, max(x.shape[axis], 1))
        parts = [x.shape[axis] // count] * count
    sizes = checks.integers("split", "each part", parts)
    if num_output not in (None, len(sizes)):
        raise ValueError(f"split: parts {sizes} make {len(sizes)} outputs, not {num_output}")
    return tuple(call_all(Split(axis, sizes), x))


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x` broadcast against `shape`."""
    check_tensors("expand", x)
    return call(Expand(checks.integers("expand", "each extent", shape)), x, x)


def tile(x: Tensor, repeats: Sequence[int] | int) -> Tensor:
    """NumPy's `tile`, except that too few `repeats` apply to the leading axes."""
    check_tensors("tile", x)
    counts = checks.integers("tile", "each of repeats", repeats)
    y = x.reshape((1,) * (len(counts) - x.ndim()) + x.shape)
    for axis, count in enumerate(counts):
        if count != 1:
            y = duplicated(y, axis, count, whole=True)
    return as_one_op(y, x)


def _block_order(op: str, x: Tensor, blocksize: int, mode: str) -> tuple[int, Shape]:
    """The block's size, and where each axis of (N, C, H, row, W, column) is in the deep form."""
    check_tensors(op, x)
    size = checks.integer(op, "blocksize", blocksize)
    deep = op == "depth_to_space"
    if x.ndim() != 4 or (x.shape[1] % size**2 if deep else x.shape[2] % size or x.shape[3] % size):
        rule = f"C a multiple of {size**2}" if deep else f"H and W multiples of {size}"
        raise ValueError(f"{op}: blocksize {size} needs (N, C, H, W) with {rule}, not {x.shape}")
    depth_last = checks.choice(op, "mode", mode, ("dcr", "crd")) == "dcr"
    return size, (0, 3, 4, 1, 5, 2) if depth_last else (0, 1, 4, 2, 5, 3)


def _permuted(x: Tensor, parts: Sequence[int], order: Sequence[int], shape: Shape) -> Tensor:
    """Passing through matrices keeps the transposition row-major, in both directions."""
    return as_one_op(flatten(flatten(x).reshape(parts).transpose(order)).reshape(shape), x)


def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    """Spreads channels over blocks of pixels. Mode "CRD" is PyTorch's pixel shuffle."""
    size, order = _block_order("depth_to_space", x, blocksize, mode)
    n, c, h, w = x.shape
    parts = (n, c // size**2, h, size, w, size)
    deep = [parts[order.index(i)] for i in range(6)]
    return _permuted(x, deep, order, (n, parts[1], h * size, w * size))


def space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    """The inverse of `depth_to_space`."""
    size, order = _block_order("space_to_depth", x, blocksize, mode)
    n, c, h, w = x.shape
    parts = (n, c, h // size, size, w // size, size)
    return _permuted(x, parts, [*map(order.index, range(6))], (n, c * size**2, *parts[2::2]))
