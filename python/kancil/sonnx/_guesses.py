"""Whether a stored tensor looks like a parameter, by its values and by where they go."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kancil.sonnx._flow import REARRANGING, WEIGHTS, Flow, is_uniform
from kancil.sonnx._node import Array
from kancil.sonnx._steps import Step, Use

# Their inputs from this position on are read by the host, as numbers.
_SETTINGS = {"Range": 0, "Resize": 1, "Upsample": 1, "Pad": 1, "Dropout": 1}
_SETTINGS |= {"QuantizeLinear": 0, "DequantizeLinear": 0}
_MOVING = REARRANGING | {"CastLike", "Concat", "Gather", "Slice", "Split", "Tile"}


class Role(NamedTuple):
    """What a value is to the first node that also reads something computed from the inputs."""

    kind: str
    direct: bool = True  # whether it gets there without arithmetic
    neutral: int | None = None  # what stands in here for a layer that has no such weight


def _is_mask(values: Array) -> bool:
    others = values[values != 0]
    return 0 < others.size < values.size and is_uniform(others)


def _is_pattern(array: Array) -> bool:
    """A mask, or a table of sines and cosines, whose first row is of 0 and 1."""
    if not np.isfinite(array).all() or _is_mask(array):
        return True
    return array.size not in (0, *array.shape) and _is_mask(array[(0,) * (array.ndim - 1)])


class Guesses:
    def __init__(self, flow: Flow, batch: int | None, ranks: dict[str, int]) -> None:
        """`batch` is the file's, if that is fixed and above 1. `ranks` has those it declares."""
        self._flow, self._batch, self._ranks = flow, batch, ranks
        self._behind: dict[Step, set[Role]] = {}
        self._verdicts: dict[tuple[str, Role], bool] = {}
        for step in reversed(flow.steps):
            if not flow.varies(step.outputs[0]):
                roles = {r for y in step.outputs if y for u in flow.uses[y] for r in self.roles(u)}
                moves = step.op_type in _MOVING
                self._behind[step] = {r._replace(direct=r.direct and moves) for r in roles}

    def roles(self, use: Use) -> set[Role]:
        """None, if no gradient can come back through this input."""
        (step, i), op = use, use[0].op_type
        if i >= _SETTINGS.get(op, i + 1) or (step._dtype is not None and step._dtype.kind != "f"):
            return set()
        if i in WEIGHTS.get(op, ()):
            if op == "InstanceNormalization" and self._flow.is_group_norm(step):
                return {Role("group norm", neutral=2 - i)}
            optional = op in ("InstanceNormalization", "LayerNormalization")
            return {Role("weight", neutral=2 - i if optional else None)}
        if step in self._behind:
            return self._behind[step]
        if op == "Add" and self._flow.follows_product(step.inputs[1 - i]):
            return {Role("bias")}
        if op in ("Add", "Sum", "Mul", "Concat", "Where"):
            return {Role(f"term of {self._ranks.get(step.outputs[0])} axes")}
        return {Role("table" if op == "Gather" else "other")}

    def trains(self, name: str, use: Use, named: bool) -> bool:
        """`named` says that it is an attribute of the model, and no literal."""
        for role in (roles := self.roles(use)):
            if (name, role) not in self._verdicts:
                self._verdicts[name, role] = self._suits(name, role, named)
        return any(self._verdicts[name, role] for role in roles)

    def _suits(self, name: str, role: Role, named: bool) -> bool:
        array, initializer = self._flow.floats[name], name in self._flow.initializers
        if role.kind == "other" or not array.size:
            return False
        if role.kind in ("weight", "group norm") and role.direct:
            stands_in = role.neutral is not None and (array == role.neutral).all()
            return not stands_in or (initializer and role.kind == "weight")
        if not initializer or (role.kind == "table" and role.direct):
            return initializer
        if array.size == 1 and not named:
            # A number is a literal, unless it has the shape of a bias or of a filter's gain.
            return (
                array.ndim > 0 if role == Role("bias") else role.kind == "weight" and array.ndim > 1
            )
        per_sample = array.ndim > 1 and len(array) == self._batch
        if per_sample and role == Role(f"term of {array.ndim} axes"):
            return False
        return not _is_pattern(array)
