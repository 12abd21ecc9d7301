"""Which of a file's constants are parameters or running statistics. ONNX does not say."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from kancil.device import Device
from kancil.sonnx._node import Array
from kancil.sonnx._steps import Body, Step
from kancil.tensor import Tensor

# For each op, the inputs that hold weights.
_WEIGHTS = {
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
_REARRANGING = frozenset(
    ["Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"]
)

Use = tuple[Step, int]


def _is_statistic(use: Use) -> bool:
    return use[0].op_type == "BatchNormalization" and use[1] > 2


def _reads_only_the_type(use: Use) -> bool:
    return (use[0].op_type, use[1]) in (("Shape", 0), ("Size", 0), ("CastLike", 1))


class _Roles:
    def __init__(self, body: Body) -> None:
        self.uses: dict[str, list[Use]] = defaultdict(list)
        self._makers: dict[str, Step] = {}
        self._computed: set[str] = set()  # from the model's inputs
        for step in body.all_steps():
            for i, name in enumerate(step.inputs):
                self.uses[name].append((step, i))
            self._makers.update(dict.fromkeys(step.outputs, step))
            read = [x for i, x in enumerate(step.reads()) if not _reads_only_the_type((step, i))]
            if any(self._varies(name, body) for name in read):
                self._computed.update(step.outputs)
        self._body = body

    def _varies(self, name: str, body: Body) -> bool:
        return name in self._computed or not (name in self._makers or name in body.stored)

    def trains(self, use: Use, array: Array, initializer: bool) -> bool:
        step, i = use
        if step.op_type in _REARRANGING and i == 0:
            return any(self.trains(u, array, initializer) for u in self.uses[step.outputs[0]])
        if initializer and step.op_type in ("Add", "Mul", "Gather"):
            other = step.inputs[1 - i]
            if step.op_type == "Gather" or not self._varies(other, self._body):
                return step.op_type == "Gather" and self._varies(other, self._body)
            # A bias or a gain for each channel, as exporters write some layers' own.
            maker = self._makers.get(other)
            bias = step.op_type == "Add" and maker is not None and maker.op_type == "MatMul"
            return array.size in array.shape and (array.size > 1 or bias)
        if step.op_type == "InstanceNormalization" and (array == (i == 1)).all():
            # The op needs a scale and a bias, even for a layer without them or a group norm.
            maker = self._makers.get(step.inputs[0])
            readers = {reader.op_type for reader, _ in self.uses[step.outputs[0]]}
            if not initializer or (maker and maker.op_type == "Reshape" and readers == {"Reshape"}):
                return False
        return i in _WEIGHTS.get(step.op_type, ())


def make_states(body: Body, device: Device) -> None:
    """Turns the stored arrays that training changes into Tensors."""
    initializers = set(body.stored)
    for step in body.steps:
        # PyTorch stores equal tensors once, and gives the others their names back by Identity.
        if step.op_type == "Identity" and step.inputs[0] in initializers:
            initializers.add(step.outputs[0])
            body.stored[step.outputs[0]] = body.stored[step.inputs[0]]
        elif step.op_type == "Constant" and "value" in step.attributes:
            body.stored[step.outputs[0]] = step.attributes["value"]
    roles = _Roles(body)
    for name, array in list(body.stored.items()):
        assert isinstance(array, np.ndarray)
        if array.dtype.kind != "f":
            continue
        uses = [use for use in roles.uses[name] if use[0].outputs[0] not in body.stored]
        trained = [use for use in uses if roles.trains(use, array, name in initializers)]
        statistics = list(filter(_is_statistic, uses))
        # A shared tensor of one repeated value was merged by the exporter, not tied by the author.
        merged = array.size and array.min() == array.max()
        groups = [[use] for use in trained] if merged else [trained] * bool(trained)
        groups += [[use] for use in statistics]
        others = [u for u in uses if u not in trained + statistics and not _reads_only_the_type(u)]
        taken = bool(merged and others)  # by a constant, such as a bound of Clip
        for number, group in enumerate(groups, int(taken)):
            own = f"{name}#{number + 1}" if number else name
            trains = not _is_statistic(group[0])
            body.stored[own] = Tensor((), device, None, array, trains, trains, name=own)
            for step, i in group:
                step.inputs[i] = own
    for step in body.all_steps():
        if step.op_type == "BatchNormalization":
            stored = [isinstance(body.stored.get(name), Tensor) for name in step.inputs[3:]]
            step.attributes["stores_statistics"] = all(stored)
