"""How many threads a device gets by default, and which cores a rank takes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from kancil import _core
from kancil._server.cgroups import cpu_quota, read
from kancil._server.launch import launch

Cpus = frozenset[int]


class Choice(NamedTuple):
    threads: int
    reason: str
    share: Cpus = frozenset()  # where this rank is to bind itself, if nobody else has


def _cpu_list(text: str) -> Cpus:
    spans = [part.split("-") for part in text.split(",") if part]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _cores(root: Path, cpus: Cpus) -> list[list[Cpus]]:
    """For each NUMA node that has any of these CPUs, its physical cores among them."""
    system = root / "sys/devices/system"
    nodes = [_cpu_list(read(path)) for path in system.glob("node/node*/cpulist")]
    found: dict[int, dict[Cpus, None]] = {}
    for cpu in sorted(cpus):
        siblings = _cpu_list(read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        node = next((i for i, members in enumerate(nodes) if cpu in members), -1)
        found.setdefault(node, {})[siblings & cpus | {cpu}] = None
    return [list(cores) for cores in found.values()]


def _share(nodes: list[list[Cpus]], rank: int, ranks: int) -> list[Cpus]:
    """Ranks get whole nodes if there are enough, and otherwise a part of one node each."""
    if ranks <= len(nodes):
        own = nodes[len(nodes) * rank // ranks : len(nodes) * (rank + 1) // ranks]
        return [core for node in own for core in node]
    guests = [1] * len(nodes)
    for _ in range(ranks - len(nodes)):
        guests[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (guests[i] + 1))] += 1
    seats = [(node, i, n) for node, n in zip(nodes, guests, strict=True) for i in range(n)]
    node, i, n = seats[rank]
    return node[len(node) * i // n : len(node) * (i + 1) // n]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def choose(root: Path, environment: Mapping[str, str], mask: Cpus, launcher_mask: Cpus) -> Choice:
    """For a machine whose /proc and /sys lie under `root`."""
    job, nodes = launch(environment), _cores(root, mask)
    threads, share = sum(map(len, nodes)), Cpus()
    reason = f"{_counted(threads, 'physical core')} in the affinity mask"
    if job.local_size > 1:
        if mask == launcher_mask:
            cores = _share(nodes, job.local_rank, job.local_size)
            fair, share = len(cores), share.union(*cores)
        else:
            # A launcher may bind several ranks to one socket.
            fair = -(-sum(map(len, _cores(root, mask | launcher_mask))) // job.local_size)
        if fair < threads:
            threads, reason = fair, f"{reason}, with {job.local_size} ranks on this host"
    quota = cpu_quota(root)
    if quota is not None and quota / job.local_size < threads:
        threads = int(quota / job.local_size)
        reason = f"a cgroup quota of {quota:g} CPUs"
        reason += f" for {job.local_size} ranks" * (job.local_size > 1)
    requested = environment.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        threads, reason = int(requested), "OMP_NUM_THREADS"
    return Choice(max(threads, 1), reason, share)


def _launcher_mask(marker: str) -> Cpus:
    """Of the nearest ancestor that is not part of this rank, as a wrapper script is."""
    pid = os.getppid()
    while f"\0{marker}=" in "\0" + read(Path(f"/proc/{pid}/environ")):
        pid = int(read(Path(f"/proc/{pid}/stat")).rpartition(")")[2].split()[1])
    return frozenset(os.sched_getaffinity(pid))


def _bind(cpus: Iterable[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


class _Placement:
    """A rank is bound before it first touches a tensor's memory, which so lands on its own node."""

    def __init__(self) -> None:
        self._unbound: Cpus | None = None  # the mask from before this process bound itself
        self._settled = False

    def choice(self) -> Choice:
        # With OMP_PLACES or OMP_PROC_BIND, OpenMP has bound this thread to its first place.
        places = frozenset(_core.openmp_cpus())
        mask = places or self._unbound or frozenset(os.sched_getaffinity(0))
        job = launch(os.environ)
        outer = _launcher_mask(job.marker) if job.local_size > 1 else mask
        choice = choose(Path("/"), os.environ, mask, outer)
        return choice._replace(share=frozenset()) if places else choice

    def make_room(self, choice: Choice, threads: int) -> None:
        """Binds the process to its share, until some device wants more threads than fit there."""
        if threads > len(choice.share):
            if self._unbound:
                _bind(self._unbound)
            self._unbound, self._settled = None, True
        elif not self._settled:
            self._unbound, self._settled = frozenset(os.sched_getaffinity(0)), True
            _bind(choice.share)


placement = _Placement()
