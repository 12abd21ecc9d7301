"""What may change between the calls of a recorded step, and what a replay does about it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graph.twins import Doubling, Net, Run, agree, arrays, assert_same, bodies, programs, without
from kancil import _debug, autograd, device, layer, model, opt, tensor
from kancil._graph.passes.options import PASSES


def recordings(net):
    """The dry run of `compile` is the body's first run."""
    return bodies(net) - 1


def test_many_steps_on_new_inputs_need_one_recording():
    run = agree(lambda run: run.train(run.compile(), 30))
    assert recordings(run.models[0]) == 1


def test_inputs_refilled_in_place_are_seen():
    def scenario(run):
        net, (x, y) = run.compile(), run.batch()
        for _ in range(3):
            run.see(net(x, y))
            for old, new in zip((x, y), run.batch(), strict=True):
                old.copy_from_numpy(tensor.to_numpy(new))

    agree(scenario)


def test_inputs_may_come_in_any_layout_and_stay_unchanged():
    def scenario(run):
        net = run.compile()
        for name in ("plain", "channels_last", "blocked16", "plain"):
            x, y = run.batch()
            x = _debug.arranged(x, name)
            run.see([net(x, y), x, y])

    agree(scenario)


def test_earlier_outputs_never_change():
    def scenario(run):
        net = run.compile()
        kept = [net(*run.batch()) for _ in range(3)]
        kept[1][0].set_value(7)
        run.see(kept)

    agree(scenario)


@pytest.mark.parametrize("kind", [opt.SGD, opt.Adam])
def test_assigning_the_rate_records_nothing(kind):
    def scenario(run):
        net = run.compile(optimizer=kind(0.01))
        for lr in (0.01, 0.002, 0, 0.03):
            net.optimizer.lr = lr
            run.train(net, 1)

    assert recordings(agree(scenario).models[0]) == 1


def test_schedules_and_dropout_advance_without_recording():
    def scenario(run):
        schedule = opt.ExponentialDecay(0.1, 2, 0.5, staircase=True)
        net = run.compile(Net(dropout=0.5), opt.SGD(schedule, opt.ExponentialDecay(0.9, 1, 0.9)))
        run.train(net, 5)
        run.dev.SetRandSeed(5)
        run.train(net, 2)
        run.see(tensor.random((4,), run.dev))

    assert recordings(agree(scenario).models[0]) == 1


def test_a_dropout_mask_ignores_layout_passes_and_threads():
    class Masked(Net):
        def train_one_batch(self, x):
            return self.drop(x)

    def masks(use_graph, layout="plain", off=(), threads=1):
        run = Run(use_graph, threads=threads)
        net = run.compile(Masked(0.5))
        x = _debug.arranged(tensor.ones((4, 20, 40, 40), run.dev), layout)
        with without(*off):
            return np.array([np.array(net(x)) for _ in range(2)])

    expected = masks(False)
    assert 0.45 < np.mean(expected[0] == expected[1]) < 0.55
    for options in ({}, {"layout": "blocked16"}, {"off": PASSES}, {"threads": 3}):
        np.testing.assert_array_equal(masks(True, **options), expected)


