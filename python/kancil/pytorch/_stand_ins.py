"""Pure forms of PyTorch's writes. Each has a translation, and runs as it is where that fails."""

from __future__ import annotations

import torch

from kancil._engine.ir import Shape
from kancil._ops.shape import inverse
from kancil.pytorch._nodes import Foreign


def replace(whole: Foreign, part: Foreign, order: Shape, strides: Shape, offset: int) -> Foreign:
    """`whole`, whose axes lie in memory in that order, with `part` at those strides."""
    memory = whole.permute(order).clone(memory_format=torch.contiguous_format)
    memory.as_strided(part.shape, strides, offset).copy_(part)
    return memory.permute(inverse(order))


def learning_norm(
    x: Foreign,
    weight: Foreign,
    bias: Foreign,
    mean: Foreign,
    variance: Foreign,
    momentum: float,
    eps: float,
    by_sample: bool,
) -> tuple[Foreign, Foreign, Foreign]:
    """A batch or instance norm in training, and its new running statistics."""
    mean, variance = mean.clone(), variance.clone()
    norm = torch.instance_norm if by_sample else torch.batch_norm
    y = norm(x, weight, bias, mean, variance, True, momentum, eps, False)
    return y, mean, variance
