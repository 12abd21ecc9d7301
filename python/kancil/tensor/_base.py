"""What a Tensor is: a slot that holds its value, and its place on the tape."""

from __future__ import annotations

import functools
import itertools
import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeVar

from kancil._engine.dispatch import run
from kancil._engine.ir import Backward, Changes, Gradients, Op, Shape, Slot, Spec, Value, float32
from kancil._engine.mode import current, saves_gradients
from kancil._engine.tape import GRADIENT, Changed, Cut, Edge, Gap, Gaps, Node, next_serial
from kancil._ops.create import filled
from kancil._ops.pointwise import ADD
from kancil._ops.shape import alias
from kancil.device import Device

_serials = itertools.count()


class Creator(Node):
    """What SINGA shows of a tensor's `creator`. A user's Operator may assign these names."""

    _input_ids: Sequence[int] = ()
    _output_ids: Sequence[int] = ()

    @functools.cached_property
    def name(self) -> str:
        """The op's name and a serial number, unless one was assigned."""
        return f"{type(getattr(self, '_op', self)).__name__}#{next(_serials)}"

    @property
    def requires_grad(self) -> bool:
        """Whether any input takes a gradient."""
        return any(self._edges)

    @functools.cached_property
    def src(self) -> list[tuple[Node, int, Any, bool]]:
        """(creator, id, the tensor if it is a parameter, whether it is one) for each input."""
        edges = [edge or Edge(Dummy(), 0) for edge in self._edges]
        pairs = zip(edges, self._input_ids, strict=True)
        return [(e.node, key, e.parameter, e.parameter is not None) for e, key in pairs]

    @functools.cached_property
    def y_id2idx(self) -> dict[int, int]:
        """The position of each output, by its id."""
        return {key: i for i, key in enumerate(self._output_ids)}

    def output_name(self, idx: int) -> str:
        """A name for that output."""
        return f"{self.name}:{idx}"

    def grad_name(self, idx: int) -> str:
        """A name for that output's gradient."""
        return f"{self.output_name(idx)}_g"

    def get_params(self) -> dict[str, Any]:
        """Empty, since ops hold no parameters."""
        return {}


class Dummy(Creator):
    """The creator of a tensor that no op made."""

    def backward(self, *dys: object) -> NoReturn:
        """Raises."""
        raise RuntimeError(
            "backward: no op on the tape made this tensor. Compute it in training mode "
            "or under autograd.enable_grad()"
        )


class TensorBase:
    _slot: Slot
    _requires_grad = True
    _stores_grad = False
    _is_parameter = False  # stays set when a parameter is frozen
    _is_comparison = False
    _is_slice = False  # NumPy would have given a view
    _creator: Node | None = None
    _output = 0
    _is_literal = False  # a number or a buffer, and so no input that an export might have missed
    _name: str | None = None
    _home: tuple[weakref.ref[Any], str] | None = None  # the layer that owns it, and its key there

    @classmethod
    def _of(cls, value: Value) -> Self:
        """An untracked tensor. No other may hold the same Value."""
        tensor = object.__new__(cls)
        tensor._slot = current.scope.new_slot(value)
        return tensor

    @classmethod
    def _constant(cls, value: Value) -> Self:
        """Like `_of`, and it gets no gradient."""
        tensor = cls._of(value)
        tensor._requires_grad, tensor._is_literal = False, True
        return tensor

    @property
    def _value(self) -> Value:
        return current.scope.read(self._slot, self)

    @property
    def shape(self) -> Shape:
        """The extents, as a tuple."""
        return self._slot.value.spec.shape

    @property
    def dtype(self) -> int:
        """`float32` or `int32`."""
        return self._slot.value.spec.dtype

    @property
    def device(self) -> Device:
        """The device that runs ops on it."""
        return self._slot.value.device

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to it. Clear it to freeze a parameter."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if bool(value) != self._requires_grad:
            self._requires_grad = bool(value)
            Changes.note()
        if self._is_parameter:
            self.stores_grad = value

    @property
    def stores_grad(self) -> bool:
        """Marks a parameter: `backward` yields its gradient. Clear it to freeze one."""
        return self._stores_grad

    @stores_grad.setter
    def stores_grad(self, value: bool) -> None:
        if bool(value) != self._stores_grad:
            self._stores_grad = bool(value)
            Changes.note()
        if value:
            self._is_parameter = self._requires_grad = True

    @property
    def creator(self) -> Any:
        """The op that made this tensor; its `backward(dy)` gives its inputs' gradients."""
        if self._creator is None:
            self._creator = Dummy()
        return self._creator

    @property
    def name(self) -> str:
        """Its dotted path in a layer, or the name assigned, or else `Dummy#` and a number."""
        if self._home and (self._name is None or self._name.startswith("Dummy#")):
            layer, key = self._home[0](), self._home[1]
            return key if layer is None else layer._prefix() + key
        if self._name is None:
            self._name = f"Dummy#{next(_serials)}"
        return self._name

    @name.setter
    def name(self, value: str) -> None:
        self._name = value

    def is_dummy(self) -> bool:
        """Whether it has no name of its own."""
        return self.name.startswith("Dummy#")

    def _edge(self) -> Edge | None:
        if self._stores_grad:
            return Edge(self.creator, self._output, self)
        if self.requires_grad and self._slot.value.spec.dtype == float32:
            return Edge(self.creator, self._output)
        return None

    def _follows_parameters(self) -> bool:
        return self._creator is not None and self._creator._trains and self.requires_grad


