"""The default thread count, on described machines and on this one."""

import ast
import os
import sys
import textwrap
from pathlib import Path

import pytest

from kancil._server.cores import bound_unasked, choose, seats
from kancil._server.launch import launch
from server.machines import cgroup, machine, write
from server.processes import mpiexec, python, run


def set_quota(folder, version, quota):
    if version == 2:
        write(folder, "cpu.max", f"{quota or 'max'} 100000")
    else:
        write(folder, "cpu.cfs_quota_us", quota or -1)
        write(folder, "cpu.cfs_period_us", 100000)


def ranks(rank, count):
    return {"PMI_SIZE": str(2 * count), "MPI_LOCALRANKID": str(rank), "MPI_LOCALNRANKS": str(count)}


def test_hyperthreads_do_not_count(tmp_path):
    cpus = machine(tmp_path, 2, 64)
    assert choose(tmp_path, {}, cpus, cpus) == (
        128,
        "128 physical cores in the affinity mask",
        set(),
    )
    for mask, threads in (({0, 1}, 2), ({0, 128}, 1), ({0, 129, 255}, 3)):
        assert choose(tmp_path, {}, frozenset(mask), cpus).threads == threads


def test_without_a_topology_each_cpu_is_a_core(tmp_path):
    cpus = frozenset(range(6))
    assert choose(tmp_path, {}, cpus, cpus).threads == 6


@pytest.mark.parametrize("version", [1, 2])
def test_a_quota_caps_the_threads_unless_the_user_says_otherwise(tmp_path, version):
    cpus, folder = machine(tmp_path, 2, 192, smt=1), cgroup(tmp_path, version)
    for quota, threads in ((800000, 8), (150000, 1), (50000, 1), (None, 384)):
        set_quota(folder, version, quota)
        choice = choose(tmp_path, {}, cpus, cpus)
        assert choice.threads == threads
        assert ("quota" in choice.reason) == bool(quota)
        assert choose(tmp_path, {"OMP_NUM_THREADS": "12,2"}, cpus, cpus)[:2] == (
            12,
            "OMP_NUM_THREADS",
        )
    set_quota(folder, version, 800000)
    assert choose(tmp_path, {}, frozenset({3, 4}), cpus).threads == 2
    assert choose(tmp_path, ranks(1, 2), cpus, cpus).threads == 4


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("shown", "inner"), [("/", "pod/app"), ("/pod", "app")])
def test_the_limits_of_enclosing_groups_apply(tmp_path, version, shown, inner):
    cpus, folder = machine(tmp_path, 1, 16), cgroup(tmp_path, version, "/pod/app", shown)
    own = folder / inner
    set_quota(own, version, 600000)
    set_quota(own.parent, version, 300000)
    assert choose(tmp_path, {}, cpus, cpus).threads == 3


