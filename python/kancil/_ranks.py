"""The processes of an MPI job, and the sums that they take together."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
import time
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kancil._extras import require
from kancil._server import processes
from kancil._server.launch import in_job, launch


class Exchange:
    """A sum under way. This one, in a world of one, has nothing to wait for."""

    def wait(self) -> None:
        """Returns when the array holds the sum."""


class World:
    """A job of one process."""

    size, rank, local_rank = 1, 0, 0

    def start_sum(self, array: NDArray[Any], what: str) -> Exchange:
        """Starts to replace `array` with its sum over the ranks, which must agree on `what`."""
        return Exchange()

    def sum(self, array: NDArray[Any], what: str) -> NDArray[Any]:
        self.start_sum(array, what).wait()
        return array

    def gather(self, array: NDArray[Any], what: str) -> NDArray[Any]:
        """Every rank's array, along a new first axis."""
        table = np.zeros((self.size, *array.shape), array.dtype)
        table[self.rank] = array
        return self.sum(table, what)

    def from_first(self, array: NDArray[Any], what: str) -> NDArray[Any]:
        """Rank 0's array, bit for bit."""
        bits = np.array(array, order="C").reshape(-1).view(np.uint8) * (self.rank == 0)
        return self.sum(bits, what).view(array.dtype).reshape(array.shape)

    def abort(self) -> None:
        """Ends the other ranks, if any, and with them this one."""


class _MpiExchange(Exchange):
    def __init__(self, world: _MpiWorld, array: NDArray[Any], what: str) -> None:
        self._world, self._array, self._what = world, array, what
        self._number = world.started
        mpi, code = world.mpi, zlib.crc32(f"{what} {array.shape} {array.dtype}".encode())
        self._codes = np.array([code, -code])
        self._check = world.communicator.Iallreduce(mpi.IN_PLACE, self._codes, mpi.MAX)
        self._sum: Any = None

    def advance(self) -> bool:
        """Starts the sum once the ranks are known to agree on it; False until then."""
        if self._sum is None:
            if not self._check.Test():
                return False
            if self._codes.sum():
                raise RuntimeError(
                    f"the ranks are out of step: rank {self._world.rank} is summing {self._what}, "
                    "but another is not. All must run the same layers and optimizers in one order"
                )
            self._sum = self._world.data.Iallreduce(self._world.mpi.IN_PLACE, self._array)
        return True

    def done(self) -> bool:
        return self._sum is not None and bool(self._sum.Test())

    def wait(self) -> None:
        # Polling lets Ctrl-C through, and notices a rank that has left.
        while not self.done():
            self._world.progress()
            self._world.require_peer(self._number, self._what)
            os.sched_yield()
        self._world.progress()


class _MpiWorld(World):
    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        self.communicator, self.data = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.size, self.rank = self.communicator.size, self.communicator.rank
        self.local_rank = self.communicator.Split_type(mpi.COMM_TYPE_SHARED).rank
        self.started = 0
        self._pending: list[_MpiExchange] = []  # MPI writes their arrays until they are done
        # A rank that exits tells the next one how many sums it took part in.
        self._peer, self._peer_count = (self.rank - 1) % self.size, np.zeros(1, np.int64)
        self._farewell = self.communicator.Irecv(self._peer_count, self._peer)
        self._pid = os.getpid()
        atexit.register(self._leave)
        _end_job_on_errors()

    def start_sum(self, array: NDArray[Any], what: str) -> Exchange:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"a child made by fork is not a rank, so it cannot sum {what}: train in the parent"
            )
        self.started += 1
        exchange = _MpiExchange(self, array, what)
        self._pending.append(exchange)
        self.progress()
        return exchange

    def progress(self) -> None:
        for exchange in self._pending:
            if not exchange.advance():
                break
        self._pending = [exchange for exchange in self._pending if not exchange.done()]

    def require_peer(self, number: int, what: str) -> None:
        if self._farewell.Test() and self._peer_count[0] < number:
            raise RuntimeError(
                f"rank {self._peer} has exited, but rank {self.rank} needs it to sum {what}"
            )

    def abort(self) -> None:
        _end_job()

    def _leave(self) -> None:
        if os.getpid() != self._pid or self.mpi.Is_finalized():
            return
        if self._pending:
            print(f"rank {self.rank} is exiting in the middle of a sum", file=sys.stderr)
            self.abort()
        self.communicator.Send(np.array([self.started]), (self.rank + 1) % self.size)
        self._farewell.Wait()


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _end_job() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    time.sleep(1)  # or the launcher drops the output that says why
    if mpi := _running_mpi():
        mpi.COMM_WORLD.Abort(1)
    # After a mere exit, MPICH's launcher would let the others wait for ever for this rank to join.
    os.kill(os.getpid(), signal.SIGKILL)


def _at_prompt() -> bool:
    """Whether the process outlives an uncaught exception."""
    return hasattr(sys, "ps1") or bool(sys.flags.inspect)


def _end_job_on_errors() -> None:
    report, pid = sys.excepthook, os.getpid()

    def report_and_end(*error: Any) -> None:
        try:
            report(*error)
        finally:
            if os.getpid() == pid and not _at_prompt():
                _end_job()

    sys.excepthook = report_and_end


def _started_mpi() -> Any:
    """mpi4py would finalize MPI at the exit of a forked child too, where that never returns."""
    if "mpi4py.MPI" in sys.modules:
        return sys.modules["mpi4py.MPI"]
    require("mpi4py", "mpi").rc(initialize=False, finalize=False)
    try:
        mpi, pid = require("mpi4py.MPI", "mpi"), os.getpid()
    except RuntimeError as error:
        raise OSError(
            "mpi4py found no MPI library: load your cluster's, or run pip install mpich"
        ) from error
    if not mpi.Is_initialized():
        if not processes.await_neighbours(launch(os.environ)):
            print("another rank on this host has exited before it joined the job", file=sys.stderr)
            _end_job()
        mpi.Init_thread()

    @atexit.register
    def finalize() -> None:
        if os.getpid() == pid and not mpi.Is_finalized():
            mpi.Finalize()

    return mpi


@functools.cache
def world() -> World:
    """The first call joins the job, and so must be made by every rank."""
    environment = processes.job_environment()
    if not in_job(environment) and "mpi4py.MPI" not in sys.modules:
        return World()
    mpi, expected = _started_mpi(), launch(environment).size
    if mpi.COMM_WORLD.size < expected:
        raise RuntimeError(
            f"{expected} ranks were launched, but MPI sees {mpi.COMM_WORLD.size}: mpi4py must load "
            "the MPI library that the launcher belongs to, and srun needs its --mpi option"
        )
    return _MpiWorld(mpi) if mpi.COMM_WORLD.size > 1 else World()


def joined_rank() -> int:
    """0 until this process has joined a job."""
    return world().rank if world.cache_info().currsize else 0


@atexit.register
def _end_job_joined_by_hand(pid: int = os.getpid()) -> None:
    """After an uncaught exception, mpi4py would wait for the others in order to finalize."""
    failed = hasattr(sys, "last_value") and not _at_prompt() and os.getpid() == pid
    if failed and (mpi := _running_mpi()) and mpi.COMM_WORLD.size > 1:
        _end_job()
