"""What a recorded body changes or draws in Python goes on at each call."""

import itertools
import logging
import random
import sys
import time
from unittest import mock

import numpy as np
import pytest

from graph.twins import CLASSES, Net, Run, agree, bodies, programs, weighted
from kancil import autograd, layer, opt, tensor
from kancil._graph import reach, replay

GAIN = 1.0


def counting(name):
    source = f"def gain(self):\n self.{name} += 1\n return min(self.{name} / 5, 1)"
    exec(source, scope := {})
    return lambda: weighted(scope["gain"], **{name: 0})


def counting_globally():
    globals()["GAIN"] = 0.0

    def gain(self):
        global GAIN
        GAIN += 0.1
        return GAIN

    return weighted(gain)


def counting_a_log():
    log = []

    def note():
        log.append(1)

    return weighted(lambda self: note() or len(log))


def drawing(draw):
    def make():
        random.seed(0), np.random.seed(0)
        return weighted(lambda self: draw())

    return make


def using(make, use):
    return lambda: weighted(lambda self: use(self.source), source=make())


CHANGES = {
    "step": counting("step"),
    "_step": counting("_step"),
    "global": counting_globally,
    "log": counting_a_log,
    "np.random": drawing(lambda: np.random.beta(2, 2)),
    "bound draw": drawing(np.random.rand),
    "random": drawing(lambda: random.random()),
    "generator": using(lambda: np.random.default_rng(0), lambda g: g.random()),
    "Random": using(lambda: random.Random(0), lambda g: g.random()),
    "iterator": using(lambda: itertools.count(0.1, 0.1), next),
    "generator function": using(lambda: (i / 10 for i in range(99)), next),
    "list": using(list, lambda log: log.append(1) or len(log) / 9),
    "array": using(lambda: np.zeros(1), lambda a: a.__iadd__(0.1)[0]),
    "large array": using(lambda: np.zeros(reach.MOST_BYTES), lambda a: a[:1].__iadd__(0.1)[0]),
    "rare": using(lambda: np.random.default_rng(1), lambda g: 1 + (g.random() < 0.2)),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_body_that_changes_or_draws_runs_at_each_call_on_one_program(case):
    (net,) = agree(lambda run: run.train(run.compile(CHANGES[case]()), 20)).models
    assert (bodies(net), len(programs(net))) == (1 + 20, 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.time(),
        lambda: np.random.default_rng().random(),
        lambda: np.random.seed(0),
        lambda: open(__file__).close(),
    ],
    ids=["clock", "fresh generator", "seeding", "file"],
)
def test_a_body_that_touches_the_world_runs_at_each_call(read):
    run = Run(True)
    net = run.compile(weighted(lambda self: 1 + 0 * bool(read())))
    run.train(net, 4)
    assert bodies(net) == 1 + 4


def test_prints_and_logs_do_not_repeat(capsys, caplog):
    logger = logging.getLogger("training")

    def gain(self):
        print("step", file=sys.stderr)
        logger.warning("step")
        return np.sqrt(np.mean([1, 2]))

    run = Run(True)
    run.train(run.compile(weighted(gain)), 3)
    assert (capsys.readouterr().err, len(caplog.records)) == ("step\n", 1)


def test_a_body_that_has_settled_is_replayed_again():
    def gain(self):
        self.step = min(self.step + 1, 20)
        return self.step / 20

    (net,) = agree(lambda run: run.train(run.compile(weighted(gain, step=0)), 50)).models
    assert bodies(net) == 2 + replay._PERIOD


def test_a_graph_that_keeps_changing_is_not_planned_at_each_call():
    def gain(self):
        self.drop.ratio += 0.01
        return 1

    with mock.patch.object(replay, "Program", wraps=replay.Program) as planned:
        agree(lambda run: run.train(run.compile(weighted(gain)), 40))
    assert planned.call_count <= replay.CAPACITY + 4


def test_a_branch_taken_later_may_read_values():
    class Logging(Net):
        step = 0

        def train_one_batch(self, x, y):
            loss = super().train_one_batch(x, y)[1]
            self.step += 1
            return loss.item() if self.step % 3 == 0 else None

    agree(lambda run: run.train(run.compile(Logging()), 7))


def test_a_body_may_write_to_its_arguments():
    class Reporting(Net):
        def train_one_batch(self, x, y, sizes, out):
            sizes.append(len(x))
            out["loss"] = super().train_one_batch(x, y)[1]

    def scenario(run):
        net, sizes = run.compile(Reporting()), []
        for _ in range(3):
            run.train(net, 1, sizes, out := {})
            run.train(net, 1, fresh := [], {})
            run.see([sizes, out, fresh])

    agree(scenario)


