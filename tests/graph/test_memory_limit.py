"""A step that is cut to fit gives the very bits of one that is not.

KANCIL_NETWORKS sets the number of random networks.
"""

import copy
import gc
import os
import random
import re
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings

from graph import test_dataflow as dataflow
from graph.networks import plans
from graph.test_memory import bindings, check_arena
from graph.test_wide_tensors import at_any_size
from graph.twins import Doubling, Net, Run, assert_same, bodies, everything, play, programs
from kancil import autograd, layer, opt, tensor
from kancil._graph import bound
from kancil._graph.passes import evictions
from kancil._graph.passes.fit import fit

SHAPE = (2, 12, 12)


class Deep(Net):
    """Residual blocks with batch norm and dropout, and a concat that spans them."""

    def __init__(self, depth=6, between=lambda h: h):
        super().__init__()
        del self.bn
        self.conv, self.pool, self.between = layer.Conv2d(16, 1), layer.GlobalAvgPool(), between
        self.blocks = [
            layer.Sequential(
                layer.Conv2d(16, 3, padding=1),
                layer.BatchNorm2d(),
                layer.ReLU(),
                layer.Dropout(0.2),
            )
            for _ in range(depth)
        ]

    def features(self, x):
        h = first = self.conv(x)
        for block in self.blocks:
            h = h + block(self.between(h))
        return self.pool(autograd.tanh(autograd.cat([first, h], 1)))


def trained(limit, make=Deep, steps=3, optimizer=lambda: None, **device):
    run = Run(True, limit, **device)
    net = run.compile(make(), optimizer(), SHAPE)
    for _ in range(steps):
        run.see(net(*run.batch(4, SHAPE)))
    return run, net


def arena(net):
    return int(re.search(r"Arena: ([\d,]+)", net.explain())[1].replace(",", ""))


def least(attempt):
    with pytest.raises(MemoryError, match="the least that would do") as error:
        attempt()
    return int(re.search(r"(\d+) bytes", str(error.value))[1])


@contextmanager
def squeezed(share):
    """Cuts every step towards that share of its arena, and checks what comes of it."""

    def within_limits(full, outside, *_):
        return fit(full, outside, int(share * full.bytes))

    with mock.patch.object(bound, "within_limits", within_limits), bindings() as seen:
        yield
    for plan in seen:
        check_arena(*plan)


@pytest.mark.parametrize(
    ("share", "device"), [(0.8, {}), (0.5, {"threads": 3}), (0.6, {"kernels": "onednn"})]
)
def test_results_draws_and_running_statistics_are_those_of_no_limit(share, device):
    free, whole = trained(None, **device)
    limit = int(share * arena(whole))
    run, net = trained(limit, **device)
    assert_same(run.log(), free.log())
    assert 0.8 * limit < arena(net) <= limit
    assert bodies(net) == 2  # the dry run and one trace
    assert "recomputed" not in whole.explain()
    repeats = net.explain().count("(recomputed)")
    assert f"recomputed to fit in memory: {repeats}. " in net.explain()
    assert f"would take {arena(whole):,} bytes" in net.explain()


@pytest.mark.parametrize("threads", [1, 4])
def test_folded_norms_and_chains_of_samples_run_again(threads):
    class Mobile(Deep):
        def __init__(self):
            super().__init__(0)
            self.blocks = [
                layer.Sequential(
                    *(layer.Conv2d(64, 1, bias=False), layer.BatchNorm2d(), layer.ReLU()),
                    layer.Conv2d(64, 3, padding=1, group=64, bias=False),
                    *(layer.BatchNorm2d(), layer.ReLU(), layer.Conv2d(16, 1), layer.Dropout(0.2)),
                )
                for _ in range(6)
            ]

    with at_any_size():
        free, _ = trained(None, Mobile, threads=threads)
        with squeezed(0):
            run, net = trained(None, Mobile, threads=threads)
    repeated = {step.kernel.implementation for step in programs(net)[0].main.steps if step.repeated}
    assert {"kancil:samples", "kancil:fold_norm"} <= repeated
    assert_same(run.log(), free.log())


def test_a_limit_that_holds_anyway_changes_nothing():
    _, whole = trained(None)
    assert trained(arena(whole))[1].explain() == whole.explain()


@pytest.mark.parametrize("make", [Deep, Net])
def test_the_least_limit_works_and_one_byte_less_does_not(make):
    needed = least(lambda: trained(1, make))
    assert least(lambda: trained(needed - 1, make)) == needed
    run, net = trained(needed, make)
    assert arena(net) == needed
    assert_same(run.log(), trained(None, make)[0].log())


def test_a_refusal_takes_no_memory_and_changes_nothing():
    free, whole = trained(None)
    run, net = trained(arena(whole), steps=1)
    before, large = everything(net), Run().batch(512, SHAPE)
    for t in large:
        t.to_device(run.dev)
    with mock.patch.object(bound.Bound, "run") as replay:
        assert least(lambda: net(*large)) > arena(whole)
    assert not replay.called
    assert_same(everything(net), before)
    for _ in range(2):
        run.see(net(*run.batch(4, SHAPE)))
    assert_same(run.log(), free.log())


