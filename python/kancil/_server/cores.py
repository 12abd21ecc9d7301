"""How many threads a device gets by default, and which cores a rank takes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kancil._server.cgroups import cpu_quota, read
from kancil._server.launch import launch

Cpus = frozenset[int]

# Open MPI's options and parameters, and the commands, by which a user says where ranks run.
_BINDING = re.compile(
    r"bind-to|binding_policy|:pe[=-]|cpu[-_](set|list)|cpus[-_]per|rank_?file| -rf "
    r"|taskset|numactl|hwloc-bind",
    re.IGNORECASE,
)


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


def _count(root: Path, cpus: Cpus) -> int:
    return sum(map(len, _cores(root, cpus)))


def seats(root: Path, cpus: Cpus, order: Sequence[int]) -> list[list[int]]:
    """The CPUs of each core, beginning with the cores that `order` names."""
    core_of = {cpu: core for node in _cores(root, cpus) for core in node for cpu in core}
    cores = dict.fromkeys(core_of[cpu] for cpu in (*order, *core_of) if cpu in core_of)
    return [sorted(core) for core in cores]


def bound_unasked(
    root: Path, environment: Mapping[str, str], mask: Cpus, launcher_mask: Cpus, command: str
) -> bool:
    """Whether it is Open MPI's default, a core or a socket for each rank, that idles cores."""
    job = launch(environment)
    if not job.marker.startswith("OMPI_"):
        return False
    # Version 4 hands its options to the ranks, and version 5 only shows them in its command line.
    options = [f"{k}={v}" for k, v in environment.items() if v and "_MCA_" in k]
    if _BINDING.search(" ".join([command, environment.get("OMPI_COMMAND", ""), *options])):
        return False
    own, given = _cores(root, mask), _cores(root, launcher_mask)
    count = sum(map(len, own))
    usual = count == 1 or all(node in given for node in own)
    return usual and count * job.local_size < sum(map(len, given))


def choose(
    root: Path,
    environment: Mapping[str, str],
    mask: Cpus,
    launcher_mask: Cpus,
    sharers: Sequence[int] = (),
) -> Choice:
    """For a machine whose /proc and /sys lie under `root`.

    `sharers` are the local ranks, this one among them, that are known to be confined to `mask`.
    """
    job, nodes = launch(environment), _cores(root, mask)
    threads, share = sum(map(len, nodes)), Cpus()
    reason = f"{_counted(threads, 'physical core')} in the affinity mask"
    if job.local_size > 1:
        sharers = range(job.local_size) if mask == launcher_mask else sharers
        if sharers:
            cores = _share(nodes, sharers.index(job.local_rank), len(sharers))
            fair, share = len(cores), share.union(*cores)
        else:
            # A launcher may bind several ranks to one socket.
            fair = -(-_count(root, mask | launcher_mask) // job.local_size)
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
