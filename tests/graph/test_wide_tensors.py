"""Folded norms and chains of samples, which keep wide tensors out of memory, against float64."""

import math
import os
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from graph import dataflow
from graph.test_chains import SHAPE, chains
from graph.test_dataflow import Case, check
from graph.twins import Net, agree, programs, without
from kancil import autograd, layer, model
from kancil._graph.passes import fold_norms, samples
from ops.harness import THREADS, guarded_device, place
from oracle import assert_close
from oracle.tape import Tape

pytestmark = pytest.mark.sweep


@contextmanager
def at_any_size():
    with (
        mock.patch.multiple(samples, _LEAST_BATCH=1, _LEAST_SAMPLE=1, _LEAST_USES=0, _BUSY=0),
        mock.patch.multiple(fold_norms, _LEAST_SIZE=1, _NEAR=math.inf),
    ):
        yield


def inverted(net, a):
    """MobileNet's block, in which a stage may be missing, or be joined by another value."""
    _, narrow, *sides = net.shape(a)
    if not sides or narrow > 40:
        return None

    def point(b, width):
        channels = net.shape(b)[1]
        w = net.leaf("w", (width, channels, *[1] * len(sides)), channels**-0.5)
        return f"f.conv({b}, {w}, {net.pick([None] * 7 + [net.bias(width)])})"

    def activation(b):
        return net.pick([f"f.clip({b}, -0.5, 1.5)", f"f.relu({b})", net.curve(b), net.curve(b)])

    norm = net.norm, net.pick(["batch"] * 7 + ["frozen"])
    stages = [(point, net.pick([3, 4]) * narrow + net.pick([0, 0, 5])), norm, (activation,)]
    stages += [(net.conv, "depthwise"), norm, (activation,), (point, narrow), norm]
    i = net.random.randrange(2 * len(stages))
    stages[i : i + 1] = net.pick([[], [(net.join,), *stages[i : i + 1]]])
    y = net.then(a, *stages)
    return f"{y} + {a}" if net.shape(y) == net.shape(a) else y


@pytest.mark.parametrize("seed", range(int(os.environ.get("KANCIL_NETWORKS", 30))))
def test_random_blocks_agree_with_float64(seed):
    rng = random.Random(seed)
    kinds = ["inverted", rng.choice(["inverted", "cat", "pool", "conv", "join", "slice", "split"])]
    case = Case(
        shape=rng.choice(
            [(3, 8, 5, 7), (2, 16, 6, 6), (4, 11, 37), (2, 9, 3, 4, 3), (5, 24, 4, 5)]
        ),
        statements=[(kind, rng.randrange(10_000)) for kind in rng.sample(kinds, 2)],
        mode=rng.choice(["gradients", "update"]),
        layout=rng.choice(["preferred", "preferred", "plain", "channels_last"]),
        threads=rng.choice([1, 3, 16]),
        kernels="auto",
        also_returns=rng.choice([0, 0, rng.randrange(9)]),
    )
    with mock.patch.dict(dataflow.KINDS, inverted=inverted), at_any_size():
        print(case, network := dataflow.Network(case.shape, case.statements), sep="\n")
        check(case, network)


def widening(f, x, W, scale, bias, mean, variance):
    return f.batch_norm(f.conv(x, W), scale, bias, mean, variance)


class Widening(model.Model):
    def train_one_batch(self, dy, *leaves):
        y = widening(autograd, *leaves)
        return y, *autograd.grad(y, list(leaves[:4]), dy)


def common_signal(x, W, rng):
    """Most filters cancel it, and they are more than there are channels."""
    W[5:] -= W[5:].mean(axis=1, keepdims=True)
    return x + 100 * rng.standard_normal(x[:, :1].shape), W


def outlier(x, W, rng):
    x[0, :, 0, 0] = 1e4
    return x, W


HARD = {
    "ordinary": lambda x, W, rng: (x, W),
    "far from zero": lambda x, W, rng: (x + 1e4, W),
    "common signal": common_signal,
    "outlier": outlier,
    "mostly blank": lambda x, W, rng: (3 + x * (rng.random(x[:, :1].shape) < 0.002), W),
    "huge": lambda x, W, rng: (x * 1e15, W * 1e-12),
    "tiny": lambda x, W, rng: (x * 1e-16, W * 1e14),
    "dead filters": lambda x, W, rng: (x, W * (rng.random(W[:, :1].shape) < 0.5)),
}


