"""A module of PyTorch's as a Model."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from kancil._engine.dispatch import immediately
from kancil._engine.ir import Spec, float32
from kancil._engine.mode import is_training
from kancil._engine.watched import Watched
from kancil._graph.kinds import Sealed
from kancil._ops.shape import alias
from kancil.device import Device
from kancil.model import Model
from kancil.pytorch._nodes import Foreign, Mode, Node, Unsupported
from kancil.pytorch._pure import purify
from kancil.pytorch._trace import trace
from kancil.pytorch._transfer import to_kancil, to_pytorch
from kancil.pytorch._translate import Translation, constant, refusal, spec_of
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors


class _Body(NamedTuple):
    """The forward of one mode and one set of shapes. Its inputs are the states, then the call's."""

    inputs: list[Node]
    constants: dict[Node, Tensor]
    steps: list[Translation]
    writes: dict[Node, Node]
    outputs: list[Any]
    structure: Any


def _draws() -> object:
    """The states of the generators that a trace would take a number from only once."""
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


def _assigned(before: dict[str, Foreign], after: dict[str, Any]) -> list[tuple[Foreign, Foreign]]:
    """Each buffer that the module has replaced, and a copy of the new one, which may be another."""
    pairs = {name: (t, after[name]) for name, t in before.items() if after[name] is not t}
    for name, (old, new) in pairs.items():
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise Unsupported(f"a forward that gives {name} another shape or dtype")
    return [(old, new.clone()) for old, new in pairs.values()]


class _Source(Sealed):
    """A copy of the module without its weights, which is traced for each kind of call."""

    def __init__(self, module: Any, examples: Sequence[Foreign]) -> None:
        for name, part in (*module.named_modules(), *module.named_parameters()):
            if part._backward_hooks:
                raise Unsupported(f"from_module: Kancil cannot run the backward hook of '{name}'")
        states = dict(module.named_parameters()) | dict(module.named_buffers())
        # Such as the weight that `weight_norm` makes in each forward.
        held = [t for part in module.modules() for t in vars(part).values() if torch.is_tensor(t)]
        derived = [t for t in held if not t.is_leaf]
        empty = {id(t): torch.empty_like(t, device="meta") for t in (*states.values(), *derived)}
        for t in module.parameters():
            empty[id(t)] = torch.nn.Parameter(empty[id(t)], t.is_floating_point())
        self.states = {name: empty[id(t)] for name, t in states.items()}
        names = {id(t): name for name, t in states.items()}
        saved = module.state_dict(keep_vars=True).items()
        self.saved = {key: names[id(t)] for key, t in saved if id(t) in names}
        self._module, self._dtypes = copy.deepcopy(module, empty), [t.dtype for t in examples]
        self._bodies: dict[object, _Body] = {}

    def __deepcopy__(self, memo: object) -> _Source:
        return self

    def body(self, training: bool, specs: tuple[Spec, ...], device: Device) -> _Body:
        if (key := (training, specs, device)) not in self._bodies:
            with immediately():
                try:
                    self._bodies[key] = self._translate(*key)
                except Unsupported as error:
                    raise Unsupported(f"from_module: Kancil cannot run {error}") from error
        return self._bodies[key]

    def _translate(self, training: bool, specs: tuple[Spec, ...], device: Device) -> _Body:
        if len(specs) != len(self._dtypes):
            raise TypeError(f"the module takes {len(self._dtypes)} tensors, not {len(specs)}")
        module = copy.deepcopy(self._module)  # whatever a trace leaves in it is fake
        if module.training != training:
            module.train(training)
        structure, count = [], len(self.states)

        def flat(*tensors: Foreign) -> list[Any]:
            states, draws = dict(zip(self.states, tensors, strict=False)), _draws()
            result = torch.func.functional_call(module, states, tensors[count:])
            if _draws() != draws:
                raise Unsupported("a forward that draws from Python's random")
            leaves, spec = pytree.tree_flatten(result)
            for y in leaves:
                if not isinstance(y, torch.Tensor | int | float | str | None):
                    kind = type(y).__name__
                    raise Unsupported(f"a forward that returns a {kind}: use a tuple or a dict")
            if assigned := _assigned(dict(zip(self.states, tensors, strict=False)), states):
                leaves = [y.clone() if torch.is_tensor(y) else y for y in leaves]
            for old, new in assigned:
                old.copy_(new)
            structure.append(spec)
            return leaves  # type: ignore[no-any-return]

        examples = list(self.states.values())
        for spec, dtype in zip(specs, self._dtypes, strict=True):
            floats = spec.dtype == float32 and dtype != torch.bool
            dtype = torch.float32 if floats else torch.int64 if dtype.is_floating_point else dtype
            examples.append(
                torch.empty(spec.shape, dtype=dtype, device="meta", requires_grad=floats)
            )
        traced = trace(flat, examples, Mode(True, None))
        pure = purify(traced, [t.requires_grad for t in examples], shares=False)
        refused: dict[str | None, None] = {}
        for node in pure.nodes:
            refused[refusal(node, pure.constants, device)] = None
        if reasons := "; ".join(filter(None, refused)):
            raise Unsupported(reasons)
        constants = {x: constant(t, device) for x, t in pure.constants.items()}
        steps = [Translation(node, device) for node in pure.nodes]
        return _Body(pure.inputs, constants, steps, pure.writes, pure.outputs, structure[0])


class TorchModel(Model):
    """What `from_module` returns."""

    def __init__(self, module: Any, examples: Sequence[Foreign], device: Device) -> None:
        super().__init__()
        self._source = _Source(module, examples)
        self._tensors: dict[str, Tensor] = {}
        for name, t in (*module.named_parameters(), *module.named_buffers()):
            spec_of(t)
            own = self._tensors[name] = Tensor._of(to_kancil(t, device))
            own.stores_grad = isinstance(t, torch.nn.Parameter) and t.is_floating_point()
            own.requires_grad = t.requires_grad
        self._buffers = tuple(name for name, t in self._tensors.items() if not t._is_parameter)
        self._training = module.training
        self._source.body(module.training, tuple(map(spec_of, examples)), device)

    def _members(self) -> Iterator[tuple[str, Watched | Tensor]]:
        yield from vars(self).get("_tensors", {}).items()
        yield from (member for member in super()._members() if not member[0].startswith("_tensors"))

    def forward(self, *inputs: Tensor) -> Any:
        check_tensors("from_module's model", *inputs)
        given = [*self._tensors.values(), *inputs]
        specs = tuple(Spec(x.shape, x.dtype) for x in inputs)
        body = self._source.body(is_training(), specs, given[-1].device)
        tensors = dict(zip(body.inputs, given, strict=True))
        # Backward may need the old values.
        values = body.constants | tensors | {x: tensors[x].clone() for x in body.writes}
        for step in body.steps:
            values[step.node] = step(values)
        for x, new in body.writes.items():
            if not tensors[x]._follows_parameters():
                tensors[x]._overwrite(alias(values[new]._value))
        leaves = [values[y].clone() if isinstance(y, torch.fx.Node) else y for y in body.outputs]
        with immediately():
            return pytree.tree_unflatten(leaves, body.structure)

    def _state_dict(self) -> dict[str, Foreign]:
        source = self._source
        tensors = {
            name: to_pytorch(t._value.memory().share(), t.device, source.states[name].dtype)
            for name, t in self._tensors.items()
        }
        return {key: tensors[name] for key, name in source.saved.items()}