def test_a_refusal_leaves_no_attribute_without_a_value():
    class Keeping(Net):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    run, net = trained(1, Keeping, steps=0)
    before = np.array(net.last)
    least(lambda: net(*run.batch(4, SHAPE)))
    assert (np.array(net.last) == before).all()


def test_an_operator_runs_once_each_way():
    calls = []

    class Counted(Doubling):
        def forward(self, x):
            calls.append("forward")
            return super().forward(x)

        def backward(self, dy):
            calls.append("backward")
            return super().backward(dy)

    def make():
        return Deep(between=lambda h: Counted()(h)[0])

    free, whole = trained(None, make)
    needed, expected = least(lambda: trained(1, make)), calls[: 6 + 3 * 12]
    calls.clear()
    run, _ = trained(needed, make)
    assert needed < 0.8 * arena(whole)
    assert calls == expected == ["forward"] * 6 + (["forward"] * 6 + ["backward"] * 6) * 3
    assert_same(run.log(), free.log())


def test_what_runs_ahead_for_an_operator_is_not_all_kept():
    def live_at_the_operator(limit):
        run, live = Run(True, limit), []

        class Watching(Doubling):
            def forward(self, x):
                live.append(run.dev._native.pool_usage()[0])
                return super().forward(x)

        class Late(Deep):
            def features(self, x):
                return Watching()(super().features(x))[0]

        net = run.compile(Late(12), shape=SHAPE)
        run.see(net(*run.batch(16, SHAPE)))
        return live[1], arena(net), run.log()

    everything_kept, full, expected = live_at_the_operator(None)
    live, _, actual = live_at_the_operator(full // 2)
    assert live < full // 2 < everything_kept
    assert_same(actual, expected)


def test_nothing_is_made_again_from_weights_that_an_update_has_changed():
    class Comparing(Deep):
        def train_one_batch(self, x, y):
            before = autograd.softmax(self.conv(x), 1).data
            super().train_one_batch(x, y)
            return before - autograd.softmax(self.conv(x), 1)

    with squeezed(0):
        run, net = trained(None, Comparing)
    assert "(recomputed)" in net.explain()
    assert_same(run.log(), trained(None, Comparing)[0].log())


def test_a_long_line_that_nothing_keeps_is_no_obstacle():
    class Summing(Deep):
        def features(self, x):
            h = self.conv(x)
            for _ in range(60):
                h = h + 0.1 * self.blocks[0](autograd.dropout(autograd.relu(h), 0.1))
            return self.pool(h)

    free, whole = trained(None, lambda: Summing(1), steps=1)
    run, _ = trained(0.15 * arena(whole), lambda: Summing(1), steps=1)
    assert_same(run.log(), free.log())


def test_inference_drops_what_waits_for_a_late_reader():
    class Waiting(Deep):
        def features(self, x):
            wide = [autograd.softmax(self.conv(x) * (i + 1), 1) for i in range(8)]
            h = self.conv(x)
            for each in wide:
                h = autograd.softmax(h * each, 2)
            return autograd.flatten(h)

    def predicted(limit):
        run, net = trained(limit, lambda: Waiting(0), steps=0)
        net.eval()
        run.see(net(run.batch(4, SHAPE)[0]))
        return run.log(), arena(net)

    expected, full = predicted(None)
    actual, size = predicted(0.6 * full)
    assert size <= 0.6 * full
    assert_same(actual, expected)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KANCIL_NETWORKS", 40))))
def test_random_networks(seed):
    rng, kinds = random.Random(seed), (*dataflow.KINDS, *dataflow.COMMON, "cat")
    statements = [(rng.choice(kinds), rng.randrange(10_000)) for _ in range(rng.randint(6, 16))]
    choices = {k: rng.choice(v) for k, v in dataflow.CHOICES.items()}
    case = dataflow.Case(statements=statements, **choices)
    print(case, network := dataflow.Network(case.shape, statements), sep="\n")
    dy = np.float32(np.random.default_rng(1).standard_normal(network.shape(network.made[-1])))
    with squeezed(rng.choice([0, 0, 0.8])):
        actual = dataflow.in_kancil(case, network, dy, True)
    assert_same(actual, dataflow.in_kancil(case, network, dy, True))


@settings(max_examples=6)
@given(plans)
def test_generated_training(plan):
    with squeezed(0):
        run = play(plan, True)
    assert_same(run.log(), play(plan, True).log())


def test_gradients_are_accumulated_once():
    def optimizer():
        return opt.Adam(0.01, accumulate=2, clip_norm=0.5)

    free, whole = trained(None, steps=4, optimizer=optimizer)
    run, net = trained(0.6 * arena(whole), steps=4, optimizer=optimizer)
    assert all(any(step.repeated for step in each.main.steps) for each in programs(net))
    assert_same(run.log(), free.log())


def test_a_refused_update_keeps_what_was_accumulated():
    def begun():
        return trained(None, steps=1, optimizer=lambda: opt.Adam(0.01, accumulate=2))

    (free, whole), (run, net) = begun(), begun()
    free.see(whole(*free.batch(4, SHAPE)))
    batch = run.batch(4, SHAPE)
    net.compile(batch[:1], use_graph=True, memory_limit=1)
    net.compile(batch[:1], use_graph=True, memory_limit=least(lambda: net(*batch)))
    run.see(net(*batch))
    assert_same(run.log(), free.log())


def test_a_layer_that_only_training_reaches_is_made_in_a_recorded_step():
    class Headed(Deep):
        def __init__(self):
            super().__init__()
            self.second, self.unused = layer.Linear(3), layer.Linear(3)

        def train_one_batch(self, x, y):
            features = self.features(x)
            out = autograd.dropout(self.second(features), 0.3) + self.fc(features)
            self.optimizer(loss := autograd.softmax_cross_entropy(out, y))
            return loss

    free, whole = trained(None, Headed)
    assert "(recomputed)" in trained(0.6 * arena(whole), Headed, steps=1)[1].explain()
    assert_same(trained(0.6 * arena(whole), Headed)[0].log(), free.log(), 1e-5)


def test_a_body_that_keeps_changing_stays_within_the_limit():
    class Changing(Net):
        def features(self, x):
            return autograd.dropout(super().features(x), len(ratios) / 100)

    ratios = []
    run, net = trained(10**6, Changing, steps=0)
    with mock.patch.object(bound, "within_limits", wraps=bound.within_limits) as planned:
        for _ in range(14):
            ratios.append(None)
            net(*run.batch(4, SHAPE))
    assert [call.args[2].limit for call in planned.call_args_list].count(10**6) == 14


def test_the_limit_is_that_of_the_last_compile_and_passes_to_copies():
    run, net = trained(None, steps=1)
    full, (x, y) = arena(net), run.batch(4, SHAPE)
    net.compile([x], use_graph=True, memory_limit=np.int64(full // 2))
    for each in (net, copy.deepcopy(net)):
        each(x, y)
        assert arena(each) <= full // 2
    net.compile([x], use_graph=True)
    net(x, y)
    assert arena(net) == full


@pytest.mark.parametrize(
    ("limit", "error"),
    [
        *[(bad, ValueError) for bad in (0, -1, 0.5, float("nan"), float("inf"))],
        *[(bad, TypeError) for bad in ("8 GB", True, [1])],
    ],
)
def test_a_bad_limit_is_refused_before_the_dry_run(limit, error):
    net = Net()
    with pytest.raises(error, match="compile: memory_limit must be"):
        net.compile([tensor.zeros((1, *SHAPE))], use_graph=True, memory_limit=limit)
    assert not bodies(net)


def test_a_limit_is_never_silently_ignored():
    with pytest.raises(ValueError, match="needs use_graph=True"):
        Net().compile([tensor.zeros((1, *SHAPE))], memory_limit=10**6)

    class Optioned(Net):
        def forward(self, x, option=None):
            return super().forward(x)

    run, net = trained(10**6, Optioned, steps=0)
    x, _ = run.batch(4, SHAPE)
    net.eval()
    with pytest.raises(RuntimeError, match=r"memory_limit=1000000 .* Pass a tensor"):
        net(x, np.ones(3))
    with pytest.raises(RuntimeError, match=r"memory_limit.* no_grad"), autograd.enable_grad():
        net(x)
    net.graph(False)
    with pytest.warns(RuntimeWarning, match="does not hold in eager mode"):
        net(x)


def test_a_deep_network_needs_a_small_share_and_is_planned_in_about_linear_time():
    def planned(depth):
        full = arena(trained(None, lambda: Deep(depth), steps=1)[1])
        price = evictions._Rehearsal.price
        with mock.patch.object(evictions._Rehearsal, "price", autospec=True) as priced:
            priced.side_effect = price
            return least(lambda: trained(1, lambda: Deep(depth))) / full, priced.call_count

    (_, few), (share, many) = planned(5), planned(30)
    assert share < 0.25
    assert many < 6 * 3 * few


def test_a_refused_step_with_an_operator_leaves_no_memory_to_the_collector():
    class Hosted(Deep):
        def features(self, x):
            return super().features(Doubling()(x)[0])

    run, net = trained(1, Hosted, steps=0)
    batch, used = run.batch(4, SHAPE), []
    gc.disable()
    try:
        for _ in range(3):
            with suppress(MemoryError):
                net(*batch)
            used.append(batch[0].device._native.pool_usage()[0])
    finally:
        gc.enable()
    assert len(set(used)) == 1
