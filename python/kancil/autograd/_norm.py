"""Normalization: y = (x - mean) / sqrt(variance + eps) * scale + bias, with the biased variance."""

from __future__ import annotations

import math

from kancil._engine import checks
from kancil._engine.ir import Shape, Spec
from kancil._engine.mode import current, is_training
from kancil._ops.create import filled
from kancil._ops.norm import LayerNorm, Norm, RunningStatistics
from kancil._ops.shape import reshape
from kancil.tensor import Tensor
from kancil.tensor._base import as_one_op, call, call_all, check_tensors


def check_input(op: str, x: Tensor, least: int = 2, most: int = checks.MOST_AXES) -> None:
    check_tensors(op, x)
    checks.floats(op, (x._value.spec,))
    if not least <= x.ndim() <= most:
        raise ValueError(f"{op}: input must have {least} to {most} axes, not shape {x.shape}")


def shaped(op: str, name: str, t: Tensor | None, x: Tensor, shape: Shape) -> Tensor:
    """`t` as `shape`, give or take axes of length 1. A missing scale is 1 and a missing bias 0."""
    if t is None and name in ("scale", "bias"):
        t = Tensor._constant(filled(Spec(shape), name == "scale", x.device))
    check_tensors(op, t)
    assert t is not None
    checks.floats(op, (t._value.spec,))
    if t.shape == shape:
        return t
    if not checks.alike(t.shape, shape):
        raise ValueError(
            f"{op}: for input {x.shape}, {name} must have shape {shape}, not {t.shape}"
        )
    return t.reshape(shape)


def batch_statistics_norm(
    name: str, op: Norm, x: Tensor, parameters: list[Tensor | None], momentum: float
) -> list[Tensor]:
    """Takes (scale, bias, running mean, running variance), and gives all the op's outputs."""
    check_input(name, x, 2, 5)
    names = ("scale", "bias", "running_mean", "running_var")
    vectors = [shaped(name, n, t, x, x.shape[1:2]) for n, t in zip(names, parameters, strict=True)]
    if op.frozen:
        constants = [Tensor(device=x.device, data=t, requires_grad=False) for t in vectors[2:]]
        return call_all(op, x, *vectors[:2], *constants)
    samples = x.shape[0] * math.prod(x.shape[2:])
    if samples == 1:
        raise ValueError(
            f"{name}: training needs more than one value per channel, but the input is {x.shape}"
        )
    results = call_all(op, x, *vectors[:2])
    if samples:
        scope = current.scope
        inputs = [t._value for t in (*vectors[2:], *results[1:])]
        updated = scope.apply(RunningStatistics(momentum, samples), inputs, x.device)
        for running, value in zip(parameters[2:], updated, strict=True):
            assert running is not None
            running._overwrite(reshape(value, running.shape))
    return results


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    momentum: float = 0.9,
    eps: float = 1e-5,
    frozen: bool = False,
) -> Tensor:
    """Normalizes each channel of a 2-D to 5-D input over the batch and the spatial axes.

    In training it uses the batch's statistics, and blends them into the running ones: `momentum`
    is the batch's weight, and the variance is made unbiased. Otherwise, or when `frozen`, it uses
    the running ones as constants.
    """
    name = "batch_norm"
    eps, momentum = (
        checks.real(name, "eps", eps, 0),
        checks.real(name, "momentum", momentum, 0, 1),
    )
    frozen = checks.flag(name, "frozen", frozen)
    op = Norm(0, eps, True, momentum=momentum) if frozen or not is_training() else Norm(0, eps)
    y = batch_statistics_norm(name, op, x, [scale, bias, running_mean, running_var], momentum)[0]
    as_given = all(t is not None and t.ndim() == 1 for t in (scale, bias))
    return y if as_given else as_one_op(y, x, scale, bias)


def _per_sample(
    op: str, x: Tensor, groups: int, scale: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    vectors = [shaped(op, n, t, x, x.shape[1:2]) for n, t in (("scale", scale), ("bias", bias))]
    return as_one_op(
        call(Norm(groups, checks.real(op, "eps", eps, 0)), x, *vectors), x, scale, bias
    )


def instance_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Normalizes each channel of each sample over the spatial axes."""
    check_input("instance_norm", x, 3)
    return _per_sample("instance_norm", x, max(x.shape[1], 1), scale, bias, eps)


def group_norm(
    x: Tensor,
    groups: int,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each of a sample's `groups` runs of channels. Scale and bias are per channel."""
    check_input("group_norm", x)
    groups = checks.integer("group_norm", "groups", groups, -math.inf)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(
            f"group_norm: groups={groups} must be positive and divide the {x.shape[1]} channels "
            f"of input {x.shape}"
        )
    return _per_sample("group_norm", x, groups, scale, bias, eps)


def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes over `axis` and all later axes, whose shape the scale and bias have."""
    op = "layer_norm"
    check_input(op, x, 1)
    shape = x.shape[checks.axis(op, axis, x.shape) :]
    vectors = [shaped(op, n, t, x, shape) for n, t in (("scale", scale), ("bias", bias))]
    return as_one_op(call(LayerNorm(checks.real(op, "eps", eps, 0)), x, *vectors), x, scale, bias)
