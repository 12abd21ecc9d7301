"""Models: their modes, `compile`, and what a failed call leaves behind."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graph.twins import CLASSES, Net, Run, arrays, assert_same, everything
from kancil import autograd, model, opt, tensor


@pytest.fixture(params=[False, True], ids=["eager", "recorded"])
def run(request):
    return Run(request.param)


class Probe(model.Model):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner

    def forward(self, x=None):
        return ["forward", autograd.training, *(self.inner(x) if self.inner else [])]

    def train_one_batch(self, x=None):
        return ["train", *self.forward(x)]


def test_a_new_model_is_eager_and_training_and_leaves_the_flag_alone():
    net = Probe()
    assert (net.training, net.graph_mode, autograd.training) == (True, False, False)
    assert net() == ["train", "forward", True]
    assert net.forward() == ["forward", True]


def test_train_and_eval_reach_nested_models_and_the_flag():
    net = Probe(Probe())
    net.train()
    assert autograd.training and net() == ["train", "forward", True, "forward", True]
    net.eval()
    assert not autograd.training and net() == ["forward", False, "forward", False]


def test_each_model_follows_its_own_mode():
    net = Probe(Probe())
    net.inner.eval()
    assert net() == ["train", "forward", True, "forward", False]
    autograd.training = True
    assert net.inner() == ["forward", False]


def test_graph_switches_recording():
    net = Probe()
    net.compile([], use_graph="True", is_train=False)
    assert (net.graph_mode, net.training, net()) == (True, False, ["forward", False])
    net.graph(False)
    assert not net.graph_mode


def test_compile_makes_the_parameters_and_changes_no_statistics(run):
    net = Net(0.5)
    net.compile([tensor.Tensor((1, 2, 1, 1), run.dev)], use_graph=run.use_graph)
    assert (net.bn.running_mean.l1(), net.bn.running_var.l1()) == (0, 1)
    before = arrays(net.get_states())
    net.compile([run.normal(4, 2, 1, 1)])
    assert_same(arrays(net.get_states()), before)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="list"):
        Net().compile(tensor.ones((1, 2, 3, 3)))
    with pytest.raises(NotImplementedError, match=r"train_one_batch.*eval\(\)"):
        model.Model()(1)


def test_training_lowers_the_loss(run):
    net, batch = run.compile(), run.batch(8)
    losses = [net(*batch)[1].item() for _ in range(30)]
    assert losses[-1] < 0.05 * losses[0]


def test_an_eval_call_changes_nothing_and_keeps_nothing(run):
    net = run.compile(Net(0.5))
    run.train(net)
    before, x = everything(net), run.batch()[0]
    net.eval()
    assert_same(arrays(net(x)), arrays(net(x)))
    assert_same(everything(net), before)
    with pytest.raises(RuntimeError, match="enable_grad"):
        autograd.grad(net(x), [x])


def test_memory_stays_level_and_goes_with_the_model(run):
    start = run.dev._native.pool_usage()[0]
    net, batch = run.compile(), run.batch()
    live = [net(*batch) and run.dev._native.pool_usage()[0] for _ in range(8)]
    assert live[2] == live[-1]
    reference = weakref.ref(net)
    del net, batch, run.models[:]
    gc.collect()
    assert (reference(), run.dev._native.pool_usage()[0]) == (None, start)


def test_one_thread_may_serve_while_another_trains(run):
    server, x = run.compile(Net(0.5)), run.batch()[0]
    server.eval()
    expected, done = arrays(server(x)), threading.Event()

    def serve():
        while True:
            assert_same(arrays(server(x)), expected)
            if done.is_set():
                return

    alone, beside = Run(run.use_graph), Run(run.use_graph)
    alone.train(alone.compile(Net(0.5)), 20)
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            beside.train(beside.compile(Net(0.5)), 20)
        finally:
            done.set()
        serving.result()
    assert_same(beside.log(), alone.log())


class Tripwire(autograd.Operator):
    def __init__(self, armed, place):
        super().__init__()
        self.armed, self.place = armed, place

    def forward(self, x, direction="forward"):
        if (self.place, direction) in self.armed:
            raise KeyboardInterrupt
        return x

    def backward(self, dy):
        return self.forward(dy, "backward")


class Fragile(Net):
    def __init__(self):
        super().__init__(0.3)
        self.armed = set()

    def features(self, x):
        return Tripwire(self.armed, "middle")(super().features(x))[0]

    def train_one_batch(self, x, y, zeros=(1,), after=(1,)):
        out = self.forward(x)
        loss = autograd.softmax_cross_entropy(out, y)
        self.optimizer(loss + autograd.reduce_sum(tensor.zeros(zeros, x.device)))
        self.fc.b *= 0.5
        self.bn.running_mean += tensor.ones(after, x.device)
        return Tripwire(self.armed, "end")(out)[0]


def interrupted(place, direction):
    def call(net, x, y):
        net.armed.add((place, direction))
        try:
            net(x, y)
        finally:
            net.armed.clear()

    return call


FAULTS = {
    "channels": (lambda net, x, y: net(x[:, :1], y), ValueError, "1 channels"),
    "size": (lambda net, x, y: net(x[..., :4], y), ValueError, r"80 features.*100"),
    "labels' shape": (lambda net, x, y: net(x, y[:3]), ValueError, r"\(4,\).*\(3,\)"),
    "dtype": (lambda net, x, y: net(x.as_type("int"), y), TypeError, "int32"),
    "ndarray": (lambda net, x, y: net(x, np.array(y)), TypeError, "from_numpy"),
    "high label": (lambda net, x, y: net(x, y.deepcopy().set_value(CLASSES)), ValueError, "label"),
    "low label": (lambda net, x, y: net(x, y.deepcopy().set_value(-1)), ValueError, "-1"),
    "allocation": (lambda net, x, y: net(x, y, (2**20, 2**20)), MemoryError, "MiB"),
    "Ctrl-C in forward": (interrupted("middle", "forward"), KeyboardInterrupt, None),
    "Ctrl-C in backward": (interrupted("middle", "backward"), KeyboardInterrupt, None),
}


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_call_leaves_no_trace(run, fault, steps):
    action, error, message = FAULTS[fault]
    spared = Run(run.use_graph)
    for each in (spared, run):
        net = each.compile(Fragile(), opt.Adam(0.01, accumulate=2))
        each.train(net, steps)
        x, y = each.batch()
        if each is run:
            before = arrays(net.get_states())
            with pytest.raises(error, match=message):
                action(net, x, y)
            assert_same(arrays(net.get_states()), before)
        each.train(net, 3)
    assert_same(run.log(), spared.log(), 1e-6)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("action", "error"),
    [
        (interrupted("end", "forward"), KeyboardInterrupt),
        (lambda net, x, y: net(x, y, after=(7,)), ValueError),
    ],
)
def test_a_failure_after_the_optimizer_keeps_its_update_and_nothing_later(
    run, action, error, steps
):
    reference = Run()
    for each in (reference, run):
        each.train(each.compile(Fragile()), steps)
    Net.train_one_batch(reference.models[0], *reference.batch())
    with pytest.raises(error):
        action(run.models[0], *run.batch())
    assert_same(run.log(), reference.log(), 1e-5)


def test_outside_a_model_call_each_op_takes_effect_at_once():
    run = Run()
    net, (x, y) = run.compile(), run.batch()
    with pytest.raises(ValueError, match="label"):
        net.train_one_batch(x, y.set_value(CLASSES))
    assert net.bn.running_mean.l1() > 0
