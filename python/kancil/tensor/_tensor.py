"""The Tensor class."""

from __future__ import annotations

import copyreg
import numbers
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kancil._engine import checks, hints
from kancil._engine.dispatch import run, upload
from kancil._engine.ir import Slot, Spec, Value, float32, int32
from kancil._engine.mode import current
from kancil._engine.tape import Node
from kancil._engine.varying import Varying
from kancil._ops import create
from kancil._ops.integers import IntegerMatmul
from kancil._ops.matmul import Matmul
from kancil._ops.pointwise import Cast, Expand, Unary
from kancil._ops.shape import Reshape, alias
from kancil.device import Device, get_default_device
from kancil.tensor import _indexing, _rearrange
from kancil.tensor._base import as_one_op, call, check_tensors
from kancil.tensor._combine import combine
from kancil.tensor._convert import by_value, dtype_code
from kancil.tensor._measure import measured
from kancil.tensor._methods import Methods


def device_or_default(op: str, device: object) -> Device:
    if device is None:
        return get_default_device()
    if not isinstance(device, Device):
        raise TypeError(f"{op}: the device must come from create_cpu_device(), not {device!r}")
    return device


class Tensor(Methods):
    """An array of float32 or int32 on a device.

    It is zero-filled unless given `data`: an ndarray, which is copied, or a Tensor, whose storage
    is shared. Either is converted if another `dtype` is named. `shape` is always logical. Operators
    broadcast as NumPy's do, and are differentiated.
    """

    __array_priority__ = 1000
    _copies: weakref.WeakValueDictionary[int, Tensor] | None = None  # itself among them

    def __init__(
        self,
        shape: Sequence[int] | int = (0,),
        device: Device | None = None,
        dtype: int | None = None,
        data: Tensor | ArrayLike | None = None,
        requires_grad: bool = True,
        stores_grad: bool = False,
        creator: Any = None,
        name: str | None = None,
    ) -> None:
        dtype = None if dtype is None else dtype_code("Tensor", dtype)
        device = device_or_default("Tensor", device)
        if isinstance(data, Tensor):
            self._slot = (data if dtype in (None, data.dtype) else data.as_type(dtype))._slot
        elif data is not None:
            self._slot = current.scope.new_slot(upload(by_value("Tensor", data, dtype), device))
        else:
            spec = Spec(checks.integers("Tensor", "each extent", shape), dtype or float32)
            self._slot = current.scope.new_slot(create.filled(spec, 0, device))
        self.stores_grad, self.requires_grad = stores_grad, requires_grad
        self._creator, self._name = creator, name

    @property
    def data(self) -> Tensor:
        """An untracked Tensor on the same storage."""
        return Tensor(device=self.device, data=self)

    @data.setter
    def data(self, value: Tensor) -> None:
        check_tensors("Tensor.data", value)
        if value._slot is not self._slot:
            self._overwrite(alias(value._value))

    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def size(self, *axis: NoReturn) -> int:
        """The number of elements."""
        if axis:
            raise TypeError(f"size: counts all the elements; for one axis, use shape[{axis[0]}]")
        return self._slot.value.spec.size

    def memsize(self) -> int:
        """Its size in bytes, at 4 for each element."""
        return 4 * self.size()

    def is_empty(self) -> bool:
        """Whether it has no elements."""
        return self.size() == 0

    def is_transpose(self) -> bool:
        """False: a transposed tensor is a value like any other."""
        return False

    def item(self) -> Any:
        """Its only element, as a Python number."""
        if self.size() != 1:
            raise ValueError(f"item: needs a tensor of one element, not of shape {self.shape}")
        return self.__array__().item()

    def l1(self) -> float:
        """The L1 norm, divided by the number of elements."""
        total = float(np.abs(self.__array__(np.float64)).sum())
        return measured(total / max(self.size(), 1), self)

    def l2(self) -> float:
        """The L2 norm, divided by the number of elements."""
        length = float(np.linalg.norm(self.__array__(np.float64).ravel()))
        return measured(length / max(self.size(), 1), self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Tensor cannot become an ndarray without a copy")
        return np.asarray(current.scope.fetch(self._slot), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is not None and not copy:
            raise BufferError(
                "__dlpack__: a Tensor cannot share its memory, whose layout and place change as "
                "it is used; leave out copy=False"
            )
        return self.__array__().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    if not TYPE_CHECKING:
        __getattr__ = hints.attribute_hints("Tensor")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        """A comparison gives its answer. Any other tensor is true, as in SINGA's `if self.b:`."""
        if not self._is_comparison:
            return True
        if self.size() != 1:
            raise ValueError(f"bool: a comparison of shape {self.shape} has no single answer")
        return bool(self.item())

    def __repr__(self) -> str:
        try:
            values = np.array2string(self.__array__(), separator=", ", prefix="Tensor(")
        except RuntimeError:
            values = "<recorded>"
        dtype = "float32" if self.dtype == float32 else "int32"
        return f"Tensor({values}, shape={self.shape}, dtype={dtype})"

    def copy(self) -> Tensor:
        """An alias: the same storage, flags and creator."""
        result = object.__new__(Tensor)
        self._copies = self._copies or weakref.WeakValueDictionary({id(self): self})
        self._copies[id(result)] = result
        vars(result).update(vars(self), _creator=self.creator)
        return result

    def clone(self) -> Tensor:
        """The same values in storage of its own. Gradients flow back to the original."""
        return call(Reshape(self.shape), self)

    def deepcopy(self) -> Tensor:
        """The same values and flags in storage of its own, untracked."""
        result = Tensor._of(alias(self._value))
        result.requires_grad, result.stores_grad = self.requires_grad, self.stores_grad
        result._is_parameter = self._is_parameter
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = self.deepcopy()
        result._slot = memo.setdefault(id(self._slot), result._slot)
        result._is_literal = self._is_literal
        result._name = self._name if isinstance(self._name, str) else None
        return result

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        """Its place on the tape stays behind, and a layer gives it a home again."""
        left = ("_creator", "_output", "_home", "_copies", "_is_slice")
        return {name: value for name, value in vars(self).items() if name not in left}

    def contiguous(self) -> Tensor:
        """The same as `clone`."""
        return self.clone()

    def as_type(self, dtype: int | str) -> Tensor:
        """Converts by value; floats round toward zero."""
        if dtype_code("as_type", dtype) == self.dtype:
            return self.clone()
        return Tensor._of(run(Cast(), self._value))

    def reshape(self, *shape: Any) -> Tensor:
        """Takes a shape or its extents, of which one may be -1."""
        return call(_rearrange.reshaping(self.shape, shape[0] if len(shape) == 1 else shape), self)

    def transpose(self, axes: Sequence[int] | None = None, *more: NoReturn) -> Tensor:
        """Axis i of the result is `axes[i]`. None reverses them."""
        if more:
            raise TypeError(
                f"transpose: takes one list of axes, not {axes, *more}; swapaxes exchanges two"
            )
        return call(_rearrange.transposition(self._slot.value.spec, axes), self)

    def T(self) -> Tensor:
        """The axes reversed. It is a method, as in SINGA."""
        return self.transpose()

    def repeat(self, repeats: Sequence[int] | int, axis: int | None = None) -> Tensor:
        """Repeats each entry along `axis`, or each element in a vector, as NumPy's does."""
        return as_one_op(_rearrange.repeated(self, repeats, axis), self)

    def __getitem__(self, key: Any) -> Tensor:
        """A copy, by NumPy's rules, except that an int keeps its axis with length 1."""
        return _indexing.read(self, key)

    def __setitem__(self, key: Any, value: Tensor | ArrayLike) -> None:
        if self._is_slice:
            raise RuntimeError(
                "index: this tensor is a slice, and so a copy: assigning into it would not change "
                "the original. Write x[i, j] = v in place of x[i][j] = v, or assign into a clone()"
            )
        if not isinstance(value, Tensor):
            value = self._constant(upload(by_value("index", value, self.dtype), self.device))
        elif value.dtype != self.dtype:
            value = value.as_type(self.dtype)
        old, value = (self.data, value.data) if self._is_parameter else (self, value)
        self._become("index", _indexing.written(old, key, value))

    def _overwrite(self, value: Value) -> Tensor:
        value.device = self.device
        current.scope.overwrite(self._slot, value)
        if self._creator is not None and (self._creator._edges or self._creator._gaps):
            self._move_on_tape(None)
        return self

    def _aliases(self) -> list[Tensor]:
        return list(self._copies.values()) if self._copies else [self]

    def _move_on_tape(self, creator: Node | None) -> None:
        for t in self._aliases():
            current.scope.assign(self._slot, t, "_creator", creator)
            current.scope.assign(self._slot, t, "_output", 0)

    def _fill_randomly(self, distribution: str, a: float, b: float, inplace: bool) -> Tensor:
        _require_inplace(distribution, inplace)
        value = create.draw(create.Random(self.shape, distribution, a, b), self.device)
        return self._overwrite(value if self.dtype == float32 else run(Cast(), value))

    def set_value(self, x: float, inplace: bool = True) -> Tensor:
        """Fills it with x, and returns it."""
        _require_inplace("set_value", inplace)
        if type(x) is Varying and self.dtype == float32:  # type: ignore[comparison-overlap]
            number = create.scalar(x, self.device)
            return self._overwrite(run(Expand(self.shape), number, number))
        return self._overwrite(create.filled(self._slot.value.spec, float(x), self.device))

    def gaussian(self, mean: float, std: float, inplace: bool = True) -> Tensor:
        """Fills it with normal samples, and returns it."""
        mean, std = checks.real("gaussian", "mean", mean), checks.real("gaussian", "std", std, 0)
        return self._fill_randomly("gaussian", mean, std, inplace)

    def uniform(self, low: float, high: float, inplace: bool = True) -> Tensor:
        """Fills it with uniform samples, and returns it."""
        low = checks.real("uniform", "low", low)
        high = checks.real("uniform", "high", high, low)
        return self._fill_randomly("uniform", low, high, inplace)

    def bernoulli(self, p: float, inplace: bool = True) -> Tensor:
        """Fills it with 1 at probability p and else 0, and returns it."""
        return self._fill_randomly("bernoulli", checks.real("bernoulli", "p", p, 0, 1), 1, inplace)

    def _prepared_copy(self, op: str, source: Tensor | ArrayLike) -> Value:
        """`source` with this tensor's shape and dtype."""
        if isinstance(source, Tensor):
            value = source._value if source.dtype == self.dtype else run(Cast(), source._value)
        else:
            value = upload(by_value(op, source, self.dtype), self.device)
        if value.spec.size != self.size():
            raise ValueError(
                f"{op}: a tensor of shape {self.shape} cannot take the {value.spec.size} elements "
                f"of shape {value.shape}"
            )
        ours, theirs = ([n for n in shape if n != 1] for shape in (self.shape, value.shape))
        if ours != theirs and sorted(ours) == sorted(theirs) and self.size():
            raise ValueError(
                f"{op}: shape {value.shape} has the axes of {self.shape} in another order; "
                "transpose it, or reshape it to copy the elements as they lie"
            )
        if isinstance(source, Tensor) or value.shape != self.shape:
            value = alias(value, self.shape)
        # What is copied into is usually state, which must not be left in bfloat16.
        if value.array:
            value.array.arrange(self.device._native, value.array.layout.widened())
        return value

    def copy_from(self, t: Tensor | ArrayLike, offset: int = 0) -> None:
        """Takes the values of a Tensor or an ndarray with as many elements."""
        checks.integer("copy_from", "offset", offset, 0, 0)
        self._overwrite(self._prepared_copy("copy_from", t))

    def copy_from_numpy(self, np_array: ArrayLike, offset: int = 0) -> None:
        """Takes the values of an ndarray with as many elements."""
        checks.integer("copy_from_numpy", "offset", offset, 0, 0)
        self._overwrite(self._prepared_copy("copy_from_numpy", np_array))

    def copy_data(self, t: Tensor) -> None:
        """Takes the values of a Tensor with as many elements."""
        self._overwrite(self._prepared_copy("copy_data", t))

    def to_type(self, dtype: int | str) -> Tensor:
        """`as_type`, in place."""
        if dtype_code("to_type", dtype) != self.dtype:
            self._overwrite(run(Cast(), self._value))
        return self

    def to_device(self, device: Device) -> None:
        """Makes `device` the one that runs ops on this tensor. No data moves."""
        device = device_or_default("to_device", device)

        def moved() -> Value:
            value = alias(self._value)
            value.device = device
            return value

        if device is not self.device:
            current.scope.move(self._slot, moved)

    def to_host(self) -> None:
        """`to_device` for the default device."""
        self.to_device(get_default_device())

    def reset_like(self, t: Tensor) -> None:
        """Takes the shape, dtype and device of `t`, and becomes zeros."""
        self._overwrite(create.filled(t._slot.value.spec, 0, t.device)).to_device(t.device)

    def _update(self, function: str, other: object) -> Tensor:
        if isinstance(other, Tensor) and self._is_parameter:
            other = other.data
        if isinstance(other, numbers.Integral) and self.dtype != float32:
            other = Tensor(device=self.device, data=int(other))
        result = (self.data if self._is_parameter else self)._combine(function, other)
        return result if result is NotImplemented else self._become(function, result)

    def _become(self, function: str, result: Tensor) -> Tensor:
        """Takes the value of a fresh `result` and, unless a parameter, its place on the tape."""
        if result.shape != self.shape:
            raise ValueError(
                f"{function}: in place, shape {self.shape} cannot hold a result of {result.shape}"
            )
        if result.dtype != self.dtype:
            raise TypeError(
                f"{function}: in place, an int32 tensor cannot hold a float32 result; "
                "convert it with as_type('float')"
            )
        if self._is_parameter:
            return self._overwrite(result._value)
        current.scope.write(self._slot, result._value)
        self._move_on_tape(result._creator)
        after_gap = result._creator is not None and result._creator._after_gap
        if (result._follows_parameters() or after_gap) and not self.requires_grad:
            for t in self._aliases():
                current.scope.assign(self._slot, t, "requires_grad", True)
        return self

    def _line(self, op: str, v: Tensor, axis: int) -> Tensor:
        """`v` as a column (axis 0) or a row (axis 1) of this matrix."""
        check_tensors(op, v)
        if self.ndim() != 2 or not checks.alike(v.shape, (self.shape[axis],)):
            raise ValueError(
                f"{op}: needs a matrix and a vector as long as its {('columns', 'rows')[axis]}, "
                f"not shapes {self.shape} and {v.shape}"
            )
        return v.reshape((1, v.size()) if axis else (v.size(), 1))

    def add_row(self, v: Tensor) -> None:
        """Adds v to each row, in place."""
        self._update("add", self._line("add_row", v, 1))

    def add_column(self, v: Tensor) -> None:
        """Adds v to each column, in place."""
        self._update("add", self._line("add_column", v, 0))

    def mult_row(self, v: Tensor) -> None:
        """Multiplies each row by v, in place."""
        self._update("mul", self._line("mult_row", v, 1))

    def mult_column(self, v: Tensor) -> None:
        """Multiplies each column by v, in place."""
        self._update("mul", self._line("mult_column", v, 0))

    def div_row(self, v: Tensor) -> None:
        """Divides each row by v, in place."""
        self._update("div", self._line("div_row", v, 1))

    def div_column(self, v: Tensor) -> None:
        """Divides each column by v, in place."""
        self._update("div", self._line("div_column", v, 0))

    def __matmul__(self, other: Tensor) -> Tensor:
        check_tensors("matmul", other)
        return call(
            IntegerMatmul() if self.dtype == other.dtype == int32 else Matmul(), self, other
        )

    def __neg__(self) -> Tensor:
        if self.dtype != float32:
            return Tensor((), self.device, self.dtype) - self
        return call(Unary("affine", -1, -0.0), self)

    def __abs__(self) -> Tensor:
        return call(Unary("abs"), self) if self.dtype == float32 else combine("max", self, -self)


def _slot_of(array: NDArray[Any], device: Device) -> Slot:
    return Slot(upload(array, device))


copyreg.pickle(Slot, lambda slot: (_slot_of, (current.scope.fetch(slot), slot.value.device)))


def _require_inplace(op: str, inplace: bool) -> None:
    if not inplace:
        raise NotImplementedError(f"{op}: works only in place; fill a clone() instead")
