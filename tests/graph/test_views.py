"""Views in recorded steps: generated programs against NumPy, and what becomes of each copy."""

import math
import os
import random

import numpy as np
import pytest

from graph.twins import Doubling, Run, programs, without
from kancil import _debug, autograd, device, model, tensor
from kancil._graph.passes.options import PASSES

PROGRAMS = int(os.environ.get("KANCIL_VIEW_PROGRAMS", "60"))
SHAPES = [(2, 16, 4, 4), (1, 32, 2, 4), (2, 24, 3, 2), (3, 5, 4, 6), (2, 48, 32), (16, 64)]
LARGE = [(2, 48, 12, 16), (4, 72, 64), (3, 20, 81, 5)]  # for threads, and for oneDNN's reorders
LAYOUTS = ["plain", "channels_last", "blocked8", "blocked16"]


def gated(tanh, a, b):
    return a * tanh(b)


class Script:
    """A random program. Each statement has a form for tensors, and one for float64 arrays."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.training = seed % 2 == 1
        shape = rng.choice(SHAPES * 3 + LARGE)
        # Two arguments, two tensors of state, and a weight.
        self.shapes, self.statements = [shape] * 5, []
        kinds = [self.reshape, self.transpose, self.slice, self.split, self.cat] * 2
        kinds += [self.add, self.tanh, self.convolve, self.multiply, self.store, self.operator]
        kinds += [self.rejoin, self.turn_back, self.normalize, self.shuffle, self.attend, self.gate]
        for _ in range(rng.randint(4, 16)):
            i = self.pick()
            rng.choice(kinds)(i, self.shapes[i])
        self.returned = [self.pick() for _ in range(rng.randint(1, 4))]

    def pick(self, fits=lambda shape: True):
        fitting = [i for i, shape in enumerate(self.shapes) if fits(shape)]
        return self.rng.choice(fitting[-3:] if self.rng.random() < 0.6 else fitting)

    def do(self, operands, ours, reference=None):
        reference = reference or ours
        self.statements.append((operands, ours, reference))
        made = reference(*(np.zeros(self.shapes[i]) for i in operands))
        self.shapes += [y.shape for y in (made if isinstance(made, list) else [made])]
        return len(self.shapes) - 1

    def reshape(self, i, shape):
        cut = self.rng.randrange(len(shape))
        end = cut + self.rng.randint(1, 2)
        size = math.prod(shape[cut:end])
        k = self.rng.choice([k for k in range(1, size + 1) if size % k == 0])
        middle = (size,) if len(shape) > 4 or self.rng.random() < 0.3 else (k, size // k)
        return self.do([i], lambda x: x.reshape((*shape[:cut], *middle, *shape[end:])))

    def transpose(self, i, shape, order=None):
        last = (0, *range(2, len(shape)), 1)[: len(shape)]
        drawn = self.rng.choice([last, np.argsort(last), self.rng.sample(last, len(last))])
        order = tuple(map(int, drawn if order is None else order))
        return self.do([i], lambda x: autograd.transpose(x, order), lambda x: x.transpose(order))

    def turn_back(self, i, shape):
        order = self.rng.sample(range(len(shape)), len(shape))
        turned = self.transpose(i, shape, order)
        made = self.rng.choice([self.tanh, self.multiply])(turned, self.shapes[turned])
        self.transpose(made, self.shapes[made], np.argsort(order))

    def shuffle(self, i, shape):
        if 1 < len(shape) < 5 and shape[1] % 2 == 0:
            halves = self.do([i], lambda x: x.reshape((shape[0], 2, -1, *shape[2:])))
            order = (0, 2, 1, *range(3, len(shape) + 1))
            turned = self.transpose(halves, self.shapes[halves], order)
            self.do([turned], lambda x: x.reshape(shape))

    def slice(self, i, shape):
        def part(n):
            start = self.rng.choice([0, n // 2, self.rng.randrange(n)])
            stop, step = (
                self.rng.choice([n, self.rng.randint(start + 1, n)]),
                self.rng.randint(1, 3),
            )
            return self.rng.choice([slice(start, stop, step), slice(start, stop), np.s_[::-step]])

        key = tuple(part(n) if self.rng.random() < 0.35 else slice(None) for n in shape)
        self.do([i], lambda x: x[key])

    def axis(self, shape):
        return self.rng.choice([min(1, len(shape) - 1), self.rng.randrange(len(shape))])

    def split(self, i, shape):
        axis = self.axis(shape)
        n = shape[axis]
        cuts = self.rng.choice([{n // 2}, {n // 3, 2 * n // 3}, {self.rng.randrange(n)}]) - {0}
        sizes = np.diff([0, *sorted(cuts), n]).tolist()
        self.do(
            [i],
            lambda x: list(autograd.split(x, axis, sizes)),
            lambda x: np.split(x, sorted(cuts), axis),
        )
        return axis, len(sizes)

    def join(self, parts, axis):
        self.do(parts, lambda *xs: autograd.cat(xs, axis), lambda *xs: np.concatenate(xs, axis))

    def cat(self, i, shape):
        axis = self.axis(shape)

        def fits(other):
            return len(other) == len(shape) and {*np.flatnonzero(np.subtract(other, shape))} <= {
                axis
            }

        if math.prod(shape) < 30000:
            parts = [i, *(self.pick(fits) for _ in range(self.rng.randint(0, 2)))]
            self.join(self.rng.sample(parts, len(parts)), axis)

    def rejoin(self, i, shape):
        axis, count = self.split(i, shape)
        kinds = [self.tanh, self.multiply, self.convolve, self.operator, self.attend]
        parts = range(len(self.shapes))[-count:]
        self.join([self.rng.choice(kinds)(k, self.shapes[k]) for k in parts], axis)

    def add(self, i, shape):
        self.do([i, self.pick(shape.__eq__)], lambda a, b: a * 0.5 + b)

    def gate(self, i, shape):
        if shape[axis := self.rng.choice([self.axis(shape), -1])] % 2 == 0:
            self.do(
                [i],
                lambda x: gated(autograd.tanh, *autograd.split(x, axis, [shape[axis] // 2] * 2)),
                lambda x: gated(np.tanh, *np.split(x, 2, axis)),
            )

    def tanh(self, i, shape):
        return self.do([i], autograd.tanh, np.tanh)

    def operator(self, i, shape):
        return self.do([i], lambda x: Doubling()(x)[0], lambda x: 2 * x)

    def weighted(self, i, size, ours, reference):
        w = np.random.default_rng(i).standard_normal((size, size)) / math.sqrt(size)
        return self.do(
            [i], lambda x: ours(x, tensor.from_numpy(w, x.device)), lambda x: reference(x, w)
        )

    def multiply(self, i, shape):
        if len(shape) < 2 or max(shape[-2:]) > 100:
            return self.tanh(i, shape)
        if self.rng.random() < 0.5:
            return self.weighted(i, shape[-1], lambda x, w: x @ w, np.matmul)
        order, other = (*range(len(shape) - 2), -1, -2), self.pick(shape.__eq__)
        scale = 0.3 / math.prod(shape[-2:]) ** 0.5
        return self.do([i, other], lambda a, b: (a @ b.transpose(order) * scale) @ b)

    def attend(self, i, shape):
        if len(shape) < 3 or shape[-2] > 100:
            return self.tanh(i, shape)

        def reference(q, k, v):
            scores = q @ k.swapaxes(-1, -2) / math.sqrt(shape[-1])
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return weights / weights.sum(-1, keepdims=True) @ v

        others = [self.pick(shape.__eq__) for _ in range(2)]
        return self.do([i, *others], autograd.attention, reference)

    def convolve(self, i, shape):
        if len(shape) not in (3, 4) or shape[1] > 100:
            return self.tanh(i, shape)
        filters = (shape[1], shape[1], 1, 1)[: len(shape)]
        return self.weighted(
            i,
            shape[1],
            lambda x, w: autograd.conv(x, w.reshape(filters)),
            lambda x, w: np.einsum("oc,nc...->no...", w, x),
        )

    def normalize(self, i, shape):
        """With a depthwise convolution after it, which makes a chain."""
        if len(shape) != 4 or math.prod(shape) == shape[1]:
            return

        def ours(x):
            one, zero = tensor.ones(shape[1:2], x.device), tensor.zeros(shape[1:2], x.device)
            return autograd.batch_norm(x, one, zero, zero.clone(), one.clone(), eps=1)

        def reference(x):
            mean, var = (f(x, (0, 2, 3), keepdims=True) for f in (np.mean, np.var))
            return (x - mean) / np.sqrt(var + 1) if self.training else x / np.sqrt(2)

        def blur(x):
            w = tensor.ones((shape[1], 1, 5, 5), x.device) * 0.1
            return autograd.conv(x, w, padding=2, group=shape[1])

        def blurred(x):
            wide = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)])
            return 0.1 * np.lib.stride_tricks.sliding_window_view(wide, (5, 5), (2, 3)).sum((4, 5))

        self.do([self.do([self.do([i], blur, blurred)], ours, reference)], blur, blurred)

    def store(self, i, shape):
        size = math.prod(self.shapes[0])
        source = self.pick(lambda other: math.prod(other) == size)
        self.statements.append(([source], self.rng.randint(2, 3), None))

    def play(self, values, side):
        """Gives the results, and leaves the new state in `values`."""
        # The tape may not keep a tensor that is then overwritten.
        made = [v if side or i not in (2, 3) else v.clone() for i, v in enumerate(values)]
        for operands, *forms in self.statements:
            xs = [made[i] for i in operands]
            if forms[1] is None and side:
                made[forms[0]] = values[forms[0]] = xs[0].reshape(self.shapes[0])
            elif forms[1] is None:
                with autograd.no_grad():
                    values[forms[0]].copy_data(xs[0].reshape(self.shapes[0]))
                made[forms[0]] = values[forms[0]].clone()
            else:
                ys = forms[side](*xs)
                made += ys if isinstance(ys, list) else [ys]
        return [made[i] for i in self.returned]


class Function(model.Model):
    def __init__(self, function, recorded=True, training=False):
        super().__init__()
        self.function = function
        self.train(training)
        self.graph(recorded)

    def forward(self, *xs):
        return self.function(*xs)

    train_one_batch = forward


def outcomes(script, arrays, layouts, recorded, training, threads):
    """Of three calls: the results, then the state; and in training, a gradient."""
    dev = Run(threads=threads).dev
    tensors = [
        _debug.arranged(tensor.from_numpy(a, dev), n) for a, n in zip(arrays, layouts, strict=True)
    ]
    lasting = tensors[2:]
    lasting[2].requires_grad = lasting[2].stores_grad = training

    def body(x, y):
        values = [x, y + lasting[2] if training else y, *lasting]
        results = script.play(values, 0)
        if not training:
            return results, []
        loss = sum(autograd.reduce_sum(r * r, None, False) for r in [*results, values[1]])
        return results, autograd.grad(loss, [lasting[2]])

    net, seen = Function(body, recorded, training), []
    for _ in range(3):
        results, gradients = net(*tensors[:2])
        seen.append([[np.array(t) for t in part] for part in (results, lasting, gradients)])
    assert not recorded or programs(net)
    return seen


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        assert np.abs(a - b).max() <= 1e-4 * max(np.abs(b).max(), 1)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_generated_views_agree_with_numpy_and_eager_mode(seed, monkeypatch):
    monkeypatch.setenv("KANCIL_GUARD_PAGES", "1")
    script = Script(seed)
    rng, training = script.rng, script.training
    arrays = list(np.random.default_rng(seed).standard_normal((5, *script.shapes[0])))
    settings = arrays, rng.choices(LAYOUTS, k=5)
    threads = rng.choice([1, 1, 3])
    eager = outcomes(script, *settings, False, training, threads)
    with without(rng.choice([None] * 20 + [*PASSES])):
        recorded = outcomes(script, *settings, True, training, threads)
    values = [arrays[0], arrays[1] + training * arrays[4], *arrays[2:]]
    for ours, theirs in zip(recorded, eager, strict=True):
        results = script.play(values, 1)
        for side in ours, theirs:
            assert_close(side[0] + side[1], results + values[2:])
        assert_close(ours[2], theirs[2])


def recorded(function, *shapes, training=False):
    """Its model, once it has been checked against eager mode."""
    run = Run()
    run.dev = device.get_default_device()
    xs = [_debug.arranged(run.normal(*shape), "preferred") for shape in shapes]
    net = Function(function, True, training)
    eager = Function(function, False, training)(*xs)
    assert_close(map(np.array, net(*xs)), map(np.array, eager))
    return net


def copies(net):
    steps = programs(net)[0].main.steps
    names = ("copy", "reorder", "concat", "split", "transpose", "strided_gather")
    return [step.kernel.outputs[0].shape for step in steps if step.name in names]


def weight(*shape, trains=False):
    made = tensor.from_numpy(np.random.default_rng(0).standard_normal(shape) / 8)
    made.requires_grad = made.stores_grad = trains
    return made


def test_heads_are_split_and_joined_with_no_copy_in_either_direction():
    x, qkv, out = weight(2, 20, 32), weight(32, 96, trains=True), weight(32, 32)

    def block():
        thirds = autograd.split(x @ qkv, 2, [32] * 3)
        heads = [t.reshape(2, 20, 2, 16).transpose((0, 2, 1, 3)) for t in thirds]
        y = autograd.attention(*heads).transpose((0, 2, 1, 3)).reshape(2, 20, 32) @ out
        return [y, *autograd.grad(y, [qkv], y.data)]

    net = recorded(block, training=True)
    assert copies(net) == []
    assert "views: split, transpose" in net.explain() and "concat)" in net.explain()
    with without("wishes"):
        assert len(copies(recorded(block, training=True))) == 4
    with without("views"):
        assert len(copies(recorded(block, training=True))) > 8


def test_dense_parts_are_computed_in_their_concat():
    def nested(x):
        inner = autograd.cat([autograd.tanh(x), autograd.sigmoid(x)], 1)
        return [autograd.cat([inner, autograd.relu(inner)], 1)]

    assert copies(recorded(nested, (1, 16, 6, 6))) == []
    assert len(copies(recorded(nested, (2, 16, 6, 6)))) == 4


@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
def test_a_gate_reads_its_halves_where_they_lie(layout):
    w = weight(8, 80)

    def gate(x):
        a, b = autograd.split((x @ w).reshape(2, 30, 80).transpose(layout), layout[2], [40, 40])
        return [a * autograd.swish(b)]

    assert copies(recorded(gate, (60, 8))) == []


def test_a_copy_that_turns_elements_minds_the_gaps_on_both_sides():
    def roll(x):
        blocks = x.reshape(3, 6, 8, 32, 17)
        return [autograd.cat(autograd.split(blocks, 1, [1, 5])[::-1], 1)[..., ::-1]]

    recorded(roll, (3, 48, 32, 17))


def test_a_run_of_views_takes_one_copy():
    def heads(x):
        half = autograd.split(x, 1, [32, 32])[1]
        return [autograd.softmax(half.reshape(2, 2, 16, 36).transpose((0, 1, 3, 2)), 3)]

    assert copies(recorded(heads, (2, 64, 6, 6))) == [(2, 2, 36, 16)]


def test_a_residual_sum_takes_the_layout_that_its_readers_need():
    w = weight(16, 16)

    def tokens(x):
        h = autograd.tanh(x).transpose((0, 2, 1))
        for _ in range(4):
            h = h + autograd.softmax(h, 2) @ w
        return [h]

    with without("expressions"):
        assert len(copies(recorded(tokens, (2, 16, 12)))) <= 1


def test_weights_are_joined_and_sliced_only_when_they_change():
    a, b = weight(32, 16), weight(32, 16)
    net = recorded(lambda x: [x @ autograd.cat([a * 2, b], 1)[:, 8:]], (4, 32))
    assert [step.name for step in programs(net)[0].main.steps] == ["matmul"]


@pytest.mark.parametrize("returned", [np.s_[:1], np.s_[1:], np.s_[:, 16:]])
def test_a_chain_keeps_a_tensor_of_which_a_view_is_read(returned):
    w, one = weight(32, 1, 5, 5), weight(32) + 1

    def blurs(x):
        h = autograd.batch_norm(x, one, one, one.clone(), one.clone())
        h = autograd.conv(h, w, padding=2, group=32)
        return [autograd.conv(h, w, padding=2, group=32), h[returned] * 2]

    recorded(blurs, (2, 32, 12, 12), training=True)


def test_state_may_take_a_view_of_itself():
    state = weight(16, 16)
    before = np.array(state)

    def turn():
        lower = state[8:]
        state.copy_data(state.T())
        return [lower]

    net = Function(turn)
    for expected in before, before.T, before:
        assert np.array_equal(net()[0], expected[8:])
    assert np.array_equal(state, before.T)


def test_a_chain_waits_for_all_of_a_tensor_before_it_reads_a_shifted_part():
    w, one = weight(32, 1, 5, 5), weight(32) + 1

    def blurs(x):
        h = autograd.batch_norm(
            autograd.conv(x, w, padding=2, group=32), one, one, one.clone(), one.clone()
        )
        shifted = h.reshape(1, 64, 12, 12)[:, 16:48]
        return [autograd.conv(shifted, w, padding=2, group=32)]

    recorded(blurs, (2, 32, 12, 12), training=True)


def test_a_part_of_a_concat_may_be_returned_beside_it():
    def both(x):
        part = autograd.tanh(x)
        return [part, autograd.cat([autograd.relu(x), part], 0)]

    recorded(both, (2, 16, 4, 4))


def test_slivers_do_not_keep_large_tensors_in_memory():
    def arena(depth):
        def network(x):
            marks = [autograd.softmax(x[:1], 1) * k for k in range(depth)]
            firsts = []
            for mark in marks:
                x = autograd.softmax(autograd.cat([mark, x[1:]], 0), 0)
                firsts.append(x[:1])
            return [autograd.cat(firsts, 0)]

        return programs(recorded(network, (256, 32)))[0].main.arena

    assert arena(12) < 1.5 * arena(3)


def test_a_run_of_slices_leaves_each_step_as_little_to_look_through():
    def peel(x):
        for _ in range(40):
            x = x[1:]
        return [autograd.tanh(x)]

    (step,) = programs(recorded(peel, (64, 16)))[0].main.steps
    assert step.inputs[0].within is step.inputs[0].root()
    assert step.views == ("strided_gather",)
