"""Ops that make tensors: constants and random numbers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kancil._engine.dispatch import IMMEDIATE, run, upload
from kancil._engine.ir import Op, Shape, Spec, Specs, Value, int32
from kancil._engine.mode import current
from kancil._engine.varying import Varying
from kancil._ranks import joined_rank
from kancil.device import Device


@dataclass(frozen=True)
class Fill(Op):
    """A constant. Zeros take the layout of the input, if there is one."""

    kernel = "fill"
    shape: Shape
    dtype: int
    value: float

    def infer(self, xs: Specs) -> Specs:
        if self.dtype == int32 and not -(2**31) <= self.value < 2**31:
            raise ValueError(f"fill: {self.value} does not fit in int32")
        return (Spec(self.shape, self.dtype),)


@dataclass(frozen=True)
class Random(Op):
    """Takes a random state to (samples, the next state)."""

    kernel = "random"
    shape: Shape
    distribution: str
    a: float
    b: float
    stream: int = 0

    def infer(self, xs: Specs) -> Specs:
        return Spec(self.shape), xs[0]


def draw(op: Random, device: Device, per_sample: bool = False) -> Value:
    """Ranks with one seed share first weights, but not what is drawn for their own samples."""
    scope = current.scope
    if per_sample or (current.training and scope is not IMMEDIATE):
        op = replace(op, stream=joined_rank())
    samples, state = scope.apply(op, [scope.read(device._random)], device)
    scope.write(device._random, state)
    return samples


def filled(spec: Spec, value: float, device: Device) -> Value:
    return current.scope.apply(Fill(*spec, value), (), device)[0]


def zeros_like(x: Value) -> Value:
    return run(Fill(*x.spec, 0), x)


def scalar(value: Any, device: Device) -> Value:
    """Unlike an attribute, a number passed as a tensor adds nothing to the kernel cache."""
    if type(value) is Varying and value._uses.scope is current.scope:
        return value.as_input(scalar(value._number, device))  # type: ignore[no-any-return]
    return upload(np.array(float(value), np.float32), device)
