"""Layers whose weight is a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from kancil import autograd, initializer
from kancil._engine import checks
from kancil._engine.hints import with_hints
from kancil._ops.matmul import Matmul
from kancil.layer._arguments import as_read, check_once, check_width
from kancil.layer._base import Layer, check_rank, parameter
from kancil.tensor import Tensor
from kancil.tensor._base import call, check_tensors


class Linear(Layer):
    """x @ W + b, for x of (..., in): `Linear(out)`, `Linear(in, out)` or `Linear(in, out, bias)`.

    `W` is (in, out), with `in` from the first call, which sets `in_features`.
    """

    @with_hints
    def __init__(
        self, out_features: int, *args: Any, bias: bool = True, in_features: int | None = None
    ) -> None:
        if len(args) > 2:
            raise TypeError("Linear: takes at most (in, out, bias) by position")
        op, self._reading = "Linear", f"Linear has in_features={in_features}"
        if args:
            names = ("in_features", "out_features", "bias")
            given: dict[str, Any] = dict(zip(names, (out_features, *args), strict=False))
            op = self._reading = as_read(op, **given)
            check_once(op, in_features=in_features is not None, bias="bias" in given and not bias)
            in_features, out_features, bias = out_features, args[0], given.get("bias", bias)
        self._stated_features = in_features
        self.out_features = checks.integer(op, "out_features", out_features)
        self.bias = checks.flag(op, "bias", bias)

    def initialize(self, x: Tensor) -> None:
        self._check(x)
        check_width(self._reading, self._stated_features, x.shape, axis=x.ndim() - 1)
        self.in_features = x.shape[-1]
        self.W = parameter(x, (self.in_features, self.out_features))
        initializer.glorot_normal(self.W)
        self.b = parameter(x, (self.out_features,)) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        if x.shape[-1] != self.W.shape[0]:
            raise ValueError(
                f"Linear: input {x.shape} has {x.shape[-1]} features, but weight {self.W.shape} "
                f"expects {self.W.shape[0]}"
            )
        if x.ndim() > 2 and (self.b is None or self.b.shape == self.W.shape[1:]) and self.W.size():
            return call(Matmul(), x, self.W, *([] if self.b is None else [self.b]))
        if x.ndim() == 2:
            return autograd.gemm(x, self.W, self.b)
        y = autograd.gemm(x.reshape((math.prod(x.shape[:-1]), x.shape[-1])), self.W, self.b)
        return y.reshape((*x.shape[:-1], y.shape[1]))

    def _check(self, x: Tensor) -> None:
        check_tensors("Linear", x)
        check_rank(self, x, max(x.ndim(), 1))


class Gemm(Layer):
    """alpha * x @ W + beta * b, with x transposed first if `transA`, and W if `transB`.

    So `W` is (out, in) by default. `b` is (1, out), or of `bias_shape`. The first call sets
    `in_features`.
    """

    @with_hints
    def __init__(
        self,
        nb_kernels: int,
        alpha: float = 1.0,
        beta: float = 1.0,
        transA: bool = False,
        transB: bool = True,
        bias: bool = True,
        bias_shape: Sequence[int] | None = None,
    ) -> None:
        self.nb_kernels = checks.integer("Gemm", "nb_kernels", nb_kernels)
        self.alpha = checks.real("Gemm", "alpha", alpha)
        self.beta = checks.real("Gemm", "beta", beta)
        self.transA = checks.flag("Gemm", "transA", transA)
        self.transB = checks.flag("Gemm", "transB", transB)
        self.bias = checks.flag("Gemm", "bias", bias)
        shape = (1, self.nb_kernels) if bias_shape is None else bias_shape
        self.bias_shape = checks.integers("Gemm", "bias_shape", shape, 1)

    def initialize(self, x: Tensor) -> None:
        check_rank(self, x, 2)
        self.in_features = x.shape[0 if self.transA else 1]
        shape = (self.in_features, self.nb_kernels)
        self.W = parameter(x, shape[::-1] if self.transB else shape)
        initializer.glorot_normal(self.W)
        self.b = parameter(x, self.bias_shape) if self.bias else None

    def forward(self, x: Tensor) -> Tensor:
        return autograd.gemm(x, self.W, self.b, self.alpha, self.beta, self.transA, self.transB)


class Embedding(Layer):
    """Replaces each index by its row of `W`, which is (input_dim, output_dim).

    `W` starts as "gaussian", N(0, 1), or as "uniform" from -1 to 1.
    """

    @with_hints
    def __init__(self, input_dim: int, output_dim: int, initializer: str = "gaussian") -> None:
        op = "Embedding"
        self.input_dim = checks.integer(op, "input_dim", input_dim)
        self.output_dim = checks.integer(op, "output_dim", output_dim)
        self.initializer = checks.choice(op, "initializer", initializer, ("gaussian", "uniform"))

    def initialize(self, x: Tensor) -> None:
        check_tensors("Embedding", x)
        W = parameter(x, (self.input_dim, self.output_dim))
        self.W = W.uniform(-1, 1) if self.initializer == "uniform" else W.gaussian(0, 1)

    def from_pretrained(self, W: Tensor | ArrayLike, freeze: bool = True) -> None:
        """Copies `W` in, and with `freeze` leaves it out of training."""
        if not self._initialized:
            raise RuntimeError("from_pretrained: W exists only after the first call or compile()")
        freeze = checks.flag("from_pretrained", "freeze", freeze)
        self._assign("from_pretrained", {"W": self.W}, {"W": W})
        self.W.requires_grad = self.W.stores_grad = not freeze

    def forward(self, x: Tensor) -> Tensor:
        return autograd.embedding(x, self.W)
