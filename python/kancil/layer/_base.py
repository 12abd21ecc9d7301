"""The Layer class: lazy initialization, names, and reading and setting state."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from kancil import _checks
from kancil._dispatch import immediately, transaction
from kancil._ir import Shape, Spec, Value
from kancil._mode import current, setting
from kancil._watched import Watched
from kancil.device import get_default_device
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

Method = Callable[..., Any]


def _lazy(forward: Method) -> Method:
    @functools.wraps(forward)
    def wrapper(self: Layer, *args: Any, **kwargs: Any) -> Any:
        if self._initialized:
            current.scope.watch(self)
            return forward(self, *args, **kwargs)
        with _unsized_on_error(self):
            self.initialize(*args, **kwargs)
            current.scope.watch(self)
            return forward(self, *args, **kwargs)

    return wrapper


@contextmanager
def _unsized_on_error(root: Layer) -> Iterator[None]:
    """A first call that fails must not leave parameters that are sized for its input."""
    fresh = [layer for layer in root._descendants() if not layer._initialized]
    unsized = [(layer, dict(vars(layer))) for layer in fresh if layer._awaits_input()]
    try:
        yield
    except BaseException:
        for layer, attributes in unsized:
            vars(layer).clear()
            vars(layer).update(attributes)
        for layer in fresh:
            layer._initialized = False
        raise


def _initializing(initialize: Method) -> Method:
    @functools.wraps(initialize)
    def wrapper(self: Layer, *args: Any, **kwargs: Any) -> Any:
        self._adopt()
        with immediately(), setting("gradients", False):
            result = initialize(self, *args, **kwargs)
        self._adopt()
        self._initialized = True
        return result

    return wrapper


def wrap_method(cls: type, name: str, wrap: Callable[[Method], Method], base: type) -> None:
    """Wraps a new subclass's method, unless it comes from a subclass of `base`, which did so."""
    source = next(c for c in cls.__mro__ if name in vars(c))
    if source is cls or not (issubclass(source, base) or issubclass(base, source)):
        setattr(cls, name, wrap(vars(source)[name]))


def _flatten(key: str, value: object, sep: str) -> Iterator[tuple[str, Layer | Tensor]]:
    if isinstance(value, Layer | Tensor):
        yield key, value
    elif isinstance(value, list | tuple | dict):
        for i, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Layer | Tensor | list | tuple | dict):
                yield from _flatten(f"{key}{sep}{i}", item, sep)


def _tensor_name(owner: weakref.ref[Layer], key: str) -> str:
    layer = owner()
    return key if layer is None else layer._prefix() + key