T = TypeVar("T", bound=TensorBase)


class OpNode(Creator):
    """An op on the tape, with the values that its gradient rule reads."""

    _arguments: Sequence[Edge | None] | None = None  # see `as_one_op`

    def __init__(
        self,
        op: Op,
        xs: Sequence[Value],
        ys: Sequence[Value],
        kind: type[TensorBase],
        given: Sequence[TensorBase] = (),
    ) -> None:
        self._op, self._kind = op, kind
        inputs, outputs = op.keeps()
        # Constants are kept as well, for `sonnx.to_onnx`.
        inputs += tuple(i for i, t in enumerate(given) if not (t.requires_grad or t._stores_grad))
        self._values = [
            *(x if i in inputs else Value(x.spec, x.device) for i, x in enumerate(xs)),
            *(y if i in outputs else Value(y.spec, y.device) for i, y in enumerate(ys)),
        ]
        self._versions = [value.version for value in self._values]
        self._fixed = {
            i: t
            for i, t in enumerate(given)
            if t._is_literal or (t._is_parameter and not t._stores_grad)
        }

    def backward(self, *dys: TensorBase | float) -> Any:
        """The gradient of each input that has one: a Tensor, or a tuple if there are several."""
        self._check()
        given = [
            gradient_seed(dy, y)
            for dy, y in zip(dys or [1.0], self._values[len(self._edges) :], strict=False)
        ]
        dxs: Gradients
        if self._arguments is None:
            dxs = [dx for dx in self._pull_all(given) if dx]
        else:
            dxs = self._for_arguments(self._arguments, given)
        gaps = {GRADIENT: Gap(self._trains, None, next_serial())}
        results = tuple(dx and mark(self._kind._of(alias(dx)), gaps) for dx in dxs)
        return results[0] if len(results) == 1 else results

    def _pull_all(self, dys: Sequence[Value]) -> Gradients:
        padding = [None] * (self._output_count - len(dys))
        return self._pull([*dys, *padding], [True] * len(self._edges))

    def _for_arguments(self, arguments: Sequence[Edge | None], dys: Sequence[Value]) -> Gradients:
        """Each mention of an argument takes the next gradient to reach it; the last takes all."""
        keys = [edge and edge[:2] for edge in arguments]
        reached: dict[object, list[Value]] = {key: [] for key in keys}
        self._reach(dys, reached)
        dxs = []
        for i, key in enumerate(keys):
            cut = 1 if key in keys[i + 1 :] else len(reached[key])
            terms, reached[key] = reached[key][:cut], reached[key][cut:]
            dxs.append(functools.reduce(functools.partial(run, ADD), terms) if terms else None)
        return dxs

    def _reach(self, dys: Sequence[Value], reached: dict[object, list[Value]]) -> None:
        """Collects the gradients at `reached`'s keys, along each path back from left to right."""
        self._check()
        for edge, dx in zip(self._edges, self._pull_all(dys), strict=False):
            if edge and dx:
                if edge[:2] in reached:
                    reached[edge[:2]].append(dx)
                elif isinstance(edge.node, OpNode):
                    edge.node._reach([dx], reached)

    def _operands(self) -> list[Value]:
        """Its inputs, then its outputs."""
        return [
            value if value.version == version else Changed(value.spec, value.device)
            for value, version in zip(self._values, self._versions, strict=True)
        ]

    def _pull(self, dys: Sequence[Value | None], needs: Sequence[bool]) -> Gradients:
        values = self._operands()
        return self._op.gradient(Backward(values[: len(needs)], values[len(needs) :], dys, needs))

    def _saved_values(self) -> Sequence[Value]:
        return self._values

    def _release(self) -> None:
        super()._release()
        self._values, self._fixed = [], {}


