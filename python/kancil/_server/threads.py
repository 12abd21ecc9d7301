"""Moves this process, and its threads, to the cores that `choose` gives it."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from kancil import _core
from kancil._server import processes
from kancil._server.cores import Choice, Cpus, bound_unasked, choose, seats
from kancil._server.launch import launch

_ROOT = Path("/")


def _own_mask() -> Cpus:
    # With OMP_PLACES or OMP_PROC_BIND, OpenMP has bound this thread to its first place.
    return frozenset(_core.openmp_cpus() or os.sched_getaffinity(0))


def _allowed(cpus: Cpus) -> Cpus:
    """Those of the CPUs that the kernel lets this process move to."""
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cpus)
    except OSError:
        return frozenset(before)
    allowed = frozenset(os.sched_getaffinity(0))
    os.sched_setaffinity(0, before)
    return allowed


def _bind(cpus: Cpus) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.sched_setaffinity(int(thread), cpus)


class _Placement:
    """A rank is bound before it first touches a tensor's memory, which so lands on its own node."""

    def __init__(self) -> None:
        self._cpus = Cpus()  # where this process has put itself
        self._outgrown = False

    @functools.cached_property
    def _in_job(self) -> tuple[Cpus, Cpus, Sequence[int]] | None:
        """`choose`'s masks and sharers, from before any rank's own binding."""
        environment, mask = processes.job_environment(), _own_mask()
        job = launch(environment)
        if not job.marker:
            return None
        launcher = processes.launcher(job)
        given = frozenset(os.sched_getaffinity(launcher)) if launcher else mask
        if bound_unasked(_ROOT, environment, mask, given, processes.command(launcher)):
            allowed = _allowed(given)
            if len(allowed) * job.local_size < len(given):
                warnings.warn(
                    f"Open MPI has bound this rank to {len(mask)} of the job's {len(given)} CPUs, "
                    "and the system does not let it take its share: give mpiexec --bind-to none",
                    RuntimeWarning,
                    stacklevel=6,
                )
            return allowed, given, ()
        if job.local_size == 1:
            return None
        return mask, given, () if mask == given else processes.sharers(job, mask, given)

    def choice(self) -> Choice:
        mask = _own_mask()
        return choose(_ROOT, processes.job_environment(), *self._in_job or (mask, mask, ()))

    def make_room(self, choice: Choice, threads: int) -> None:
        """Binds the process to its share, until some device wants more threads than fit there."""
        whole = self._in_job[0] if self._in_job else _own_mask()
        self._outgrown |= threads > len(choice.share)
        cpus = whole if self._outgrown else choice.share
        if places := _core.openmp_cpus():
            _core.set_seats(seats(_ROOT, cpus, places))
        elif self._in_job and cpus != (self._cpus or _own_mask()):
            _bind(cpus)
        self._cpus = cpus

    def cpus(self) -> Cpus:
        """The CPUs of the whole process, of which OpenMP may have left this thread only one."""
        return self._cpus if self._cpus and _core.openmp_cpus() else _own_mask()

    def roam(self) -> None:
        """Frees a new thread from the one core that it may have inherited."""
        if _core.openmp_cpus():
            os.sched_setaffinity(0, self.cpus())


placement = _Placement()