class Layer(Watched):
    """A function with parameters. Subclasses define `forward`, and `initialize` if they have any.

    The first call runs `initialize` with the same arguments, so sizes can come from the input.
    Layers and parameters (tensors with `stores_grad`) in attributes, or in lists, tuples and dicts
    in attributes, belong to the layer. They are named by their dotted paths, such as `conv1.W`.
    """

    sep = "."
    _used_unseen = True
    _initialized = False
    _owner: weakref.ref[Layer] | None = None
    _key = ""
    _first_shape: Shape | None = None  # of the first input that `check_rank` passed
    _buffers: tuple[str, ...] = ()  # attributes that are state, but not parameters
    _names_from_itself = False  # whether its keys leave out its own name

    def __init__(self) -> None:
        pass

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_method(cls, "forward", _lazy, Layer)
        wrap_method(cls, "initialize", _initializing, Layer)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for key, member in _flatten(name, value, self.sep):
            self._claim(key, member)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _owner=None)
        twin._adopt()
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def _initialize(self, *args: Any, **kwargs: Any) -> None:
        """Makes the parameters. It is given the arguments of the first call."""

    initialize: Method = _initializing(_initialize)

    def _awaits_input(self) -> bool:
        return not self._initialized and type(self).initialize is not Layer.initialize

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the result. Calling the layer runs it."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    @property
    def name(self) -> str | None:
        """The dotted path from the outermost layer, which itself has none."""
        return vars(self).get("name") or self._prefix().removesuffix(self.sep) or None

    @name.setter
    def name(self, value: str | None) -> None:
        vars(self)["name"] = value

    def _prefix(self) -> str:
        owner = self._owner() if self._owner else None
        return "" if owner is None else f"{owner._prefix()}{self._key}{self.sep}"

    def _is_within(self, other: Layer) -> bool:
        owner = self._owner() if self._owner else None
        return self is other or (owner is not None and owner._is_within(other))

    def _claim(self, key: str, member: Layer | Tensor) -> None:
        if isinstance(member, Tensor):
            if member._name is None or (isinstance(member._name, str) and member.is_dummy()):
                member._name = functools.partial(_tensor_name, weakref.ref(self), key)
        elif not self._is_within(member):
            member._owner, member._key = weakref.ref(self), key

    def _adopt(self) -> dict[str, Layer | Tensor]:
        """Finds the members, which a list may have gained since it was assigned, and names them."""
        members: dict[int, tuple[str, Layer | Tensor]] = {}
        # A member that is both an attribute and in a list goes by the attribute's name.
        attributes = sorted(vars(self).items(), key=lambda a: not isinstance(a[1], Layer | Tensor))
        for name, value in attributes:
            for key, member in _flatten(name, value, self.sep):
                if isinstance(member, Tensor) or not self._is_within(member):
                    members.setdefault(id(member), (key, member))
        for key, member in members.values():
            self._claim(key, member)
        return dict(members.values())

    def _descendants(self) -> Iterator[Layer]:
        yield self
        for member in self._adopt().values():
            if isinstance(member, Layer):
                yield from member._descendants()

    def register_layers(self, *args: Any) -> None:
        """Adds layers, named `<Class>_<position>`, or by the keys of one dict."""
        named = {f"{type(layer).__name__}_{i}": layer for i, layer in enumerate(args)}
        if len(args) == 1 and isinstance(args[0], Mapping):
            named = dict(args[0])
        for key, layer in named.items():
            if not isinstance(layer, Layer):
                raise TypeError(f"register_layers: needs Layers, not {type(layer).__name__}")
            while vars(self).get(key, layer) is not layer:
                key += "_"
            setattr(self, key, layer)

    def _collect(self, method: str, buffers: tuple[str, ...]) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        prefix = self._prefix()
        for key, member in self._adopt().items():
            if isinstance(member, Layer):
                own = member._prefix() if member._names_from_itself else ""
                # A subclass's own method may name tensors that do not exist yet.
                early = member._awaits_input()
                named = member._collect(method, ()) if early else getattr(member, method)()
                for name, t in named.items():
                    complete = name == t.name and name.startswith(own)
                    found.setdefault(id(t), (name if complete else own + name, t))
            elif member._is_parameter or key in buffers:
                found.setdefault(id(member), (prefix + key, member))
        skip = prefix if self._names_from_itself else ""
        return {name.removeprefix(skip): t for name, t in found.values()}

    def get_params(self) -> dict[str, Tensor]:
        """The live parameters, frozen ones too, by name. A shared one appears once."""
        return self._collect("get_params", ())

    def get_states(self) -> dict[str, Tensor]:
        """The parameters, and the state that is not trained, such as running statistics."""
        states = self._collect("get_states", self._buffers)
        if type(self).get_params is not Layer.get_params:
            known = set(map(id, states.values()))
            states |= {name: t for name, t in self.get_params().items() if id(t) not in known}
        return states

    def set_params(self, parameters: Mapping[str, Tensor | ArrayLike]) -> None:
        """As `set_states`, for the parameters alone."""
        self._assign("set_params", self.get_params(), parameters)

    def set_states(self, states: Mapping[str, Tensor | ArrayLike]) -> None:
        """Copies values in by name: all of them or, on an error, none.

        A layer gets either all its tensors or none of them. Unknown names are ignored.
        """
        self._assign("set_states", self.get_states(), states)

    def _assign(self, op: str, targets: dict[str, Tensor], given: Mapping[str, Any]) -> None:
        chosen = [name for name in targets if name in given]
        if given and not chosen and (targets or not self._initialized):
            raise KeyError(
                f"{op}: none of the names {list(given)[:3]} is among {list(targets)[:3]}; "
                "parameters exist only after the first call or compile()"
            )
        visited = {name.rpartition(self.sep)[0] for name in chosen}
        for name, target in targets.items():
            if name not in given and name.rpartition(self.sep)[0] in visited:
                raise KeyError(f"{op}: {name} is missing, though others of its layer are given")
            if name in given and not _checks.alike(shape := np.shape(given[name]), target.shape):
                raise ValueError(f"{op}: {name} has shape {target.shape}, not {shape}")
        values = [targets[name]._prepared_copy(f"{op}: {name}", given[name]) for name in chosen]
        with transaction(commit_nested=False):
            for name, value in zip(chosen, values, strict=True):
                targets[name]._overwrite(value)

    def device_check(self, *inputs: Tensor) -> None:
        """Moves the others to the first one's device."""
        for t in inputs[1:]:
            t.to_device(inputs[0].device)

    def dtype_check(self, *inputs: Tensor) -> None:
        """Converts the others to the first one's dtype."""
        for t in inputs[1:]:
            t.to_type(inputs[0].dtype)


def parameter(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zeros on the device of `x`, to be trained."""
    return Tensor(shape, x.device, stores_grad=True)


def check_rank(layer: Layer, x: Tensor, *ranks: int) -> None:
    """Checks an input before any parameter is sized from it."""
    name = type(layer).__name__
    check_tensors(name, x)
    _checks.floats(name, (x._slot.value.spec,))
    if x.ndim() not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise ValueError(f"{name}: input must have {allowed} axes, not shape {x.shape}")
    if layer._first_shape is None:
        layer._first_shape = x.shape


def first_input(layer: Layer) -> Tensor:
    """A tensor without values, from which to make the layer's `handle`."""
    if layer._first_shape is None:
        raise AttributeError(f"{type(layer).__name__}: handle exists only after the first call")
    return Tensor._of(Value(Spec(layer._first_shape), get_default_device()))
