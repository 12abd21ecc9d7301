"""The kernels that today's building blocks become."""

from collections import Counter

import pytest

from graph.twins import Net, agree, programs, without
from kancil import autograd, layer


def recorded(build, shape, **settings):
    """Its steps, without the updates and the copies of weights; and the size of its arena."""

    def scenario(run):
        net = run.compile(build(), shape=shape)
        for _ in range(2):
            run.see(net(*run.batch(4, shape)))

    (program,) = programs(*agree(scenario, 1e-4, **settings).models)
    return program.main.steps, program.main.arena


def on_tensors_of(size, steps):
    """What was done by each step that reads or writes a tensor of at least that many values."""
    return [
        " ".join(step.work or [step.name])
        for step in steps
        if max(layout.bytes for layout in step.kernel.inputs + step.kernel.outputs) >= 4 * size
    ]


class Excited(Net):
    def __init__(self, activation, width):
        super().__init__()
        self.activation = activation
        self.widen, self.narrow = (layer.Conv2d(n, 1, bias=False) for n in (width, 16))
        self.mix = layer.Conv2d(width, 3, padding=1, group=width, bias=False)
        self.norms = [layer.BatchNorm2d(), layer.BatchNorm2d()]
        self.squeeze, self.excite = layer.Conv2d(4, 1), layer.Conv2d(width, 1)

    def features(self, x):
        for conv, norm in zip((self.widen, self.mix), self.norms, strict=True):
            x = self.activation(norm(conv(x)))
        gate = self.excite(autograd.tanh(self.squeeze(autograd.reduce_mean(x, (2, 3)))))
        return autograd.flatten(autograd.avg_pool(self.narrow(x * autograd.sigmoid(gate)), 4))


def own_swish(x):
    return x * autograd.sigmoid(x)


def own_gelu(x):
    return 0.5 * x * (1 + autograd.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("width", [64, 60])
@pytest.mark.parametrize("activation", [autograd.swish, own_swish])
def test_a_squeeze_excite_block(activation, width):
    with without("chains"):
        steps, _ = recorded(lambda: Excited(activation, width), (16, 12, 12))
    wide = [work for work in on_tensors_of(4 * width * 144, steps) if work != "reorder"]
    kinds = Counter(next((k for k in ("norm", "conv") if k in work), work) for work in wide)
    # Depthwise gradients may be one kernel. The gate costs a mean, a product and one gradient.
    assert kinds.pop("conv") in (7, 8)
    assert kinds == {"norm": 4, "sum": 1, "mul": 1, "mul sum": 1}


class Transformer(Net):
    def __init__(self, activation, depth=1):
        super().__init__()
        self.activation, self.embed = activation, layer.Linear(32)
        self.blocks = [
            [layer.LayerNorm(), layer.LayerNorm(), *map(layer.Linear, (96, 32, 128, 32))]
            for _ in range(depth)
        ]

    def features(self, x):
        n, t = x.shape[:2]
        x = self.embed(x)
        for first, second, qkv, out, widen, narrow in self.blocks:
            heads = autograd.split(qkv(first(x)), 2, [32] * 3)
            q, k, v = (autograd.transpose(h.reshape((n, t, 2, 16)), (0, 2, 1, 3)) for h in heads)
            y = autograd.softmax(q @ autograd.transpose(k, (0, 1, 3, 2)) * 0.25, 3) @ v
            x = x + out(autograd.transpose(y, (0, 2, 1, 3)).reshape((n, t, 32)))
            x = x + narrow(self.activation(widen(second(x))))
        return autograd.reduce_mean(x, (1,), False)


@pytest.mark.parametrize("activation", [autograd.gelu, own_gelu])
def test_a_transformer_block(activation):
    def kernels(depth):
        steps, _ = recorded(lambda: Transformer(activation, depth), (160, 8))
        return Counter(s.name for s in steps if on_tensors_of(4 * 160 * 32, [s]))

    assert kernels(3) - kernels(2) == {
        "matmul": 12,
        "attention": 1,
        "attention_backward": 1,
        "layer_norm": 2,
        "layer_norm_backward": 2,
    }


@pytest.mark.parametrize("activation", [autograd.gelu, own_gelu])
def test_only_the_input_of_an_activation_is_kept(activation):
    def growth():
        two, three = (recorded(lambda d=d: Transformer(activation, d), (160, 8))[1] for d in (2, 3))
        return (three - two) / (4 * 4 * 160 * 128)

    recomputing = growth()
    with without("recompute"):
        assert growth() >= recomputing + 0.9
    assert recomputing < 3.5  # in tensors as wide as the activation's; attention's are 2


def test_onednn_runs_the_unfused_form_of_an_epilogue():
    steps, _ = recorded(lambda: Excited(autograd.swish, 64), (16, 12, 12), kernels="onednn")
    norms = [step for step in steps if step.name.startswith("norm")]
    assert len(norms) == 4 and all(s.kernel.implementation.startswith("onednn") for s in norms)
    assert on_tensors_of(4 * 64 * 144, steps).count("swish") == 2


def repeated(steps):
    return [work for step in steps for work in step.work if work.endswith("again")]


def test_a_value_is_computed_again_only_after_its_longest_wait():
    class Skipping(Net):
        def __init__(self):
            super().__init__()
            self.layers = [layer.Linear(n) for n in (16, 128, 16, 256, 16)]

        def features(self, x):
            x = autograd.gelu(self.layers[0](x))
            for widen, narrow in self.layers[1:3], self.layers[3:]:
                x = x + narrow(autograd.tanh(widen(x)))
            return autograd.reduce_mean(x, (1,), False)

    steps, _ = recorded(Skipping, (40, 8))
    loss = [step.name for step in steps].index("cross_entropy")
    assert not repeated(steps[:loss]) and "gelu again" in repeated(steps[loss:])


def test_a_long_sum_does_not_keep_all_its_terms():
    class Recurrent(Net):
        def __init__(self):
            super().__init__()
            self.cell = layer.Conv2d(64, 3, padding=1, bias=False)

        def features(self, x):
            for _ in range(12):
                x = autograd.tanh(self.cell(x))
            return autograd.flatten(x)

    _, arena = recorded(Recurrent, (64, 2, 2))
    with without("expressions"):
        assert arena < recorded(Recurrent, (64, 2, 2))[1] + 2 * (4 * 64 * 64 * 9)
