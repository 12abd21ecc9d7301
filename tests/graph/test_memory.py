"""The arena holds no two live buffers in one place, and a replay allocates only its outputs."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graph.networks import plans
from graph.twins import Net, Run, play, programs, without
from kancil import _core, autograd, models
from kancil._graph.passes import memory
from kancil._graph.program import Bound

ARENA = 0


@contextmanager
def bindings():
    """Collects each program's steps, with the very addresses that C++ is given for them."""
    found, places, bind, make_step = [], [], Bound.__init__, _core.Step

    def step(device, kernel, *where):
        places.append(where)
        return make_step(device, kernel, *where)

    def bound(self, *args):
        places.clear()
        bind(self, *args)
        found.append((self.arena, list(zip(self.steps, places, strict=True))))

    with mock.patch.object(_core, "Step", step), mock.patch.object(Bound, "__init__", bound):
        yield found


def check_arena(size, steps):
    """Runs the program on labels: each read must find the bytes that its producer wrote."""
    owner = np.zeros(size // 64 + 1, np.int64)

    def lines(offset, count):
        assert offset + count <= size
        return slice(offset // 64, -(-(offset + count) // 64))

    def tensor_of(block):
        """Views and the parts of a concat have the label of the whole."""
        return id(block) if block.offset is None else tensor_of(block.within)

    def in_arena(blocks, layouts, places):
        return {
            i: (tensor_of(block), lines(offset, layout.bytes))
            for i, (block, layout, (region, offset)) in enumerate(
                zip(blocks, layouts, places, strict=True)
            )
            if region == ARENA
        }

    def overlap(a, b):
        return max(a.start, b.start) < min(a.stop, b.stop)

    for step, (sources, targets, scratch) in steps:
        reads = in_arena(step.inputs, step.kernel.inputs, sources)
        writes = in_arena(step.outputs, step.kernel.outputs, targets)
        if step.kernel.scratch:
            writes[-1] = 0, lines(scratch, step.kernel.scratch)
        for label, span in reads.values():
            assert (owner[span] == label).all(), f"an input of {step.name} was overwritten"
        for k, (label, span) in writes.items():
            assert not any(overlap(span, other) for j, (_, other) in writes.items() if j != k)
            for i, (tensor, read) in reads.items():
                if tensor == label:  # one part of a concat is made from another
                    continue
                donated = (k, i) in step.kernel.may_overwrite and read.start == span.start
                assert donated or not overlap(span, read), f"{step.name} has overwritten its input"
            if k >= 0 and (part := step.outputs[k]).offset is not None and label not in owner:
                # The first part claims the whole, since a view's gaps may be written much later.
                span = lines(targets[k][1] - part.start(), part.root().layout.bytes)
            owner[span] = label


def residual_steps(run):
    net = run.compile(models.resnet18(3, small_input=True), shape=(3, 8, 8))
    net(*run.batch(2, (3, 8, 8)))
    net.eval()
    net(run.batch(2, (3, 8, 8))[0])


def check_all(scenario):
    with bindings() as found:
        play(scenario, True)
    assert any(size for size, _ in found)
    for size, steps in found:
        check_arena(size, steps)


@settings(max_examples=12)
@given(plans)
def test_live_buffers_never_overlap(plan):
    check_all(plan)


def test_live_buffers_never_overlap_in_resnet():
    check_all(residual_steps)


def test_a_part_of_a_tensor_is_not_overwritten_from_another_place():
    class Sliced(Net):
        def features(self, x):
            return autograd.softmax(
                autograd.tanh(autograd.softmax(x.reshape(-1), 0)[16:]).reshape(4, -1)
            )

    check_all(lambda run: run.predict(run.compile(Sliced())))


def test_the_check_catches_a_buffer_freed_one_step_early():
    place = memory.place

    def hasty(lives):
        return place([life._replace(last=max(life.first, life.last - 1)) for life in lives])

    with mock.patch.object(memory, "place", hasty), mock.patch.object(Bound, "run") as replay:
        replay.return_value = [None, None]
        with pytest.raises(AssertionError, match="overwritten"):
            check_all(lambda run: run.compile()(*run.batch()))


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(0, 999)), max_size=30))
def test_the_planner_separates_any_lifetimes_that_meet(drawn):
    lives = [memory.Lifetime(first, first + length, size) for first, length, size in drawn]
    offsets, arena = memory.place(lives)
    for now in range(14):
        pairs = zip(offsets, lives, strict=True)
        live = sorted((at, at + life.bytes) for at, life in pairs if life.first <= now <= life.last)
        ends = [0, *(end for span in live for end in span), arena]
        assert ends == sorted(ends)


def test_reuse_shrinks_the_arena():
    def arena(*off):
        with without(*off):
            run = Run(True)
            net = run.compile(models.lenet(3), shape=(1, 28, 28))
            net(*run.batch(32, (1, 28, 28)))
        return programs(net)[0].main.arena

    assert arena() < 0.7 * arena("reuse", "in_place")


@pytest.mark.parametrize("training", [True, False])
def test_a_replay_allocates_only_its_outputs_and_the_arena(training):
    run = Run(True)
    net = run.compile()
    net.train(training)
    arguments = run.batch()[: 1 + training]
    for _ in range(2):
        net(*arguments)
    live, count = run.dev._native.pool_usage()
    misses = run.dev.cache_info().misses
    for _ in range(5):
        net(*arguments)
    outputs = 1 + training
    assert run.dev._native.pool_usage() == (live, count + 5 * (outputs + 1))
    assert run.dev.cache_info().misses == misses


def test_placing_ten_times_the_blocks_takes_about_ten_times_the_work():
    def searches(count):
        nested = [memory.Lifetime(i, 4 * count - i, 512 + 64 * (i % 3)) for i in range(count)]
        brief = [memory.Lifetime(i, i + 1, 64) for i in range(0, 4 * count, 2)]
        with mock.patch.object(memory, "bisect_right", wraps=memory.bisect_right) as search:
            memory.place(nested + brief)
        return search.call_count

    assert searches(600) < 16 * searches(60)
