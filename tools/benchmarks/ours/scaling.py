"""A step's critical path, from each thread's CPU time. It needs `stretches.cpp` preloaded."""

import ctypes
import os
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.networks import LEARNING_RATE, MOMENTUM, NETWORKS
from benchmarks.ours import networks
from benchmarks.worker import Step
from kancil import device, opt, profiler, tensor

_STRETCH = np.dtype([("phase", np.int32), ("thread", np.int32), ("seconds", np.float64)])
_SERIAL, _WAKING = -1, -2

# Seconds of `serial` work, of parallel `work` on all threads, and of that on the `longest` path;
# and the number of `barriers`.
Costs = dict[str, float]


def training(name: str, batch: int, threads: int, rounds: int) -> list[dict[str, Any]]:
    network = replace(NETWORKS[name], shape=(batch, *NETWORKS[name].shape[1:]))
    dev = device.create_cpu_device(threads=threads)
    if dev.threads != threads:
        raise RuntimeError(f"OpenMP allows {dev.threads} threads, not {threads}")
    x, target = (tensor.from_numpy(array, dev) for array in network.batch())
    net = networks.build(name)
    net.set_optimizer(opt.SGD(LEARNING_RATE, MOMENTUM))
    net.compile([x], is_train=True, use_graph=True)
    return kernel_costs(lambda: net(x, target), threads, rounds)


def kernel_costs(step: Step, threads: int, rounds: int) -> list[dict[str, Any]]:
    """The costs of each kind of kernel in a step, and last of all that lies outside kernels."""
    step()
    runs: list[tuple[Any, ...]] = []
    tables = []
    for _ in range(rounds):
        runs.clear()
        with profiler.profile() as profile:
            # Describing the kernels would count as serial work, so it waits.
            profile._add = lambda *run: runs.append(run)  # type: ignore[method-assign, assignment]
            _take_stretches()
            step()
            tables.append(_by_phase(_take_stretches(), threads))
    # Disturbances only add time, and the longest of many stretches would collect them.
    table = np.min(tables, axis=0)

    described = profiler.Profile()
    for run in runs:
        described._add(*run)
    kinds = defaultdict(list)
    for run in described.steps:
        shapes = " ".join("x".join(map(str, shape)) or "()" for shape in run.shapes[:2])
        kinds[f"{run.kernel} {shapes}", run.implementation].append(run)
    rows, outside = [], np.ones(len(table), bool)
    for (kernel, implementation), alike in kinds.items():
        phases = np.concatenate([int(run.start) + np.arange(int(run.seconds)) for run in alike])
        outside[phases] = False
        facts = {"runs": len(alike), "bytes": sum(run.bytes for run in alike)}
        names = {"kernel": kernel, "implementation": implementation}
        rows.append(names | facts | _costs(table[phases]))
    rest = {"kernel": "outside kernels", "implementation": "", "runs": 1, "bytes": 0}
    return [*rows, rest | _costs(table[outside])]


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


def _by_phase(stretches: NDArray[Any], threads: int) -> NDArray[np.float64]:
    """A row for each phase: each thread's seconds, then its barriers, then its serial seconds."""
    phase, thread = stretches["phase"], stretches["thread"]
    table = np.zeros((phase.max() + 1, threads + 2))
    table[phase, thread] = stretches["seconds"]
    if threads > 1:
        table[phase[thread >= 0], _WAKING] = 1
        table[phase[thread == _WAKING], _WAKING] = 2
    return table


def _costs(table: NDArray[np.float64]) -> Costs:
    parallel = table[:, :_WAKING]
    return {
        "serial": table[:, _SERIAL].sum(),
        "work": parallel.sum(),
        "longest": parallel.max(axis=1).sum(),
        "barriers": table[:, _WAKING].sum(),
    }
