"""Python's own state that a recorded body reads is guarded, without keeping the model alive."""

import argparse
import cProfile
import dataclasses
import functools
import gc
import pathlib
import sys
import time
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from unittest import mock

import numpy as np
import pytest

from graph.twins import CLASSES, Doubling, Net, Run, agree, bodies, programs, weighted
from kancil import layer, model, tensor

GAIN = 1.0
Boxed = namedtuple("Boxed", "box")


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
