"""This rank's launcher and the other ranks on its host, as /proc shows them without MPI's help."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from kancil._server.cgroups import read
from kancil._server.launch import Launch, launch

_SECONDS_TO_APPEAR = 1  # for a rank to be started, and bound by its wrapper
_PAUSE = 0.05
_BARE_SHELL = re.compile(r"(\S*/)?-?(ba|da|t?c|k|z|fi)?sh( -\S+)* ?")


def _read(pid: int, name: str) -> str:
    return read(Path(f"/proc/{pid}/{name}"))


def _parent(pid: int) -> int:
    """0 for a process that has ended, or whose parent is hidden."""
    state, parent, *_ = _read(pid, "stat").rpartition(")")[2].split() or ["Z", "0"]
    return 0 if state == "Z" else int(parent)


def _variable(pid: int, name: str) -> str | None:
    found = re.search(f"(?:^|\0){name}=([^\0]*)", _read(pid, "environ"))
    return found[1] if found else None


def _task(job: Launch) -> int:
    """The process that the launcher started: this one, or a wrapper or shell above it."""
    pid = os.getpid()
    while _variable(_parent(pid), job.marker) is not None:
        pid = _parent(pid)
    return pid


def launcher(job: Launch) -> int:
    return _parent(_task(job))


def command(pid: int) -> str:
    return _read(pid, "cmdline").replace("\0", " ")


def _prompts(pid: int) -> bool:
    """A shell that reads a pipe is running a script, which srun gives to every task."""
    with contextlib.suppress(OSError):
        terminal = os.readlink(f"/proc/{pid}/fd/0").startswith("/dev/pts/")
        return terminal and bool(_BARE_SHELL.fullmatch(command(pid)))
    return False


def job_environment() -> Mapping[str, str]:
    """What is typed into the shell of `srun --pty bash` runs once, whatever the number of tasks."""
    job = launch(os.environ)
    if job.marker.startswith("SLURM_") and _prompts(_task(job)):
        return {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "PMI"))}
    return os.environ


def _families(job: Launch) -> list[list[int]]:
    """Each living child of the launcher, followed by its descendants."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        children[_parent(pid)].append(pid)

    def family(pid: int) -> Iterator[int]:
        yield pid
        for child in children[pid]:
            yield from family(child)

    top = launcher(job)
    return [list(family(pid)) for pid in children[top]] if top else []


def _masks(job: Launch) -> dict[int, set[int]]:
    """By local rank, the smallest affinity mask among its processes."""
    masks: dict[int, set[int]] = {}
    for pid in (pid for family in _families(job) for pid in family):
        if (rank := _variable(pid, job.marker)) and rank.isdecimal():
            with contextlib.suppress(ProcessLookupError):
                mask = os.sched_getaffinity(pid)
                masks[int(rank)] = min(mask, masks.get(int(rank), mask), key=len)
    return masks


def sharers(job: Launch, mask: frozenset[int], launcher_mask: frozenset[int]) -> list[int]:
    """The local ranks that are confined to `mask` or a part of it; none if that is unknown."""
    deadline, ranks = time.monotonic() + _SECONDS_TO_APPEAR, range(job.local_size)
    masks: dict[int, set[int]] = {}
    while True:
        masks |= _masks(job) | {job.local_rank: set(mask)}
        seen = all(rank in masks for rank in ranks)
        if (seen and launcher_mask not in masks.values()) or time.monotonic() > deadline:
            break
        time.sleep(_PAUSE)
    # Those that have ended already had this mask too, if one command gave it to all.
    top = launcher(job)
    alike = re.search("taskset|numactl", command(top) + command(_parent(top)))
    return [rank for rank in ranks if masks.get(rank, mask) <= mask] if seen or alike else []


def await_neighbours(job: Launch) -> bool:
    """Returns once the host's ranks have all loaded MPI, or False if one has exited instead.

    MPICH's launcher does not mind such an exit, and would leave the others in MPI_Init for ever.
    """
    if job.local_size == 1 or "pmi_proxy" not in _read(launcher(job), "comm"):
        return True
    deadline, doubted = time.monotonic() + 2 * _SECONDS_TO_APPEAR, 0.0
    while True:
        families = _families(job)
        if len(families) >= job.local_size:
            deadline = 0
            maps = [[_read(pid, "maps") for pid in family] for family in families]
            unloaded = [texts for texts in maps if not any("/mpi4py/MPI" in t for t in texts)]
            # Maps that cannot be read get the benefit of the doubt, but not at once, since those
            # of a process that is exiting are empty too.
            doubted = doubted + _PAUSE if all("" in texts for texts in unloaded) else 0
            if not unloaded or doubted > _SECONDS_TO_APPEAR:
                return True
        elif time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE)
