"""An imported model, behind ONNX's backend interface and as a Model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend import base

from kancil._engine import checks
from kancil._engine.dispatch import immediately
from kancil._engine.ir import Slot, Spec, Value
from kancil._engine.mode import current, setting
from kancil._engine.watched import Watched
from kancil.device import Device, get_default_device
from kancil.layer import Layer
from kancil.model import Model
from kancil.sonnx._batch import check_batch
from kancil.sonnx._dtypes import DType, is_wide
from kancil.sonnx._files import Source, checked
from kancil.sonnx._node import Function, Operand, Pieces, as_tensor
from kancil.sonnx._steps import Body, Run, Step
from kancil.sonnx._table import OPS
from kancil.sonnx._weights import with_states
from kancil.tensor import Tensor, float32, int32
from kancil.tensor._base import check_tensors


class Port(NamedTuple):
    """An input or output. `dtype` is ONNX's code, and a free extent is its name or None."""

    name: str
    dtype: int
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def _of(cls, value: ValueInfoProto) -> Port:
        kind = value.type.tensor_type
        shape = tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in kind.shape.dim
        )
        return cls(value.name, kind.elem_type, shape if kind.HasField("shape") else None)

    def _fits(self, shape: tuple[int, ...]) -> bool:
        """Whether the shape is as declared, apart from the batch."""
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(
                m == n or not isinstance(m, int)
                for m, n in zip(self.shape[1:], shape[1:], strict=True)
            )
        )

    def _declared(self, spec: Spec) -> Spec:
        """With the batch that the file fixes, if it does."""
        fixed = self.shape[0] if self.shape else None
        return spec._replace(shape=(fixed, *spec.shape[1:])) if isinstance(fixed, int) else spec


def _device(device: Device | str | None) -> Device:
    if isinstance(device, Device):
        return device
    if device is not None and not Backend.supports_device(device):
        raise ValueError(f"sonnx: the device must be 'CPU' or a Device, not {device!r}")
    return get_default_device()


def _layers(body: Body) -> list[tuple[Step, Function]]:
    return [(step, OPS[step.op_type]) for step in body.steps]


