"""Sharing a process: floating-point modes, forks, signals and threads."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graph.twins import Net, Run, assert_same
from kancil import autograd, device, layer, model, tensor
from server.processes import python

TINY = np.float32(1e-39)


@pytest.mark.parametrize("kernels", ["auto", "onednn"])
def test_every_worker_flushes_denormals_and_the_caller_does_not(kernels):
    dev = device.create_cpu_device(threads=3, kernels=kernels)
    x = tensor.from_numpy(np.full((6, 16, 32, 32), TINY), dev)
    W = tensor.from_numpy(np.full((16, 16, 1, 1), 1e20), dev)
    for y in (x * 1e20, autograd.conv(x, W)):
        assert not tensor.to_numpy(y).any()
    assert TINY * np.float32(2) > 0
    assert (tensor.to_numpy(x) == TINY).all()


def test_an_operator_inside_a_replay_has_the_callers_mode():
    seen = []

    class Probe(autograd.Operator):
        def forward(self, x):
            seen.append(TINY * np.float32(2) > 0)
            return x

        def backward(self, dy):
            return dy

    class Probed(Net):
        def features(self, x):
            return Probe()(super().features(x))[0]

    run = Run(True, threads=2)
    run.train(run.compile(Probed()))
    assert seen == [True] * 4  # compile and three steps


STEPS = """
import hashlib, os, signal, threading, numpy as np
from graph.twins import Net, Run, everything
from kancil import layer

class Wide(Net):
    def __init__(self):
        super().__init__(0.3)
        self.conv = layer.Sequential(layer.Conv2d(32, 3, padding=1), layer.Conv2d(32, 1))

def start(threads=2, use_graph=True):
    run = Run(use_graph, threads=threads)
    return run, run.compile(Wide(), shape=(16, 16, 16))

def digest(net):
    return hashlib.sha256(b"".join(a.tobytes() for a in everything(net).values())).hexdigest()

def trained(steps=3, **options):
    run, net = start(**options)
    batch = run.batch(8, (16, 16, 16))
    for _ in range(steps):
        net(*batch)
    return digest(net)
"""


def script(code, **variables):
    return python(STEPS + textwrap.dedent(code), **variables)


def test_runs_repeat_bit_for_bit_whatever_openmp_is_told():
    both = "print(trained(threads=3), trained(threads=3, use_graph=False))"
    assert script(both) == script(both) == script(both, OMP_DYNAMIC="true")
    assert script("print(trained(threads=3))", OMP_THREAD_LIMIT="2") == script("print(trained())")


def test_pytorchs_workers_keep_their_denormals():
    pytest.importorskip("torch")
    code = """
    import torch
    torch.set_num_threads(2)
    trained(), trained(use_graph=False)
    print((torch.full((10**6,), 1e-39) * 2).view(torch.int32).min().item() > 0)
    """
    assert script(code) == "True"


def test_a_forked_child_computes_what_its_parent_does():
    code = """
    wanted = trained()
    if not (child := os.fork()):
        os._exit(trained() != wanted)
    print(os.waitpid(child, 0)[1], trained() == wanted)
    """
    assert script(code) == "0 True"


def test_a_fork_beside_a_busy_thread_never_hangs():
    code = """
    wanted, (run, net), stop = trained(), start(), threading.Event()
    batch = run.batch(8, (16, 16, 16))
    net(*batch)

    def busy():
        while not stop.is_set():
            net(*batch)

    thread = threading.Thread(target=busy)
    thread.start()
    for _ in range(10):
        if not (child := os.fork()):
            try:
                net(*batch)
                os._exit(trained() != wanted)
            except RuntimeError as error:
                os._exit(not ("fork" in str(error) and "spawn" in str(error)))
        print(os.waitpid(child, 0)[1], end="")
    stop.set()
    """
    assert script(code) == "0" * 10


@pytest.mark.parametrize("use_graph", [False, True])
def test_ctrl_c_leaves_the_model_after_some_whole_step(use_graph):
    code = f"""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    run, net = start(use_graph={use_graph})
    batch = run.batch(8, (16, 16, 16))
    net(*batch)
    for attempt in range(30):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0003 * (1 + attempt))
            while True:
                net(*batch)
        except KeyboardInterrupt:
            pass
    print(digest(net) == trained(int(net.optimizer.step_counter.item()), use_graph={use_graph}))
    """
    assert script(code) == "True"


@pytest.mark.parametrize("shared", [False, True])
def test_python_threads_do_not_disturb_each_other(shared):
    def prepared(index, dev=None):
        run = Run(index % 2 == 1, threads=2)
        run.dev = dev or run.dev
        run.dev.SetRandSeed(index)
        return run, run.compile()

    def finish(pair):
        run, net = pair
        for _ in range(5):
            run.train(net)
            run.predict(net)
        return run.log()

    dev = device.create_cpu_device(threads=2, cache_capacity=8) if shared else None
    with ThreadPoolExecutor(4) as pool:
        logs = list(pool.map(finish, [prepared(i, dev) for i in range(4)]))
    for index, log in enumerate(logs):
        assert_same(log, finish(prepared(index)))


def test_weights_folded_during_another_threads_step_are_folded_again():
    class Serving(model.Model):
        def forward(self, x):
            return self.fc(autograd.flatten(self.bn(self.conv(x))))

    run, net, server = Run(True), Net(), Serving()
    net.conv = layer.Conv2d(32, 3, padding=1)
    run.compile(net, shape=(16, 16, 16))
    server.conv, server.bn, server.fc = net.conv, net.bn, net.fc
    server.graph_mode, server.training = True, False
    batch, (x, _) = run.batch(32, (16, 16, 16)), run.batch(1, (16, 16, 16))
    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            step = pool.submit(net, *batch)
            while not step.done():
                server(x)
            step.result()
            np.testing.assert_allclose(server(x), server.forward(x), 1e-4, 1e-4)
