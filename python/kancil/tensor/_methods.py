"""The methods that NumPy's and PyTorch's users expect of a Tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from kancil._engine.hints import F, keyword_hints
from kancil.tensor import _math, _rearrange, _reduce
from kancil.tensor._base import detached
from kancil.tensor._operators import Operators

if TYPE_CHECKING:
    from kancil.tensor._tensor import Tensor


def _also_numpys(function: F) -> F:
    """`np.sum(t)` calls `t.sum`, always with `out=`, and is to give what it gives for an array."""
    own = keyword_hints(function)

    @functools.wraps(function)
    def method(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            return getattr(self.numpy(), function.__name__)(*args, **kwargs)
        return own(self, *args, **kwargs)

    return cast("F", method)


def _pointwise(function: str) -> Callable[[Any], Tensor]:
    def method(self: Tensor) -> Tensor:
        return abs(self) if function == "abs" else _math.unary(function, self)

    method.__name__, method.__doc__ = function, "The function of this name, of each element."
    return method


class Methods(Operators):
    sum = _also_numpys(_reduce.sum)
    mean = _also_numpys(_reduce.mean)
    max = _also_numpys(_reduce.max)
    min = _also_numpys(_reduce.min)
    var = _also_numpys(_reduce.var)
    std = _also_numpys(_reduce.std)
    argmax = _also_numpys(_reduce.argmax)
    argmin = _also_numpys(_reduce.argmin)
    clip = _also_numpys(_math.clip)
    softmax = keyword_hints(_reduce.softmax)
    log_softmax = keyword_hints(_reduce.log_softmax)
    permute = keyword_hints(_rearrange.permute)
    swapaxes = keyword_hints(_rearrange.swapaxes)
    flatten = keyword_hints(_rearrange.flatten)
    squeeze = keyword_hints(_rearrange.squeeze)
    unsqueeze = keyword_hints(_rearrange.unsqueeze)
    select = keyword_hints(_rearrange.select)
    unbind = keyword_hints(_rearrange.unbind)
    chunk = keyword_hints(_rearrange.chunk)
    abs = _pointwise("abs")
    exp = _pointwise("exp")
    log = _pointwise("log")
    sqrt = _pointwise("sqrt")
    sigmoid = _pointwise("sigmoid")
    tanh = _pointwise("tanh")

    def detach(self) -> Tensor:
        """The same storage, off the tape. Set its `requires_grad` to differentiate by it."""
        return cast("Tensor", detached(self))

    def numpy(self) -> NDArray[Any]:
        """A row-major copy."""
        return np.asarray(self)

    def tolist(self) -> Any:
        """Its elements, as nested lists of Python numbers."""
        return self.numpy().tolist()