def test_a_body_may_reorder_its_arguments():
    class Swapping(Net):
        def train_one_batch(self, xs, y):
            xs.reverse()
            return super().train_one_batch(xs[0], y)

    def scenario(run):
        net = run.compile(Swapping())
        for _ in range(3):
            x, y = run.batch()
            xs = [x, run.batch()[0]]
            run.see([net(xs, y), xs])

    agree(scenario)


@pytest.mark.parametrize("made", ["optimizer", "layer", "holder"])
def test_what_a_body_makes_starts_afresh_at_each_call(made):
    class Making(Net):
        def train_one_batch(self, x, y):
            if made == "layer":
                x = layer.Conv2d(2, 1)(x).data
            out = layer.Sequential(layer.Sigmoid(), self.fc)(self.features(x))
            optimizer = opt.SGD(0.1, momentum=0.9) if made == "optimizer" else self.optimizer
            optimizer(autograd.softmax_cross_entropy(out, y))
            traced.append(1)
            return out

    traced = []
    agree(lambda run: run.train(run.compile(Making()), 4))
    assert len(traced) == 4 + (1 if made == "holder" else 4)


def test_a_log_of_tensors_is_repeated():
    seen = []

    class Collecting(Net):
        def train_one_batch(self, x, y):
            seen.append(y)

    run = Run(True)
    run.train(run.compile(Collecting()), 3)
    assert len(seen) == 3


def test_a_body_may_set_the_seed():
    class Seeding(Net):
        def train_one_batch(self, x, y):
            x.device.SetRandSeed(3)
            return super().train_one_batch(x, y)

    agree(lambda run: run.train(run.compile(Seeding(0.5))))


def test_a_body_may_freeze_a_parameter_for_good():
    class Freezing(Net):
        def train_one_batch(self, x, y):
            result = super().train_one_batch(x, y)
            self.conv.W.stores_grad = False
            return result

    def scenario(run):
        net = run.compile(Freezing())
        for _ in range(3):
            run.train(net, 2)
            net.conv.W.stores_grad = True

    agree(scenario)


def test_an_argument_given_to_the_optimizer_has_its_own_state():
    class Dreaming(Net):
        def train_one_batch(self, x, y):
            (slope,) = autograd.grad(autograd.softmax_cross_entropy(self.forward(x), y), [x])
            self.optimizer.apply("x", x, slope)

    def scenario(run):
        net = run.compile(Dreaming(), opt.SGD(1, momentum=0.9))
        first, second = run.batch(), run.batch()
        first[0].name, second[0].name = "first", "second"
        for batch in (first, first, second, first, second, second, first):
            run.see([net(*batch), batch])

    (net,) = agree(scenario).models
    assert len(programs(net)) == 1


def test_a_body_may_convert_and_return_its_arguments():
    class Converting(Net):
        def train_one_batch(self, x, y):
            y.to_type("float")
            y *= 0.5
            return x, y + 1, self.fc.W

    def scenario(run):
        net = run.compile(Converting())
        for _ in range(3):
            x, y = run.batch()
            result = run.see(net(x, y))
            assert result[0] is x and result[2] is net.fc.W
            run.see(y)

    assert bodies(agree(scenario).models[0]) == 1


@pytest.mark.parametrize("name", ["shift", "_shift"])
def test_an_attribute_that_one_recording_assigns_reaches_the_others(name):
    class Shifting(Net):
        def train_one_batch(self, x, y):
            if len(x) == 2:
                setattr(self, name, getattr(self, name, 0) + 1)
            return super().train_one_batch(x + getattr(self, name, 0), y)

    def scenario(run):
        net = run.compile(Shifting())
        for size in (4, 4, 2, 4, 2, 2, 4):
            run.see(net(*run.batch(size)))

    agree(scenario)


def test_a_failed_call_leaves_no_attribute_without_a_value():
    class Recurrent(Net):
        def train_one_batch(self, x, y):
            out, _ = super().train_one_batch(x + self.hidden, y)
            self.hidden = autograd.reduce_mean(out).data

    def scenario(run):
        net = Recurrent()
        net.hidden = tensor.zeros((1,), run.dev)
        run.train(run.compile(net), 3)
        x, y = run.batch()
        with pytest.raises(ValueError, match="label"):
            net(x, tensor.from_numpy([CLASSES] * len(y), run.dev))
        run.train(net, 2)

    agree(scenario)
