"""The CPU device, and the functions that make one."""

from __future__ import annotations

import functools
import warnings
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kancil import _core
from kancil._engine import checks
from kancil._engine.ir import Slot, Spec, Value, int32
from kancil._engine.mode import current
from kancil._server.cgroups import memory_limits
from kancil._server.threads import placement
from kancil.profiler import Profile

_CAPACITY = 2048
_MOST_THREADS = 1024


class CacheInfo(NamedTuple):
    """Counts of prepared kernels. One that calls oneDNN holds its descriptor and primitive."""

    hits: int
    misses: int
    entries: int
    capacity: int


class Device:
    """A handle on the CPU. `create_cpu_device` describes the arguments."""

    def __init__(
        self,
        *,
        threads: int | None = None,
        precision: str = "float32",
        kernels: str = "auto",
        cache_capacity: int | None = None,
    ) -> None:
        op = "create_cpu_device"
        choice = placement.choice()
        threads = choice.threads if threads is None else threads
        threads = checks.integer(op, "threads", threads, 1, _MOST_THREADS)
        capacity = _CAPACITY if cache_capacity is None else cache_capacity
        self._precision = checks.choice(op, "precision", precision, ("float32", "bfloat16"))
        self._kernels = checks.choice(op, "kernels", kernels, ("auto", "onednn"))
        if self._precision == "bfloat16" and not _core.has_native_bf16():
            message = "this CPU has no bfloat16 instructions, so the device computes in float32"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            self._precision = "float32"
        placement.make_room(choice, threads)
        _core.set_memory_limits("/proc", memory_limits(Path("/")))
        self._native = _core.Device(
            threads,
            self._precision == "bfloat16",
            self._kernels == "onednn",
            checks.integer(op, "cache_capacity", capacity, 0),
        )
        self._random = Slot(self._random_state(0))
        self._profile: Profile | None = None
        self._verbose = False
        self._skipped_calls = 0

    @property
    def threads(self) -> int:
        """The number of threads that its kernels use."""
        return self._native.threads

    @property
    def isa(self) -> str:
        """The instruction set of Kancil's own loops: "avx512", "avx2" or "baseline"."""
        return _core.isa()

    @property
    def precision(self) -> str:
        """The precision in effect, which is "float32" on a CPU without bfloat16."""
        return self._precision

    @property
    def kernels(self) -> str:
        """The choice of kernels: "auto" or "onednn"."""
        return self._kernels

    def cache_info(self) -> CacheInfo:
        """The counts of its kernel cache."""
        return CacheInfo(*self._native.cache_info())

    def clear_cache(self) -> None:
        """Forgets the prepared kernels, and returns pooled memory to the system."""
        self._native.clear_cache()
        self._native.trim()

    def SetRandSeed(self, seed: int) -> None:
        """Restarts the random numbers. A new device has seed 0."""
        seed = checks.integer("SetRandSeed", "seed", seed, 0, 2**64 - 1)
        current.scope.write(self._random, self._random_state(seed))

    def SetVerbosity(self, verbosity: int) -> None:
        """Above 0, starts timing this device's kernels for `PrintTimeProfiling`; 0 stops."""
        self._verbose = checks.integer("SetVerbosity", "verbosity", verbosity, 0) > 0
        if self._verbose:
            self._profile = Profile()

    def SetSkipIteration(self, skip_iteration: int) -> None:
        """Leaves the next few Model calls, which warm up, out of the timings."""
        self._skipped_calls = checks.integer("SetSkipIteration", "count", skip_iteration, 0)

    def PrintTimeProfiling(self) -> None:
        """Prints the table of the kernels timed since `SetVerbosity(1)`."""
        print(self._profile.table() if self._profile else "No timings: call SetVerbosity(1) first.")

    def id(self) -> int:
        """-1, which is SINGA's number for a CPU."""
        return -1

    def host(self) -> Device:
        """The device itself."""
        return self

    def Reset(self) -> None:
        """Restarts the random numbers from seed 0, and forgets the timings and prepared kernels."""
        self.SetRandSeed(0)
        self._profile = Profile() if self._verbose else None
        self.clear_cache()

    @staticmethod
    def EnableLazyAlloc(enable: bool) -> None:
        """Does nothing, as `enable_lazy_alloc`."""

    def Sync(self) -> None:
        """Does nothing: every op has finished when it returns."""

    def EnableGraph(self, *args: object, **kwargs: object) -> NoReturn:
        """Raises: it is a Model that records a graph."""
        raise NotImplementedError(
            "a device has no graph: a Model records its own, after compile(use_graph=True)"
        )

    RunGraph = ResetGraph = graph_enabled = EnableGraph

    def __repr__(self) -> str:
        return f"Device(threads={self.threads}, precision={self.precision!r}, isa={self.isa!r})"

    def __deepcopy__(self, memo: object) -> Device:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A process has one default device. Another is made anew, with its random state."""
        if self is get_default_device():
            return get_default_device, ()
        settings = self.threads, self.precision, self.kernels, self.cache_info().capacity
        return _restored, (*settings, current.scope.fetch(self._random))

    def _random_state(self, seed: int) -> Value:
        words = np.array([seed, 0], np.uint64).view(np.int32)
        return Value(Spec(words.shape, int32), self, _core.upload(self._native, words))

    def _finish_model_call(self) -> None:
        if self._verbose and self._skipped_calls:
            self._skipped_calls -= 1
            self._profile = Profile()


@functools.cache
def get_default_device() -> Device:
    """The device of tensors made without one."""
    return Device()


def _restored(threads: int, precision: str, kernels: str, capacity: int, words: Any) -> Device:
    device = Device(threads=threads, precision=precision, kernels=kernels, cache_capacity=capacity)
    device._random.value.array = _core.upload(device._native, words)
    return device


def create_cpu_device(
    *,
    threads: int | None = None,
    precision: str = "float32",
    kernels: str = "auto",
    cache_capacity: int | None = None,
) -> Device:
    """The default device if every argument is at its default, else a new one.

    - `threads`: at most 1024. The default is OMP_NUM_THREADS, or else the physical cores that the
      process may use, within its cgroup's quota and shared among the MPI ranks on its host.
    - `precision`: "float32", or "bfloat16" for mixed precision.
    - `kernels`: "auto" for the fastest, or "onednn" for oneDNN's wherever its result is right.
    - `cache_capacity`: how many prepared kernels to keep; 2048 by default.
    """
    if (threads, precision, kernels, cache_capacity) == (None, "float32", "auto", None):
        return get_default_device()
    return Device(
        threads=threads, precision=precision, kernels=kernels, cache_capacity=cache_capacity
    )


def enable_lazy_alloc(enable: bool) -> None:
    """Does nothing: memory always comes from the device's pool when it is needed."""
