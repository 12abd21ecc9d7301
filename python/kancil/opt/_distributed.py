"""Data-parallel training: every rank updates with the mean of all ranks' gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

from kancil import _core
from kancil._engine import checks
from kancil._engine.dispatch import apply, immediately, run
from kancil._engine.ir import Spec, Value
from kancil._engine.mode import current
from kancil._engine.tree import flatten
from kancil._engine.watched import Watched
from kancil._ops.create import filled
from kancil._ops.shape import Concat, Split, alias
from kancil._ranks import Exchange, world
from kancil.device import Device
from kancil.opt._agreement import begin_step, compare, label, share, unmet
from kancil.opt._base import Optimizer, Pairs
from kancil.opt._optimizers import SGD
from kancil.opt._weighing import weighed
from kancil.tensor import Tensor
from kancil.tensor._base import check_tensors

_BUCKET = 2097152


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


def _within(value: object) -> list[DistOpt]:
    return [member for _, member in flatten("", value, "") if isinstance(member, DistOpt)]


def before_step(model: Any) -> None:
    """Makes the ranks agree, for each DistOpt that the model holds.

    Containers may be long, so only those that had one at the first step are searched again.
    """
    own = vars(model)
    if model._distributing is None:
        own["_distributing"] = frozenset(name for name, value in own.items() if _within(value))
    found = {
        id(held.opt): held.opt
        for name, value in own.items()
        if isinstance(value, DistOpt) or name in model._distributing
        for held in _within(value)
    }
    if found and world().size > 1:
        for optimizer in found.values():
            begin_step(model, optimizer)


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
        threshold = checks.integer("DistOpt", "threshold", threshold, 0)
        check_tensors("DistOpt", loss)
        current.scope.watch(self)
        if world().size == 1:
            return self.opt(loss)
        vars(self.opt)["_gradients"] = functools.partial(self._mean_gradients, threshold)
        try:
            with weighed(loss):
                return self.opt(loss)
        finally:
            del vars(self.opt)["_gradients"]

    __call__ = backward_and_update

    def _mean_gradients(self, threshold: int, loss: Tensor) -> Pairs:
        parameters: list[Tensor] = []
        buckets: list[_Bucket] = []
        waiting: Pairs = []

        def send() -> None:
            what = f"the gradients of {', '.join(label(p) for p, _ in waiting)}"
            buckets.append(_Bucket([g for _, g in waiting], what))
            parameters.extend(p for p, _ in waiting)
            waiting.clear()

        for parameter, gradient in self.opt._backward(loss, 1 / world().size):
            # A large gradient goes alone, which saves copying it in and out of a bucket.
            if waiting and sum(g.size() for _, g in waiting) + gradient.size() > threshold:
                send()
            waiting.append((parameter, gradient))
            if gradient.size() >= threshold:
                send()
        if waiting:
            send()
        current.scope.refresh(functools.partial(share, parameters + unmet(current.model)))
        sums = [g for bucket in buckets for g in bucket.sums()]
        if parameters:
            self._check_drift(min(parameters, key=Tensor.size), sums[0].device)
        return list(zip(parameters, sums, strict=True))

    def _check_drift(self, witness: Tensor, device: Device) -> None:
        with immediately():
            self.opt.step_counter.to_device(device)  # as the update will, after this has read it
        xs = [self.opt.step_counter._value, witness._value]
        current.scope.host(functools.partial(compare, label(witness)), xs, (Spec((1,)),))

    def update(self, param: Tensor, grad: Tensor) -> None:
        """Applies a gradient that has been summed over the ranks."""
        check_tensors("DistOpt.update", param, grad)
        current.scope.refresh(functools.partial(share, [param]))
        self.opt.update(param, grad.data / world().size)

    def all_reduce(self, tensor: Tensor) -> None:
        """Starts to sum a float32 tensor over the ranks. It holds the sum after `wait()`."""
        self.fused_all_reduce([tensor])

    def fused_all_reduce(self, tensor: Sequence[Tensor], send: bool = True) -> None:
        """`all_reduce` for a list, as one message. Without `send`, it joins the next list."""
        check_tensors("all_reduce", *tensor)
        checks.floats("all_reduce", tuple(t._value.spec for t in tensor))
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