def gradient_seed(dy: TensorBase | float, y: Value, op: str = "backward") -> Value:
    if not isinstance(dy, TensorBase):
        check_tensors(op, *[dy] * (not isinstance(dy, numbers.Real)))
        return filled(y.spec, float(dy), y.device)
    if dy.dtype != float32:
        raise TypeError(f"{op}: dy must have dtype float32, not int32")
    if dy.shape == y.shape or dy._value.spec.size == y.spec.size == 1:
        return alias(dy._value, y.shape)
    raise ValueError(f"{op}: dy has shape {dy.shape}, but the tensor has shape {y.shape}")


def track(make: Callable[[], Node], inputs: Sequence[T], outputs: Sequence[T]) -> None:
    """Puts an op on the tape, if the mode and its inputs call for that."""
    if saves_gradients():
        edges = [x._edge() for x in inputs]
        if not any(edges):
            return
        node = make()
    elif current.gradients is None and any(x._follows_parameters() for x in inputs):
        # Raising in backward is better than a gradient that silently lacks a term.
        edges = [x._edge() if x._follows_parameters() else None for x in inputs]
        node = Cut()
    else:
        return
    node._link(edges, len(outputs))
    if node._after_gap:
        node._weighted = any(x._is_parameter for x in inputs)
    if isinstance(node, Creator):
        node._input_ids, node._output_ids = [*map(id, inputs)], [*map(id, outputs)]
    for i, y in enumerate(outputs):
        y._creator, y._output = node, i


def mark(y: T, gaps: Gaps) -> T:
    """Notes that a fresh result also depends on what `gaps` stand for."""
    if gaps:
        if y._creator is None:
            y._creator = Dummy()
            y._creator._serial = next_serial()
        y._creator._gaps, y._creator._after_gap = gaps, True
    return y


def check_tensors(op: str, *xs: object) -> None:
    for x in xs:
        if not isinstance(x, TensorBase):
            raise TypeError(
                f"{op}: needs Tensors, not {type(x).__name__}; tensor.from_numpy makes one"
            )


def call_all(op: Op, *inputs: T) -> list[T]:
    """Applies an op to tensors, differentiably."""
    scope, kind = current.scope, type(inputs[0])
    xs = [scope.read(x._slot, x) for x in inputs]
    ys = scope.apply(op, xs, xs[0].device)
    outputs = [kind._of(y) for y in ys]
    track(lambda: OpNode(op, xs, ys, kind, inputs), inputs, outputs)
    return outputs


def call(op: Op, *inputs: T) -> T:
    return call_all(op, *inputs)[0]


def detached(x: T) -> T:
    """The same storage, as a constant."""
    y = object.__new__(type(x))
    y._slot, y._requires_grad, y._is_literal = x._slot, False, x._is_literal
    return y


def widened(x: T) -> T:
    """Stored in float32 under mixed precision too, as is then the arithmetic on it."""
    if x.device.precision == "float32" or x.dtype != float32:
        return x
    return call(ADD, x, x._constant(filled(Spec(x.shape), 0, x.device)))


def as_one_op(y: T, *arguments: T | None) -> T:
    """Makes `y.creator.backward` answer for a whole function that is built of several ops.

    The ops take `arguments`, and otherwise only constants. An argument without
    `requires_grad` is not on the tape, so its gradient is None.
    """
    if isinstance(y._creator, OpNode):
        edges = [x._edge() for x in arguments if x is not None]
        y._creator._arguments = None if edges == y._creator._edges else edges
    return y
