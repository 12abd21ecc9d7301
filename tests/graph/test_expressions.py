"""Runs of pointwise ops, fused alone and around norms, against eager mode and float64."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graph.test_blocks import Excited
from graph.test_memory import bindings, check_arena
from graph.twins import Net, Run, agree, arrays, assert_same, programs
from kancil import _core, autograd, layer, model, tensor
from kancil._debug import arranged

pytestmark = pytest.mark.sweep

# Each takes a framework's functions, and two tensors.
FUNCTIONS = {
    "add": lambda f, a, b: a + b,
    "sub": lambda f, a, b: b - a,
    "mul": lambda f, a, b: a * b,
    "div": lambda f, a, b: a / (2 + f.tanh(b)),
    "scale": lambda f, a, b: 0.5 - a * 1.5,
    "square": lambda f, a, b: f.tanh(a) ** 2,
    "gate": lambda f, a, b: a * f.sigmoid(b),
    "own swish": lambda f, a, b: a * f.sigmoid(a),
    "softplus": lambda f, a, b: f.softplus(a),
    "gelu": lambda f, a, b: f.gelu(a),
    "elu": lambda f, a, b: f.elu(a),
    "view": lambda f, a, b: a.reshape(-1).reshape(a.shape) + b,
    "excite": lambda f, a, b: a * f.sigmoid(pooled(f, a)),
}
NORMS = "none", "batch", "batch", "frozen", "instance", "group"
SHAPES = (3, 16, 5, 4), (2, 6, 3, 7), (2, 32, 41, 37), (5, 1100, 2, 2), (4, 18, 1, 9)


def pooled(f, a):
    return autograd.reduce_mean(a, (2, 3)) if f is autograd else a.mean((2, 3), keepdim=True)


def normalized(f, kind, x, scale, bias):
    if kind == "none":
        return x
    if kind in ("instance", "group"):
        return f.group_norm(x, 2 if kind == "group" else x.shape[1], scale, bias)
    frozen = kind == "frozen"
    if f is autograd:
        mean, variance = tensor.zeros_like(scale), tensor.zeros_like(scale) + 1
        return f.batch_norm(x, scale, bias, mean, variance, frozen=frozen)
    mean, variance = bias.detach() * 0, bias.detach() * 0 + 1
    return f.batch_norm(x, mean, variance, scale, bias, training=not frozen)


@dataclass(frozen=True)
class Case:
    """A statement's operands count back through the results so far, and then the other inputs."""

    shape: tuple
    layouts: tuple
    norm: str
    statements: list
    returns_early: bool
    threads: int

    def inputs(self):
        n, c, h, w = self.shape
        shapes = self.shape, (c,), (c,), (1, 1, 1, w), (c, 1, 1), (n, c, 1, 1), (1,), self.shape
        rng = np.random.default_rng(h)
        return [rng.standard_normal(s, np.float32) for s in (*shapes, self.shape)]

    def forward(self, f, x, scale, bias, *others):
        made = [normalized(f, self.norm, x, scale, bias)]
        for name, left, right in self.statements:
            either = [*others, *made]
            made.append(FUNCTIONS[name](f, made[~left % len(made)], either[~right % len(either)]))
        return [made[-1], made[len(made) // 2]][: 1 + self.returns_early]

    def in_kancil(self, use_graph):
        class Step(model.Model):
            def train_one_batch(_, *xs):
                ys = self.forward(autograd, *xs[:-1])
                return ys, autograd.grad(ys[0], xs[:-1], xs[-1])

        dev, net = Run(threads=self.threads).dev, Step()
        net.graph(use_graph)
        xs = [tensor.from_numpy(x, dev) for x in self.inputs()]
        for i, name in zip((0, -2, -1), self.layouts, strict=True):
            xs[i] = arranged(xs[i], name)
        return arrays(net(*xs))

    def in_float64(self, torch):
        *xs, dy = (torch.from_numpy(x).double().requires_grad_() for x in self.inputs())
        ys = self.forward(torch.nn.functional, *xs)
        dxs = torch.autograd.grad(ys[0], xs, dy, materialize_grads=True)
        return arrays([[t.detach().numpy().astype(np.float32) for t in ts] for ts in (ys, dxs)])


layouts = st.sampled_from(["preferred", "preferred", "plain", "channels_last", "blocked16"])
back = st.sampled_from([0, 0, 0, 1, 2, 3, 4, 5, 6, 7])
cases = st.builds(
    Case,
    shape=st.sampled_from(SHAPES),
    layouts=st.tuples(layouts, layouts, layouts),
    norm=st.sampled_from(NORMS),
    statements=st.lists(
        st.tuples(st.sampled_from(list(FUNCTIONS)), st.sampled_from([0, 0, 0, 1]), back),
        min_size=1,
        max_size=7,
    ),
    returns_early=st.sampled_from([False, False, False, True]),
    threads=st.sampled_from([1, 3, 16]),
)


@settings(max_examples=150)
@given(cases)
def test_a_generated_expression_gives_what_eager_mode_does(case):
    with bindings() as seen:
        recorded = case.in_kancil(True)
    assert_same(recorded, case.in_kancil(False), 1e-5)
    for plan in seen:
        check_arena(*plan)


@settings(max_examples=60)
@given(cases)
def test_a_generated_expression_gives_what_float64_does(case):
    assert_same(case.in_kancil(True), case.in_float64(pytest.importorskip("torch")), 1e-4)


@pytest.mark.parametrize("layout", ["plain", "channels_last", "blocked8", "blocked16"])
@pytest.mark.parametrize("shape", [(3, 20, 37, 41), (2, 1100, 3, 2), (40, 1, 5, 1)])
def test_a_product_that_is_only_summed_is_never_stored(shape, layout):
    a, b = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    choices = (0,), (1,), (3,), (2, 3), (0, 2, 3), (0, 2), (0, 1, 2, 3)
    choices = [axes for axes in choices if any(shape[i] > 1 for i in axes)]

    class Sums(model.Model):
        def forward(self, a, b):
            return [autograd.reduce_mean(a * b + 1, axes) for axes in choices]

    def means(threads):
        dev, net = Run(threads=threads).dev, Sums()
        xs = [arranged(tensor.from_numpy(x, dev), layout) for x in (a, b)]
        net.compile(xs, is_train=False, use_graph=True)
        results = arrays(net(*xs))
        work = [step.work for step in programs(net)[0].main.steps if step.name != "reorder"]
        assert work == [("mul", "add", "sum")] * len(choices)
        return results

    expected = [(a.astype(np.float64) * b + 1).mean(axes, keepdims=True) for axes in choices]
    assert_same(alone := means(1), arrays([y.astype(np.float32) for y in expected]), 1e-6)
    assert_same(means(3), alone)


def test_a_large_mean_costs_the_recomputed_value_no_accuracy():
    class Offset(Case):
        def inputs(self):
            x, *rest = super().inputs()
            return [x + 1e5, *rest]

    case = Offset(SHAPES[0], ("preferred",) * 3, "batch", [("own swish", 0, 0)], False, 1)
    assert_same(case.in_kancil(True), case.in_kancil(False), 1e-6)


def test_explain_tells_what_was_fused_and_recomputed():
    run = Run(True)
    net = run.compile(Excited(autograd.swish, 32))
    with pytest.raises(RuntimeError, match="no step has been recorded"):
        net.explain()
    run.train(net, 2)
    text, (program,) = net.explain(), programs(net)
    assert "norm + swish" in text and "norm again + swish_backward + norm_backward" in text
    assert f"Kernels: {len(program.main.steps)}. Arena: {program.main.arena:,} bytes." in text
    assert len(text.splitlines()) == len(program.main.steps) + 3
    run.predict(net, 2)
    assert "only when the weights change" in net.explain()


def test_a_frozen_norm_is_not_paired_with_the_gradient_of_an_earlier_call():
    class Twice(Net):
        def train_one_batch(self, x, y):
            x, seen = self.conv(x), []
            scale, bias = self.bn.scale, self.bn.bias
            statistics = tensor.zeros_like(scale), tensor.zeros_like(scale) + 1
            for activation in autograd.relu, autograd.tanh:
                out = activation(autograd.batch_norm(x, scale, bias, *statistics, frozen=True))
                seen += autograd.reduce_sum(out), autograd.grad(out, [scale], x)
            return seen

    agree(lambda run: run.train(run.compile(Twice())))


@pytest.mark.parametrize("normalizes", [False, True])
def test_work_on_weights_alone_stays_out_of_the_expressions_of_inference(normalizes):
    class Positions(Net):
        def features(self, x):
            x = autograd.group_norm(x, 1, self.gain, self.gain) if normalizes else x
            return super().features(autograd.tanh(x + autograd.sin(self.angles * 3)))

    def scenario(run):
        net = Positions()
        net.angles, net.gain = run.normal(4, 2, 5, 5), run.normal(2)
        run.predict(run.compile(net))

    (program,) = programs(*agree(scenario).models)
    assert ("mul", "sin") in [step.work for step in program.early.steps]
    assert any(step.work[-2:] == ("add", "tanh") for step in program.main.steps)


def test_a_run_does_not_wait_past_the_update_of_a_weight_that_it_reads():
    class Drifting(Net):
        def train_one_batch(self, x, y):
            before = self.fc.W * 2
            super().train_one_batch(x, y)
            return before - self.fc.W

    (program,) = programs(*agree(lambda run: run.train(run.compile(Drifting()))).models)
    copied = [step.kernel.outputs[0].shape for step in program.main.steps if step.name == "copy"]
    assert (100, 3) not in copied


@pytest.mark.parametrize("kernels", ["auto", "onednn"])
def test_an_epilogue_of_many_operands_can_also_run_alone(kernels):
    class Wide(Net):
        def features(self, x):
            return autograd.flatten(sum(self.addends, self.conv(x)))

    def scenario(run):
        net = Wide()
        net.addends = [run.normal(4, 4, 5, 5) for _ in range(25)]
        run.predict(run.compile(net))

    agree(scenario, kernels=kernels)


def test_any_epilogue_may_be_left_out_even_of_a_repeated_norm(monkeypatch):
    class Costly(Net):
        def __init__(self):
            super().__init__()
            self.wide = layer.Conv2d(64, 3, padding=1)

        def features(self, x):
            return autograd.flatten(self.wide(self.bn(self.conv(x))))

    monkeypatch.setattr(_core.Kernel, "has_epilogue", False)
    (program,) = programs(*agree(lambda run: run.train(run.compile(Costly())), 1e-4).models)
    assert {("norm again",), ("tanh again",)} <= {step.work for step in program.main.steps}


@pytest.mark.parametrize("normalizes", [False, True])
def test_every_value_of_a_long_run_may_be_a_result(normalizes):
    class Every(Net):
        def forward(self, x):
            made = [self.bn(x) if normalizes else x]
            for i in range(100):
                made.append(made[-1] + made[i // 2] if i % 2 else autograd.tanh(made[-1]))
            return made

    agree(lambda run: run.predict(run.compile(Every())))