class SingaRep(base.BackendRep):
    """A model that is ready to run."""

    def __init__(
        self,
        model: Source,
        device: Device | str | None = None,
        *,
        trainable: Mapping[str, bool] | None = None,
        tied: Mapping[str, bool] | None = None,
    ) -> None:
        self.dev, self.is_graph = _device(device), False
        model, opset = checked(model)
        body = Body(model.graph, opset, {})
        self.inputs = [Port._of(v) for v in model.graph.input if v.name not in body.stored]
        self.outputs = [Port._of(v) for v in model.graph.output]
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        # The second is for a checkpoint that holds another choice of states.
        self._body, self._spare = with_states(model, body, self.dev, trainable, tied)
        self._tensors = self._body.tensors()
        self.layers = _layers(self._body)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "layers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, layers=_layers(state["_body"]))

    @property
    def states(self) -> dict[str, Any]:
        """A copy of each weight and constant, as it is now."""
        return {name: np.array(value) for name, value in self._body.stored.items()}

    def run(self, x: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Takes a list or a dict of inputs to a list of ndarrays, or of Tensors if `is_graph`.

        `aux_output` names further values to return. `last_layers=k` gives the outputs of node k
        in place of the model's, or if negative, those of the last node once -k are dropped.
        """
        names = self._wanted(kwargs.get("aux_output", ()), kwargs.get("last_layers"))
        if self.is_graph:
            return self._tensors_of(names, x)
        with setting("gradients", False):
            given, device = self._start(x, names, True)
            ys = self._results(given, names, Run(device, True))
        return [np.array(y, self._body.dtypes.get(k)) for k, y in zip(names, ys, strict=True)]

    def _results(self, given: dict[str, Operand], names: list[str], run: Run) -> list[Operand]:
        ys = self._body.run(given, names, run)
        if listed := [name for name, y in zip(names, ys, strict=True) if isinstance(y, Pieces)]:
            raise NotImplementedError(f"run: {listed} are sequences, which cannot be returned")
        return ys

    def _tensors_of(self, names: list[str], x: Any) -> list[Tensor]:
        given, device = self._start(x, names, False)
        ys = self._results(given, names, Run(device, False))
        # A result that is an input, a weight or another result must not share its storage.
        held = {id(t) for t in (*given.values(), *self._tensors.values())}
        results = []
        for y in ys:
            results.append(as_tensor(y, device).clone() if id(y) in held else as_tensor(y, device))
            held.add(id(y))
        return results

    def _switch(self) -> None:
        """Takes the spare choice of states, in a way that a transaction can undo."""
        assert self._spare is not None
        new, tensors = self._spare, self._spare.tensors()
        for t in tensors.values():
            t.to_device(self.dev)
        lasting = Slot(Value(Spec(()), self.dev))
        changes = {"_spare": self._body, "_body": new, "_tensors": tensors, "layers": _layers(new)}
        for name, value in changes.items():
            current.scope.assign(lasting, self, name, value)

    def _wanted(self, extra: Sequence[str] | str, last: int | None) -> list[str]:
        steps, names = self._body.steps, self._body.outputs
        if last is not None:
            last = checks.integer("run", "last_layers", last, 1 - len(steps), len(steps) - 1)
            names = steps[last if last >= 0 else last - 1].outputs
        extra = [extra] if isinstance(extra, str) else list(extra)
        if extra:
            known = {*self._body.stored, *self._body.views, *(p.name for p in self.inputs)}
            if missing := set(extra) - known.union(*(step.outputs for step in steps)):
                raise ValueError(f"run: aux_output names {sorted(missing)}, which no node makes")
        return [*filter(None, names), *extra]

    def _listed(self, x: Any) -> list[Any]:
        names = [port.name for port in self.inputs]
        if isinstance(x, Mapping):
            if set(x) != set(names):
                raise ValueError(f"the ONNX model takes the inputs {names}, not {list(x)}")
            return [x[name] for name in names]
        xs = list(x) if isinstance(x, list | tuple) else [x]
        if len(xs) != len(names):
            raise ValueError(f"the ONNX model takes {len(names)} inputs, {names}, not {len(xs)}")
        return xs

    def _start(self, x: Any, names: list[str], literal: bool) -> tuple[dict[str, Operand], Device]:
        xs = self._listed(x)
        device = next((t.device for t in xs if isinstance(t, Tensor)), self.dev)
        given: dict[str, Operand] = {}
        for port, value in zip(self.inputs, xs, strict=True):
            given[port.name] = t = _input(value, self._body.dtypes.get(port.name), device, literal)
            if not port._fits(t.shape):
                raise ValueError(
                    f"the ONNX model's input {port.name!r} has shape {port.shape}, not {t.shape}"
                )
        if device is not self.dev:
            with immediately():
                for t in self._tensors.values():
                    t.to_device(device)
            self.dev = device
        specs = tuple(
            Spec(t.shape, t.dtype if isinstance(t, Tensor) else _held(t.dtype))
            for t in given.values()
        )
        declared = tuple(
            port._declared(spec) for port, spec in zip(self.inputs, specs, strict=True)
        )
        if declared != specs:
            check_batch(self._body, tuple(given), declared, specs, tuple(names), device)
        return given, device


def _held(dtype: DType) -> int:
    return int32 if dtype.kind in "iu" else float32


def _input(value: Any, dtype: DType | None, device: Device, literal: bool) -> Operand:
    """What a tensor is too narrow for stays on the host, where nothing needs its gradient."""
    if literal and is_wide(dtype) and not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype == dtype:
            return array
        if array.dtype.kind in "iu" and np.array_equal(whole := array.astype(dtype), array):
            return whole
    t = as_tensor(value, device)
    held = t.dtype if dtype is None else _held(dtype)
    return t if held == t.dtype else t.as_type(held)


class Backend(base.Backend):
    """ONNX's interface to a runtime. A device is "CPU" or a Device."""

    _rename_operators = OPS

    @classmethod
    def prepare(cls, model: Source, device: Device | str = "CPU", **kwargs: Any) -> SingaRep:
        """Takes a ModelProto or a path. All unsupported ops are named in one error."""
        return SingaRep(model, device)

    @classmethod
    def is_compatible(cls, model: ModelProto, device: Any = "CPU", **kwargs: Any) -> bool:
        """Whether all of the model's ops import, and the device is supported."""
        try:
            checked(model)
        except NotImplementedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: Any) -> bool:
        """True for "CPU", "CPU:0" and a Device."""
        return isinstance(device, Device) or device in ("CPU", "CPU:0")

    @classmethod
    def run_node(  # type: ignore[override]
        cls,
        node: NodeProto,
        inputs: Sequence[Any],
        device: Device | str = "CPU",
        opset_version: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs one node on ndarrays, at opset 11 unless its op is newer."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        model = _model_of(node, opset_version)
        for value in model.graph.input:
            array = arrays[value.name]
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            value.type.CopyFrom(helper.make_tensor_type_proto(dtype, array.shape))
        return SingaRep(model, device).run(arrays)


def _model_of(node: NodeProto, opset: int | None) -> ModelProto:
    if opset is None:
        opset = 11 if onnx.defs.has(node.op_type, 11) else onnx.defs.onnx_opset_version()
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    graph = helper.make_graph([node], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def get_op(node: NodeProto, opset_version: int | None = None) -> Callable[..., tuple[Tensor, ...]]:
    """One node as a differentiable function, which like an Operator returns a tuple."""
    rep = SingaRep(_model_of(node, opset_version))
    rep.is_graph = True
    names = list(filter(None, node.input))
    return lambda *xs: tuple(rep.run(dict(zip(names, xs, strict=True))))


class SONNXModel(Model):
    """An ONNX model, from a ModelProto or a path, whose weights can be trained.

    `forward` returns a list of Tensors. Parameters and running statistics have their ONNX names.
    `trainable` says which stored tensors are parameters, and `tied` whether the nodes that read
    one share it. Each maps names or patterns to bools, and overrules what the file suggests.
    """

    def __init__(
        self,
        onnx_model: Source,
        device: Device | None = None,
        *,
        trainable: Mapping[str, bool] | None = None,
        tied: Mapping[str, bool] | None = None,
    ) -> None:
        super().__init__()
        self.sg_ir = SingaRep(onnx_model, device, trainable=trainable, tied=tied)
        self.sg_ir.is_graph = True
        bodies = filter(None, (self.sg_ir._body, self.sg_ir._spare))
        states = [item for body in bodies for item in body.tensors().items()]
        for _, t in states:
            t._name = None
        statistics = [name for name, t in states if not t._is_parameter]
        self._buffers = tuple(p + name for name in statistics for p in ("", "sg_ir."))

    def forward(self, *input: Tensor, aux_output: Sequence[str] = (), **kwargs: Any) -> Any:
        """A list of Tensors. It takes the keywords of `SingaRep.run`."""
        check_tensors(type(self).__name__, *input)
        if unknown := set(kwargs) - {"last_layers"}:
            raise TypeError(f"{type(self).__name__}: unknown keywords {sorted(unknown)}")
        return self.sg_ir.run(input, aux_output=aux_output, **kwargs)

    def _keyed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A subclass's new head may have the name of the one that it replaces."""
        members = super()._members()
        own = {key.partition(self.sep)[0] for key, x in members if isinstance(x, Layer | Tensor)}
        return {
            f"sg_ir.{name}" if name.partition(self.sep)[0] in own else name: t
            for name, t in tensors.items()
        }

    def _members(self) -> Iterator[tuple[str, Watched | Tensor]]:
        if "sg_ir" in vars(self):
            yield from self._keyed(self.sg_ir._tensors).items()
        yield from super()._members()

    def _expect(self, prefix: str, names: set[str]) -> None:
        if (spare := self.sg_ir._spare) is None:
            return
        ours, others = (
            {prefix + key for key in self._keyed(tensors)}
            for tensors in (self.sg_ir._tensors, spare.tensors())
        )
        if names & (ours | others) == others:
            self.sg_ir._switch()
            self._changed("sg_ir")