@pytest.mark.parametrize(
    ("count", "threads"),
    [(2, [64, 64]), (3, [32, 32, 64]), (4, [32] * 4), (6, [21, 21, 22] * 2), (16, [8] * 16)],
)
def test_unbound_ranks_divide_the_cores_by_node(tmp_path, count, threads):
    cpus = machine(tmp_path, 2, 64)
    choices = [choose(tmp_path, ranks(rank, count), cpus, cpus) for rank in range(count)]
    assert [choice.threads for choice in choices] == threads
    assert sorted(cpu for choice in choices for cpu in choice.share) == sorted(cpus)
    for choice in choices:
        assert len({cpu % 128 // 64 for cpu in choice.share}) == 1
        assert len({cpu % 128 for cpu in choice.share}) == choice.threads


def test_few_ranks_get_whole_nodes_and_too_many_get_a_thread(tmp_path):
    cpus = machine(tmp_path, 4, 2, smt=1)
    assert choose(tmp_path, ranks(1, 2), cpus, cpus).share == {4, 5, 6, 7}
    assert {choose(tmp_path, ranks(i, 11), cpus, cpus).threads for i in range(11)} == {1}


def test_bound_ranks_stay_where_they_are(tmp_path):
    cpus, socket = machine(tmp_path, 2, 64, smt=1), frozenset(range(64))
    for count, mask, threads in ((2, socket, 64), (4, socket, 32), (2, frozenset({5, 6}), 2)):
        choice = choose(tmp_path, ranks(0, count), mask, cpus)
        assert (choice.threads, choice.share) == (threads, set())


def test_ranks_that_are_confined_together_divide_their_cores(tmp_path):
    cpus, mask = machine(tmp_path, 2, 64, smt=1), frozenset(range(16))
    choices = [choose(tmp_path, ranks(rank, 4), mask, cpus, range(4)) for rank in range(4)]
    assert [c.threads for c in choices] == [4] * 4
    assert [cpu for c in choices for cpu in sorted(c.share)] == list(range(16))
    assert choose(tmp_path, ranks(3, 4), mask, cpus, [1, 3]).share == set(range(8, 16))
    assert choose(tmp_path, ranks(3, 4), mask, cpus, [3]).threads == 16


def open_mpi(rank, count, **others):
    told = {"SIZE": count, "LOCAL_RANK": rank, "LOCAL_SIZE": count}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in told.items()} | others


def test_open_mpis_default_binding_is_told_from_the_users(tmp_path):
    cpus = machine(tmp_path, 4, 32)
    core, node = frozenset({1, 129}), frozenset([*range(32), *range(128, 160)])

    def unasked(mask, count, options="", **others):
        return bound_unasked(
            tmp_path, open_mpi(0, count, **others), mask, cpus, f"mpirun {options}"
        )

    assert unasked(core, 1) and unasked(core, 2, "--map-by node train.py --type=a")
    assert unasked(node, 3)
    assert not unasked(node, 4) and not unasked(frozenset(range(4)), 2)
    for options in ("--bind-to core", "--map-by slot:PE=1", "--cpu-set 1,2", "taskset -c 1"):
        assert not unasked(core, 2, options)
    assert not unasked(core, 2, OMPI_MCA_hwloc_base_binding_policy="core")
    assert not unasked(node, 2, OMPI_COMMAND="numactl")
    assert not bound_unasked(tmp_path, ranks(0, 2), core, cpus, "")


def test_a_seat_is_a_whole_core_in_the_order_of_the_places(tmp_path):
    machine(tmp_path, 1, 4)
    found = seats(tmp_path, frozenset({0, 4, 1, 5, 2}), [1, 5, 3, 7, 0, 4])
    assert found == [[1, 5], [0, 4], [2]]


def test_launchers_are_recognized():
    assert launch(open_mpi(1, 4, OMPI_COMM_WORLD_SIZE="8"))[:3] == (8, 1, 4)
    slurm = {
        "SLURM_STEP_NUM_TASKS": "7",
        "SLURM_LOCALID": "0",
        "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    }
    assert [launch(slurm | {"SLURM_NODEID": node}).local_size for node in "023"] == [2, 2, 1]
    assert launch({"SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}).size == 1


THREADS = "from kancil import device; print(device.get_default_device().threads)"


def test_openmp_binding_does_not_shrink_the_default():
    assert python(THREADS, OMP_PROC_BIND="true") == python(THREADS)


def test_this_process_follows_its_mask():
    pin = f"import os; os.sched_setaffinity(0, {{{min(os.sched_getaffinity(0))}}}); "
    assert python(pin + THREADS) == "1"
    assert python(pin + THREADS, OMP_NUM_THREADS="3") == "3"


CPUS = sorted(os.sched_getaffinity(0))
# Prints the threads, then the CPUs of each of the team's threads.
TEAM = """
import os, threading
from concurrent.futures import ThreadPoolExecutor
from kancil import device, tensor
from kancil._server.threads import placement

def team(threads=None):
    before = set(os.listdir("/proc/self/task"))
    dev = device.create_cpu_device(threads=threads)
    tensor.ones((10**6,), dev) * 2
    workers = set(os.listdir("/proc/self/task")) - before
    return [dev.threads, *(sorted(os.sched_getaffinity(int(t))) for t in [0, *workers])]

def say(*words):
    os.write(1, f"{list(words)}\\n".encode())
"""


@pytest.fixture
def two_cores():
    """Confines this thread, and so its children, to one CPU of each of two cores."""
    cores = seats(Path("/"), frozenset(CPUS), [])
    if len(cores) < 2 or int(python(THREADS)) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, cpus := [core[0] for core in cores[:2]])
    yield cpus
    os.sched_setaffinity(0, CPUS)


def said(done):
    assert done.returncode == 0, done.stderr
    return sorted(map(ast.literal_eval, done.stdout.splitlines()))


def alone(code, *wrapper, **variables):
    return run(*wrapper, sys.executable, "-c", TEAM + textwrap.dedent(code), **variables)


def test_a_rank_leaves_the_core_that_open_mpi_gave_it(two_cores):
    a, b = two_cores
    pinned, code = ("taskset", "-c", str(a)), "say(*team())"
    assert said(alone(code, *pinned, **open_mpi(0, 1))) == [[2, [a, b], [a, b]]]
    assert said(alone(code, *pinned, **open_mpi(0, 1, OMP_PROC_BIND="true"))) == [[2, [a], [b]]]
    asked = open_mpi(0, 1, OMPI_MCA_hwloc_base_binding_policy="core")
    assert said(alone(code, *pinned, **asked)) == [[1, [a]]]
    held = alone(f"os.sched_setaffinity = lambda *_: None; {code}", *pinned, **open_mpi(0, 1))
    assert said(held) == [[1, [a]]]
    assert "--bind-to none" in held.stderr


def test_bound_threads_of_two_ranks_get_a_core_each(two_cores):
    done = mpiexec(2, "-c", TEAM + "say(*team())", OMP_PROC_BIND="true")
    assert said(done) == [[1, [cpu]] for cpu in two_cores]


def test_bound_threads_skip_a_cores_second_place_and_decoders_roam(two_cores):
    a, b = two_cores
    code = """
    found = team()
    with ThreadPoolExecutor(1, initializer=placement.roam) as pool:
        say(*found, sorted(pool.submit(os.sched_getaffinity, 0).result()), len(placement.cpus()))
    """
    places = f"{{{a}}},{{{a}}},{{{b}}},{{{b}}}"
    assert said(alone(code, OMP_PLACES=places, OMP_PROC_BIND="close")) == [[2, [a], [b], [a, b], 2]]


def test_the_bound_teams_of_two_python_threads_get_a_core_each(two_cores):
    code = "say(*team(1)); say(*ThreadPoolExecutor(1).submit(team, 1).result())"
    assert said(alone(code, OMP_PROC_BIND="true")) == [[1, [cpu]] for cpu in two_cores]


@pytest.mark.parametrize(("second", "sharers"), [(0, [[0, 1], [0, 1]]), (1, [[0], [1]])])
def test_ranks_see_who_shares_their_cpus(two_cores, second, sharers):
    code = TEAM + "from kancil import opt; say(*placement._in_job[2]); opt.DistOpt()"
    a, b = (["-n", "1", "taskset", "-c", str(two_cores[i])] for i in (0, second))
    launcher, rank = Path(sys.executable).with_name("mpiexec"), [sys.executable, "-c", code]
    assert said(run(launcher, *a, *rank, ":", *b, *rank)) == sharers
