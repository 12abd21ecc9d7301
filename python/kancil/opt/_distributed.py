"""Data-parallel training: every rank updates with the mean of all ranks' gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from kancil import _checks, _core, autograd
from kancil._dispatch import apply, download, immediately, run
from kancil._ir import Slot, Spec, Value
from kancil._mode import current
from kancil._ops.create import filled
from kancil._ops.shape import Concat, Split, alias
from kancil._ranks import Exchange, world
from kancil._watched import Watched
from kancil.device import Device
from kancil.opt._base import Optimizer, Pairs
from kancil.opt._optimizers import SGD
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

_BUCKET = 2097152
_SAMPLED = 32  # values of a parameter that the ranks compare at each call
_MOST_DRIFT = 1e-3  # not 0, since hosts with other CPUs may round an update differently

_shared: weakref.WeakSet[Slot] = weakref.WeakSet()
_shared_models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by version


def _label(t: Tensor) -> str:
    """The same on every rank, which the serial number of an unnamed tensor is not."""
    return f"a tensor of shape {t.shape}" if t.is_dummy() else t.name


def _share(tensors: Iterable[Tensor]) -> None:
    """Gives every rank rank 0's value of each tensor that it has not met before."""
    for t in tensors:
        if t._slot not in _shared:
            value = world().from_first(download(t._slot.value), f"the first value of {_label(t)}")
            with immediately():
                t.copy_from_numpy(value)
            _shared.add(t._slot)


