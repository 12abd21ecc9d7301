"""The convolutions of recorded inference, with what they fuse, against float64."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import oracle
from kancil import _core, _debug, autograd, device, model, profiler, tensor
from ops.harness import get_device, guarded_device
from oracle.bound import round_to

pytestmark = pytest.mark.sweep
needs_avx512 = pytest.mark.skipif(device.get_default_device().isa != "avx512", reason="no AVX-512")
PRECISIONS = ["float32", "bfloat16"] if _core.has_native_bf16() else ["float32"]


class Fused(model.Model):
    def __init__(self, W, b, bounds, options):
        super().__init__()
        self.W, self.b, self.bounds, self.options = W, b, bounds, options
        self.graph(True)
        self.eval()

    def forward(self, x, addend):
        y = autograd.conv(x, self.W, self.b, **self.options)
        y = y if addend is None else y + addend
        return autograd.clip(y, *self.bounds) if self.bounds else y


def checked(x, W, precision, threads, biased=True, adds=False, bounds=(), dev=None, **options):
    """The implementation that ran. A NaN in the last sample must spoil only its own windows."""
    dev, rng = dev or get_device("auto", threads, precision), np.random.default_rng(0)

    def noise(shape):
        return round_to(precision, rng.standard_normal(shape))

    def placed(*arrays):
        return [None if a is None else tensor.from_numpy(a, dev) for a in arrays]

    def expected():
        y = oracle.convolution.conv(x.astype(float), W.astype(float), b, **options).output
        y = y if addend is None else y + addend
        return oracle.Terms(np.clip(y.value, *bounds), y.squares) if bounds else y

    x, W, b, addend = noise(x), noise(W), noise(W[:1]) if biased else None, None
    term = None
    if adds:
        addend = noise(expected().value.shape)
        # Stored as an activation is: in bfloat16, a sum with a float32 term would not be fused.
        term = _debug.arranged(*placed(addend), "preferred")
    net = Fused(*placed(W, b), bounds, options)
    with profiler.profile() as profile:
        y = net(*placed(x), term)
    (ran,) = [step.implementation for step in profile.steps if step.kernel == "conv"]
    oracle.assert_close(np.asarray(y), expected(), oracle.TOLERANCE[precision], ran)
    if "winograd" not in ran:
        x[(-1, -1, *(n // 2 for n in x.shape[2:]))] = np.nan
        spoiled = np.isnan(np.asarray(net(*placed(x), term)))
        assert np.array_equal(spoiled, np.isnan(expected().value)), ran
    return ran


@needs_avx512
@pytest.mark.parametrize("threads", [1, 3, 64])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("name", "x", "W", "options"),
    [
        ("pointwise", (2, 24, 19, 17), (150, 24, 1, 1), {"adds": True}),
        ("pointwise", (1, 700, 7, 7), (530, 700, 1, 1), {"adds": True}),
        ("pointwise", (3, 600, 17, 17), (470, 600, 1, 1), {}),
        ("pointwise", (2, 34, 11, 12), (16, 34, 1, 1), {"stride": (2, 3)}),
        ("first_layer", (2, 3, 30, 45), (70, 3, 7, 7), {"stride": 2, "padding": 3}),
        ("first_layer", (2, 1, 1000), (13, 1, 9), {"dilation": 3, "padding": ((24, 0),)}),
        ("depthwise_3x3", (2, 37, 9, 21), (37, 1, 3, 3), {"group": 37, "padding": 1}),
        ("depthwise_3x3", (2, 48, 8, 8), (48, 1, 3, 3), {"group": 48, "stride": 2}),
    ],
    ids=str,
)
def test_own_kernels(name, x, W, options, precision, threads):
    ran = checked(x, W, precision, threads, bounds=(-2, 6), **options)
    assert ran == f"kancil:{name}" or (precision == "bfloat16" and _core.has_amx())


@pytest.mark.skipif(_core.isa() == "baseline", reason="it needs AVX2")
@pytest.mark.parametrize("threads", [1, 3, 64])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((2, 125, 24, 23), (141, 125, 3, 3), {"padding": 1, "adds": True}),
        ((1, 47, 13, 17, 12), (45, 47, 3, 3, 3), {"padding": 1, "adds": True}),
        ((2, 61, 24, 24), (61, 61, 3, 3), {"padding": 2, "dilation": 2}),
        ((3, 47, 660), (61, 47, 15), {"padding": 7, "stride": 2}),
    ],
    ids=str,
)
def test_winograd(x, W, options, precision, threads):
    """In bfloat16 it is forced, since oneDNN's products cost less on some CPUs."""
    dev = guarded_device("auto", threads, precision, 1) if precision == "bfloat16" else None
    ran = checked(x, W, precision, threads, bounds=(-2, 6), dev=dev, **options)
    assert "winograd" in ran or (precision == "bfloat16" and _core.has_amx())


@pytest.mark.parametrize(
    ("x", "W", "group"),
    [
        ((3, 29, 6, 18), (29, 1, 3, 3), 29),
        ((2, 30, 1), (30, 1, 1), 30),
        ((1, 2, 14, 19), (18, 1, 3, 2), 2),
    ],
    ids=str,
)
def test_a_sum_on_channels_that_fill_no_whole_vectors(x, W, group):
    """oneDNN's SSE4.1 kernels crash on these."""
    checked(x, W, "float32", 2, adds=True, group=group)


@st.composite
def convolutions(draw):
    kind = draw(st.sampled_from(["pointwise", "first", "depthwise", "dense"]))
    rank = draw(st.integers(1, 2)) if kind in ("pointwise", "first") else 2

    def each_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    out = draw(st.integers(10, 100))
    channels = draw(st.integers(1, 4) if kind == "first" else st.integers(5, 70))
    kernel = each_axis(*{"pointwise": (1, 1), "first": (1, 7)}.get(kind, (3, 3)))
    most = {"pointwise": 0, "first": 8}.get(kind, 2)
    options = {
        "stride": each_axis(1, 1 if kind == "dense" else 3),
        "dilation": each_axis(1, 3 if kind == "first" else 1),
        "padding": tuple(zip(each_axis(0, most), each_axis(0, most), strict=True)),
        "group": out if kind == "depthwise" else 1,
    }
    size = each_axis(1, 30)
    for n, k, d, pair in zip(size, kernel, options["dilation"], options["padding"], strict=True):
        assume(n + sum(pair) > (k - 1) * d)
    x = (draw(st.integers(1, 3)), out if kind == "depthwise" else channels, *size)
    return x, (out, x[1] // options["group"], *kernel), options


@settings(max_examples=150)
@given(
    convolutions(),
    st.sampled_from(PRECISIONS),
    st.sampled_from([1, 2, 5]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([(), (0, np.inf), (0.5, 6)]),
)
def test_any_shape(convolution, precision, threads, biased, adds, bounds):
    x, W, options = convolution
    checked(x, W, precision, threads, biased, adds, bounds, **options)
