"""The default thread count, on described machines and on this one."""

import os

import pytest

from kancil._server.cgroups import memory_limits
from kancil._server.launch import launch
from kancil._server.threads import choose
from server.processes import python


def write(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(f"{text}\n")


def machine(root, sockets, cores, smt=2):
    """Numbered as Linux does: first one CPU of every core, then their siblings. Gives all CPUs."""
    total, system = sockets * cores, "sys/devices/system"
    for cpu in range(total * smt):
        siblings = ",".join(str(cpu % total + i * total) for i in range(smt))
        write(root, f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
    for node in range(sockets):
        firsts = [node * cores + i * total for i in range(smt)]
        spans = ",".join(f"{first}-{first + cores - 1}" for first in firsts)
        write(root, f"{system}/node/node{node}/cpulist", spans)
    return frozenset(range(total * smt))


def cgroup(root, version, group="/", shown="/"):
    """Gives the folder where the tree is mounted."""
    name, kind = (
        ("0:", "cgroup2 cgroup2 rw")
        if version == 2
        else ("3:cpu,memory", "cgroup cgroup rw,cpu,memory")
    )
    write(root, "proc/self/cgroup", f"{name}:{group}")
    write(root, "proc/self/mountinfo", f"36 27 0:32 {shown} /sys/fs/cgroup rw shared:9 - {kind}")
    return root / "sys/fs/cgroup"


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
    name, endless, field = [("limit_in_bytes", 2**63 - 4096, "total_rss"), ("max", "max", "anon")][
        version - 1
    ]
    write(own, f"memory.{name}", endless)
    write(own.parent, f"memory.{name}", 2**30)
    assert memory_limits(tmp_path) == [(2**30, str(own.parent / "memory.stat"), field)]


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


def test_launchers_are_recognized():
    open_mpi = {
        f"OMPI_COMM_WORLD_{k}": v
        for k, v in (("SIZE", "8"), ("LOCAL_RANK", "1"), ("LOCAL_SIZE", "4"))
    }
    assert launch(open_mpi)[:3] == (8, 1, 4)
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