def _compare(label: str, xs: Sequence[Value]) -> list[Value]:
    """Raises on every rank unless all have the same step count and sample of a parameter."""
    job, (steps, values) = world(), (download(x).reshape(-1) for x in xs)
    own = np.concatenate([steps, values[:: values.size // _SAMPLED + 1]])
    table = np.zeros((job.size, own.size))
    table[job.rank] = np.nan_to_num(own)
    job.sum(table, f"a sample of {label}")
    gaps = np.ptp(table, axis=0)
    if gaps[0] or (gaps[1:] > _MOST_DRIFT * np.abs(table[:, 1:]).max(initial=0)).any():
        fault = f"they have made {table[:, 0].min():.0f} to {table[:, 0].max():.0f} updates"
        raise RuntimeError(
            f"DistOpt: the ranks have drifted apart: {fault if gaps[0] else f'{label} differs'}. "
            "Load checkpoints, change parameters or settings, and skip steps on all ranks alike"
        )
    return [filled(Spec((1,)), 0, xs[0].device)]


class _Bucket:
    """Tensors that are summed over the ranks as one message, by two host steps."""

    def __init__(self, tensors: Sequence[Tensor], what: str) -> None:
        self._shapes, self._what = [t.shape for t in tensors], what
        flat = [alias(t._value, (t.size(),)) for t in tensors]
        joined = flat[0] if len(flat) == 1 else run(Concat(0), *flat)
        self._spec, self._sizes = joined.spec, tuple(t.size() for t in tensors)
        self._flight: tuple[Value, Exchange] | None = None
        (self._ticket,) = current.scope.host(self._start, [joined], (Spec((1,)),))

    def _start(self, xs: Sequence[Value]) -> list[Value]:
        (x,) = xs
        array = _core.lend(x.device._native, x.memory())
        self._flight = x, world().start_sum(array, self._what)
        return [filled(Spec((1,)), 0, x.device)]

    def _finish(self, _: Sequence[Value]) -> list[Value]:
        assert self._flight
        (value, exchange), self._flight = self._flight, None
        exchange.wait()
        return [value]

    def sums(self) -> list[Tensor]:
        parts = current.scope.host(self._finish, [self._ticket], (self._spec,))
        if len(self._sizes) > 1:
            parts = apply(Split(0, self._sizes), *parts)
        return [Tensor._of(alias(x, shape)) for x, shape in zip(parts, self._shapes, strict=True)]


class DistOpt(Watched):
    """Makes an optimizer data-parallel over the ranks that `mpiexec` started, or a world of one.

    Every rank must make it, and call it equally often. Gradients are summed in buckets of about
    `threshold` values while backward goes on. Settings such as `lr`, and the state, are `opt`'s.
    """

    opt: Optimizer

    def __init__(
        self,
        opt: Optimizer | None = None,
        nccl_id: None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        buffSize: int = 4194304,
    ) -> None:
        opt = SGD() if opt is None else opt
        if not isinstance(opt, Optimizer) or type(opt).call is not Optimizer.call:
            raise TypeError(
                f"DistOpt: needs an Optimizer that keeps its own `call`, not {type(opt).__name__}"
            )
        if nccl_id is not None:
            raise NotImplementedError("DistOpt: there is no NCCL; start the ranks with mpiexec")
        job = world()
        if local_rank not in (None, job.local_rank) or world_size not in (None, job.size):
            raise ValueError(
                f"DistOpt: given local_rank={local_rank} and world_size={world_size}, but the "
                f"launcher made this local rank {job.local_rank} in a world of {job.size}"
            )
        vars(self).update(
            opt=opt, world_size=job.size, global_rank=job.rank, local_rank=job.local_rank
        )
        self._started: list[tuple[Sequence[Tensor], _Bucket]] = []
        self._held: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        if name == "opt" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.opt, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and hasattr(self.opt, name):
            setattr(self.opt, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def communicator(self) -> str:
        """Present because SINGA's scripts tell a distributed optimizer by it."""
        return "mpi"

    def backward_and_update(self, loss: Tensor, threshold: int = _BUCKET) -> None:
        """Backward, then an update with the mean of the ranks' gradients."""
        threshold = _checks.integer("DistOpt", "threshold", threshold, 0)
        current.scope.watch(self)
        if world().size == 1:
            return self.opt(loss)
        vars(self.opt)["_gradients"] = functools.partial(self._mean_gradients, threshold)
        try:
            return self.opt(loss)
        finally:
            del vars(self.opt)["_gradients"]

    __call__ = backward_and_update

    def _mean_gradients(self, threshold: int, loss: Tensor) -> Pairs:
        parameters: list[Tensor] = []
        buckets: list[_Bucket] = []
        waiting: Pairs = []

        def send() -> None:
            what = f"the gradients of {', '.join(_label(p) for p, _ in waiting)}"
            buckets.append(_Bucket([g for _, g in waiting], what))
            parameters.extend(p for p, _ in waiting)
            waiting.clear()

        for parameter, gradient in autograd.backward(loss, 1 / world().size):
            # A large gradient goes alone, which saves copying it in and out of a bucket.
            if waiting and sum(g.size() for _, g in waiting) + gradient.size() > threshold:
                send()
            waiting.append((parameter, gradient))
            if gradient.size() >= threshold:
                send()
        if waiting:
            send()
        current.scope.refresh(functools.partial(_share, parameters))
        sums = [g for bucket in buckets for g in bucket.sums()]
        if parameters:
            self._check_drift(min(parameters, key=Tensor.size), sums[0].device)
        return list(zip(parameters, sums, strict=True))

    def _check_drift(self, witness: Tensor, device: Device) -> None:
        with immediately():
            self.opt.step_counter.to_device(device)  # as the update will, after this has read it
        xs = [self.opt.step_counter._value, witness._value]
        current.scope.host(functools.partial(_compare, _label(witness)), xs, (Spec((1,)),))

    def _begin(self, model: Any) -> None:
        """Called before each training step of a model."""
        if world().size > 1 and _shared_models.get(model) != model._version:
            _share(model.get_states().values())
            if not model._unmade():
                _shared_models[model] = model._version

    def update(self, param: Tensor, grad: Tensor) -> None:
        """Applies a gradient that has been summed over the ranks."""
        check_tensors("DistOpt.update", param, grad)
        current.scope.refresh(functools.partial(_share, [param]))
        self.opt.update(param, grad.data / world().size)

    def all_reduce(self, tensor: Tensor) -> None:
        """Starts to sum a float32 tensor over the ranks. It holds the sum after `wait()`."""
        self.fused_all_reduce([tensor])

    def fused_all_reduce(self, tensor: Sequence[Tensor], send: bool = True) -> None:
        """`all_reduce` for a list, as one message. Without `send`, it joins the next list."""
        check_tensors("all_reduce", *tensor)
        _checks.floats("all_reduce", tuple(t._value.spec for t in tensor))
        self._held += tensor
        if send and self._held:
            tensors, self._held = self._held, []
            what = f"tensors of shapes {[t.shape for t in tensors]}"
            self._started.append((tensors, _Bucket(tensors, what)))

    def wait(self) -> None:
        """Finishes the sums that were started, and writes them into their tensors."""
        self.fused_all_reduce([])
        started, self._started = self._started, []
        for tensors, bucket in started:
            for t, total in zip(tensors, bucket.sums(), strict=True):
                t._overwrite(alias(total._value))

    def backward_and_update_half(self, *args: object, **kwargs: object) -> NoReturn:
        """Raises: there are no half, partial or sparse sums."""
        raise NotImplementedError(
            "DistOpt has no half, partial or sparse sums: use backward_and_update or all_reduce"
        )

    backward_and_partial_update = backward_and_sparse_update = backward_and_update_half
    all_reduce_half = fused_all_reduce_half = backward_and_update_half
    sparsification = fused_sparsification = backward_and_update_half
