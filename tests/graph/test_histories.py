"""Random histories of calls, edits, freezing, mode changes and saves, recorded against eager.

KANCIL_HISTORIES sets their number.
"""

import copy
import os
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from graph.twins import CLASSES, Doubling, Net, Run, arrays, assert_same, everything
from kancil import autograd, layer, model, opt, tensor

OPTIMIZERS = {
    "sgd": lambda: opt.SGD(0.05, 0.9, weight_decay=0.01),
    "scheduled": lambda: opt.SGD(opt.Warmup(0.05, 3), 0.5, clip_norm=1.0),
    "adamw": lambda: opt.AdamW(0.01, epsilon=0.01, accumulate=2),
}
HABITS = "counts", "draws", "keeps", "reports", "seeds", "hosted", "scales"


def build(outside, habits):
    class Moody(Net):
        offset, _steps = 0.0, 0

        def features(self, x):
            for stage in self.stages:
                x = stage(x)
            x = super().features(x * self.gains["input"] + self.offset)
            return Doubling()(x)[0] if "hosted" in habits else x

        def train_one_batch(self, x, y, weight=1.0, report=None):
            if "seeds" in habits:
                x.device.SetRandSeed(7)
            if "scales" in habits:
                x *= 0.5
            loss = self.loss(self.forward(x), y) * weight * outside.gain
            self.optimizer(loss * min(1, (self._steps + 1) / 4) * self.noise())
            if "counts" in habits:
                self._steps += 1
            if "keeps" in habits:
                self.last = loss.data
            if "reports" in habits and report is not None:
                report.append(loss)
            self.total += loss.data
            return loss

        def noise(self):
            return self.rng.uniform(0.5, 1) if "draws" in habits else 1

    net = Moody()
    net.stages, net.gains, net.rng = [], {"input": 1.0}, np.random.default_rng(0)
    net.loss = layer.SoftMaxCrossEntropy(weight=np.ones(CLASSES))
    return net


class Holder(model.Model):
    def forward(self, x):
        return self.inner(x) * 2


def head(side, value):
    side.net.fc = layer.Linear(CLASSES)


def stage(side, value):
    side.net.stages.pop() if side.net.stages else side.net.stages.append(layer.Sigmoid())


def rescale(side, value):
    side.net.conv.W *= value


def duplicate(side, value):
    side.net = copy.deepcopy(side.net)


EDITS = {
    "closure": lambda s, v: setattr(s.outside, "gain", v),
    "dict": lambda s, v: s.net.gains.update(input=v),
    "array": lambda s, v: s.net.loss.weight.__setitem__(1, v),
    "attribute": lambda s, v: setattr(s.net, "offset", v),
    "class": lambda s, v: setattr(type(s.net), "offset", v / 2),
    "private": lambda s, v: setattr(s.net, "_steps", int(v * 4)),
    "dropout": lambda s, v: setattr(s.net.drop, "ratio", v / 4),
    "frozen norm": lambda s, v: setattr(s.net.bn, "frozen", v > 1),
    "rate": lambda s, v: setattr(s.net.optimizer, "lr", v / 50),
    "decay": lambda s, v: setattr(s.net.optimizer, "weight_decay", v / 10),
    "accumulate": lambda s, v: setattr(s.net.optimizer, "accumulate", 1 + int(v)),
    "clip": lambda s, v: setattr(s.net.optimizer, "clip_norm", v if v < 1 else None),
    "groups": lambda s, v: setattr(s.net.optimizer, "groups", {"conv.*": {"lr_scale": v}}),
    "seed": lambda s, v: s.run.dev.SetRandSeed(int(v * 4)),
    "statistics": lambda s, v: s.net.bn.running_var.set_value(v),
    "weight": rescale,
    "stage": stage,
    "head": head,
    "copy": duplicate,
}
values = st.sampled_from([0.25, 0.5, 1.0, 1.5])


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.sides = tempfile.TemporaryDirectory(), []

    def teardown(self):
        self.folder.cleanup()

    @initialize(kind=st.sampled_from(list(OPTIMIZERS)), habits=st.sets(st.sampled_from(HABITS)))
    def start(self, kind, habits):
        for use_graph in (False, True):
            run, outside = Run(use_graph), SimpleNamespace(gain=1.0)
            net = build(outside, habits)
            net.register_buffer("total", tensor.zeros((1,), run.dev))
            run.compile(net, OPTIMIZERS[kind]())
            path = f"{self.folder.name}/{use_graph}"
            self.sides.append(SimpleNamespace(run=run, outside=outside, net=net, path=path))
        self.saved = None

    def both(self, action):
        """Where eager mode refuses, recorded mode must, and be left in the same state."""
        results = []
        for side in self.sides:
            try:
                results.append(arrays(action(side)))
            except (ValueError, KeyError) as error:
                results.append({type(error).__name__: np.zeros(1)})
        assert_same(*results[::-1], 1e-4)

    @rule(
        size=st.sampled_from([4, 4, 3]),
        times=st.integers(1, 3),
        weight=st.sampled_from([1.0, 1.0, 0.5]),
        reports=st.booleans(),
    )
    def train(self, size, times, weight, reports):
        def step(side):
            batch, report = side.run.batch(size), [] if reports else None
            side.net.train()
            return side.net(*batch, weight, report), batch, report, vars(side.net).get("last")

        for _ in range(times):
            self.both(step)

    @rule(size=st.sampled_from([4, 1]), held=st.booleans(), quiet=st.booleans())
    def predict(self, size, held, quiet):
        def call(side):
            net = side.net
            if held:
                net = Holder()
                net.inner = side.net
                net.graph(side.run.use_graph)
            net.eval()
            with autograd.no_grad() if quiet else nullcontext():
                return [net(side.run.batch(size)[0]) for _ in range(2)]

        self.both(call)

    @rule()
    def call_the_body_directly(self):
        self.both(lambda s: s.net.train().train_one_batch(*s.run.batch()))

    @rule(name=st.sampled_from(list(EDITS)), value=values)
    def edit(self, name, value):
        self.both(lambda side: EDITS[name](side, value) and None)
        self.train(4, 1, 1.0, False)

    @rule(
        name=st.sampled_from(["conv.W", "bn.scale", "bn.bias"]),
        flag=st.sampled_from(["stores_grad", "requires_grad"]),
        on=st.booleans(),
    )
    def freeze(self, name, flag, on):
        self.both(lambda side: setattr(side.net.get_params()[name], flag, on))

    @rule(suffix=st.sampled_from(["zip", "safetensors"]))
    def save(self, suffix):
        self.saved = suffix
        self.both(lambda s: s.net.save_states(f"{s.path}.{suffix}", optimizer=s.net.optimizer))

    @rule(resumes=st.booleans())
    def load(self, resumes):
        if self.saved:
            self.both(
                lambda s: s.net.load_states(
                    f"{s.path}.{self.saved}", optimizer=s.net.optimizer if resumes else None
                )
            )

    @invariant()
    def the_states_agree(self):
        self.both(lambda side: [everything(side.net), side.net._steps])


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=int(os.environ.get("KANCIL_HISTORIES", 25)),
    stateful_step_count=12,
    suppress_health_check=list(HealthCheck),
)
