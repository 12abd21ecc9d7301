"""The CPU and memory limits of the process's control groups, version 1 or 2."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNLIMITED = 2**60  # version 1 writes a number beyond this
# "shmem" is the files in /dev/shm and other tmpfs, which unlike the page cache cannot be dropped.
_HELD_V1: tuple[str, ...] = ("total_rss", "total_shmem")
_HELD_V2 = ("anon", "shmem", "slab_unreclaimable", "pagetables", "kernel_stack", "sock")


def read(path: Path) -> str:
    """A file of /proc or /sys. One that this kernel or sandbox does not show reads as empty."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The process's group and those above it, all of whose limits apply."""
    groups = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.split()[0], system.split()[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            shown, point = mount.split()[3:5]
            group = groups.get("" if kind == "cgroup2" else controller, PurePosixPath(shown))
            # A container's mount may show only its own part of the tree.
            inner = group.relative_to(shown) if group.is_relative_to(shown) else PurePosixPath()
            yield from (root / point.lstrip("/") / part for part in (inner, *inner.parents))


def cpu_quota(root: Path) -> float | None:
    """How many CPUs' worth of time the process may use."""
    quotas = []
    for folder in _folders(root, "cpu"):
        old = [read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read(folder / "cpu.max").split() or old
        if quota.isdecimal():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_limits(root: Path) -> list[tuple[int, str, tuple[str, ...]]]:
    """Each limit in bytes, with the file and the fields that count what cannot be reclaimed."""
    found = []
    for folder in _folders(root, "memory"):
        stat = folder / "memory.stat"
        # Past memory.high a process is not killed, but throttled almost to a halt.
        limits = [read(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        # Version 1 tells there the limit of the groups that a container cannot see.
        limits += re.findall(r"^hierarchical_memory_limit (\d+)", read(stat), re.MULTILINE)
        limit = min((int(text) for text in limits if text.isdecimal()), default=_UNLIMITED)
        if limit < _UNLIMITED:
            found.append((limit, str(stat), _HELD_V1 if limits[2] else _HELD_V2))
    return found