CHANGES = {
    "dropout ratio": lambda net: setattr(net.drop, "ratio", 0.4),
    "batch norm frozen": lambda net: setattr(net.bn, "frozen", True),
    "activation": lambda net: setattr(net.bn, "activation", "logistic"),
    "parameter frozen": lambda net: setattr(net.conv.W, "stores_grad", False),
    "parameter replaced": lambda net: setattr(net.fc, "W", net.fc.W.deepcopy().set_value(0.1)),
    "bias removed": lambda net: setattr(net.fc, "b", None),
    "layer replaced": lambda net: setattr(net, "drop", layer.Sigmoid()),
    "momentum": lambda net: setattr(net.optimizer, "momentum", 0.5),
    "no momentum": lambda net: setattr(net.optimizer, "momentum", 0),
    "momentum's value": lambda net: setattr(net.optimizer.momentum, "init_value", 0.5),
    "weight decay": lambda net: setattr(net.optimizer, "weight_decay", 0.1),
    "nesterov": lambda net: setattr(net.optimizer, "nesterov", True),
    "clipping": lambda net: setattr(net.optimizer, "clip_norm", 0.1),
    "accumulation": lambda net: setattr(net.optimizer, "accumulate", 2),
    "schedule": lambda net: setattr(net.optimizer, "lr", opt.ExponentialDecay(0.1, 1, 0.5)),
    "optimizer": lambda net: net.set_optimizer(opt.Adam(0.01)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_attribute_records_again(change):
    def scenario(run):
        net = run.compile()
        for _ in range(2):
            run.train(net, 4)
            run.predict(net)
            CHANGES[change](net)

    agree(scenario)


def test_assigning_an_equal_value_records_nothing():
    run = Run(True)
    net = run.compile()
    for _ in range(3):
        net.drop.ratio, net.conv.W.stores_grad = 0.0, True
        run.train(net, 1)
    assert recordings(net) == 1


def test_shapes_dtypes_modes_and_phases_each_have_a_recording():
    def scenario(run):
        net = run.compile(optimizer=opt.SGD(0.1, accumulate=2))
        for _ in range(3):
            run.train(net, 2)
            run.see(net(*run.batch(3)))
            x, y = run.batch()
            run.see(net(x, y.as_type("float")))
            run.predict(net)
            counts.append(recordings(net))

    counts = []
    agree(scenario)
    assert 5 <= counts[-2] == counts[-1] <= 6


def test_other_arguments_are_guards():
    class Weighted(Net):
        def train_one_batch(self, x, y, weight, *, options):
            loss = autograd.softmax_cross_entropy(self.forward(x), y) * weight
            self.optimizer(loss * loss if options["square"] else loss)
            return {"loss": loss, "weight": weight}

    def scenario(run):
        net = run.compile(Weighted())
        for weight, square in [(1, False), (0.5, False), (1.0, False), (1, True)] * 2:
            run.see(net(*run.batch(), weight, options={"square": square}))

    assert recordings(agree(scenario).models[0]) == 4


@pytest.mark.parametrize("read", [tensor.to_numpy, float, np.array, lambda t: t.l2()])
@pytest.mark.parametrize("what", ["loss", "argument", "counter"])
def test_reading_on_the_host_while_recording_raises(read, what):
    class Nosy(Net):
        def train_one_batch(self, x, y, z):
            loss = super().train_one_batch(x, y)[1]
            read({"loss": loss, "argument": z, "counter": self.optimizer.step_counter}[what])

    run = Run(True)
    net = run.compile(Nosy())
    before = arrays(net.get_states())
    with pytest.raises(RuntimeError, match="return it from the model"):
        net(*run.batch(), run.normal(1))
    assert_same(arrays(net.get_states()), before)


def test_a_shape_that_depends_on_values_raises():
    class Positives(autograd.Operator):
        def forward(self, x):
            return tensor.from_numpy(np.flatnonzero(np.array(x) > 0))

    class Selecting(Net):
        def train_one_batch(self, x):
            return Positives()(x)[0]

    net = Run(True).compile(Selecting())
    assert np.array(net(tensor.from_numpy([1.0, -1, 1]))).tolist() == [0, 2]
    with pytest.raises(RuntimeError, match="shapes that depend on values"):
        net(tensor.from_numpy([1.0, -1, -1]))


class Hosted(Net):
    def features(self, x):
        return Doubling()(super().features(x))[0]


def test_an_operator_is_called_back_on_every_replay():
    def scenario(run):
        net = run.compile(Hosted(0.2))
        run.train(net, 4)
        run.predict(net)

    assert recordings(agree(scenario).models[0]) == 2


WRITES = {
    "set_states": lambda net: net.set_states({k: t * 0.5 for k, t in net.get_states().items()}),
    "fill": lambda net: net.bn.running_var.set_value(3),
    "in place": lambda net: net.conv.W.__imul__(0.5),
    "through data": lambda net: net.conv.W.data.__imul__(0.5),
    "apply": lambda net: opt.SGD(0.5).apply("W", net.conv.W, net.conv.W.deepcopy()),
    "optimizer": lambda net: net.optimizer.set_states({"step_counter": 9, "m": {}, "v": {}}),
}


@pytest.mark.parametrize("write", WRITES)
def test_new_parameters_are_seen_without_recording(write):
    def scenario(run):
        net = run.compile(optimizer=opt.Adam(0.01))
        for _ in range(2):
            run.train(net, 2)
            run.predict(net)
            WRITES[write](net)
            run.predict(net)

    assert recordings(agree(scenario).models[0]) == 2


@pytest.mark.parametrize("kind", [Net, Hosted])
def test_several_threads_may_call_one_model(kind):
    run = Run(True)
    net = run.compile(kind())
    run.train(net)
    net.eval()
    inputs = [run.batch(1 + i % 3)[0] for i in range(4)]
    expected = [arrays(net.forward(x)) for x in inputs]
    barrier = threading.Barrier(len(inputs))

    def serve(x, wanted):
        barrier.wait(30)
        for _ in range(50):
            assert_same(arrays(net(x)), wanted, 1e-5)

    with ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(serve, inputs, expected))
    assert len(programs(net)) == 4


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_thread_that_reads_a_weight_in_another_layout_undoes_no_update(use_graph):
    class Trainer(model.Model):
        def train_one_batch(self, x):
            self.optimizer(-autograd.reduce_sum(self.conv(x), keepdims=0))

    class Server(model.Model):
        def forward(self, x):
            return autograd.conv(x, self.W)

    dev = device.create_cpu_device(threads=1)
    x, trainer, server = tensor.ones((1, 128, 3, 3), dev), Trainer(), Server()
    trainer.conv = layer.Conv2d(128, 3, bias=False)
    trainer.conv(x)
    trainer.conv.W.set_value(0)
    server.W = trainer.conv.W.data
    server.compile([x], False, True)
    server(x)  # planned for a plain weight, which each update packs again
    trainer.set_optimizer(opt.SGD(1))
    trainer.graph(use_graph)
    trainer.train()
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: [trainer(x) for _ in range(500)])
        while not training.done():
            server(x)
    training.result()
    np.testing.assert_array_equal(trainer.conv.W, np.full((128, 128, 3, 3), 500))
    np.testing.assert_allclose(server(x), 500 * 128 * 9)


def test_threads_that_sample_from_one_model_never_get_the_same_noise():
    class Sampler(Net):
        def forward(self, x):
            noise = tensor.zeros((256, 256), x.device)
            noise.gaussian(0, 1)
            return autograd.reduce_sum(noise * noise, keepdims=0)

    def draws(threads):
        run = Run(True)
        net, x = run.compile(Sampler()), run.batch()[0]
        net.eval()
        with ThreadPoolExecutor(threads) as pool:
            return sorted(pool.map(lambda _: net(x).item(), range(100)))

    assert draws(4) == draws(1)
