"""The Model class."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from kancil._checkpoint import changes, singa_zip, states
from kancil._checkpoint.changes import Changes
from kancil._checkpoint.files import FilePath
from kancil._engine import checks
from kancil._engine.dispatch import transaction
from kancil._engine.mode import current, saves_gradients, setting
from kancil._engine.tree import Names
from kancil._graph.dry_run import DryRun
from kancil._graph.explain import explain
from kancil._graph.replay import Replayer
from kancil._graph.step import Call
from kancil.layer import Layer
from kancil.layer._base import wrap_method
from kancil.layer._hooks import hooked_forward, hooked_step, in_step
from kancil.layer._owner import Method, Written, served, switches
from kancil.layer._states import optional
from kancil.opt._distributed import before_step
from kancil.tensor import Tensor


def _is_frozen(net: Model) -> bool:
    parameters = [t for t in net._held_tensors().values() if t._is_parameter]
    return bool(parameters) and not any(p.stores_grad for p in parameters)


def _checked_limit(limit: float | None, use_graph: bool) -> int | None:
    if limit is None:
        return None
    size = int(checks.real("compile", "memory_limit", limit, low=1))
    if not use_graph:
        raise ValueError(
            f"compile: memory_limit={limit} needs use_graph=True, since only a recorded step "
            "can be planned to fit"
        )
    return size


def _in_own_mode(hooking: Method, plain: Method) -> Method:
    hooked = functools.wraps(plain)(functools.partial(hooking, plain))

    @functools.wraps(plain)
    def wrapper(self: Model, *args: Any, **kwargs: Any) -> Any:
        method = hooked if self._forward_hooks else plain
        current.scope.watch(self)
        training = self._training and not current.dry_run
        if current.model is self is current.owner and current.training == training:
            return method(self, *args, **kwargs)
        if id(self) not in changes.models:
            changes.models[id(self)] = self
        outermost = current.model is None
        passes = self._passes_gradients and not outermost and saves_gradients()
        own_step = self._keeps_names and method.__name__ == "train_one_batch"
        with (
            setting("training", training),
            setting("caller_trains", passes),
            setting("model", self),
            setting("owner", self),
            setting(
                "names", Names(self._naming_root()) if outermost or own_step else current.names
            ),
        ):
            if current.dry_run or not outermost:
                return method(self, *args, **kwargs)
            written = Written()
            with setting("written", written):
                result = served(method, self, args, kwargs)
        if written or written.replaced or written.visitors:
            changes.of(self).note(self, written, (args, kwargs))
        return result

    return wrapper


class Model(Layer):
    """Subclasses define `forward`, and for training, `train_one_batch`.

    Calling a model runs `train_one_batch` in training mode, where it starts, and `forward` in eval
    mode or from inside another model. If a call raises, the parameters, running statistics and
    optimizer state are as they were after the last `optimizer(loss)` that finished.
    """

    TENSOR_DICT_FILENAME, STATES_ATTR_FILENAME = f"/{singa_zip.TENSORS}", f"/{singa_zip.ATTRIBUTES}"
    MODEL_STATE_TYPE, AUX_STATE_TYPE = singa_zip.MODEL_STATE, singa_zip.AUX_STATE

    _is_model = True
    _training = True
    _switched = 0  # when `train` or `eval` last set its mode, among all models
    _passes_gradients = False  # in eval mode too, since `compile` found it frozen there
    _replayer: Replayer | None = None
    _memory_limit: int | None = None
    _call_changes: Changes | None = None
    _distributing: frozenset[str] | None = None  # the attributes in which a DistOpt was found
    optimizer: Any = None
    sequential = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, hooking in ("forward", hooked_forward), ("train_one_batch", hooked_step):
            wrap_method(cls, name, functools.partial(_in_own_mode, hooking), Model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.training is not None or current.scope.records:
            return (self.forward if in_step(self) else super().__call__)(*args, **kwargs)
        if self._training:
            before_step(self)
        body = self.train_one_batch if self._training else self.forward
        if self._forward_hooks and not self._training:
            body = super().__call__

        def eagerly() -> Any:
            with transaction():
                return body(*args, **kwargs)

        if self._replayer is None:
            if self._memory_limit:
                warnings.warn(
                    f"memory_limit={self._memory_limit} does not hold in eager mode: graph(True) "
                    "returns to recorded steps",
                    RuntimeWarning,
                    stacklevel=2,
                )
            result = eagerly()
        else:
            call = Call(self, body, self._training, self._memory_limit, args, kwargs)
            result = self._replayer.call(call, eagerly, self._unmade)
        if args and isinstance(args[0], Tensor):
            args[0].device._finish_model_call()
        return result

    def _unmade(self) -> int:
        return sum(layer._awaits_input() for layer in self._descendants())

    def _carried(self, listed: Mapping[str, Tensor]) -> set[str]:
        return optional(self, listed)

    def train_one_batch(self, *args: Any, **kwargs: Any) -> Any:
        """One training step: forward, the loss, and `self.optimizer(loss)`."""
        raise NotImplementedError(
            f"{type(self).__name__} is in training mode but has no train_one_batch method: "
            "define one, or call eval() first"
        )

    def set_optimizer(self, optimizer: Any) -> None:
        """Sets the `optimizer` attribute."""
        self.optimizer = optimizer

    @property
    def training(self) -> bool:
        """Its mode. Assigning it leaves the models inside it as they are."""
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training, self._switched = bool(mode), switches.next()

    @property
    def graph_mode(self) -> bool:
        """Whether its steps are recorded. It can be assigned."""
        return self._replayer is not None

    @graph_mode.setter
    def graph_mode(self, mode: bool) -> None:
        self._replayer = (self._replayer or Replayer()) if mode else None

    def _changed(self, name: str) -> None:
        if name not in ("training", "graph_mode"):
            super()._changed(name)

    def graph(self, mode: bool = True, sequential: bool = False) -> None:
        """Switches between recorded steps and eager ones. Steps always run in program order."""
        self.graph_mode, self.sequential = mode, sequential

    def compile(
        self,
        inputs: Sequence[Any],
        is_train: bool = True,
        use_graph: bool = False,
        sequential: bool = False,
        *,
        memory_limit: float | None = None,
    ) -> None:
        """Makes the parameters by a dry run of `forward(*inputs)`, then sets the modes.

        A model inside it stays in eval mode if it was put there and all its parameters are frozen.
        With `use_graph`, the first call of each kind is recorded, and later ones replay it.
        `memory_limit` is the most bytes that a recorded step's activations and scratch may take.
        The step computes some of them twice to fit, or raises MemoryError with the least that
        would do.
        """
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"compile: inputs must be a list, not {type(inputs).__name__}")
        limit = _checked_limit(memory_limit, use_graph)
        scope = DryRun()
        try:
            with setting("scope", scope), setting("dry_run", True), setting("gradients", False):
                self.forward(*inputs)
        finally:
            scope.roll_back()
        for device in {t.device for t in inputs if isinstance(t, Tensor)}:
            device._native.trim()
        self._start_in(is_train)
        self._memory_limit = limit
        self.graph(use_graph, sequential)

    def _start_in(self, mode: bool) -> None:
        """`train(mode)`, but sparing borrowed layers, and layers and frozen models in eval mode."""
        models = [layer for layer in self._descendants() if isinstance(layer, Model)]
        frozen = [
            (net, net._switched)
            for net in models[1:]
            if net._switched and not net._training and _is_frozen(net)
        ]
        resting = [layer for layer in self._descendants() if layer._own_mode is False]
        self.train(mode)
        for layer in resting:
            layer._take_mode(False)
        for net in models:
            net._switched = 0
        for net, switched in frozen:
            net._training, net._switched, net._passes_gradients = False, switched, True

    def explain(self) -> str:
        """The last recorded step: its kernels in order, the ops that each does, and its memory."""
        if self._replayer is None or not self._replayer.recorded:
            raise RuntimeError(
                "explain: no step has been recorded; compile with use_graph=True, "
                "and call the model"
            )
        return explain(self._replayer.recorded[0])

    def save_states(
        self, fpath: FilePath, aux_states: Mapping[str, Any] | None = None, *, optimizer: Any = None
    ) -> None:
        """Writes SINGA's zip, or safetensors for a path with that suffix, whole or not at all.

        `aux_states` are further Tensors, arrays, numbers or strings, by name. With `optimizer`, or
        a dict of several, its state and the device's random state are saved too.
        """
        states.save(self, fpath, aux_states, optimizer)

    def load_states(
        self, fpath: FilePath, *, optimizer: Any = None, strict: bool = True, prefix: str = ""
    ) -> dict[str, Any]:
        """Loads what `save_states` wrote into a compiled model, and returns the aux states.

        With `optimizer`, its state and the device's random state are loaded too. A file that is
        damaged or does not match raises ValueError, and nothing changes. `strict` and `prefix` are
        as for `set_states`.
        """
        return states.load(
            self, fpath, optimizer, checks.flag("load_states", "strict", strict), prefix
        )
