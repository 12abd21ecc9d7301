"""The Layer class: lazy initialization, and the methods that users call on any layer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from kancil._engine import checks, hints
from kancil._engine.dispatch import immediately, transaction
from kancil._engine.ir import Shape, Slot, Spec, Value
from kancil._engine.mode import Mode, current, setting
from kancil._engine.tree import Tree, flatten
from kancil.device import get_default_device
from kancil.layer import _states, _text
from kancil.layer._copies import FirstDraws, as_its_copies
from kancil.layer._hooks import Hook, run_hooks
from kancil.layer._owner import Method, Training, Written, in_owners_mode, stepped, switches
from kancil.layer._states import naming
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors


def _lazy(forward: Method) -> Method:
    @functools.wraps(forward)
    def wrapper(self: Layer, *args: Any, **kwargs: Any) -> Any:
        if self._initialized:
            current.scope.watch(self)
            return forward(self, *args, **kwargs)
        fresh = [layer for layer in self._descendants() if not layer._initialized]
        unsized = [(layer, dict(vars(layer))) for layer in fresh if layer._awaits_input()]
        try:
            self.initialize(*args, **kwargs)
            current.scope.watch(self)
            result = forward(self, *args, **kwargs)
            vars(self)["_first_result"] = _text.shapes_of(result)
            return result
        except BaseException:
            # A first call that fails must not leave parameters that are sized for its input.
            for layer, attributes in unsized:
                vars(layer).clear()
                vars(layer).update(attributes)
            for layer in fresh:
                layer._initialized = False
            raise

    return in_owners_mode(wrapper)


def _initializing(initialize: Method) -> Method:
    @functools.wraps(initialize)
    def wrapper(self: Layer, *args: Any, **kwargs: Any) -> Any:
        self._adopt()
        at_once = current.scope.initializing if self._awaits_input() else immediately
        with (
            at_once(),
            setting("gradients", False),
            setting("written", None),
            as_its_copies(self, (args, kwargs)),
        ):
            result = initialize(self, *args, **kwargs)
        self._note_tensors(self._adopt())
        self._initialized = True
        return result

    return wrapper


def wrap_method(cls: type, name: str, wrap: Callable[[Method], Method], base: type) -> None:
    """Wraps a new subclass's method, unless it comes from a subclass of `base`, which did so."""
    source = next(c for c in cls.__mro__ if name in vars(c))
    method = vars(source)[name]
    inherited = source is not cls and (issubclass(source, base) or issubclass(base, source))
    if isinstance(method, FunctionType) and not inherited:
        setattr(cls, name, wrap(method))


def _users_methods(cls: type) -> set[str]:
    ours = [c for c in cls.__mro__ if c is object or c.__module__.startswith("kancil.")]
    names = {name for c in cls.__mro__ for name in vars(c) if not name.endswith("__")}
    return names.difference(*map(vars, ours))


