"""Norms and depthwise convolutions that run depth first, a block of channels at a time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graph.test_memory import bindings, check_arena
from graph.twins import Net, agree, programs, without
from kancil import autograd, device, layer, model, tensor
from kancil._debug import arranged

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(device.get_default_device().isa == "baseline", reason="chains need AVX2"),
]
SHAPE = (3, 9, 11)


class Inverted(Net):
    """`leak` lets the rest of the network read one of the tensors inside the chain."""

    def __init__(self, width=96, kernel=3, stride=1, bias=False, frozen=False, leak=None, depth=1):
        super().__init__()
        self.leak = leak
        self.stages = [layer.Conv2d(width, 1, bias=False), layer.BatchNorm2d(frozen=frozen)]
        for _ in range(depth):
            self.stages += [
                lambda x: autograd.clip(x, -1, 1.5),
                layer.Conv2d(
                    width, kernel, stride=stride, padding=kernel // 2, group=width, bias=bias
                ),
                layer.BatchNorm2d(),
            ]
        self.project = layer.Conv2d(4, 1)

    def features(self, x):
        made = [x]
        for stage in self.stages:
            made.append(stage(made[-1]))
        y = autograd.flatten(autograd.tanh(self.project(made[-1])))
        return (
            y
            if self.leak is None
            else y + autograd.reduce_mean(autograd.tanh(made[self.leak]), keepdims=False)
        )


def trained(options, **settings):
    def scenario(run):
        net = run.compile(Inverted(**options), shape=SHAPE)
        for size in (4, 4, 1):
            run.see(net(*run.batch(size, SHAPE)))

    return programs(agree(scenario, 1e-4, **settings).models[0])[-1].main


def chains(program, kind="chain"):
    return [s.name for s in program.steps if s.kernel.implementation == f"kancil:{kind}"]


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_depthwise_convolution_joins_the_norms_around_it(threads):
    assert chains(trained({}, threads=threads)) == [
        "norm+conv+norm",
        "norm_backward+norm+conv_backward+norm_backward",
    ]


def test_what_stays_inside_a_chain_is_not_kept_for_backward():
    def maps(program):
        """How many wide tensors are in the arena while the loss is computed."""
        now = [step.name for step in program.steps].index("cross_entropy")
        live = [life for life in program.lives.values() if life.first < now < life.last]
        return sum(life.bytes == 4 * (4 * 96 * 9 * 11) for life in live)

    with without("chains"):
        apart = trained({})
    assert not chains(apart)
    assert maps(trained({})) == maps(apart) - 1


@pytest.mark.parametrize("settings", [{"threads": 16}, {"kernels": "onednn"}])
def test_there_is_no_chain_with_too_few_blocks_or_on_onednn(settings):
    assert not chains(trained({}, **settings))


def test_a_norm_that_joins_no_chain_is_not_computed_again():
    names = [step.name for step in trained({}, threads=16).steps]
    assert names.count("norm") == 2


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("after", [autograd.add, lambda y, _: autograd.relu(y)])
@pytest.mark.parametrize("spatial", [(37,), (8, 9), (3, 4, 5)])
def test_gradients_taken_inside_the_body_in_either_mode(spatial, after, train):
    """In eval mode the convolution has taken in the sum or the activation already."""

    class Adapting(model.Model):
        def forward(self, x, W, scale, bias, mean, variance):
            with autograd.enable_grad():
                h = autograd.batch_norm(x, scale, bias, mean, variance)
                y = after(autograd.conv(h, W, padding=1, group=32), x)
                return y, autograd.grad(y, [x, W, scale], y)

        train_one_batch = forward

    def scenario(run):
        net = Adapting()
        net.graph(run.use_graph)
        net.train(train)
        run.models.append(net)
        x, W = run.normal(2, 32, *spatial), run.normal(32, 1, *[3] * len(spatial))
        vectors = [run.normal(32), run.normal(32), run.normal(32), tensor.ones((32,), run.dev)]
        run.see(net(arranged(x, "preferred"), W, *vectors))

    (program,) = programs(agree(scenario, threads=2).models[0])
    assert chains(program.main) or not train


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {
            "width": st.sampled_from([91, 96]),
            "kernel": st.sampled_from([3, 2, 5]),
            "stride": st.integers(1, 3),
            "bias": st.booleans(),
            "frozen": st.booleans(),
            "leak": st.none() | st.integers(1, 5),
            "depth": st.integers(1, 2),
        }
    ),
    st.integers(1, 3),
)
def test_chains_compute_what_eager_steps_do(options, threads):
    with bindings() as found:
        assert chains(trained(options, threads=threads))
    for size, steps in found:
        check_arena(size, steps)


def test_two_results_of_a_link_do_not_share_the_memory_of_its_operand():
    class Branching(model.Model):
        def train_one_batch(self, x, W, scale, bias, mean, variance):
            def norm(x):
                return autograd.batch_norm(x, scale, bias, mean, variance, frozen=True)

            y = autograd.conv(norm(x), W, padding=1, group=32)
            h = norm(y) * norm(y)
            branches = autograd.tanh(h), autograd.sigmoid(h), autograd.softsign(h)
            return [*map(norm, branches)], autograd.grad(y, [x, W], x)

    def scenario(run):
        net = Branching()
        net.graph(run.use_graph)
        run.models.append(net)
        x, W = arranged(run.normal(2, 32, 8, 9), "preferred"), run.normal(32, 1, 3, 3)
        run.see(net(x, W, *(run.normal(32) for _ in range(3)), tensor.ones((32,), run.dev)))

    (program,) = programs(agree(scenario).models[0])
    assert chains(program.main)[0].startswith("norm+conv" + "+norm" * 5)
