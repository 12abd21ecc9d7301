"""Which of a file's stored tensors are parameters or running statistics, and which are tied.

The user's word comes first, then the exporter's notes, then a guess.
"""

from __future__ import annotations

import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
from onnx import ModelProto

from kancil import autograd
from kancil.device import Device
from kancil.sonnx._first_states import first_states
from kancil.sonnx._flow import Flow, State, is_statistic, is_uniform
from kancil.sonnx._guesses import Guesses
from kancil.sonnx._node import Array
from kancil.sonnx._origins import origins_of
from kancil.sonnx._steps import Body, Step, Use
from kancil.tensor import Tensor

Choices = Mapping[str, bool] | None


def _matched(keyword: str, choices: Choices, names: Iterable[str]) -> dict[str, bool]:
    """Of several patterns that match a name, the last counts."""
    if not isinstance(choices, Mapping | None):
        raise TypeError(f"sonnx: {keyword} must map names to True or False, not be {choices!r}")
    chosen, names = dict[str, bool](), list(names)
    for pattern, choice in (choices or {}).items():
        if not (isinstance(pattern, str) and isinstance(choice, bool)):
            raise TypeError(
                f"sonnx: {keyword} must map names to bools, not {pattern!r} to {choice!r}"
            )
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise ValueError(
                f"sonnx: {keyword} names {pattern!r}, which matches none of the file's stored "
                f"float tensors, such as {names[:5]}"
            )
        chosen |= dict.fromkeys(matches, choice)
    return chosen


class _Plan:
    def __init__(
        self, model: ModelProto, body: Body, flow: Flow, trainable: Choices, tied: Choices
    ) -> None:
        self._flow, self._origins = flow, origins_of(model, flow)
        self._trainable = _matched("trainable", trainable, flow.floats)
        self._tied = _matched("tied", tied, flow.floats)
        shapes = {
            value.name: [d.dim_value for d in value.type.tensor_type.shape.dim]
            for value in (*model.graph.input, *model.graph.value_info, *model.graph.output)
        }
        first = next((shapes[v.name] for v in model.graph.input if v.name not in body.stored), [])
        self._batch = first[0] if first and first[0] > 1 else None
        self._guesses = Guesses(flow, self._batch, {k: len(v) for k, v in shapes.items()})
        self.arrays = dict(flow.floats)
        self.states: dict[str, State] = {}
        self.others: dict[Use, str] = {}  # inputs that read a copy or a view
        self.views = dict(body.views)
        self._names = {*body.stored, *flow.makers, *shapes}
        for name in flow.floats:
            self._divide(name)
        self._tie_copies()
        for step in flow.steps:
            if (bias := self._origins.lost_bias(step)) and step.inputs[1] in flow.floats:
                self._restore_bias(bias, step)

    def _trains(self, name: str, use: Use, key: Hashable | None) -> bool:
        told = self._trainable.get(name)
        if told is None and key is not False:
            if isinstance(key, str):
                told = self._origins.trains(key)
            elif len(self._flow.uses[name]) == 1 or self._origins.trains(name) is False:
                told = self._origins.trains(name)
            if told is None:
                return self._guesses.trains(name, use, self._origins.is_named(name))
        return bool(told and self._guesses.roles(use))

    def _divide(self, name: str) -> None:
        """Makes a state for each tensor of the model that this one stands for."""
        uses, tied = self._flow.uses[name], self._tied.get(name)
        # Without a word on it, one repeated value was merged by the exporter, and not tied.
        apart = is_uniform(self.arrays[name]) if tied is None else not tied
        groups: dict[tuple[Hashable, int], list[Use]] = defaultdict(list)
        literal = []
        for use in uses:
            key = self._origins.stands_for(name, use)
            statistic = use[1] * is_statistic(use)
            if statistic or self._trains(name, use, key):
                own = key if key and tied is None else use if apart else name
                groups[own, statistic].append(use)
            elif key != name and (apart or key is not None):
                literal.append(use)
        # PyTorch's name for a merged tensor is used, unless what is stored was worked out from it.
        count, renames = 0, not self._origins.is_folded(name)
        for (key, statistic), group in sorted(groups.items(), key=lambda item: item[0][0] != name):
            if renames and isinstance(key, str) and key not in self._names:
                self._names.add(own := key)
            else:
                own, count = f"{name}#{count + 1}" if count else name, count + 1
            self.states[own] = State(name, group, not statistic)
        if name in self.states and literal:
            self.arrays[f"{name}#0"] = self.arrays[name]
            self.others |= dict.fromkeys(literal, f"{name}#0")

    def _tie_copies(self) -> None:
        """Finds the parameters that are another one by a second name, transposed or repeated."""
        trained = [k for k, state in self.states.items() if state.trains and state.source == k]
        named = [k for k in trained if self.arrays[k].ndim == 2 and not self._origins.is_folded(k)]
        columns = {self.arrays[k][:, :1].tobytes(): k for k in named}
        for name in trained:
            array, first = self.arrays[name], self._flow.initializers.get(name, name)
            if first != name and self._tied.get(first) and first in self.states:
                self._view(name, first, autograd.identity)
            elif not self._origins.is_folded(name) or self._tied.get(name) is False:
                continue
            elif array.ndim == 2 and (other := columns.get(array[:1].tobytes())):
                if np.array_equal(array, self.arrays[other].T) and not is_uniform(array):
                    self._view(name, other, Tensor.transpose)
            elif re.match("expand|repeat|tile", name) and array.shape[:1] == (self._batch,):
                self._share_over_batch(name, array)

    def _restore_bias(self, name: str, step: Step) -> None:
        shape, get = self._flow.floats[step.inputs[1]].shape, step.attributes.get
        first = step.op_type == "Conv" or get("transB")
        if name not in self._names and self._trainable.get(step.inputs[1], True):
            self.arrays[name] = np.zeros(shape[0] if first else shape[1] * get("group", 1), "f")
            self.states[name] = State(name, [], True)
            self._names.add(name)
        if name in self.states:
            self.states[name].uses.append((step, 2))

    def _view(self, name: str, source: str, function: Callable[[Tensor], Tensor]) -> None:
        del self.states[name]
        self.views[name] = source, function

    def _share_over_batch(self, name: str, array: Array) -> None:
        if (array != array[:1]).any():
            return
        self.arrays[name] = array[:1]
        self.views[f"{name}#all"] = name, functools.partial(autograd.expand, shape=array.shape)
        self.others |= dict.fromkeys(self.states[name].uses, f"{name}#all")


