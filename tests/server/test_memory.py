"""Limits on memory and on address space."""

import textwrap
from unittest import mock

import pytest

from graph.test_memory_limit import Deep
from graph.twins import Net, Run, assert_same, programs
from kancil import _core, device, layer, tensor
from kancil._server.cgroups import memory_limits
from server.machines import cgroup, write
from server.processes import python

MIB = 2**20


@pytest.fixture
def described(tmp_path):
    """Puts the process in a group with these memory files, whose names are relative to it."""

    def describe(version, files):
        folder = cgroup(tmp_path, version, "/pod/app") / "pod/app"
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            *above, name = name.split("/")
            write(folder.joinpath(*above), f"memory.{name}", text)
        _core.set_memory_limits(str(tmp_path / "proc"), memory_limits(tmp_path))

    yield describe
    _core.set_memory_limits("/proc", [])


def assert_room(dev, mib):
    with pytest.raises(MemoryError, match=f"only {mib} MiB"):
        tensor.zeros(((mib + 1) * MIB // 4,), dev)
    tensor.zeros(((mib - 1) * MIB // 4,), dev)


V1 = f"cache {900 * MIB}\ntotal_rss {100 * MIB}\ntotal_shmem {800 * MIB}"
V2 = f"anon {100 * MIB}\nfile {900 * MIB}\nshmem {800 * MIB}\nshmem_thp {800 * MIB}"
LIMIT, ENDLESS = 1000 * MIB, 2**63 - 4096


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (2, {"max": LIMIT, "high": "max", "stat": V2}),
        (2, {"max": "max", "high": LIMIT, "stat": V2}),
        (2, {"max": 2 * LIMIT, "stat": V2, "../high": LIMIT, "../stat": V2}),
        (1, {"limit_in_bytes": LIMIT, "stat": V1}),
        (1, {"limit_in_bytes": ENDLESS, "../limit_in_bytes": LIMIT, "../stat": V1}),
        (1, {"limit_in_bytes": ENDLESS, "stat": f"{V1}\nhierarchical_memory_limit {LIMIT}"}),
    ],
)
def test_the_tightest_limit_counts_shared_memory_but_no_other_files(described, version, files):
    dev = device.create_cpu_device(threads=1)
    described(version, files)
    assert_room(dev, 100 - 64)  # less the reserve


def test_memory_that_was_given_back_is_asked_for_again(described):
    dev = device.create_cpu_device(threads=1)
    large, above = tensor.zeros((60 * MIB // 4,), dev), tensor.ones((MIB,), dev)
    del large
    dev.clear_cache()
    described(2, {"max": LIMIT, "stat": V2})
    assert_room(dev, 100 - 64)
    assert above[7].item() == 1


@pytest.mark.parametrize(("size", "room"), [(130, 50), (90, 20)])
def test_zfs_gives_back_its_cache_down_to_its_floor(tmp_path, described, size, room):
    dev = device.create_cpu_device(threads=1)
    write(tmp_path, "proc/meminfo", f"MemFree: 1 kB\nMemAvailable:    {20 * 1024} kB")
    rows = {"c": 999, "c_min": 100, "size": size, "l2_size": 999}
    table = "".join(f"{name}  4  {mib * MIB}\n" for name, mib in rows.items())
    write(tmp_path, "proc/spl/kstat/zfs/arcstats", f"9 1 0x01 4 48 1 2\nname type data\n{table}")
    described(2, {})
    assert_room(dev, room)


@pytest.mark.parametrize("use_graph", [False, True])
def test_after_passing_a_cgroups_limit_a_smaller_batch_works(described, use_graph):
    class Swelling(Net):
        def __init__(self):
            super().__init__()
            self.conv, self.pool = layer.Conv2d(256, 1), layer.GlobalAvgPool()

        def features(self, x):
            return self.pool(self.bn(self.conv(x)))

    spared, run = Run(use_graph), Run(use_graph)
    nets = [each.compile(Swelling()) for each in (spared, run)]
    large = Run().batch(64, (2, 64, 64))
    for t in large:
        t.to_device(run.dev)
    described(2, {"max": 1100 * MIB, "stat": f"file 7\nanon {900 * MIB}"})
    with pytest.raises(MemoryError, match="in this cgroup"):
        nets[1](*large)
    for each, net in zip((spared, run), nets, strict=True):
        each.train(net)
    assert_same(run.log(), spared.log())


@pytest.mark.parametrize("where", ["cgroup", "machine"])
def test_a_step_that_would_not_fit_is_planned_to(described, tmp_path, where):
    def trained(run):
        net = run.compile(Deep(12))
        for _ in range(2):
            run.see(net(*run.batch(8, (2, 64, 64))))
        return run.log(), programs(net)[0].main.arena

    later = Run(True)  # making a device reads the real limits
    expected, full = trained(Run(True))
    room = full // 2 // MIB * MIB
    assert room > 16 * MIB
    if where == "machine":
        write(tmp_path, "proc/meminfo", f"MemAvailable: {room // 1024} kB")
    described(
        2, {"max": LIMIT, "stat": f"anon {LIMIT - 64 * MIB - room}"} if where == "cgroup" else {}
    )
    actual, arena = trained(later)
    assert 0.7 * room < arena < room
    assert_same(actual, expected)


def test_an_eager_first_call_that_does_not_fit_leaves_the_next_to_be_planned(described):
    run, net = Run(True), Deep(12)
    net.unused = layer.Linear(3)
    run.compile(net)
    batch = run.batch(8, (2, 64, 64))
    with mock.patch.object(net, "features", side_effect=MemoryError), pytest.raises(MemoryError):
        net(*batch)
    described(2, {"max": LIMIT, "stat": f"anon {LIMIT - (64 + 40) * MIB}"})
    net(*batch)
    assert "(recomputed)" in net.explain()


RATIONED = """
import ctypes, mmap, re, resource, numpy as np
from kancil import autograd, device, tensor

def mapped():
    return int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

def ration(mib):
    resource.setrlimit(resource.RLIMIT_AS, ((mapped() + mib) << 20, resource.RLIM_INFINITY))
"""


def rationed(code):
    return [int(word) for word in python(RATIONED + textwrap.dedent(code)).split()]


def test_under_ulimit_rising_sizes_take_no_more_address_space_than_falling_ones():
    code = """
    ration(1500)
    for sides in (range(1024, 255, -32), range(256, 1025, 32)):
        dev, before = device.create_cpu_device(threads=1), mapped()
        W = tensor.ones((16, 8, 1, 1), dev)
        for side in sides:
            assert autograd.conv(tensor.ones((1, 8, side, side), dev), W)[0, 0, 0, 0].item() == 8
        print(mapped() - before)
        dev.clear_cache()
        print(mapped() - before)
    """
    falling, _, rising, cleared = rationed(code)
    assert 96 <= rising <= 1.1 * falling
    assert cleared < 20


def test_under_a_roomy_ulimit_a_device_leaves_the_address_space_to_others():
    code = """
    ration(5000)
    x = tensor.ones((1000,))
    try:
        tensor.ones((1000,), device.create_cpu_device(threads=1))
        print(np.empty(4000 << 20, np.uint8).size >> 20)
        ration(100)
        tensor.ones((50 << 20,))
    except MemoryError as error:
        print(int("ulimit -v" in str(error)), int((x + x)[7].item()))
    """
    assert rationed(code) == [4000, 1, 2]


def test_under_ulimit_the_pool_goes_around_another_mapping():
    code = """
    ration(1000)
    spans = lambda: {line.split()[0] for line in open("/proc/self/maps")}
    dev = device.create_cpu_device(threads=1)
    first = tensor.ones((3 << 20,), dev)
    ends = (int(span.split("-")[1], 16) for span in spans())
    end = next(end for end in ends if 16 << 40 < end < 81 << 40)
    call, flags = ctypes.CDLL(None).mmap, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    call.restype = ctypes.c_void_p
    assert call(ctypes.c_void_p(end), 4096, mmap.PROT_READ, flags, -1, 0) == end
    others = [first * i for i in range(4)] + [first[:1000] * 4]
    dev.clear_cache()
    print(*(int(np.array(t).mean()) for t in others))
    """
    assert rationed(code) == [0, 1, 2, 3, 4]
