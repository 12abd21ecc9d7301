"""What an exporter has noted in a file about its stored tensors. ONNX itself has no such notes."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import NamedTuple

from onnx import ModelProto

from kancil.sonnx._flow import WEIGHTS, Flow
from kancil.sonnx._steps import Step, Use

BUFFER = "buffer"  # the doc_string that `export` gives a state that does not train
# By the names of PyTorch's own buffers, of a tracer's literal values, and of the data's statistics.
_UNTRAINED = re.compile(
    r"(running_mean|running_var|_mask|weight_u|\._[uv])$|/Constant(_\d+)?_out"
    r"|(^|\.)((pixel|image|img|rgb|inv)_)?(mean|std)$"
)
_FOLDED = re.compile(r"::|^/|^\d+$")
_LAYERS = re.compile(r"aten\.\w*(linear|conv|prelu|(batch|instance|group|layer|rms)_norm)")


class Origins:
    """A file of unknown make tells nothing."""

    def __init__(self, model: ModelProto, flow: Flow) -> None:
        self._flow = flow

    def trains(self, name: str) -> bool | None:
        """Whether it is a parameter or was worked out from one. None if the file does not tell."""
        return None

    def is_named(self, name: str) -> bool:
        """Whether it is an attribute of the model, and no literal."""
        return False

    def is_folded(self, name: str) -> bool:
        """Whether the exporter worked it out from other stored tensors."""
        return False

    def stands_for(self, name: str, use: Use) -> Hashable | None:
        """Tells apart the tensors that were merged under `name`. False means a literal."""
        return None

    def lost_bias(self, step: Step) -> str | None:
        """The parameter that a layer has no input for, because it was all zeros."""
        return None


class _Kancil(Origins):
    def __init__(self, model: ModelProto, flow: Flow) -> None:
        super().__init__(model, flow)
        self._buffers = {t.name for t in model.graph.initializer if t.doc_string == BUFFER}

    def trains(self, name: str) -> bool:
        return name not in self._buffers and not re.fullmatch(r"constant_\d+_*", name)

    def stands_for(self, name: str, use: Use) -> str:
        return name


class _Traced(Origins):
    """PyTorch's tracer stores parameters and buffers as initializers, and literals as nodes."""

    def __init__(self, model: ModelProto, flow: Flow) -> None:
        super().__init__(model, flow)
        # A simplifier, which leaves inferred shapes behind, merges tensors and drops their names.
        aliases = any(name != first for name, first in flow.initializers.items())
        self._untouched = aliases or not model.graph.value_info

    def trains(self, name: str) -> bool | None:
        initializers = self._flow.initializers
        spectral = name.endswith("weight_v") and f"{name[:-1]}u" in initializers
        return False if name not in initializers or spectral or _UNTRAINED.search(name) else None

    def is_named(self, name: str) -> bool:
        return self._untouched and not self.is_folded(name)

    def is_folded(self, name: str) -> bool:
        return bool(_FOLDED.search(name))

    def stands_for(self, name: str, use: Use) -> str | None:
        return name if self.is_named(name) else None


class _Call(NamedTuple):
    """The call in PyTorch that a node is part of."""

    function: str
    tensors: list[str]
    places: list[str]  # a layer's input, weight, bias and statistics; "" for one that it lacks

    @classmethod
    def of(cls, step: Step) -> _Call | None:
        if not (found := re.search(r"target=(\S+)\]\(args = \((.*)\), kwargs", step._origin)):
            return None
        places = re.findall(r"%(\w+)|\bNone\b", re.sub(r"\[.*?\]", "", found[2]))
        return cls(found[1], re.findall(r"%(\w+)", found[2]), places)

    def at(self, place: int) -> str:
        return self.places[place] if place < len(self.places) else ""


class _Dynamo(Origins):
    """`torch.export` lists the parameters, and gives each node the call that it came from."""

    def __init__(self, model: ModelProto, flow: Flow, signature: str) -> None:
        super().__init__(model, flow)
        listed = re.findall(r"^(\w+): (\w+) target='(.*?)'", signature, re.MULTILINE)
        self._targets = {argument: target for argument, _, target in listed}
        self._kinds = {target: kind == "PARAMETER" for _, kind, target in listed}
        self._sources = {
            value.name: re.findall(r"'(.*?)'", entry.value)
            for value in model.graph.value_info
            for entry in value.metadata_props
            if entry.key.endswith(".folded_from")
        }

    def trains(self, name: str) -> bool | None:
        if name in self._sources:
            return any(map(self._kinds.get, self._sources[name]))
        return self._kinds.get(name, None if name in self._flow.initializers else False)

    def is_folded(self, name: str) -> bool:
        return name in self._sources

    def stands_for(self, name: str, use: Use) -> Hashable | None:
        step, i = use
        call = _Call.of(step)
        if not call or len(self._flow.uses[name]) == 1:
            return None
        known = step.op_type in (*WEIGHTS, "Mul", "Add", "Unsqueeze", "Transpose")
        if not (known and _LAYERS.search(call.function)):
            computed = sum(map(self._flow.varies, step.inputs))
            return self._among(name, call.tensors) if len(call.tensors) > computed else False
        if step.op_type == "InstanceNormalization" and "group_norm" in call.function:
            return False
        place = {"MatMul": 1, "Mul": 1, "Add": 2}.get(step.op_type, i)
        if place == 0:  # it is rearranged on its way to the layer
            return self._among(name, [call.at(1), call.at(2)])
        if not call.at(place):
            return False
        if step.op_type.startswith(("Conv", "Gemm")) and "norm" in call.function:
            return (call.at(place),)  # the norm's, which was folded into this layer
        return self._targets.get(call.at(place))

    def lost_bias(self, step: Step) -> str | None:
        if step.op_type not in ("Conv", "ConvTranspose", "Gemm") or any(step.inputs[2:]):
            return None
        call = _Call.of(step)
        if not (call and re.search(r"aten\.(linear|conv)", call.function)):
            return None
        target = self._targets.get(call.at(2), "")
        return target if self._kinds.get(target) else None

    def _among(self, name: str, arguments: list[str]) -> str | None:
        """Parameters are stored first, so only a parameter can have swallowed another."""
        targets = [self._targets[argument] for argument in arguments if argument in self._targets]
        if name in targets:
            return name
        lost = [target for target in targets if target not in self._flow.initializers]
        return lost[0] if len(lost) == 1 and self.trains(name) else None


def origins_of(model: ModelProto, flow: Flow) -> Origins:
    for entry in model.graph.metadata_props:
        if entry.key.endswith("ExportedProgram.graph_signature"):
            return _Dynamo(model, flow, entry.value)
    if model.producer_name == "kancil":
        return _Kancil(model, flow)
    # A frozen module has all its weights in nodes. The other exporter writes IR 10 or later.
    stores = not flow.floats.keys().isdisjoint(flow.initializers)
    if model.producer_name == "pytorch" and model.ir_version < 10 and stores:
        return _Traced(model, flow)
    return Origins(model, flow)
