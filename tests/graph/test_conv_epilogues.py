"""Each of our convolution kernels applies the pointwise ops that follow it."""

import numpy as np
import pytest

import oracle
from kancil import _core, _debug, autograd, model, profiler
from ops.harness import PRECISION, guarded_device, place
from oracle.bound import round_to

pytestmark = pytest.mark.sweep

# The shapes of x and W, and the options.
KERNELS = {
    "pointwise": ((3, 19, 9, 10), (37, 19, 1, 1), {}),
    "first_layer": ((2, 3, 30, 45), (21, 3, 2, 2), {"padding": 2}),
    "depthwise": ((2, 21, 37, 35), (21, 1, 5, 5), {"padding": 2, "group": 21}),
    "winograd": ((4, 47, 27, 26), (45, 47, 5, 5), {"padding": 2}),
    "winograd, 3-D": ((2, 31, 13, 15, 14), (29, 31, 3, 3, 3), {"padding": 1}),
    "winograd, 3-D, strided": ((4, 23, 9, 47, 48), (39, 23, 3, 5, 5), {"stride": (1, 2, 2)}),
    "winograd, 1-D, strided": ((5, 47, 1001), (45, 47, 13), {"padding": 5, "stride": 2}),
    "patches": ((2, 80, 4, 6), (301, 80, 2, 2), {"stride": 2}),
    "tiled": ((2, 18, 9, 9), (20, 9, 3, 3), {"padding": 3, "group": 2}),
}
# Of the result, a tensor like it, and a value for each channel.
EPILOGUES = {
    "sum and clip": lambda f, y, other, gain: f.clip(y + other, 0.5, 6),
    "any": lambda f, y, other, gain: f.tanh(y * gain) * other + 1,
}


class Step(model.Model):
    def __init__(self, body):
        super().__init__()
        self._body = body
        self.graph(True)

    def train_one_batch(self, *xs):
        return self._body(*xs)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("layout", ["preferred", "channels_last"])
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_against_float64(name, transposed, epilogue, layout, threads, training):
    if transposed and name == "first_layer":
        pytest.skip("it only goes forward")
    if name == "patches" and layout != "channels_last":
        pytest.skip("it reads no blocks")
    x, W, options = KERNELS[name]
    rng, dev = np.random.default_rng(0), guarded_device("auto", threads, PRECISION)

    def noise(shape, scale=1):
        return round_to(PRECISION, scale * rng.standard_normal(shape)).astype(float)

    op, finish = "conv_transpose" if transposed else "conv", EPILOGUES[epilogue]
    x, W = noise(x), noise(W, np.prod(W[1:]) ** -0.5)
    if transposed:
        x = noise(oracle.convolution.conv(x, W, **options).output.value.shape)
    y = getattr(oracle.convolution, op)(x, W, **options).output.value
    other, gain = noise(y.shape), noise((y.shape[1], *[1] * (y.ndim - 2)))

    net = Step(lambda x, W, *rest: finish(autograd, getattr(autograd, op)(x, W, **options), *rest))
    tensors = [place(x, dev, layout), place(W, dev), place(other, dev, layout), place(gain, dev)]
    with profiler.profile() as profile:
        result = net(*tensors)
    expected = finish(np, y, other, gain)
    tolerance = oracle.TOLERANCE[PRECISION]
    oracle.assert_close(np.asarray(result), expected, tolerance)
    # A sum reads the padding channels too.
    total = autograd.reduce_sum(_debug.arranged(result, "plain")).item()
    assert autograd.reduce_sum(result).item() == pytest.approx(total, rel=tolerance)

    ran = [step.implementation for step in profile.steps if step.kernel != "reorder"]
    leaves_out = (name, epilogue, layout) == ("depthwise", "any", "channels_last")
    if PRECISION == "float32" and _core.isa() != "baseline":
        assert ran[0].startswith("kancil:" + name.split(",")[0])
        assert len(ran) == 1 + leaves_out, ran
