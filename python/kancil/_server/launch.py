"""What an MPI launcher or Slurm has told this process about its job."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple


class Launch(NamedTuple):
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    marker: str = ""  # the variable with the local rank, which the launcher itself has not


# Each launcher's variables for the first three fields.
_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
)
_SLURM = ("SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID")


def in_job(environment: Mapping[str, str]) -> bool:
    """Whether there may be other ranks. Some launchers tell how many only to the MPI library."""
    job = launch(environment)
    if job.marker:
        return job.size > 1
    return any(name in environment for name in ("PMI_RANK", "PMI_ID", "PMIX_RANK"))


def launch(environment: Mapping[str, str]) -> Launch:
    for names in _VARIABLES:
        if all(name in environment for name in names):
            size, local_rank, local_size = (int(environment[name]) for name in names)
            return Launch(size, local_rank, local_size, names[1])
    if not all(name in environment for name in _SLURM):
        return Launch()
    tasks, local_task, per_node, node = (environment[name] for name in _SLURM)
    # "2(x3),1" is three nodes with two tasks each, then one with one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node)
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    return Launch(int(tasks), int(local_task), counts[int(node)], _SLURM[1])
