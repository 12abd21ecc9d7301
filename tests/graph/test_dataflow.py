"""Random networks of all kinds of ops agree recorded, eager and in float64.

KANCIL_NETWORKS sets their number. A failure prints the network's source.
"""

import os
import random
from dataclasses import dataclass

import numpy as np
import pytest

from graph.dataflow import KINDS, Network
from graph.test_memory import bindings, check_arena
from kancil import autograd, model, opt
from ops.harness import PRECISION, THREADS, guarded_device, place
from oracle import TOLERANCE, Terms, assert_close, terms
from oracle.tape import Tape

pytestmark = pytest.mark.sweep

ROUNDING = {"float32": 3e-7, "bfloat16": 3e-3}[PRECISION]
SHAPES = [
    (2, 16, 5, 4),
    (3, 6, 3, 7),
    (2, 32, 14, 13),
    (3, 24, 21, 18),
    (1, 8, 3, 4, 5),
    (2, 17, 24),
    (2, 75, 48),
    (9, 40),
    (130, 70),
]
COMMON = "curve", "curve", "join", "join", "norm", "conv", "linear"
CHOICES = {
    "shape": SHAPES,
    "mode": ["gradients", "update", "inference"],  # gradients are returned, or given to SGD
    "layout": ["preferred", "preferred", "plain", "channels_last", "blocked16"],
    "threads": [1, 3, 16],
    "kernels": ["auto"] * 5 + ["onednn"],
    "also_returns": [0, 0, 0, 1, 2, 3],
}


@dataclass(frozen=True)
class Case:
    shape: tuple
    statements: list
    mode: str
    layout: str
    threads: int
    kernels: str
    also_returns: int  # counts back through the results


class Step(model.Model):
    def __init__(self, case, network, dev):
        super().__init__()
        self.mode, self.last = case.mode, network.made[-1]
        self.function = network.function(returned(case, network))
        self.arguments = [name for name in network.leaves if name[0] == "x"]
        self.held = {k: place(v, dev) for k, v in network.leaves.items() if k[0] != "x"}
        for name, t in self.held.items():
            t.stores_grad = name[0] == "w"

    def forward(self, *xs):
        return self.function(autograd, **self.held, **dict(zip(self.arguments, xs, strict=True)))

    def train_one_batch(self, dy, *xs):
        ys = self.forward(*xs)
        y = ys[self.last]
        if self.mode == "update":
            self.optimizer(autograd.reduce_sum(y * dy))
            return ys
        leaves = dict(zip(self.arguments, xs, strict=True))
        leaves |= {name: t for name, t in self.held.items() if t.stores_grad}
        dxs = autograd.grad(y, list(leaves.values()), dy)
        return ys | {f"d{name}": dx for name, dx in zip(leaves, dxs, strict=True)}


def returned(case, network):
    return [network.made[-1], network.made[~case.also_returns % len(network.made)]]


def in_kancil(case, network, dy, use_graph):
    """The second of two calls, the first of which had other values throughout."""
    dev = guarded_device(case.kernels, THREADS or case.threads, PRECISION)
    net, trains = Step(case, network, dev), case.mode != "inference"
    net.set_optimizer(opt.SGD(1))
    net.graph(use_graph)
    net.train(trains)
    for factor in [0.5] * use_graph + [1]:
        for name, t in net.held.items():
            t.copy_from_numpy(factor * network.leaves[name])
        xs = [dy] * trains + [network.leaves[name] for name in net.arguments]
        ys = net(*(place(factor * x, dev, case.layout) for x in xs))
    assert not use_graph or "traced at each call" not in net.explain()
    return {name: np.array(t) for name, t in (ys | net.held).items()}


def in_float64(case, network, dy, noise):
    """Also tells whether rounding could carry a value across a kink, and so change gradients."""
    tape = Tape(case.mode != "inference", noise)
    leaves = {name: tape.leaf(x) for name, x in network.leaves.items()}
    made = network.function(returned(case, network))(tape, **leaves)
    ys = {name: y.sums for name, y in made.items()}
    ys |= {name: x.sums for name, x in leaves.items() if name[0] != "x"}
    if case.mode != "inference":
        tape.backward(made[network.made[-1]], dy)
    for name, x in leaves.items():
        if case.mode == "gradients" and name[0] != "s":
            ys[f"d{name}"] = x.gradient
        if case.mode == "update" and name[0] == "w":
            ys[name] -= x.gradient
    return ys, tape.clearance < 30 * ROUNDING


def check(case, network):
    dy = np.float32(np.random.default_rng(1).standard_normal(network.shape(network.made[-1])))
    exact, near_kink = in_float64(case, network, dy, 0)
    rounded, _ = in_float64(case, network, dy, ROUNDING)
    with bindings() as seen:
        recorded = in_kancil(case, network, dy, True)
    eager = in_kancil(case, network, dy, False)
    for plan in seen:
        check_arena(*plan)
    assert recorded.keys() == eager.keys() == exact.keys()
    for name, sums in exact.items():
        if near_kink and case.mode != "inference" and name[0] in "dw":
            continue
        drift = 20 * (rounded[name].value - sums.value)
        for what, actual, expected, tolerance in [
            ("eager against float64", eager, sums.value, TOLERANCE[PRECISION]),
            ("recorded against float64", recorded, sums.value, TOLERANCE[PRECISION]),
            ("recorded against eager", recorded, eager[name], max(1e-5, 5 * ROUNDING)),
        ]:
            scale = Terms(terms(expected).value, sums.squares + (drift / tolerance) ** 2)
            assert_close(actual[name], scale, tolerance, f"{name}, {what}")


def drawn(seed, kinds=(*KINDS, *COMMON)):
    """Hypothesis would spend most of so few cases on small variations of each other."""
    rng = random.Random(seed)
    statements = [(rng.choice(kinds), rng.randrange(10_000)) for _ in range(rng.randint(3, 8))]
    return Case(statements=statements, **{k: rng.choice(v) for k, v in CHOICES.items()})


@pytest.mark.parametrize("seed", range(int(os.environ.get("KANCIL_NETWORKS", 60))))
def test_recorded_eager_and_float64_agree(seed):
    case = drawn(seed)
    print(case, network := Network(case.shape, case.statements), sep="\n")
    check(case, network)
