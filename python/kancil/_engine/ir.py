"""The plain data that ops, the tape and recorded graphs are made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from kancil import _core
    from kancil.device import Device

float32, float16, int32 = 0, 1, 2

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """A logical shape and dtype. How the elements lie in memory is the kernels' business."""

    shape: Shape
    dtype: int = float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Specs = tuple[Spec, ...]


class Changes:
    """Each is replaced after a change anywhere, so a replay can skip checks while it stands."""

    stamp = object()  # to a Watched object, or to a tensor's flags, spec or device
    contents = object()  # to a Slot's Value, or to a Value's version

    @classmethod
    def note(cls) -> None:
        cls.stamp = object()


class Value:
    """The result of an op. It has no array while a step is being recorded.

    `version` counts the times that the tensor holding it was overwritten, which tells the tape
    and recorded steps that what they derived from it is out of date.
    """

    __slots__ = ("array", "device", "packed", "spec", "version")
    absence: ClassVar[str] = (
        "this tensor has no value, because it belongs to a step that is or was being recorded: "
        "return it from the model and read it there, or compile with use_graph=False"
    )

    def __init__(self, spec: Spec, device: Device, array: _core.Array | None = None) -> None:
        self.spec = spec
        self.device = device
        self.array = array
        self.version = 0
        self.packed = False

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def touch(self) -> None:
        self.version += 1
        Changes.contents = object()

    def memory(self) -> _core.Array:
        if self.array is None:
            raise RuntimeError(self.absence)
        return self.array


class Slot:
    """The changeable cell behind a Tensor and its aliases. No two slots hold the same Value."""

    __slots__ = ("__weakref__", "owner", "value")

    value: Value
    owner: object  # marks the temporaries of one Model call

    def __init__(self, value: Value, owner: object = None) -> None:
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "owner", owner)

    def __setattr__(self, name: str, new: object) -> None:
        old = getattr(self, "value", None)
        object.__setattr__(self, name, new)
        Changes.contents = object()
        if old and (old.spec != self.value.spec or old.device is not self.value.device):
            Changes.note()


class Backward(NamedTuple):
    """What a gradient rule is given. Inputs and outputs that it does not keep have only a spec."""

    x: Sequence[Value]
    y: Sequence[Value]
    dys: Sequence[Value | None]
    needs: Sequence[bool]
    taped: bool = False  # the rule's own ops go on the tape, so each must have a rule too

    @property
    def dy(self) -> Value:
        assert self.dys[0] is not None
        return self.dys[0]


Gradients = Sequence[Value | None]
Kept = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Op:
    """A pure function of tensors. Its fields are the attributes that its kernel reads."""

    kernel: ClassVar[str]
    takes_epilogue: ClassVar[bool] = False  # whether any of its kernels can apply an expression

    @property
    def label(self) -> str:
        """What `Model.explain` calls it."""
        return self.kernel

    def attributes(self) -> dict[str, Any]:
        return {k: v if isinstance(v, str | tuple) else (v,) for k, v in vars(self).items()}

    def infer(self, xs: Specs) -> Specs:
        """Checks the inputs and describes the outputs."""
        raise NotImplementedError

    def keeps(self) -> Kept:
        """The indices of the inputs, and of the outputs, whose values `gradient` reads."""
        return (), ()

    def gradient(self, c: Backward) -> Gradients:
        """A gradient for each leading input, computed with other ops."""
        return ()


def no_second_derivative(op: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(
        f"grad: {op} has no second derivative, so create_graph=True cannot pass it{advice}"
    )