class Layer(Tree):
    """A function with parameters. Subclasses define `forward`, and `initialize` if they have any.

    The first call runs `initialize` with the same arguments, so sizes can come from the input.
    Layers and parameters (tensors with `stores_grad`) belong to the layer if they are in its
    attributes, or in lists, tuples, dicts, dataclasses and SimpleNamespaces there. They are named
    by their dotted paths, such as `conv1.W`. It runs in the mode of the Model that owns it.
    """

    _used_unseen = True
    _initialized = False
    _first_shape: Shape | None = None  # of the first input that `check_rank` passed
    _buffers: tuple[str, ...] = ()  # attributes that are state, but not parameters
    _first_tensors: Mapping[str, tuple[weakref.ref[Slot], Spec]] = {}  # as made outside any call

    _first_result = ""  # its shapes
    _first_draws: FirstDraws | None = None  # if it was copied before it had its parameters
    _forward_hooks: tuple[Hook, ...] = ()

    training = Training()

    @hints.with_hints
    def __init__(self) -> None:
        pass

    if not TYPE_CHECKING:
        __getattr__ = hints.attribute_hints("Layer")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_method(cls, "forward", _lazy, Layer)
        wrap_method(cls, "initialize", _initializing, Layer)
        for name in ("get_params", "get_states", "set_params", "set_states"):
            wrap_method(cls, name, naming, Layer)
        wrap_method(cls, "set_states", _states.selecting, Layer)
        for name in _users_methods(cls):
            wrap_method(cls, name, in_owners_mode, Layer)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name == "training"
            and not self._is_model
            and type(self).__module__.startswith("kancil.")
        ):
            raise AttributeError(
                f"{type(self).__name__}: training cannot be assigned; call its train() or eval()"
            )
        if name in self._buffers and value is not None:
            check_tensors(f"the buffer {name}", value)
        old = vars(self).get(name)
        super().__setattr__(name, value)
        if current.owner is None:
            self._note_tensors(dict(flatten(name, value, self.sep)))
        elif old is not value and isinstance(written := current.written, Written):
            gone = [(k, t) for k, t in flatten(name, old, self.sep) if isinstance(t, Tensor)]
            written.replaced += [(self, key, t._slot) for key, t in gone]

    def _note_tensors(self, members: Mapping[str, object]) -> None:
        plain = {k: t for k, t in members.items() if isinstance(t, Tensor) and not t._is_parameter}
        if plain:
            noted = {k: (weakref.ref(t._slot), t._slot.value.spec) for k, t in plain.items()}
            vars(self)["_first_tensors"] = {**self._first_tensors, **noted}

    def __getstate__(self) -> dict[str, Any]:
        """For `copy` and `pickle`. The links to its holders are made anew."""
        if self._first_draws is None and self._awaits_input():
            vars(self)["_first_draws"] = FirstDraws()
        members = self._adopt()
        tensors = {key: t for key, t in members.items() if isinstance(t, Tensor)}
        changed = [key for key, t in tensors.items() if _states.has_changed(self, key, t)]
        own = {k: v for k, v in vars(self).items() if k not in ("_holders", "_member_keys")}
        return own | {"_first_tensors": ([*self._first_tensors], changed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _first_tensors={})
        noted, changed = state.get("_first_tensors", ((), ()))
        members = self._adopt()
        self._note_tensors({key: members.get(key) for key in noted})
        stepped.update(members[key]._slot for key in changed if key in members)
        switches.pass_beyond(state.get("_switched", 0))

    def __repr__(self) -> str:
        return _text.tree(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.forward(*args, **kwargs)
        return run_hooks(self, args, result) if self._forward_hooks else result

    def register_forward_hook(self, function: Callable[[Any, Any, Any], Any]) -> Hook:
        """Calls `function(layer, inputs, output)` after each call, until the handle's `remove()`.

        A result other than None replaces the output. A recorded step that meets a hook is traced
        at each call. In a Model's training call, it sees the `forward` that the step runs.
        """
        if not callable(function):
            raise TypeError(f"register_forward_hook: needs a function, not {function!r}")
        return Hook(self, function)

    def named_layers(self) -> Iterator[tuple[str, Any]]:
        """Itself, as "", and then each layer below it once, with its dotted path."""
        return ((path.removesuffix(self.sep), layer) for path, layer, _ in self._walk_layers())

    def summary(self) -> str:
        """A table of the layers, the shapes that their first calls gave, and their parameters."""
        return _text.table(self)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of this layer and of all inside it, and returns it.

        A layer keeps that mode within a model, until the model's own is set. A Model, or a layer
        that none holds, sets `autograd.training` too.
        """
        mode, switch = bool(mode), switches.next()
        below = list(self._descendants())
        for layer in below:
            if layer._is_model:
                layer._training, layer._switched = mode, switch
        inside = {id(x) for net in below if net._is_model for x in net._descendants()}
        for layer in below:
            layer._take_mode(None if id(layer) in inside else mode)
        if current.training is None and (self._is_model or not self._nearest_models()):
            Mode.default_training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        self.train(False)
        return self

    def _take_mode(self, mode: bool | None) -> None:
        if mode != self._own_mode:
            self._own_mode = mode
            self._changed("mode")
            current.scope.repeat()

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
        """The dotted path from its outermost owner, which itself has none."""
        return vars(self).get("name") or self._prefix().removesuffix(self.sep) or None

    @name.setter
    def name(self, value: str | None) -> None:
        vars(self)["name"] = value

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

    def register_buffer(self, name: str, tensor: Tensor | None) -> None:
        """Sets an attribute that is saved with the model and not trained."""
        op = "register_buffer"
        if not isinstance(name, str):
            raise TypeError(f"{op}: takes a name, then a Tensor, not {type(name).__name__} first")
        if not name or self.sep in name or hasattr(Layer, name):
            raise ValueError(f"{op}: the name {name!r} is empty, has a dot, or is one of Layer's")
        if tensor is not None:
            check_tensors(op, tensor)
            if tensor._is_parameter:
                raise ValueError(f"{op}: {name} is a parameter: make it without stores_grad")
            tensor.requires_grad, tensor._is_literal = False, True
        setattr(self, name, tensor)
        if name not in self._buffers:
            self._buffers = (*self._buffers, name)

    @naming
    def get_params(self) -> dict[str, Tensor]:
        """The live parameters, frozen ones too, by name. A shared one appears once."""
        return _states.collect(self, "get_params")

    @naming
    def get_states(self) -> dict[str, Tensor]:
        """The parameters, the buffers, and any other tensor of its own that a call has changed."""
        states = _states.collect(self, "get_states")
        if _states.overrides(self, "get_params"):
            known = set(map(id, states.values()))
            states |= {name: t for name, t in self.get_params().items() if id(t) not in known}
        return states

    @naming
    def set_params(self, parameters: Mapping[str, Tensor | ArrayLike]) -> None:
        """As `set_states`, for the parameters alone."""
        _states.assign(self, "set_params", parameters)

    @_states.selecting
    @naming
    def set_states(
        self, states: Mapping[str, Tensor | ArrayLike], *, strict: bool = True, prefix: str = ""
    ) -> None:
        """Copies values in by name: all of them or, on an error, none.

        A layer gets either all its tensors or none of them, by its own `set_states` if it has one.
        A name that matches nothing raises KeyError. Without `strict`, it takes only those whose
        names and shapes match. With `prefix`, a side that has names under it gives or takes those.
        """
        _states.assign(self, "set_states", states)

    def _assign(self, op: str, targets: dict[str, Tensor], given: Mapping[str, Any]) -> None:
        values = _states.prepared(op, targets, given)
        with transaction(commit_nested=False):
            for name, value in values.items():
                targets[name]._overwrite(value._value)

    def _expect(self, prefix: str, names: set[str]) -> None:
        """Called before a checkpoint with these names is matched, in which it has that prefix."""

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
    checks.floats(name, (x._slot.value.spec,))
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