def _with_states(
    body: Body, states: dict[str, State], tensors: dict[str, Tensor], others: dict[Use, str]
) -> Body:
    names = {use: name for name, state in states.items() for use in state.uses}
    body = body.rewired(names | others)
    body.stored |= tensors
    for step in body.all_steps():
        if step.op_type == "BatchNormalization":
            step.attributes["stores_statistics"] = all(x in tensors for x in step.inputs[3:])
    return body


def with_states(
    model: ModelProto, body: Body, device: Device, trainable: Choices, tied: Choices
) -> tuple[Body, Body | None]:
    """A body in which what training changes is Tensors. Also the first release's, if it differs."""

    def tensor(name: str, array: Array, trains: bool) -> Tensor:
        return Tensor((), device, None, array, trains, trains, name=name)

    flow = Flow(body)
    plan, old = _Plan(model, body, flow, trainable, tied), first_states(flow)
    tensors = {k: tensor(k, plan.arrays[s.source], s.trains) for k, s in plan.states.items()}
    ours = _with_states(body, plan.states, tensors, plan.others)
    ours.stored = {
        k: v for k, v in (ours.stored | plan.arrays | tensors).items() if k not in plan.views
    }
    ours.views = plan.views
    if old.keys() == plan.states.keys():
        return ours, None
    shared = {
        name: t
        for name, t in tensors.items()
        if old.get(name) == plan.states[name] and t.shape == flow.floats[old[name].source].shape
    }
    first = {k: shared.get(k) or tensor(k, flow.floats[s.source], s.trains) for k, s in old.items()}
    return ours, _with_states(body, old, first, {})
