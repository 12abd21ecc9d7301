"""Python's own state in a recorded body: what it reads is guarded, and what it changes goes on."""

import argparse
import cProfile
import dataclasses
import functools
import gc
import itertools
import logging
import pathlib
import random
import sys
import time
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from unittest import mock

import numpy as np
import pytest

from graph.twins import CLASSES, Doubling, Net, Run, agree, bodies, programs
from kancil import autograd, layer, model, opt, tensor
from kancil._graph import reach, replay

GAIN = 1.0
Boxed = namedtuple("Boxed", "box")


class Weighted(Net):
    """Its loss is scaled by what `gain` gives."""

    def train_one_batch(self, x, y):
        loss = autograd.softmax_cross_entropy(self.forward(x), y) * float(self.gain())
        self.optimizer(loss)
        return loss


def weighted(gain, **attributes):
    net = type("Case", (Weighted,), {"gain": gain})()
    for name, value in attributes.items():
        setattr(net, name, value)
    return net


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Settings:
    value = 1.0

    @property
    def twice(self):
        return 2 * self.value

    def __call__(self):
        return self.value


def a_global():
    globals()["GAIN"] = 1.0
    return weighted(lambda self: GAIN), lambda v: globals().update(GAIN=v)


def a_closure():
    gain = 1.0

    def change(value):
        nonlocal gain
        gain = value

    return weighted(lambda self: next(gain for _ in "a")), change


def a_default():
    box = [1.0]
    return weighted(lambda self, box=box: box[0]), lambda v: box.__setitem__(0, v)


def a_class_attribute():
    net = weighted(lambda self: self.factor)
    type(net).factor = 1.0
    return net, lambda v: setattr(type(net), "factor", v)


def a_replaced_method():
    net = weighted(lambda self: 1.0)
    return net, lambda v: setattr(type(net), "gain", lambda self: v)


def a_module():
    config = types.ModuleType("config")
    config.value = 1.0
    return weighted(lambda self: config.value), lambda v: setattr(config, "value", v)


def a_function_attribute():
    def gain(self):
        return gain.value

    gain.value = 1.0
    return weighted(gain), lambda v: setattr(gain, "value", v)


def held(make, read, write):
    def case():
        net = weighted(lambda self: read(self.held), held=make())
        return net, lambda v: write(net.held, v)

    return case


def item(make, key):
    return held(make, lambda h: h[key], lambda h, v: h.__setitem__(key, v))


def field(make, read=lambda h: h.value):
    return held(make, read, lambda h, v: setattr(h, "value", v))


def attribute(name, read):
    def case():
        net = weighted(read)
        return net, lambda v: setattr(net, name, v)

    return case


def behind_the_layer():
    net = weighted(lambda self: self.factor, factor=1.0)
    return net, lambda v: vars(net).update(factor=v)


def a_partial():
    box = {"v": 1.0}
    net = weighted(lambda self: self.read(), read=functools.partial(box.get, "v"))
    return net, lambda v: box.update(v=v)


def a_shape():
    net = weighted(lambda self: self.ruler.shape[0], ruler=tensor.zeros((1,)))
    return net, lambda v: net.ruler.reset_like(tensor.zeros((int(v * 8),)))


def a_private_attribute_of_a_layer():
    net = weighted(lambda self: getattr(self.fc, "_factor", 1.0))
    return net, lambda v: setattr(net.fc, "_factor", v)


def an_overridden_step():
    def scaling(v):
        return lambda self, x, y: Net.train_one_batch(self, x * v, y)

    net = type("Child", (type("Parent", (Net,), {"train_one_batch": scaling(1.0)}),), {})()
    return net, lambda v: setattr(type(net), "train_one_batch", scaling(v))


def another_class():
    net = weighted(lambda self: 1.0)
    return net, lambda v: setattr(net, "__class__", type(weighted(lambda self: v)))


def replaced_defaults():
    def gain(self, v=1.0):
        return v

    return weighted(gain), lambda v: setattr(gain, "__defaults__", (v,))


def added_later(find):
    def case():
        net = weighted(lambda self: getattr(find(self), "factor", 1.0))
        return net, lambda v: setattr(find(net), "factor", v)

    return case


def a_cached_object(size):
    def case():
        settings = functools.lru_cache(size)(Settings)
        settings()
        return weighted(lambda self: settings().value), lambda v: setattr(settings(), "value", v)

    return case


def beside_a_path():
    return argparse.Namespace(folder=pathlib.Path("runs"), clock=time.time)


