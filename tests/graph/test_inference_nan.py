"""NaN and infinity come out of recorded inference as they do in eager mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kancil import autograd, layer, model, models, tensor
from kancil.layer._activation import activation_function
from ops.calls import KERNELS
from ops.harness import Inference, get_device, run_python
from oracle.elementwise import ACTIVATIONS

pytestmark = pytest.mark.sweep
NAN, INF = np.nan, np.inf
FUNCTIONS = {name: activation_function("conv", name) for name in ACTIVATIONS}
FUNCTIONS["leaky with no slope"] = lambda x: autograd.leakyrelu(x, 0.0)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (models.lenet, (2, 1, 28, 28)),
        (models.resnet18, (2, 3, 32, 32)),
        (models.mobilenet_v2, (2, 3, 32, 32)),
    ],
    ids=["lenet", "resnet18", "mobilenet_v2"],
)
def test_one_nan_pixel_spoils_the_logits_of_its_sample(make, shape, kernels):
    dev, x = get_device(kernels, 3), np.random.default_rng(0).normal(size=shape)
    net = make(10)
    net.compile([tensor.from_numpy(x, dev)], is_train=False, use_graph=True)
    clean = np.asarray(net(tensor.from_numpy(x, dev)))
    spoiled = x.copy()
    spoiled[1, 0, 20, 20] = NAN
    logits = np.asarray(net(tensor.from_numpy(spoiled, dev)))
    assert np.isnan(logits[1]).all()
    assert_allclose(logits[0], clean[0], rtol=1e-4, atol=1e-6)
    assert np.array_equal(np.asarray(net(tensor.from_numpy(x, dev))), clean)


#: Values for two channels of one pixel, one weight, one bias, and a cell of the added term.
EXTREMES = {
    "NaN input": ((NAN, 1), 1, 0, 0),
    "NaN weight": ((1, 1), NAN, 0, 0),
    "NaN bias": ((1, 1), 1, NAN, 0),
    "NaN term": ((1, 1), 1, 0, NAN),
    "inf - inf": ((INF, -INF), 1, 0, 0),
    "inf - inf in the sum": ((INF, 1), 1, 0, -INF),
    "inf * 0": ((INF, 1), 0, 0, 0),
    "inf": ((INF, 1), 1, 0, 0),
    "-inf": ((-INF, 1), 1, 0, 0),
    "overflow": ((3e38, 3e38), 1, 0, 0),
}


@pytest.mark.parametrize(("threads", "at"), [(1, 0), (3, 0), (3, -1), (16, -1)])
@pytest.mark.parametrize("midway", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_fused_activation_of_extreme_values(name, threads, at, midway):
    """The last pixel is a worker's. The sum overwrites a term that is made midway."""
    dev, rng = get_device("onednn", threads), np.random.default_rng(0)
    x, term = rng.normal(size=(2, 2, 16, 24, 24))
    W, b = rng.uniform(1, 2, (16, 16, 1, 1)), np.zeros(16)
    kept = [tensor.from_numpy(array, dev) for array in (W, b, term)]

    def function(x):
        addend = autograd.tanh(x) + kept[2] if midway else kept[2]
        return FUNCTIONS[name](autograd.conv(x, kept[0], kept[1]) + addend)

    net = Inference(function)
    for case, values in EXTREMES.items():
        x[at, :2, at, at], W[3, 0], b[3], term[at, 3, at, at] = values
        for target, array in zip(kept, (W, b, term), strict=True):
            target.copy_from_numpy(array)
        given = tensor.from_numpy(x, dev)
        actual, expected = np.asarray(net(given)), np.asarray(function(given))
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=case)


def test_state_changes_once_in_a_call_that_meets_nan():
    class Counting(model.Model):
        def __init__(self, dev):
            super().__init__()
            self.conv, self.calls = layer.Conv2d(16, 1, activation="relu"), tensor.zeros((1,), dev)

        def forward(self, x):
            self.calls += 1
            return self.conv(x)

    dev = get_device("onednn", 2)
    net, x = Counting(dev), tensor.from_numpy(np.full((1, 16, 8, 8), NAN), dev)
    net.compile([x], is_train=False, use_graph=True)
    before = net.calls.item()
    for _ in range(3):
        assert np.isnan(np.asarray(net(x))).all()
    assert net.calls.item() == before + 3


FINITE_CALLS = """
import numpy as np
from kancil import device, layer, model, tensor

class Net(model.Model):
    def __init__(self):
        super().__init__()
        self.body = layer.Sequential(*(layer.Conv2d(24, 3, activation=name) for name in {}))

    def forward(self, x):
        return self.body(x)

dev = device.create_cpu_device(kernels="onednn")
net, x = Net(), tensor.random((2, 24, 30, 30), dev)
net.compile([x], is_train=False, use_graph=True)
net(x)
np.float32("inf") * 0  # leaves the CPU's flag raised
print("replay", flush=True)
net(x)
"""


def test_finite_values_take_the_fused_kernels_once():
    log = run_python(FINITE_CALLS.format(list(ACTIVATIONS)), ONEDNN_VERBOSE="1")
    runs = [line for line in log.split("replay")[1].splitlines() if "exec,cpu,convolution" in line]
    assert len(runs) == sum("eltwise" in line for line in runs) == len(ACTIVATIONS)
