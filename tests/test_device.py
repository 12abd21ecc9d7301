"""Devices: their settings, kernel cache, pool and random state, and use from several threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graph.twins import Run, assert_same
from kancil import autograd, device, model, tensor


def convolve(dev, length):
    """Every element of the result is 6."""
    x, W = (tensor.from_numpy(np.ones(shape), dev) for shape in [(1, 2, length), (2, 2, 3)])
    return np.array(autograd.conv(x, W))


def test_default_arguments_give_the_default_device():
    default = device.get_default_device()
    assert device.create_cpu_device() is device.default_device is default
    assert (default.id(), default.precision) == (-1, "float32")
    assert default.isa in ("avx512", "avx2", "baseline")
    first, second = (device.create_cpu_device(threads=3) for _ in range(2))
    assert (first.threads, first is second) == (3, False)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("threads", 0, ValueError),
        ("threads", 10**6, ValueError),
        ("threads", 1.5, TypeError),
        ("precision", "float16", ValueError),
        ("kernels", "mkl", ValueError),
        ("cache_capacity", -1, ValueError),
    ],
)
def test_a_bad_setting_is_named(name, value, error):
    with pytest.raises(error, match=f"{name}.*{value}"):
        device.create_cpu_device(**{name: value})


def test_gpus_and_device_graphs_name_what_to_use_instead():
    for create in (device.create_cuda_gpu, device.create_opencl_device):
        with pytest.raises(NotImplementedError, match="create_cpu_device"):
            create()
    with pytest.raises(NotImplementedError, match="use_graph=True"):
        device.get_default_device().EnableGraph(True)


def test_an_op_runs_on_its_first_inputs_device():
    first, second = (device.create_cpu_device(threads=1) for _ in range(2))
    a, b = tensor.from_numpy([1.0], first), tensor.from_numpy([2.0], second)
    assert ((a + b).device, (a + b).item(), second.cache_info().misses) == (first, 3, 0)
    b.to_device(first)
    assert ((b - a).device, b.item()) == (first, 2)


def test_the_cache_counts_hits_and_misses():
    dev = device.create_cpu_device(threads=1)
    assert dev.cache_info()[:3] == (0, 0, 0)
    convolve(dev, 8)
    cold = dev.cache_info()
    convolve(dev, 8)
    warm = dev.cache_info()
    assert cold.misses == cold.entries == warm.misses > 0
    assert warm.hits > cold.hits


@pytest.mark.parametrize("capacity", [0, 1, 10])
def test_the_cache_stays_within_its_capacity(capacity):
    dev = device.create_cpu_device(threads=1, cache_capacity=capacity)
    for length in range(3, 18):
        assert (convolve(dev, length) == 6).all()
    assert dev.cache_info().entries == dev.cache_info().capacity == capacity


def test_the_cache_keeps_what_was_used_last():
    dev = device.create_cpu_device(threads=1, cache_capacity=3)

    def misses(*sizes):
        before = dev.cache_info().misses
        for size in sizes:
            tensor.zeros((size,), dev)
        return dev.cache_info().misses - before

    assert [misses(1, 2, 3), misses(1, 4), misses(1, 3, 4), misses(2)] == [3, 1, 0, 1]


def test_clear_cache_returns_pooled_memory_and_keeps_live_tensors():
    def resident_mib():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "RssAnon" in line) / 1024

    dev = device.create_cpu_device(threads=1)
    before = tensor.ones((1000,), dev)
    large = tensor.zeros((16, 2**20), dev)
    after = tensor.ones((1000,), dev)
    del large
    pooled = resident_mib()
    dev.clear_cache()
    assert pooled - resident_mib() > 50
    assert dev.cache_info().entries == 0
    assert before.l1() == after.l1() == 1


def test_random_numbers_depend_only_on_the_devices_seed():
    def draws(seed, threads):
        dev = device.create_cpu_device(threads=threads)
        dev.SetRandSeed(seed)
        tensor.random((5,))
        return np.array([np.array(tensor.random((100_000,), dev)) for _ in range(2)])

    assert_array_equal(draws(1, 1), draws(1, 3))
    assert_allclose(np.corrcoef([*draws(1, 1), *draws(2, 1)]), np.eye(4), atol=0.02)


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_may_share_a_device_whose_cache_keeps_evicting(threads):
    dev = device.create_cpu_device(threads=threads, cache_capacity=4)

    def work(start):
        for length in range(start, start + 10):
            assert_array_equal(convolve(dev, length), np.full((1, 2, length - 2), 6))
        dev.clear_cache()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(3, 11)))
    assert dev.cache_info().entries <= 4


@pytest.mark.parametrize("use_graph", [False, True])
def test_threads_may_each_train_a_model_on_one_device(use_graph):
    def prepared(dev):
        run = Run(use_graph)
        run.dev = dev
        dev.SetRandSeed(0)
        run.compile()
        return run

    def train(run):
        run.train(run.models[0], 10)
        return run.log()

    dev = device.create_cpu_device(threads=1)
    alone, *together = (prepared(dev) for _ in range(4))
    expected = train(alone)
    with ThreadPoolExecutor(3) as pool:
        for log in pool.map(train, together):
            assert_same(log, expected)


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_seed_set_in_a_step_is_set_by_every_call_that_succeeds(use_graph):
    class Seeding(model.Model):
        def forward(self, x, fail=False):
            before = x.clone().gaussian(0, 1)
            x.device.SetRandSeed(7)
            after = x.clone().gaussian(0, 1)
            return before, after.reshape(7) if fail else after

    def draws(seed, count):
        dev.SetRandSeed(seed)
        return [np.array(x.clone().gaussian(0, 1)) for _ in range(count)]

    dev, net = device.create_cpu_device(threads=1), Seeding()
    x = tensor.zeros((5,), dev)
    net.compile([x], is_train=False, use_graph=use_graph)
    (first, second), (unseeded,) = draws(7, 2), draws(1, 1)
    dev.SetRandSeed(1)
    with pytest.raises(ValueError, match="cannot become"):
        net(x, True)
    for before in (unseeded, second, second):
        assert_array_equal([np.array(y) for y in net(x)], [before, first])
