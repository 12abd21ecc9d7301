"""Each pass really removes kernels."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graph.twins import Net, Run, agree, programs, without
from kancil import _debug, autograd, layer, model, tensor
from kancil._engine.dispatch import plain_layout
from ops.harness import Setting
from oracle.bound import assert_close, round_to, terms


class Residual(Net):
    def __init__(self, norm=layer.BatchNorm2d, high=None):
        super().__init__()
        self.high = high
        self.stem = layer.Conv2d(16, 3, padding=1)
        self.first, self.second = (
            layer.Sequential(layer.Conv2d(16, 3, padding=1, bias=False), norm()) for _ in range(2)
        )

    def features(self, x):
        x = self.stem(x)
        h = self.second(autograd.clip(self.first(x), 0, self.high))
        h += x
        return autograd.flatten(autograd.clip(h, 0, self.high))


def kernels(net, *off, training=True, shape=None):
    """How often each kernel runs in a replay, on a first input of that shape if one is given."""
    run = Run(True)
    run.compile(net).train(training)
    arguments = run.batch()[: 1 + training]
    with without(*off):
        for _ in range(2):
            net(*arguments)
    with _debug.trace() as steps:
        net(*arguments)
    return Counter(step.kernel for step in steps if shape in (None, *step.shapes[:1]))


MAPS = (4, 16, 5, 5)


@pytest.mark.parametrize("high", [None, 6])
@pytest.mark.parametrize(
    "norm", [layer.BatchNorm2d, layer.InstanceNorm2d, lambda: layer.GroupNorm(4)]
)
def test_a_norm_takes_in_the_sum_and_the_activation_both_ways(norm, high):
    fused = kernels(Residual(norm, high), shape=MAPS)
    apart = kernels(Residual(norm, high), "recompute", "expressions", shape=MAPS)
    assert fused["norm"] == fused["norm_backward"] == 2
    assert (apart["unary"], apart["unary_backward"]) == (2, 2)
    assert (fused["unary"], fused["unary_backward"]) == (0, 0)
    assert fused["binary"] < apart["binary"]


@pytest.mark.parametrize("first", ["norm", "frozen norm", "convolution"])
def test_the_later_of_two_gradients_is_added_by_its_kernel(first):
    shape = (32, 12, 12)

    class Skipping(Net):
        def __init__(self):
            super().__init__()
            self.norm = layer.BatchNorm2d(frozen=first == "frozen norm")
            self.stem, self.wide = layer.Conv2d(32, 1), layer.Conv2d(32, 3, padding=1)

        def features(self, x):
            x = self.stem(x)
            h = self.wide(x if first == "convolution" else self.norm(x))
            return autograd.flatten(autograd.avg_pool(autograd.tanh(h + x), 6))

    def scenario(run):
        net = run.compile(Skipping(), shape=shape)
        for _ in range(2):
            run.see(net(*run.batch(4, shape)))

    def sums():
        (program,) = programs(agree(scenario).models[0])
        return sum(step.work == ("add",) for step in program.main.steps)

    with without("expressions"):
        assert sums() == 2
    assert sums() == 0 or (first, Run().dev.isa) == ("convolution", "baseline")


def test_a_relu_moves_behind_the_max_pool_that_reads_it():
    class Pooled(Net):
        def features(self, x):
            return autograd.flatten(autograd.max_pool(autograd.relu(self.conv(x)), 2))

    large, small = (kernels(Pooled(), "expressions", shape=(4, 4, n, n)) for n in (5, 2))
    assert (large["unary"], large["unary_backward"]) == (0, 0)
    assert (small["unary"], small["unary_backward"]) == (1, 1)
    agree(lambda run: run.train(run.compile(Pooled())))


def test_a_clip_stays_where_the_gradient_of_its_result_is_wanted():
    class Salient(Net):
        def train_one_batch(self, x, _):
            y = autograd.relu(x)
            return autograd.grad(autograd.max_pool(y, 2), [y])

    agree(lambda run: run.train(run.compile(Salient())))


class Wide(Net):
    def __init__(self):
        super().__init__()
        self.bn, self.wide = layer.BatchNorm2d(activation="relu"), layer.Conv2d(64, 3, padding=1)

    def features(self, x):
        return autograd.flatten(self.wide(self.bn(self.conv(x))))


def test_the_input_of_a_costly_convolution_is_recomputed_rather_than_kept():
    assert (kernels(Wide())["norm"], kernels(Wide(), "recompute")["norm"]) == (2, 1)
    agree(lambda run: run.train(run.compile(Wide())))


def test_inference_leaves_only_the_convolutions():
    folded = kernels(Residual(), training=False)
    assert folded["conv"] == 3
    assert folded["norm"] == folded["unary"] == folded["binary"] == 0
    assert kernels(Residual(), "inference", training=False)["norm"] == 2


def test_inference_folds_and_packs_weights_once():
    weight = (16, 16, 3, 3)
    assert not kernels(Residual(), training=False, shape=weight)
    assert kernels(Residual(), "constants", training=False, shape=weight)["binary"] == 2


extents = st.sampled_from([1, 2, 7, 16, 33, 64, 65, 200, 1100])


@pytest.mark.sweep
@given(st.lists(extents, min_size=3, max_size=3), st.booleans(), st.booleans(), st.integers(1, 3))
def test_inference_packs_the_weights_of_a_matrix_product(sizes, transposed, stacked, threads):
    (rows, depth, columns), precision = sizes, Setting().precision
    run = Run(True, threads=threads, precision=precision)

    def drawn(*shape):
        return round_to(precision, run.rng.standard_normal(shape))

    class Dense(model.Model):
        def forward(self, x):
            if stacked:
                return autograd.matmul(x, self.W) + self.b
            return autograd.gemm(x, self.W, self.b, transB=transposed)

    net, turned = Dense(), transposed and not stacked
    net.W = tensor.zeros((columns, depth) if turned else (depth, columns), run.dev)
    net.b = tensor.zeros((columns,), run.dev)
    net.graph(True)
    net.eval()
    for _ in range(2):
        x, W, b = drawn(*[2] * stacked, rows, depth), drawn(depth, columns), drawn(columns)
        net.W.copy_from_numpy(W.T if turned else W)
        net.b.copy_from_numpy(b)
        y = net(tensor.from_numpy(x, run.dev))
        assert_close(np.asarray(y), terms(x) @ W + b)
    (program,) = programs(net)
    (step,) = [step for step in program.main.steps if step.name == "matmul"]
    if columns > 16 and depth > 1 and precision == "float32":
        assert step.kernel.inputs[1] != plain_layout(net.W._value.spec)


def test_unused_results_are_not_computed():
    class Wasteful(Net):
        def features(self, x):
            autograd.softmax(x)
            return super().features(x)

    assert kernels(Wasteful())["softmax"] == 0
    assert kernels(Wasteful(), "dead_nodes")["softmax"] == 1


def test_two_readers_share_one_reorder():
    class Forked(Net):
        def features(self, x):
            h = self.conv(x)
            return autograd.flatten(autograd.softmax(h, 2) * autograd.softmax(h, 3))

    def reorders(*off):
        return kernels(Forked(), *off, training=False, shape=(4, 4, 5, 5))["reorder"]

    assert (reorders(), reorders("shared_reorders")) == (1, 2)


def test_an_update_writes_the_parameter_directly():
    weight = (100, 3)
    assert kernels(Net(), shape=weight)["copy"] == 0
    assert kernels(Net(), "in_place", shape=weight)["copy"] == 2


def test_frozen_layers_cost_no_backward_pass():
    run = Run(True)
    net = run.compile()
    for name, p in net.get_params().items():
        p.stores_grad = name.startswith("fc.")
    with _debug.trace() as steps:
        net(*run.batch())
    names = [step.kernel for step in steps]
    assert names.count("sgd") == 2
    assert not [name for name in names if "backward" in name]