def folded(x, W, rng, threads):
    """The results, and the oracle's."""
    vectors = [*rng.standard_normal((3, len(W))), np.ones(len(W))]
    leaves = [np.float32(v) for v in (x, W, *vectors)]
    dy = np.float32(0.5 + rng.standard_normal((len(x), len(W), *x.shape[2:])))
    dev, net, tape = guarded_device(threads=THREADS or threads), Widening(), Tape()
    net.graph(True)
    placed, taped = [place(v, dev) for v in leaves], [tape.leaf(v) for v in leaves]
    results = [*net(place(dy, dev), *placed), *placed[4:]]
    assert net.explain().count("kancil:fold_norm") == 2
    with np.errstate(all="ignore"):
        tape.backward(y := widening(tape, *taped), dy)
    exact = [y.sums, *(v.gradient for v in taped[:4]), *(v.sums for v in taped[4:])]
    return [np.array(t) for t in results], exact


@pytest.mark.parametrize(
    ("kind", "threads"),
    [*((kind, 3) for kind in HARD), ("common signal", 1), ("common signal", 56)],
)
def test_a_folded_norm_is_accurate_on_hard_inputs(kind, threads):
    rng = np.random.default_rng(0)
    x, W = HARD[kind](
        rng.standard_normal((3, 19, 41, 37)), rng.standard_normal((70, 19, 1, 1)), rng
    )
    names = "y", "dx", "dW", "dscale", "dbias", "mean", "variance"
    for name, actual, expected in zip(names, *folded(x, W, rng, threads), strict=True):
        assert_close(actual, expected, what=name)


@pytest.mark.parametrize("size", [1e19, 1e-19])
def test_a_folded_norm_has_its_statistics_where_the_squares_of_x_leave_float32(size):
    rng = np.random.default_rng(0)
    x, W = rng.standard_normal((3, 16, 24, 24)), rng.standard_normal((48, 16, 1, 1))
    (y, *_, variance), (exact_y, *_, exact_variance) = folded(x * size, W / size, rng, 2)
    assert_close(y, exact_y)
    assert_close(variance, exact_variance)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_folded_norm_passes_on_what_is_not_finite(value):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 16, 24, 24))
    x[2, 5, 7, 1] = value
    (y, dx, dW, *_), _ = folded(x, rng.standard_normal((48, 16, 1, 1)), rng, 2)
    assert np.isnan(y).all() and np.isnan(dx).all() and np.isnan(dW).all()


class Block(Net):
    def __init__(self):
        super().__init__()
        self.block = layer.Sequential(
            layer.Conv2d(16, 3, padding=1),
            layer.Conv2d(96, 1, bias=False),
            layer.BatchNorm2d(activation="relu"),
            layer.Conv2d(96, 3, padding=1, group=96, bias=False),
            layer.BatchNorm2d(activation="relu"),
            layer.Conv2d(16, 1, bias=False),
            layer.GlobalAvgPool(),
        )

    def features(self, x):
        return self.block(x)


def planned(threads, shape=(3, 56, 56)):
    def scenario(run):
        net = run.compile(Block(), shape=shape)
        for _ in range(2):
            run.see(net(*run.batch(4, shape)))

    return programs(agree(scenario, 1e-4, threads=threads).models[0])[0].main


def test_a_block_runs_as_four_chains_and_keeps_one_wide_tensor():
    program = planned(2)
    assert chains(program, "samples") == [
        "conv+conv+moments",
        "norm+conv",
        "norm+conv_backward_weights+conv_backward_data+norm_backward",
        "norm+conv+conv_backward+pointwise_backward_parameters+conv_backward_data",
    ]
    now = [step.name for step in program.steps].index("cross_entropy")
    live = [life.bytes for life in program.lives.values() if life.first < now < life.last]
    assert live.count(4 * (4 * 96 * 56 * 56)) == 1


def test_samples_are_not_dealt_out_where_threads_would_idle_or_the_batch_is_small():
    assert not chains(planned(3), "samples") and not chains(planned(2, SHAPE), "samples")


@pytest.mark.parametrize("name", ["samples", "folded_norms", "expressions", "recompute", "fusion"])
def test_a_block_is_right_without_each_pass(name):
    with without(name), at_any_size():
        assert bool(chains(planned(2, SHAPE), "samples")) == (name != "samples")
