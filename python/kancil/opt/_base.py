"""What all optimizers share: settings, per-parameter state, accumulation and clipping."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kancil import _core, autograd, tensor
from kancil._engine import checks, hints
from kancil._engine.dispatch import apply, immediately, run, transaction
from kancil._engine.ir import Value, float32
from kancil._engine.mode import current, setting
from kancil._engine.tree import Names, Tree, home
from kancil._ops.create import filled, zeros_like
from kancil._ops.pointwise import Length
from kancil._ops.shape import Concat
from kancil._ops.update import Count
from kancil.autograd._engine import backward_to
from kancil.device import Device
from kancil.opt import _groups, _saving, _sums
from kancil.opt._groups import Groups, Matcher
from kancil.opt._ledger import Entry, Ledger
from kancil.opt._params import Params, Selection
from kancil.opt._saving import REACHED, UPDATES
from kancil.opt._schedulers import DecayScheduler
from kancil.opt._settings import Numbers, Settings
from kancil.opt._sums import Due
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors
from kancil.tensor._convert import dtype_code

Pairs = list[tuple[Tensor, Tensor]]
Method = Callable[..., Any]


def _by_hand(method: Method) -> Method:
    """Gives any class's `apply` the optimizer's `params`, accumulation and clipping."""

    @functools.wraps(method)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._descending:
            return method(self, *args, **kwargs)
        given = (*args, *(kwargs[k] for k in method.__code__.co_varnames[1:4] if k in kwargs))[:3]
        if len(given) < 3:
            raise TypeError(
                f"{type(self).__name__}.apply: takes a name, a parameter and a gradient"
            )
        name, p, g = given
        check_tensors(f"{type(self).__name__}.apply", p, g)
        if not self._owns(p):
            return None
        (entry,) = self._meet([p], True, name)
        gathers = self.accumulate > 1 or self.clip_norm is not None
        if not self._applied:
            current.scope.assign(self._calls._slot, self, "_applied", {})
        if gathers and entry in self._applied:
            self._applied = {}
            raise RuntimeError(
                f"{type(self).__name__}.apply: {entry.name} came twice with no step() between. "
                "With accumulate or clip_norm, step() updates: call it after each loss"
            )
        self._applied[entry] = None
        _note_updated([entry])
        with setting("written", None):
            if gathers:
                self._gathers = True
                return _sums.add(self, [(entry, g)])
            with _descending(self):
                return method(self, *args, **kwargs)

    return wrapper


def _descending(optimizer: Optimizer) -> _core.Setting:
    return _core.Setting(optimizer, "_descending", True, None, None)


def _note_updated(entries: Sequence[Entry]) -> None:
    """The model that is running saves parameters, and leaves all else to the optimizer."""
    if current.written is not None:
        current.written.update(entry.parameter._slot for entry in entries)


class Optimizer(Settings):
    """`optimizer(loss)` runs backward and updates every parameter behind `loss`, or none.

    `params`, a layer or a list or dict of tensors, keeps it from updating any others. Each setting
    is a number or a `DecayScheduler`, and can be assigned between steps. With `accumulate=k`, every
    k-th call updates, with the mean of the k gradients; assigning another k drops the gradients
    gathered so far. `clip_norm` scales the gradients down together whenever their joint L2 norm is
    above it. `groups` maps globs over parameter names to dicts with an `lr_scale`, a `weight_decay`
    or both; where several match, a later one overrides an earlier.
    """

    _descending = False  # within an update, where a subclass's `apply` may call the built-in one
    _gathers = False  # whether `apply` has ever left a gradient for `step`
    _applied: dict[Entry, None] = {}  # noqa: RUF012  # by hand since the last step; replaced first
    _window = 0  # the calls whose mean is being flushed

    def __init__(
        self,
        lr: float | DecayScheduler,
        dtype: int = float32,
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        groups: Groups | None = None,
        params: Params | None = None,
    ) -> None:
        if isinstance(lr, Tree | Mapping | list | Iterator):
            raise TypeError(
                f"{type(self).__name__}: lr comes first, and cannot be a {type(lr).__name__}. "
                "It updates whatever the loss reaches, or with params=, only those"
            )
        if dtype_code(type(self).__name__, dtype) != float32:
            raise TypeError(f"{type(self).__name__}: dtype must be float32")
        self._selection: Selection | None = None
        self._holder: Callable[[], Tree | None] = type(None)
        self._ledger = Ledger(type(self).__name__, (UPDATES, REACHED))
        self._setting_tensors, self._matcher = Numbers(), Matcher()
        # For a step being recorded: the REACHED flags that it has written.
        self._flags: tuple[Callable[[], object], dict[Entry, bool]] = (type(None), {})
        with immediately():
            self.step_counter, self._step_rest = tensor.zeros((1,)), tensor.zeros((1,))
            self._grad_norm = tensor.zeros((1,))
            self._calls = Tensor((1,), dtype=tensor.int32)
        self.lr, self.accumulate, self.clip_norm = lr, accumulate, clip_norm
        self.groups, self.params = groups, params

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        source = next(c for c in cls.__mro__ if "apply" in vars(c))
        if source is cls or not issubclass(source, Optimizer):
            cls.apply = _by_hand(vars(source)["apply"])  # type: ignore[method-assign]

    if not TYPE_CHECKING:
        __getattr__ = hints.attribute_hints("Optimizer")

    @property
    def grad_norm(self) -> Tensor | None:
        """With `clip_norm`, the joint L2 norm of the last update's gradients, before clipping."""
        return None if self.clip_norm is None else self._grad_norm.deepcopy()

    @property
    def params(self) -> list[Any] | None:
        """The layers and tensors that it keeps to, or None. It can be assigned."""
        return None if self._selection is None else self._selection.items()

    @params.setter
    def params(self, params: Params | None) -> None:
        new = None if params is None else Selection(type(self).__name__, params)
        if (new and new.identity()) == (self._selection and self._selection.identity()):
            return
        if new is not None and (holder := self._holder()) is not None:
            new.held_by(holder)
        self._selection = new
        self._changed("params")
        self._ledger.retire()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "params":  # its setter knows whether that is a change
            return object.__setattr__(self, name, value)
        if name == "accumulate":
            value = checks.integer(type(self).__name__, name, value)
            if value != vars(self).get(name, value):
                _sums.drop(self)
        return super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        nobody = type(None)
        fresh: dict[str, Any] = {"_flags": (nobody, {}), "_applied": {}, "_guarded": (None, None)}
        return vars(self) | fresh | {"_holder": nobody}

    def _held_by(self, holder: Tree) -> None:
        vars(self)["_holder"] = weakref.ref(holder)
        if self._selection is not None:
            self._selection.held_by(holder)

    def _retire(self) -> None:
        """Its model has let go of it, so another optimizer may take its parameters."""
        self._ledger.retire()

    def _prepare(self, device: Device) -> None:
        self._watch()
        current.scope.refresh(self._send)
        self._setting_tensors.move(device)
        with immediately():
            for counter in (self.step_counter, self._step_rest, self._calls, self._grad_norm):
                counter.to_device(device)

    @property
    def lr_value(self) -> Tensor:
        """The learning rate of the next update, of shape (1,)."""
        self._prepare(self.step_counter.device)
        return self._setting("lr").deepcopy()

    def __call__(self, loss: Tensor) -> None:
        """Backward from `loss`, then the update. Calling the optimizer does the same."""
        ours = all(
            getattr(type(self), name).__module__.startswith("kancil.")
            for name in ("call", "apply", "step")
        )
        with transaction() as scope:
            if ours:
                scope.defer_updates()
            self.call(loss)
            self.step()

    backward_and_update = __call__

    def _owns(self, p: Tensor) -> bool:
        return self._selection is None or p in self._selection

    def _backward(self, loss: Tensor, dy: float | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        return backward_to(loss, dy, False, self._owns)

    def _gradients(self, loss: Tensor) -> Pairs:
        """Each of its parameters behind `loss` with the gradient, not accumulated or clipped."""
        return list(self._backward(loss))

    def _meet(self, params: Sequence[Tensor], chosen: bool, name: str | None = None) -> list[Entry]:
        self._watch()
        keys = {} if self._selection is None else self._selection.keys
        with setting("names", current.names or self._names_outside_a_step(params)):
            entries = [self._ledger.meet(p, chosen, keys.get(p._slot, name)) for p in params]
            for entry in entries if self._groups else ():
                self._matcher.survey(entry)
        return entries

    def _names_outside_a_step(self, params: Sequence[Tensor]) -> Names | None:
        """From the model that holds the others, of this optimizer's and those of the parameters."""
        known = self._ledger.entries
        if all(p._slot in known and known[p._slot].used for p in params):
            return None
        layers = [layer for layer in (self._holder(), *map(home, params)) if layer is not None]
        roots = [layer._naming_root() for layer in layers]
        held = Counter(id(above) for layer in layers for above in layer._upward())
        return Names(max(roots, key=lambda root: held[id(root)])) if roots else None

    def _verify(self, entries: list[Entry]) -> None:
        self._matcher.verify(type(self).__name__, self._groups, entries, self._selection)
        self._ledger.verify(entries)

    def call(self, loss: Tensor) -> None:
        """Backward, then `apply` for each parameter."""
        if self._selection is not None:
            self._selection.forget()
        pairs = [(p, g) for p, g in self._gradients(loss) if self._owns(p)]
        entries = self._meet([p for p, _ in pairs], self._selection is not None)
        self._verify(entries)
        _note_updated(entries)
        self._descend([(entry, g) for entry, (_, g) in zip(entries, pairs, strict=True)])

    def _descend(self, due: Due) -> None:
        """Takes one call's gradients, with those that `apply` has gathered, and updates if due."""
        with autograd.no_grad(), setting("written", None):
            if self.accumulate > 1 or self._gathers:
                updates = self._updates_now()
                _sums.add(self, due, flag=not updates)
                due = _sums.take(self, {entry for entry, _ in due}) if updates else []
            if not due:
                return
            self._prepare(due[0][0].parameter.device)
            scale = self._gradient_scale(due)
            if type(self).apply.__module__.startswith("kancil."):
                self._update(due, scale)
            else:
                scaled = self.accumulate > 1 or self.clip_norm is not None
                with _descending(self):
                    for entry, g in due:
                        p = entry.parameter
                        self.apply(p.name, p, g * scale.reshape(()) if scaled else g)

    @_by_hand
    def apply(self, param_name: str, param_value: Tensor, param_grad: Tensor) -> None:
        """Updates one parameter in place. With `accumulate` or `clip_norm`, `step` does so."""
        check_tensors(f"{type(self).__name__}.apply", param_value, param_grad)
        (entry,) = self._meet([param_value], True, param_name)
        with autograd.no_grad():
            self._prepare(param_value.device)
            self._update([(entry, param_grad)], tensor.from_numpy([1.0], param_value.device))

    def update(self, param: Tensor, grad: Tensor) -> None:
        """`apply`, under the parameter's own name."""
        self.apply(param.name, param, grad)

    def step(self) -> None:
        """Ends a call. `step_counter` counts those that update."""
        self._watch()
        applied = list(self._applied)
        current.scope.assign(self._calls._slot, self, "_applied", {})
        if self._selection is not None:
            self._selection.forget()
        self._verify(applied)
        with transaction(commit_nested=False):
            if self._gathers:
                self._descend([])
            self._count_call(self._updates_now())

    def _count_call(self, updates: bool) -> None:
        with autograd.no_grad(), setting("written", None):
            if updates:
                counter = self.step_counter, self._step_rest
                news = apply(Count(1), *(t._value for t in counter))
                for t, new in zip(counter, news, strict=True):
                    t._overwrite(new)
            if self.accumulate > 1:
                self._calls += tensor.from_numpy([1], self._calls.device)

    def flush(self) -> None:
        """With `accumulate`, updates now with the mean of the calls so far, if there are any."""
        self._watch()
        period = self.accumulate
        if not (calls := current.scope.decide(self._calls._slot, lambda n: n % period)):
            return
        with transaction(commit_nested=False):
            with _core.Setting(self, "_window", calls, None, None):
                self._descend([])
            # The count rises one at a time, as `decide` expects.
            for call in range(calls, period):
                self._count_call(updates=call == calls)

    def _kinds(self) -> tuple[str, ...]:
        """The kinds of state that it can have."""
        return self._form()[0][1]  # type: ignore[no-any-return]

    def _update(self, due: Due, scale: Tensor) -> None:
        op, kinds = self._rule()
        rate, decay, *own = map(self._setting, self._limits)

        @functools.cache
        def vector(scaling: str | None, decaying: str | None) -> Value:
            parts = [
                rate if scaling is None else rate * self._number((scaling, "lr_scale")),
                scale,
                decay if decaying is None else self._number((decaying, "weight_decay")),
                self.step_counter,
                self._step_rest,
                *own,
            ]
            return run(Concat(0), *(part._value for part in parts))

        for entry, g in due:
            globs = [glob for glob in self._groups if self._matcher.matches(glob, entry)]
            last = {key: glob for glob in globs for key in self._groups[glob]}
            slots = [entry.parameter._slot, *(self._state(entry, kind)._slot for kind in kinds)]
            current.scope.update(op, slots, [g._value, vector(*map(last.get, _groups.KEYS))])

    def _state(self, entry: Entry, kind: str) -> Tensor:
        if kind not in entry.states:
            with immediately():
                like = entry.parameter._slot.value
                if kind == UPDATES:
                    state = _saving.update_counts(0)
                elif kind == REACHED:
                    state = tensor.from_numpy([0])
                else:
                    zeros = zeros_like(like) if like.array else filled(like.spec, 0, like.device)
                    state = Tensor._of(zeros)
                state.to_device(like.device)
                state.requires_grad = False
                entry.states[kind] = state
                self._changed("state")
        return entry.states[kind]

    def _updates_now(self) -> bool:
        period = self.accumulate
        return (
            period == 1
            or self._window > 0
            or current.scope.decide(self._calls._slot, lambda n: (n + 1) % period == 0)
        )

    def _gradient_scale(self, due: Due) -> Tensor:
        mean = 1 / (self._window or self.accumulate)
        if self.clip_norm is None:
            return tensor.from_numpy([mean], self.step_counter.device)
        lengths = run(Concat(0), *(run(Length(), g._value) for _, g in due))
        norm = Tensor._of(run(Length(), lengths)) * mean
        self._grad_norm.copy_from(norm)
        return autograd.clip(self._number("clip_norm") / norm, None, 1) * mean

    def get_states(self) -> dict[str, Any]:
        """`step_counter`, and for each kind of state a dict of live Tensors by parameter name."""
        return _saving.listed(self)

    def set_states(self, states: Mapping[str, Any]) -> None:
        """Takes what `get_states` gave. State for a parameter not yet seen waits for it.

        A parameter that is missing from a given kind of state starts that state again from 0.
        """
        with setting("written", None):
            _saving.restore(self, states, type(self).get_states is not Optimizer.get_states)
