"""A step's critical path, from each thread's CPU time. It needs `stretches.cpp` preloaded."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.networks import LEARNING_RATE, MOMENTUM, NETWORKS
from benchmarks.ours import networks
from benchmarks.report import Row
from benchmarks.worker import Step
from kancil import _core, device, opt, profiler, tensor

_STRETCH = np.dtype([("phase", np.int32), ("thread", np.int32), ("seconds", np.float64)])
_SERIAL, _WAKING = -1, -2

Table = NDArray[np.float64]
Run = tuple[str, _core.Kernel, float, float]  # with its first phase, and the one after its last


def training(name: str, batch: int, threads: int, rounds: int) -> list[list[Row]]:
    network = replace(NETWORKS[name], shape=(batch, *NETWORKS[name].shape[1:]))

    def step(count: int) -> Step:
        dev = device.create_cpu_device(threads=count)
        if dev.threads != count:
            raise RuntimeError(f"OpenMP allows {dev.threads} threads, not {count}")
        x, target = (tensor.from_numpy(array, dev) for array in network.batch())
        net = networks.build(name)
        net.set_optimizer(opt.SGD(LEARNING_RATE, MOMENTUM))
        net.compile([x], is_train=True, use_graph=True)
        return lambda: net(x, target)

    return kernel_costs([(step(count), count) for count in (1, threads)], rounds)


def kernel_costs(steps: Sequence[tuple[Step, int]], rounds: int) -> list[list[Row]]:
    """For each step and its threads, the costs of each kernel and of all that lies outside them.

    The steps take turns, since a machine's speed drifts.
    """
    for step, _ in steps:
        step()
    turns = [[_observed(*each) for each in steps] for _ in range(rounds)]
    return [_by_kernel(*zip(*own, strict=True)) for own in zip(*turns, strict=True)]


def _observed(step: Step, threads: int) -> tuple[Table, list[Run]]:
    runs: list[Run] = []
    with profiler.profile() as profile:
        # Describing the kernels here would count as serial work.
        profile._add = lambda *run: runs.append(run)
        _take_stretches()
        step()
        return _by_phase(_take_stretches(), threads), runs


def _by_kernel(tables: Sequence[Table], runs: Sequence[list[Run]]) -> list[Row]:
    table, alike = np.stack(tables), defaultdict(list)
    # Updates that run side by side have shares of their phases. The first stands for them all.
    leading = [run for run in runs[0] if run[2].is_integer()]
    ends = [run[3] for run in runs[0] if run[3].is_integer()]
    for (name, kernel, start, _), end in zip(leading, ends, strict=True):
        alike[name, kernel, int(end) - int(start)].append(np.arange(int(start), int(end)))
    rows, outside = [], np.ones(table.shape[1], bool)
    for (name, kernel, _), phases in alike.items():
        outside[phases] = False
        shapes = " ".join("x".join(map(str, x.shape)) or "()" for x in kernel.inputs[:2])
        moved = len(phases) * sum(x.bytes for x in kernel.inputs + kernel.outputs)
        names = {"kernel": f"{name} {shapes}", "implementation": kernel.implementation}
        rows.append(names | {"bytes": moved} | _costs(table[:, phases]))
    rest = {"kernel": "outside kernels", "implementation": "", "bytes": 0}
    return [*rows, rest | _costs(table[:, None, outside])]


def _costs(table: Table) -> Row:
    """Seconds of `serial` work, of parallel `work`, and of that on the `longest` path.

    The table has rounds, runs of one kernel, their phases, and a phase's row. Disturbances only add
    time, so each phase counts as in its fastest round. The longest of many short stretches would
    still collect them, so a thread's share of a phase comes from its least time in any run.
    """
    parallel = table[..., :_WAKING]
    work, least = parallel.sum(axis=-1).min(axis=0), parallel.min(axis=(0, 1))
    largest_share = least.max(axis=-1) / np.maximum(least.sum(axis=-1), 1e-12)
    return {
        "runs": table.shape[1],
        "serial": table[..., _SERIAL].min(axis=0).sum(),
        "work": work.sum(),
        "longest": (work * largest_share).sum(),
        "barriers": table[0, ..., _WAKING].sum(),
    }


def stay_on_one_cpu() -> None:
    """Threads then take long turns, and none shares a core or the memory bus with another."""
    os.sched_setaffinity(0, [ctypes.CDLL(None).sched_getcpu()])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


_take = ctypes.CDLL(None).take_stretches
_take.restype = ctypes.c_void_p


def _take_stretches() -> NDArray[Any]:
    """They last until the next call."""
    count = ctypes.c_size_t()
    address = _take(ctypes.byref(count))
    memory = (ctypes.c_char * (count.value * _STRETCH.itemsize)).from_address(address)
    return np.frombuffer(memory, _STRETCH)


def _by_phase(stretches: NDArray[Any], threads: int) -> Table:
    """A row for each phase: each thread's seconds, then its barriers, then its serial seconds."""
    phase, thread = stretches["phase"], stretches["thread"]
    table = np.zeros((phase.max() + 1, threads + 2))
    table[phase, thread] = stretches["seconds"]
    if threads > 1:
        table[phase[thread >= 0], _WAKING] = 1
        table[phase[thread == _WAKING], _WAKING] = 2
    return table