READS = {
    "overridden step": an_overridden_step,
    "another class": another_class,
    "cache": a_cached_object(None),
    "bounded cache": a_cached_object(8),
    "replaced defaults": replaced_defaults,
    "added to a parameter": added_later(lambda net: net.fc.W),
    "added to a function": added_later(lambda net: type(net).gain),
    "optional setting": field(beside_a_path, lambda h: getattr(h, "value", 1.0)),
    "named tuple": held(lambda: Boxed([1.0]), lambda h: h.box[0], lambda h, v: h.box.insert(0, v)),
    "global": a_global,
    "closure": a_closure,
    "default": a_default,
    "class attribute": a_class_attribute,
    "replaced method": a_replaced_method,
    "module": a_module,
    "function attribute": a_function_attribute,
    "vars": behind_the_layer,
    "partial": a_partial,
    "shape": a_shape,
    "a layer's private": a_private_attribute_of_a_layer,
    "dict": item(lambda: {"ce": 1.0}, "ce"),
    "ordered dict": item(lambda: OrderedDict(ce=1.0), "ce"),
    "default dict": item(lambda: defaultdict(float, ce=1.0), "ce"),
    "list": item(lambda: [0, 1.0], 1),
    "deque": item(lambda: deque([1.0]), 0),
    "array": item(lambda: np.ones(3), 2),
    "nested": held(
        lambda: ({"a": [1.0]},), lambda h: h[0]["a"][0], lambda h, v: h[0].update(a=[v])
    ),
    "set": held(lambda: {1.0}, sum, set.add),
    "object": field(Settings),
    "property": field(Settings, lambda h: h.twice),
    "callable": field(Settings, lambda h: h()),
    "slots": field(Slotted),
    "namespace": field(lambda: types.SimpleNamespace(value=1.0)),
    "arguments": field(lambda: argparse.Namespace(value=1.0)),
    "reflection": field(lambda: types.SimpleNamespace(value=1.0), lambda h: sum(vars(h).values())),
    "computed name": field(Settings, lambda h: getattr(h, "".join(["val", "ue"]))),
    "private": attribute("_factor", lambda self: getattr(self, "_factor", 1.0)),
}


@pytest.mark.parametrize("case", READS)
def test_what_the_body_read_is_followed(case):
    def scenario(run):
        net, change = READS[case]()
        run.compile(net)
        for value in (0.25, 3.0):
            run.train(net, 3)
            change(value)
        run.train(net, 3)

    (net,) = agree(scenario).models
    assert (bodies(net), len(programs(net))) == (1 + 3, 1)


def test_a_patch_to_a_built_in_class_is_followed():
    def scenario(run):
        net, forward = run.compile(), layer.Linear.forward
        run.train(net, 2)
        with mock.patch.object(layer.Linear, "forward", lambda self, x: 2 * forward(self, x)):
            run.train(net, 2)
        run.train(net, 2)

    agree(scenario)


def test_a_function_that_a_library_calls_is_followed():
    def scenario(run):
        box = [1.0]
        read = functools.singledispatch(lambda _: 0)
        read.register(int, lambda _, box=box: box[0])
        net = run.compile(weighted(lambda self: read(0)))
        for box[0] in (0.25, 3.0):
            run.train(net, 2)

    agree(scenario)


def test_a_draw_that_is_switched_off_is_replayed_until_it_is_switched_on():
    def scenario(run):
        np.random.seed(0)
        net = run.compile(weighted(lambda self: np.random.beta(2, 2) if self.mixes else 1))
        for net.mixes in (False, True):
            for _ in range(3):
                np.random.rand()
                run.train(net, 1)

    assert bodies(agree(scenario).models[0]) == 1 + 1 + 3


def test_a_numpy_number_that_is_assigned_again_changes_nothing():
    def scenario(run):
        net = run.compile(weighted(lambda self: self.factor))
        for net.factor in np.minimum([1, 2, 3, 4], 2.0):
            run.train(net, 1)

    assert bodies(agree(scenario).models[0]) == 1 + 2


@pytest.mark.parametrize("wrap", [np.array, list], ids=["array", "list"])
def test_a_built_in_layer_follows_its_class_weights(wrap):
    class Balanced(Net):
        def train_one_batch(self, x, y):
            self.optimizer(self.loss(self.forward(x), y))

    def scenario(run):
        net = Balanced()
        net.loss = layer.SoftMaxCrossEntropy(weight=wrap([1.0] * CLASSES))
        run.compile(net)
        for value in (5.0, 0.1):
            run.train(net, 2)
            net.loss.weight[0] = value
        run.train(net, 2)

    assert bodies(agree(scenario).models[0]) == 1 + 3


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


def test_profilers_and_debuggers_keep_working_and_change_nothing():
    lines = []

    def tracer(frame, event, argument):
        lines.append(event)
        return tracer if frame.f_code is Net.train_one_batch.__wrapped__.__code__ else None

    run, outer = Run(True), sys.gettrace()
    net = run.compile()
    with cProfile.Profile():
        sys.settrace(tracer)
        try:
            run.train(net, 3)
            assert sys.gettrace() is tracer
        finally:
            sys.settrace(outer)
    assert bodies(net) == 1 + 1 and "line" in lines


class WithOperator(Net):
    def features(self, x):
        return Doubling()(super().features(x))[0]


@pytest.mark.parametrize("case", ["dict", "reflection", "object", "operator"])
def test_a_dropped_model_is_freed_without_the_cycle_collector(case):
    run = Run(True)
    gc.collect()
    gc.disable()
    try:
        empty = run.dev._native.pool_usage()[0]
        net = run.compile(WithOperator() if case == "operator" else READS[case]()[0])
        run.train(net, 2)
        run.predict(net)
        gone = weakref.ref(net)
        run.models.clear()
        del net
        assert gone() is None and run.dev._native.pool_usage()[0] == empty
    finally:
        gc.enable()


def test_a_model_that_its_body_reaches_by_a_variable_is_freed_too():
    class Plain(model.Model):
        def forward(self, x):
            return x * net.gain

    net = Plain()
    net.gain = 2
    net.compile([tensor.ones((2,))], False, True)
    assert np.array(net(tensor.ones((2,)))).tolist() == [2, 2]
    gone, net = weakref.ref(net), None
    assert gone() is None
