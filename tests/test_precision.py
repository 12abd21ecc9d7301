"""Mixed precision: what is rounded to bfloat16, and what stays float32."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

from graph.networks import SHAPE, Generated, plans
from graph.twins import Run, arrays, assert_same, everything, programs
from kancil import _core, _debug, autograd, device, layer, model, opt, tensor

native = pytest.mark.skipif(not _core.has_native_bf16(), reason="this CPU has no bfloat16")
FINE = 1 + 2**-12  # float32 holds it, and bfloat16 rounds it to 1


@pytest.fixture
def dev():
    return device.create_cpu_device(threads=1, precision="bfloat16")


def narrow(values, dev):
    t = _debug.arranged(tensor.from_numpy(values, dev), "preferred")
    assert is_narrow(t)
    return t


def is_narrow(t):
    return "bf16" in t._value.memory().layout.name


@native
def test_products_round_their_inputs_but_tensors_look_like_float32(dev):
    x, W = tensor.from_numpy([[[FINE]]], dev), tensor.ones((1, 1, 1), dev)
    assert dev.precision == "bfloat16"
    for y in (autograd.conv(x, W), x @ W):
        assert (y.item(), y.dtype, y.memsize()) == (1, tensor.float32, 4)
        assert tensor.to_numpy(y).dtype == np.from_dlpack(y).dtype == np.float32
    assert x.item() == (x * 1).item() == FINE


@native
@pytest.mark.sweep
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("layout", ["plain", "channels_last", "blocked8", "blocked16", "preferred"])
def test_a_kernel_as_large_as_its_input(threads, layout):
    dev = device.create_cpu_device(threads=threads, precision="bfloat16")
    rng = np.random.default_rng(0)
    for x, W in (np.ones((2, 1, 1, 2, 2)), rng.integers(-5, 6, (2, 1, 1, 2, 2)).astype(float)):
        y = autograd.conv(
            _debug.arranged(tensor.from_numpy(x, dev), layout), tensor.from_numpy(W, dev)
        )
        assert_array_equal(y, (x * W).sum(keepdims=True))


@native
def test_sums_statistics_and_losses_are_float32(dev, training):
    values = np.ones((1, 2, 1001))
    values[..., 0] = 2
    x, bn = narrow(values, dev), layer.BatchNorm1d(momentum=1)
    bn(x)
    assert autograd.reduce_sum(x).item() == 2004
    assert_allclose(np.array(bn.running_mean), 1002 / 1001, 1e-6)
    assert_allclose(np.array(bn.running_var), 1 / 1001, 1e-4)
    labels = tensor.Tensor((1, 1001), dev, tensor.int32)
    assert autograd.softmax_cross_entropy(x, labels).item() == pytest.approx(np.log(2), 1e-5)
    assert autograd.mse_loss(x, tensor.zeros_like(x)).item() == pytest.approx(1004 / 1001, 1e-5)
    expected = np.log1p(np.exp(values)).mean()
    loss = autograd.bce_with_logits(x, tensor.zeros_like(x))
    assert loss.item() == pytest.approx(expected, 1e-5)


@native
@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize("kind", [opt.SGD, opt.Adam])
def test_parameters_and_optimizer_state_stay_float32(use_graph, kind):
    run = Run(use_graph, precision="bfloat16")
    net = run.compile(optimizer=kind(2**-14, 0.9, accumulate=2))
    net.conv.W.copy_data(narrow(np.ones(net.conv.W.shape), run.dev))
    with _debug.trace() as steps:
        run.train(net, 4)
    products = [s for s in steps if s.kernel.startswith(("conv", "matmul"))]
    assert all("bf16" in s.layouts[0] or s.implementation == "kancil:tiled" for s in products)
    kinds = [kind for kind in net.optimizer.get_states().values() if isinstance(kind, dict)]
    assert not any(is_narrow(t) for states in [net.get_states(), *kinds] for t in states.values())
    change = abs(np.array(net.conv.W) - 1)
    assert change.max() < 2**-10 and np.mean(change > 0) > 0.9


@native
def test_small_changes_to_a_parameter_set_from_an_activation_are_kept(dev):
    W = tensor.Tensor((2, 3, 4), dev, stores_grad=True)
    W.copy_data(narrow(np.ones(W.shape), dev))
    W *= FINE
    assert_array_equal(W, np.full(W.shape, FINE))


class Corrected(model.Model):
    """Adds to its input a correction that is far too small for bfloat16 to hold beside it."""

    def __init__(self, branch):
        self.branch = branch

    def forward(self, x):
        return autograd.relu(x + self.branch((x - 1000) / 10))

    train_one_batch = forward


@native
@pytest.mark.parametrize("is_train", [False, True])
@pytest.mark.parametrize(
    "branch",
    [
        lambda: layer.Conv2d(48, 1),
        lambda: layer.Conv2d(48, 3, padding=1),
        lambda: layer.Conv2d(48, 2, padding=1, dilation=2),
        lambda: layer.ConvTranspose2d(48, 5, padding=2, bias=False),
        lambda: layer.Sequential(layer.Conv2d(48, 1), layer.BatchNorm2d()),
        lambda: layer.Sequential(layer.Conv2d(48, 1), layer.GroupNorm(4)),
    ],
    ids=["1x1", "3x3", "dilated", "transposed", "batch norm", "group norm"],
)
def test_a_sum_with_a_float32_term_stays_float32_when_recorded(branch, is_train):
    def correction(use_graph, precision):
        run = Run(use_graph, precision=precision)
        net, x = Corrected(branch()), run.normal(2, 48, 24, 24) * 10 + 1000
        net.compile([x], is_train, use_graph)
        return np.asarray(net(x)) - np.asarray(x)

    # Rounding the sum to bfloat16 would move it by up to 2.
    assert_allclose(correction(True, "bfloat16"), correction(False, "float32"), atol=0.1)


@native
@pytest.mark.parametrize("is_train", [False, True])
def test_a_sum_of_two_bfloat16_terms_is_fused_and_stays_bfloat16(is_train):
    class Residual(model.Model):
        def __init__(self):
            self.conv, self.norm = layer.Conv2d(32, 1), layer.BatchNorm2d()

        def forward(self, x):
            return autograd.relu(x + self.norm(self.conv(x)))

        train_one_batch = forward

    run = Run(True, precision="bfloat16")
    net, x = Residual(), narrow(np.ones((2, 32, 16, 16)), run.dev)
    net.compile([x], is_train, True)
    net(x)
    steps = programs(net)[0].main.steps
    assert not {"binary", "unary"} & {step.name for step in steps}
    made = {step.kernel.outputs[0].storage.name for step in steps if step.name in ("conv", "norm")}
    assert made == {"bfloat16"}


@native
@pytest.mark.parametrize("use_graph", [False, True])
def test_training_follows_float32(use_graph):
    full, mixed = Run(), Run(use_graph, precision="bfloat16")
    for run in (full, mixed):
        net = run.compile(optimizer=opt.SGD(0.01, 0.9))
        run.train(net, 10)
        run.predict(net)
    assert_same(mixed.log(), full.log(), 3e-2)
    with pytest.raises(AssertionError):
        assert_same(mixed.log(), full.log(), 1e-5)


@native
@settings(max_examples=12)
@given(plans)
def test_a_recorded_step_is_as_close_to_float32_as_an_eager_one(plan):
    def outcome(use_graph, precision):
        run = Run(use_graph, precision=precision)
        net = run.compile(Generated(plan), opt.SGD(0.01, 0.9), SHAPE)
        seen = [net(*run.batch(8, SHAPE))]
        net.eval()
        seen.append(net(run.batch(8, SHAPE)[0]))
        return np.concatenate([a.ravel() for a in (arrays(seen) | everything(net)).values()])

    full = outcome(False, "float32")
    eager, recorded = (np.linalg.norm(outcome(g, "bfloat16") - full) for g in (False, True))
    assert recorded <= max(3 * eager, 1e-2 * np.linalg.norm(full))


EMULATED = """
import json, warnings
from kancil import _debug
from kancil import autograd, device, tensor

def kernels(dev):
    x, W = tensor.ones((2, 16, 8, 8), dev), tensor.ones((16, 16, 3, 3), dev)
    with _debug.trace() as steps:
        y = autograd.conv(x * (1 + 2**-12), W)
    return [step[:4] for step in steps], y.l1()

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    dev = device.create_cpu_device(precision="bfloat16")
    asked = kernels(dev)
plain = kernels(device.create_cpu_device())
print(json.dumps([[str(w.message) for w in caught], dev.precision, asked, plain]))
"""


@pytest.mark.parametrize("isa", ["AVX2", "AVX512_CORE"])
def test_without_the_instructions_it_warns_once_and_runs_the_float32_kernels(isa):
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": isa}
    output = subprocess.check_output([sys.executable, "-c", EMULATED], env=environment, timeout=120)
    (warning,), precision, asked, plain = json.loads(output)
    assert "bfloat16" in warning and "float32" in warning
    assert (precision, asked) == ("float32", plain)
    assert asked[1] == pytest.approx(144 * FINE, 2e-5)
