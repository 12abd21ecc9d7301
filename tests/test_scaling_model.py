"""The model of many cores, on teams whose threads burn known amounts of CPU time."""

import ctypes
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks.suites import scaling

THREADS, UNIT = 4, 0.004


@pytest.fixture(scope="module")
def costs(tmp_path_factory):
    variables = scaling.noting_stretches(tmp_path_factory.mktemp("stretches"))
    variables["PYTHONPATH"] += f":{Path(__file__).parent}"
    with scaling.worker(variables) as worker:
        yield lambda job, **given: worker.ask("call", f"test_scaling_model:{job}", given)


def burning(serial, phases):
    """In the worker: `serial` units alone, then a region with a barrier between its phases."""
    from benchmarks.ours.scaling import kernel_costs

    openmp = ctypes.CDLL(None)

    def burn(units):
        end = time.thread_time() + units * UNIT
        while time.thread_time() < end:
            pass

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def body(_):
        for index, shares in enumerate(phases):
            if index:
                openmp.GOMP_barrier()
            burn(shares[openmp.omp_get_thread_num()])

    def step():
        burn(serial)
        if phases:
            openmp.GOMP_parallel(body, None, THREADS, 0)

    return kernel_costs([(step, THREADS if phases else 1)], rounds=3)[0]


@pytest.mark.parametrize(
    ("serial", "phases", "barrier", "efficiency", "loss"),
    [
        (0, [[2, 2, 2, 2]], 0, 1, "waiting"),
        (0, [[4, 2, 2, 0]], 0, 1 / 2, "waiting"),
        (0, [[2, 2, 0, 0], [0, 0, 2, 2]], 0, 1 / 2, "waiting"),
        (4, [[1, 1, 1, 1]], 0, 2 / 5, "serial"),
        (0, [[3, 3, 3, 3]], 0, 2 / 3, "extra"),
        (0, [[1, 1, 1, 1], [1, 1, 1, 1]], 2, 1 / 4, "barriers"),
    ],
)
def test_each_loss_is_found_and_named(costs, serial, phases, barrier, efficiency, loss):
    one, many = (
        costs("burning", serial=8, phases=[]),
        costs("burning", serial=serial, phases=phases),
    )
    row = scaling.modelled(one, many, THREADS, barrier * UNIT)
    assert row["efficiency"] == pytest.approx(efficiency, abs=0.08)
    assert row[loss] == pytest.approx(1 - efficiency, abs=0.08)


def working_threads(kind):
    """In the worker: the costs of a real kernel at 16 threads."""
    from benchmarks.ours.scaling import kernel_costs
    from kancil import autograd, device, layer, tensor

    dev = device.create_cpu_device(threads=16, kernels="onednn")
    shape = {"rows": (64, 20_000), "row": (1, 1_280_000), "filters": (32, 16, 32, 32)}[kind]
    x, conv = tensor.from_numpy(np.ones(shape, np.float32), dev), layer.Conv2d(16, 3, bias=False)

    def gradient():
        with autograd.enable_grad():
            y = conv(x)
            return autograd.grad(y, [conv.W], y)

    step = gradient if kind == "filters" else lambda: autograd.softmax(x)
    return kernel_costs([(step, 16)], rounds=3)[0]


def test_real_partitions_are_seen(costs):
    def kernel(kind, name):
        return next(k for k in costs("working_threads", kind=kind) if k["kernel"].startswith(name))

    rows, row = kernel("rows", "softmax"), kernel("row", "softmax")
    # A thread that helped its neighbours would take a quarter of the work.
    assert rows["barriers"] == 2 and rows["work"] > 8 * rows["longest"] > 0
    assert row["work"] == 0 < row["serial"]
    # oneDNN's threads meet inside the region, before they add up their copies.
    assert kernel("filters", "conv_backward_weights")["barriers"] % 2 == 1


def many_parameters():
    """In the worker: a recorded step that updates 40 matrices, each large enough to be split."""
    from benchmarks.ours.scaling import kernel_costs
    from graph.test_crews import Stack
    from kancil import device, opt, tensor

    x, net = tensor.ones((8, 150), device=device.create_cpu_device(threads=16)), Stack([150] * 40)
    net.set_optimizer(opt.SGD(0.1))
    net.compile([x], is_train=True, use_graph=True)
    return kernel_costs([(lambda: net(x), 16)], rounds=1)[0]


def test_small_updates_share_a_region(costs):
    updates = [kernel for kernel in costs("many_parameters") if kernel["kernel"].startswith("sgd")]
    assert sum(kernel["barriers"] for kernel in updates) == 2
