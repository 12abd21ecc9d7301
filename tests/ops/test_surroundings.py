"""What kernels do to the process: its heap, its threads and the memory beside theirs."""

import os
import signal
import subprocess
import sys

import pytest

from ops.harness import run_python

pytestmark = pytest.mark.sweep

UNDER_SIGNALS = """
import ctypes, os, signal, threading, time
import numpy as np
from kancil import autograd, device, profiler, tensor

dev, rng = device.create_cpu_device(threads=3, kernels="onednn"), np.random.default_rng(0)
def leaves(*shapes):
    return [tensor.from_numpy(rng.normal(size=shape), dev) for shape in shapes]

def results():
    with autograd.enable_grad():
        for function, xs in jobs:
            y = function(*xs)
            yield from map(np.asarray, [y, *autograd.grad(y, xs, y.data)])

jobs = [
    (autograd.matmul, leaves((128, 3136), (3136, 512))),
    (lambda x, W: autograd.conv(x, W, stride=2, dilation=2), leaves((2, 64, 9, 9), (64, 64, 3, 3))),
]
with profiler.profile() as profile:
    calm = list(results())
assert not [s for s in profile.steps if ":gemm:" in s.implementation]

def interrupt_every_thread():
    while not done.is_set():
        for task in os.listdir("/proc/self/task"):
            ctypes.CDLL(None).tgkill(os.getpid(), int(task), signal.SIGALRM)
        time.sleep(1e-4)

arrived, done = [], threading.Event()
signal.signal(signal.SIGALRM, lambda *_: arrived.append(1))
sender = threading.Thread(target=interrupt_every_thread, daemon=True)
sender.start()
for _ in range(10):
    assert all(map(np.array_equal, results(), calm))
done.set()
sender.join()
assert arrived
"""


@pytest.mark.parametrize("isa", ["ALL", "AVX2"])
def test_signals_to_any_thread_leave_products_and_the_heap_alone(isa):
    """oneDNN's GEMM points the stack into the heap. A spare stack, as pytest has, would hide it."""
    run_python(UNDER_SIGNALS, ONEDNN_MAX_CPU_ISA=isa, OMP_WAIT_POLICY="passive")


THREADS_OF_STEPS = """
import os
import numpy as np
from kancil import autograd, device, layer, model, models, opt, tensor

class Block(model.Model):
    def __init__(self):
        super().__init__()
        convs = layer.Conv2d(16, 1), layer.Conv2d(16, 3, padding=1, group=16), layer.Conv2d(8, 1)
        self.body = layer.Sequential(*convs, layer.GlobalAvgPool(), layer.Linear(10))

    def forward(self, x):
        return self.body(x)

    def train_one_batch(self, x, y):
        self.optimizer(autograd.softmax_cross_entropy(self.forward(x), y))

dev = device.create_cpu_device(threads=64)
x, y = tensor.random((2, 3, 32, 32), dev), tensor.from_numpy(np.arange(2), dev)
net = {}
net.set_optimizer(opt.SGD(lr=0.01))
net.compile([x], is_train=True, use_graph={})
for _ in range(2):
    net(x, y)
    print(sorted(os.listdir("/proc/self/task")))
"""


@pytest.mark.parametrize(
    ("net", "use_graph"),
    [
        ("Block()", True),
        ("Block()", False),
        # On a small machine, its threads spin at barriers for most of a minute.
        pytest.param("models.mobilenet_v2(10)", True, marks=pytest.mark.large),
    ],
)
def test_a_step_starts_no_thread(net, use_graph):
    """GNU OpenMP ends the workers that one of oneDNN's smaller teams would leave out."""
    script = THREADS_OF_STEPS.format(net, use_graph)
    first, second = run_python(script, OMP_WAIT_POLICY="passive").splitlines()
    assert first == second


STRAYING = """
from kancil import _core, tensor

x = tensor.zeros((1000,))
array, dev = x._value.memory(), x.device._native
layout = array.layout
step = _core.Step(dev, _core.reorder(dev, layout, layout), [(1, {})], [(2, {})], 0)
_core.Program(dev, [step], 0, [layout], [False], [layout]).replay([array], None, False, None)
"""


@pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="ASan has its own guards")
@pytest.mark.parametrize(
    ("read", "written", "status"), [(0, 0, 0), (0, 4, -signal.SIGABRT), (4200, 0, -signal.SIGSEGV)]
)
def test_guard_pages_catch_a_copy_that_strays_by_some_bytes(read, written, status):
    command = [sys.executable, "-c", STRAYING.format(read, written)]
    done = subprocess.run(
        command, env=os.environ | {"KANCIL_GUARD_PAGES": "1"}, capture_output=True
    )
    assert done.returncode == status, done.stderr
