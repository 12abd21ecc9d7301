"""Where a graph's stored values go."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from kancil.sonnx._node import Array
from kancil.sonnx._steps import Body, Step, Use

# For each op, the inputs that hold weights.
WEIGHTS = {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1),
    "BatchNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "GroupNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "PRelu": (1,),
}
REARRANGING = frozenset(
    ["Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"]
)


class State(NamedTuple):
    """A parameter or a running statistic, to be made of a stored array and read by some inputs."""

    source: str
    uses: list[Use]
    trains: bool


def is_statistic(use: Use) -> bool:
    return use[0].op_type == "BatchNormalization" and use[1] > 2


def is_uniform(array: Array) -> bool:
    return bool(array.size and array.flat[0] == array.flat[-1] and array.min() == array.max())


def _reads_only_the_type(step: Step, i: int) -> bool:
    return (step.op_type, i) in (("Shape", 0), ("Size", 0), ("CastLike", 1))


class Flow:
    """It adds to `body.stored` what Constant nodes hold, and initializers' other names."""

    def __init__(self, body: Body) -> None:
        # Each initializer's name, or other name, gives the first.
        self.initializers = {name: name for name in body.stored}
        for step in body.steps:
            # PyTorch stores equal tensors once, and gives the others their names back by Identity.
            if step.op_type == "Identity" and step.inputs[0] in self.initializers:
                self.initializers[step.outputs[0]] = self.initializers[step.inputs[0]]
                body.stored[step.outputs[0]] = body.stored[step.inputs[0]]
            elif step.op_type == "Constant" and "value" in step.attributes:
                body.stored[step.outputs[0]] = step.attributes["value"]
        self.floats = {k: np.asarray(v) for k, v in body.stored.items() if _is_float(v)}
        self.steps = [step for step in body.all_steps() if step.outputs[0] not in body.stored]
        self.uses: dict[str, list[Use]] = defaultdict(list)  # of values, not of shapes or dtypes
        self.makers: dict[str, Step] = {}
        self._fixed = {"", *body.stored}
        for step in self.steps:
            for i, name in enumerate(step.inputs):
                if not _reads_only_the_type(step, i):
                    self.uses[name].append((step, i))
            self.makers.update(dict.fromkeys(step.outputs, step))
            read = [x for i, x in enumerate(step.reads()) if not _reads_only_the_type(step, i)]
            if self._fixed.issuperset(read):
                self._fixed.update(step.outputs)

    def varies(self, name: str) -> bool:
        """Whether it is computed from the values of the model's inputs."""
        return name not in self._fixed

    def is_group_norm(self, step: Step) -> bool:
        """Whether it is the InstanceNormalization between a group norm's two reshapes."""
        maker = self.makers.get(step.inputs[0])
        readers = {reader.op_type for reader, _ in self.uses[step.outputs[0]]}
        return maker is not None and maker.op_type == "Reshape" and readers == {"Reshape"}

    def follows_product(self, name: str) -> bool:
        return name in self.makers and self.makers[name].op_type == "MatMul"


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"
