"""SINGA's class for each function. The constructor takes the arguments that are not inputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from kancil._singa import by_handle
from kancil.autograd import _elementwise as _each
from kancil.autograd import _functions, _index, _loss, _math, _pool, _shape
from kancil.autograd._engine import enable_grad
from kancil.autograd._operator import Operator
from kancil.tensor import Tensor, _rearrange
from kancil.tensor._base import check_tensors

__all__ = [
    "Abs", "Acos", "Acosh", "Add", "AddBias", "And", "Asin", "Asinh", "Atan", "Atanh",
    "BinaryCrossEntropy", "Cast", "Ceil", "Clip", "Concat", "ConstantOfShape", "Cos", "CosSim",
    "Cosh", "CrossEntropy", "DepthToSpace", "Div", "Dropout", "Elu", "Embedding", "Equal", "Erf",
    "Exp", "Expand", "Flatten", "Floor", "Gather", "Gemm", "GlobalAveragePool", "Greater",
    "HardSigmoid", "Identity", "LeakyRelu", "Less", "Log", "Matmul", "Max", "Mean",
    "MeanSquareError", "Min", "Mul", "Negative", "NonZero", "Not", "OneHot", "Operation", "Or",
    "PRelu", "Pad", "Pow", "RankingLoss", "ReLU", "Reciprocal", "ReduceMean", "ReduceSum",
    "Reshape", "Round", "Rounde", "ScatterElements", "SeLU", "Shape", "Sigmoid", "Sign", "Sin",
    "Sinh", "Slice", "SoftMax", "SoftMaxCrossEntropy", "SoftPlus", "SoftSign", "SpaceToDepth",
    "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tan", "Tanh", "Tile", "Transpose", "Unsqueeze",
    "UpSample", "Where", "Xor", "_BatchNorm2d", "_Conv2d", "_Pooling2d",
]  # fmt: skip

Operation = Operator
_MODULE = "kancil.autograd"


class _Builtin(Operator):
    """Calls its function, whose ops are recorded and fused as usual.

    A subclass with its own `forward` or `backward` runs as any user's Operator does.
    """

    _function: ClassVar[Callable[..., Any]]
    _inputs: ClassVar[Sequence[str]]
    _settings: ClassVar[inspect.Signature]
    _last: Any = None  # the creator of the last call's result

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        try:
            bound = self._settings.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}{self._settings}: {error}") from None
        bound.apply_defaults()
        vars(self).update(bound.arguments)

    def _apply(self, xs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        check_tensors(type(self).__name__, *xs)
        function = type(self)._function
        settings = {name: getattr(self, name) for name in self._settings.parameters}
        if "xs" in self._inputs:
            y = function(*xs, **settings)
        elif len(xs) > len(self._inputs):
            raise TypeError(
                f"{type(self).__name__}: takes the inputs {list(self._inputs)}, not {len(xs)}"
            )
        else:
            y = function(**dict(zip(self._inputs, xs, strict=False)), **settings)
        ys = y if isinstance(y, tuple) else (y,)
        self._last = ys[0].creator
        return ys

    def __call__(self, *xs: Tensor) -> tuple[Tensor, ...]:
        if (type(self).forward, type(self).backward) != (_Builtin.forward, _Builtin.backward):
            return super().__call__(*xs)
        ys = self._apply(xs)
        self.requires_grad = any(x.requires_grad for x in xs)
        return ys

    def forward(self, *xs: Tensor) -> Any:
        check_tensors(type(self).__name__, *xs)
        with enable_grad():
            ys = tuple(y.data for y in self._apply([x.data for x in xs]))
        return ys if ys[1:] else ys[0]

    def backward(self, *dys: Tensor | float) -> Any:
        if self._last is None:
            raise RuntimeError(f"{type(self).__name__}: backward needs a forward call first")
        return self._last.backward(*dys)


def _class(name: str, function: Callable[..., Any], inputs: str = "x") -> type[_Builtin]:
    parameters = inspect.signature(function).parameters.values()
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    settings = inspect.Signature(
        [p.replace(kind=kind) for p in parameters if p.name not in inputs.split()]
    )
    members = {"_function": function, "_inputs": inputs.split(), "_settings": settings}
    shown = {"__doc__": function.__doc__, "__signature__": settings, "__module__": _MODULE}
    return type(name, (_Builtin,), members | shown)


def _concat(*xs: Tensor, axis: int = 0) -> Tensor:
    """Joins tensors along `axis`. Their dtypes and other extents must agree."""
    return _shape.cat(xs, axis)


def _mean_square_error(x: Tensor, t: Tensor) -> Tensor:
    """The mean of (x - t)^2 over all elements, with `t` broadcast to the shape of `x`."""
    return _loss.mse_loss(x, _shape.expand(t, x.shape))


class Dropout(_class("Dropout", _each.dropout, "x args")):  # type: ignore[misc]
    __doc__, __module__, __signature__ = _each.dropout.__doc__, _MODULE, None

    def __init__(self, *args: float, seed: int | None = None, ratio: float | None = None) -> None:
        super().__init__(seed, _each.dropout_ratio(*args, seed=seed, ratio=ratio))


ReLU = _class("ReLU", _each.relu)
Sigmoid = _class("Sigmoid", _functions.sigmoid)
Tanh = _class("Tanh", _functions.tanh)
SoftPlus = _class("SoftPlus", _functions.softplus)
SoftSign = _class("SoftSign", _functions.softsign)
Identity = _class("Identity", _each.identity)
Abs = _class("Abs", _functions.abs)
Exp = _class("Exp", _functions.exp)
Log = _class("Log", _functions.log)
Sqrt = _class("Sqrt", _functions.sqrt)
Sign = _class("Sign", _functions.sign)
Negative = _class("Negative", _each.negative)
Reciprocal = _class("Reciprocal", _functions.reciprocal)
Erf = _class("Erf", _functions.erf)
Ceil = _class("Ceil", _functions.ceil)
Floor = _class("Floor", _functions.floor)
Round = _class("Round", _functions.round)
Rounde = _class("Rounde", _functions.rounde)
Sin = _class("Sin", _functions.sin)
Cos = _class("Cos", _functions.cos)
Tan = _class("Tan", _functions.tan)
Asin = _class("Asin", _functions.asin)
Acos = _class("Acos", _functions.acos)
Atan = _class("Atan", _functions.atan)
Sinh = _class("Sinh", _functions.sinh)
Cosh = _class("Cosh", _functions.cosh)
Asinh = _class("Asinh", _functions.asinh)
Acosh = _class("Acosh", _functions.acosh)
Atanh = _class("Atanh", _functions.atanh)
LeakyRelu = _class("LeakyRelu", _functions.leakyrelu)
Elu = _class("Elu", _functions.elu)
SeLU = _class("SeLU", _functions.selu)
HardSigmoid = _class("HardSigmoid", _functions.hardsigmoid)
Clip = _class("Clip", _each.clip)
Cast = _class("Cast", _each.cast)
PRelu = _class("PRelu", _functions.prelu, "x slope")
Not = _class("Not", _each._not)
Add = _class("Add", _each.add, "a b")
Sub = _class("Sub", _each.sub, "a b")
Div = _class("Div", _each.div, "a b")
Pow = _class("Pow", _each.pow, "a b")
And = _class("And", _each._and, "a b")
Or = _class("Or", _each._or, "a b")
Xor = _class("Xor", _each._xor, "a b")
Mul = _class("Mul", _each.mul, "x y")
Less = _class("Less", _each.less, "x y")
Greater = _class("Greater", _each.greater, "x y")
Equal = _class("Equal", _each.equal, "x y")
Sum = _class("Sum", _each.sum, "xs")
Mean = _class("Mean", _each.mean, "xs")
Max = _class("Max", _each.max, "xs")
Min = _class("Min", _each.min, "xs")
SoftMax = _class("SoftMax", _math.softmax)
Matmul = _class("Matmul", _math.matmul, "x w")
AddBias = _class("AddBias", _math.add_bias, "x b")
Gemm = _class("Gemm", _math.gemm, "A B C")
CosSim = _class("CosSim", _math.cossim, "a b")
ReduceSum = _class("ReduceSum", _math.reduce_sum)
ReduceMean = _class("ReduceMean", _math.reduce_mean)
Reshape = _class("Reshape", _shape.reshape)
Flatten = _class("Flatten", _shape.flatten)
Transpose = _class("Transpose", _shape.transpose)
Squeeze = _class("Squeeze", _rearrange.squeeze)
Unsqueeze = _class("Unsqueeze", _rearrange.unsqueeze)
Split = _class("Split", _shape.split)
Expand = _class("Expand", _shape.expand)
Tile = _class("Tile", _shape.tile)
DepthToSpace = _class("DepthToSpace", _shape.depth_to_space)
SpaceToDepth = _class("SpaceToDepth", _shape.space_to_depth)
Concat = _class("Concat", _concat, "xs")
Slice = _class("Slice", _index.slice)
Gather = _class("Gather", _index.gather)
ScatterElements = _class("ScatterElements", _index.scatter_elements)
Pad = _class("Pad", _index.pad)
Shape = _class("Shape", _index.shape)
ConstantOfShape = _class("ConstantOfShape", _index.constant_of_shape)
Where = _class("Where", _index.where, "x y")
Embedding = _class("Embedding", _index.embedding, "x w")
OneHot = _class("OneHot", _index.onehot, "indices")
NonZero = _class("NonZero", _index.nonzero)
UpSample = _class("UpSample", _pool.upsample)
GlobalAveragePool = _class("GlobalAveragePool", _pool.globalaveragepool)
SoftMaxCrossEntropy = _class("SoftMaxCrossEntropy", _loss.softmax_cross_entropy)
CrossEntropy = _class("CrossEntropy", _loss.cross_entropy)
BinaryCrossEntropy = _class("BinaryCrossEntropy", _loss.binary_cross_entropy)
MeanSquareError = _class("MeanSquareError", _mean_square_error)
RankingLoss = _class("RankingLoss", _loss.ranking_loss, "pos neg")
_Conv2d = _class("_Conv2d", by_handle.conv2d, "x W b")
_BatchNorm2d = _class("_BatchNorm2d", by_handle.batchnorm_2d, "x scale bias")
_Pooling2d = _class("_Pooling2d", by_handle.pooling_2d)
