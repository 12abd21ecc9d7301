"""Gives all ranks one model and one optimizer state, and notices when they come to differ."""

from __future__ import annotations

import io
import weakref
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._engine.dispatch import download, immediately, upload
from kancil._engine.ir import Slot, Spec, Value
from kancil._engine.tree import home
from kancil._ops.create import filled
from kancil._ranks import world
from kancil.opt._base import Optimizer
from kancil.tensor import Tensor

_SAMPLED = 32  # values of a parameter that the ranks compare at each call
_MOST_DRIFT = 1e-3  # not 0, since hosts with other CPUs may round an update differently

_shared: weakref.WeakSet[Slot] = weakref.WeakSet()


def label(t: Tensor) -> str:
    """The same on every rank, which the serial number of an unnamed tensor is not."""
    return f"a tensor of shape {t.shape}" if t.is_dummy() else t.name


def share(tensors: Iterable[Tensor]) -> None:
    """Gives every rank rank 0's value of each tensor that it has not met before."""
    for t in tensors:
        if t._slot not in _shared:
            value = world().from_first(download(t._slot.value), f"the first value of {label(t)}")
            with immediately():
                t.copy_from_numpy(value)
            _shared.add(t._slot)


def _drifted(fault: str) -> RuntimeError:
    return RuntimeError(
        f"DistOpt: the ranks have drifted apart: {fault}. "
        "Load checkpoints, change parameters or settings, and skip steps on all ranks alike"
    )


def _compare_steps(steps: NDArray[Any]) -> None:
    if np.ptp(steps):
        raise _drifted(f"they have made {steps.min():.0f} to {steps.max():.0f} updates")


def compare(name: str, xs: Sequence[Value]) -> list[Value]:
    """Raises on every rank unless all have the same step count and sample of a parameter."""
    steps, values = (download(x).reshape(-1) for x in xs)
    own = np.concatenate([steps, values[:: values.size // _SAMPLED + 1]], dtype=np.float64)
    table = world().gather(np.nan_to_num(own), f"a sample of {name}")
    _compare_steps(table[:, 0])
    if (np.ptp(table[:, 1:], axis=0) > _MOST_DRIFT * np.abs(table[:, 1:]).max(initial=0)).any():
        raise _drifted(f"{name} differs")
    return [filled(Spec((1,)), 0, xs[0].device)]


def _compare_whole(parameters: Iterable[Tensor]) -> None:
    """Differences too small to raise for are removed."""
    job = world()
    for p in sorted(parameters, key=Tensor.size):
        own = download(p._slot.value)
        first = job.from_first(own, f"the value of {label(p)}")
        far = np.abs(own - first) > _MOST_DRIFT * np.abs(first).max(initial=0)
        if job.sum(np.array([far.sum()]), f"the drift of {label(p)}").any():
            raise _drifted(f"{label(p)} differs")
        p.copy_from_numpy(first)


def _from_first(arrays: Mapping[str, Any], what: str) -> dict[str, NDArray[Any]]:
    """Rank 0's arrays, whose names and shapes the others do not know."""
    job, file = world(), io.BytesIO()
    np.savez(file, **arrays if job.rank == 0 else {})
    size = job.from_first(np.array(file.tell()), f"the size of {what}")
    data = np.resize(np.frombuffer(file.getbuffer(), np.uint8), size.item())
    return dict(np.load(io.BytesIO(job.from_first(data, what).tobytes())))


def _share_carried(model: Any) -> None:
    """A fresh model lacks the states that only a call, or a checkpoint, makes so."""
    states = model.get_states()
    own = {name: download(states[name]._slot.value) for name in model._carried(states)}
    first = _from_first(own, "the states that steps carry")
    if first.keys() - states.keys():
        model.set_states(first | states)


def _share_state(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """If the optimizers differ, a checkpoint was loaded on rank 0 alone: all get what it held."""
    job, states = world(), optimizer.get_states()
    arrays: dict[str, Any] = {}
    for kind, state in states.items():
        parts = state.items() if isinstance(state, Mapping) else [(None, state)]
        arrays |= {kind if k is None else f"{kind}/{k}": np.asarray(v) for k, v in parts}
    code = sum(zlib.crc32(array.tobytes()) for array in arrays.values())
    if not np.ptp(job.gather(np.array([code]), "the optimizer's checksum")):
        return
    arrays = _from_first(arrays, "the optimizer's state")
    for device in dict.fromkeys(p.device for p in parameters):
        random = job.from_first(download(device._random.value), "the random state")
        device._random.value = upload(random, device)
    if job.rank:
        first: dict[str, Any] = {k: {} for k, state in states.items() if isinstance(state, Mapping)}
        for key, array in arrays.items():
            kind, nested, name = key.partition("/")
            if nested:
                first.setdefault(kind, {})[name] = array
            else:
                first[kind] = array if array.ndim else array.item()
        optimizer.set_states(first)


class _Keeper:
    """Follows one model. A step updates Values in place, while loads and edits replace them."""

    def __init__(self) -> None:
        self._version: object = None
        self._parameters: list[Tensor] = []
        self._values: list[Value] = []
        self._edited = False
        self._layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def _meet(self, model: Any) -> None:
        """Once a layer has started, all but its parameters may follow the rank's own samples."""
        if not self._optimizers:
            _share_carried(model)
        states = {name: t for name, t in model.get_states().items() if isinstance(t, Tensor)}
        carried = model._carried(states)
        share(
            t
            for name, t in states.items()
            if t._is_parameter or not (name in carried or (home(t) or model) in self._layers)
        )
        self._layers.update(layer for layer in model._descendants() if not layer._awaits_input())
        self._parameters = list(model.get_params().values())
        self._version = None if model._unmade() else model._version

    def begin(self, model: Any, optimizer: Optimizer) -> None:
        pairs = zip(self._parameters, self._values, strict=True)
        edits = sum(p._slot.value is not value for p, value in pairs)
        own = [edits, optimizer.step_counter.item(), self._version != model._version]
        counts, steps, changed = world().gather(np.array(own), "the edits before a step").T
        if changed.any():
            self._meet(model)
        self._note_values()
        # Edits that all ranks make at every step, such as clipping weights, are left to `compare`.
        suspect = np.ptp(counts) or (counts.any() and not self._edited)
        self._edited = bool(counts.any())
        if optimizer in self._optimizers:
            if not suspect:
                return
            _compare_steps(steps)
        if suspect:
            _compare_whole(self._parameters)
            self._note_values()
        _share_state(optimizer, self._parameters)
        self._optimizers.add(optimizer)

    def _note_values(self) -> None:
        self._values = [p._slot.value for p in self._parameters]


_keepers: weakref.WeakKeyDictionary[Any, _Keeper] = weakref.WeakKeyDictionary()


def unmet(model: Any) -> list[Tensor]:
    """The parameters, frozen ones too, of a model whose step another model runs."""
    return [] if model is None or model in _keepers else list(model.get_params().values())


def begin_step(model: Any, optimizer: Optimizer) -> None:
    _keepers.setdefault(model, _Keeper()).begin(model, optimizer)
