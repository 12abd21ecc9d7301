"""Inputs that have broken other runtimes.

A constant fill has an answer that is easy to state but hides indexing faults, so each case runs
on random data too. All run in every layout, with 1 to 3 threads and on both sets of kernels.
"""

import faulthandler
import itertools
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kancil import autograd, layer
from kancil.tensor import to_numpy
from ops.calls import KERNELS, LAYOUTS, Call, Input
from ops.harness import Setting, check, get_device, place, run_python
from ops.table import BY_NAME
from oracle import TOLERANCE, assert_close, elementwise, normalization, terms

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("training")]

NAN, INF = np.nan, np.inf
SETTINGS = [
    Setting(kernels, (layout,), threads=threads, precision="float32")
    for kernels, layout, threads in itertools.product(KERNELS, LAYOUTS, (1, 2, 3))
]


@pytest.fixture(params=SETTINGS, ids=lambda s: f"{s.kernels}-{s.layouts[0]}-{s.threads}")
def setting(request):
    return request.param


@pytest.fixture(autouse=True)
def _stop_a_hang():
    """A kernel stuck at a barrier ignores signals, so end the process with a traceback."""
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def check_random(setting, name, *shapes, **options):
    check(BY_NAME[name], Call(tuple(map(Input, shapes)), options), setting)


def norm_tensors(setting, channels):
    """A new batch norm's scale, bias, running mean and running variance."""
    return [setting.place(np.full(channels, value)) for value in (1.0, 0.0, 0.0, 1.0)]


def gradients_of_sum(setting, y, inputs):
    return [to_numpy(g) for g in autograd.grad(y, inputs, setting.place(np.ones(y.shape)))]


@pytest.mark.parametrize("channels", [1, 3, 4, 8, 15])
def test_strided_pointwise_convolution_of_few_channels(channels, setting):
    """Under AVX2, oneDNN gets this weight gradient wrong or hangs, depending on its version."""
    fills = np.arange(1.0, channels + 1).reshape(1, channels, 1, 1)
    x = setting.place(fills * np.ones((32, 1, 32, 32)))
    W = setting.place(np.ones((8, channels, 1, 1)))
    [dW] = gradients_of_sum(setting, autograd.conv(x, W, stride=2), [W])
    assert_array_equal(dW, np.repeat(8192 * fills, 8, axis=0))
    check_random(setting, "conv", x.shape, W.shape, stride=2)


def test_kernel_as_large_as_the_input(setting):
    ones = setting.place(np.ones((1, 1, 2, 2)))
    assert_array_equal(to_numpy(autograd.conv(ones, ones)), [[[[4]]]])
    check_random(setting, "conv", ones.shape, ones.shape)


@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((17, 18, 1), (1, 18, 3), {"padding": 1}),
        ((3, 1, 8, 16), (75, 1, 1, 1), {"stride": 2}),
        ((1, 1, 1, 20), (1, 1, 1, 1), {"stride": 2}),
    ],
    ids=str,
)
def test_reorder_of_a_single_padded_channel_stays_in_bounds(x, W, options, setting):
    """oneDNN writes past the end when two layouts pad different axes of length 1."""
    for dy, weight in itertools.product(["blocked8", "blocked16"], repeat=2):
        layouts = (dy, *setting.layouts, weight)
        check_random(replace(setting, layouts=layouts), "conv", x, W, **options)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_blocked_weight_of_narrow_groups(precision, setting):
    """oneDNN reshapes such a weight's descriptor into a malformed one."""
    options = {"padding": (0, 1), "dilation": 2, "group": 3}
    check_random(
        replace(setting, precision=precision), "conv", (5, 48, 4, 8), (6, 16, 1, 2), **options
    )


@pytest.mark.parametrize("precision", TOLERANCE)
def test_input_narrower_than_the_stride(precision, setting):
    """oneDNN's bfloat16 weight gradient is wrong for these."""
    setting = replace(setting, precision=precision)
    for width, stride in [(1, 2), (3, 4)]:
        check_random(setting, "conv", (2, 16, 3, width), (16, 16, 3, 3), stride=stride, padding=1)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((1, 48, 2, 2, 2), (48, 48, 3, 3, 3), {"padding": 1}),
        ((5, 48, 1, 1, 9), (32, 48, 1, 5, 5), {"padding": (0, 2, 2)}),
        ((1, 32, 9, 1, 9), (34, 16, 3, 3, 3), {"stride": (1, 2, 1), "padding": 1, "group": 2}),
        ((5, 33, 5, 7, 6), (33, 33, 5, 1, 2), {"stride": (2, 3, 3), "padding": (3, 0, 0)}),
        ((2, 34, 1, 5), (66, 17, 2, 3), {"dilation": (2, 1), "padding": 1, "group": 2}),
        ((2, 34, 5, 1), (66, 17, 3, 2), {"dilation": (1, 2), "padding": 1, "group": 2}),
        ((5, 80, 5, 6), (16, 80, 3, 2), {"stride": (3, 2), "padding": (1, 0)}),
    ],
    ids=str,
)
def test_windows_that_span_a_whole_axis_or_abut(x, W, options, precision, kernels):
    """oneDNN gets these wrong, or crashes, on some instruction sets."""
    check_random(Setting(kernels, threads=3, precision=precision), "conv", x, W, **options)


@pytest.mark.large
@pytest.mark.parametrize("kernels", KERNELS)
def test_channel_padding_that_passes_32_bit_offsets(kernels, request):
    """28 channels stay below 2**31 elements, and 32 do not."""
    setting, rng = Setting(kernels, precision="float32"), np.random.default_rng(0)
    request.addfinalizer(get_device(kernels, setting.threads, "float32").clear_cache)
    planes, rows = rng.normal(size=(28, 514, 1, 1)), rng.normal(size=(28, 1, 514, 256))
    x = setting.place(np.add(planes, rows, dtype=np.float32)[None])
    W = rng.normal(size=(12, 28, 1, 1, 1)).astype(np.float32)
    try:
        with autograd.no_grad():
            y = autograd.conv(x, setting.place(W))
    except ValueError as refusal:
        assert re.search(r"^conv: .*(2\*\*31|2\^31|214748364[78]|2 GiB)", str(refusal))
        return
    del x
    for d, h, w in [(0, 0, 0), (513, 513, 255), *rng.integers((514, 514, 256), size=(8, 3))]:
        voxel = planes[:, d, 0, 0] + rows[:, 0, h, w]
        actual = to_numpy(y[0, :, int(d), int(h), int(w)]).ravel()
        assert_close(actual, terms(W.reshape(12, 28)) @ voxel)


HUGE_KERNEL = """
import numpy as np
from kancil import _debug
from kancil import autograd, device, tensor

dev = device.create_cpu_device(threads={0.threads}, kernels={0.kernels!r})
def conv(*arrays):
    tensors = (_debug.arranged(tensor.from_numpy(a, dev), {0.layouts[0]!r}) for a in arrays)
    return tensor.to_numpy(autograd.conv(*tensors))

y = conv(np.ones((1, 1, 64, 64, 64)), np.ones((1, 1, 25, 25, 25)))
assert y.shape == (1, 1, 40, 40, 40) and (y == 15625).all()
rng = np.random.default_rng(0)
x, W = rng.normal(size=(1, 1, 64, 64, 64)), rng.normal(size=(1, 1, 25, 25, 25))
y = conv(x, W)
for d, h, w in rng.integers(40, size=(50, 3)):
    assert abs(y[0, 0, d, h, w] - np.sum(x[..., d:d + 25, h:h + 25, w:w + 25] * W)) < 125e-4
print(open("/proc/self/status").read())
"""


@pytest.mark.parametrize(
    "setting",
    [
        Setting("auto", ("plain",), threads=2),
        Setting("auto", ("blocked16",), threads=3),
        Setting("onednn", ("channels_last",), threads=1),
    ],
    ids=lambda s: f"{s.kernels}-{s.layouts[0]}",
)
def test_huge_kernel_needs_little_scratch(setting):
    """Its matrix of windows would take 4 GB."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", run_python(HUGE_KERNEL.format(setting)))
    assert int(peak[1]) * 1024 < 1e9


@pytest.mark.parametrize(
    ("x_shape", "W_shape", "options", "named"),
    [
        ((1, 1, 8, 8), (1, 1, 3, 3), {"dilation": 3046875451}, ["dilation", "3046875451"]),
        ((1, 1, 8, 8), (1, 1, 3, 3), {"stride": 0}, ["stride", "0"]),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"group": 0}, ["group", "0"]),
        ((1, 7, 8, 8), (6, 2, 1, 1), {"group": 3}, ["group", "3", "7"]),
        ((1, 6, 8, 8), (7, 2, 1, 1), {"group": 3}, ["group", "3", "7"]),
        ((1, 1, 2, 2), (1, 1, 3, 3), {}, ["2", "3"]),
        ((1, 1, 2, 2), (1, 1, 3, 3), {"stride": 2}, ["2", "3"]),
    ],
)
def test_absurd_convolution(x_shape, W_shape, options, named):
    with pytest.raises(ValueError, match=r"^conv: ") as refusal:
        autograd.conv(place(np.ones(x_shape)), place(np.ones(W_shape)), **options)
    assert set(named) <= set(re.findall(r"\w+", str(refusal.value)))


@pytest.mark.parametrize(
    ("padding", "expected"),
    [("same_upper", [1, 10, 102, 20, 203, 30]), ("same_lower", [10, 102, 20, 203, 30, 300])],
)
def test_which_end_a_transposed_convolution_trims(padding, expected, setting):
    x, W = setting.place([[[1.0, 2, 3]]]), setting.place([[[1.0, 10, 100]]])
    y = autograd.conv_transpose(x, W, stride=2, padding=padding)
    assert_array_equal(to_numpy(y), [[expected]])
    check_random(setting, "conv_transpose", (2, 3, 5), (3, 4, 3), stride=2, padding=padding)


def test_running_statistics(setting):
    x, tensors = setting.place(np.arange(1.0, 5).reshape(4, 1, 1, 1)), norm_tensors(setting, 1)
    y = autograd.batch_norm(x, *tensors, momentum=0.1)
    assert_allclose(to_numpy(y).ravel(), [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)
    assert_allclose([t.item() for t in tensors[2:]], [0.25, 1.06667], atol=1e-5)
    running = [Input((1,), ("uniform", 1, 2), differentiable=False)] * 2
    arguments = Input(x.shape), Input((1,)), Input((1,)), *running
    check(BY_NAME["batch_norm"], Call(arguments, {"momentum": 0.1}), setting)


def normalize(kind, module, x, parameters):
    """Calls `kind` of norm from `module`, which is `autograd` or the oracle."""
    arguments = {"batch_norm": parameters, "group_norm": [x.shape[1]]}.get(kind, [])
    return getattr(module, kind)(x, *arguments, **({"axis": 2} if kind == "layer_norm" else {}))


NORMS = ["batch_norm", "instance_norm", "group_norm", "layer_norm"]


def test_variance_beside_a_large_mean(setting):
    signs = np.resize([-1.0, 1.0], (2, 3, 32, 32))
    x, tensors = setting.place(10000 + signs / 2), norm_tensors(setting, 3)
    autograd.batch_norm(x, *tensors, momentum=1.0)
    assert_allclose(to_numpy(tensors[3]), 0.25 * 2048 / 2047, rtol=1e-5)
    for kind in NORMS:
        y = normalize(kind, autograd, x, tensors)
        assert_allclose(to_numpy(y), 0.99998 * signs, atol=1e-5, err_msg=kind)


@pytest.mark.parametrize("outlier", [0, 5], ids=["typical", "first element far off"])
def test_random_data_with_a_large_mean(outlier, setting):
    """A float32 mean near 10000 is off by up to 2**-11, which is 1e-3 of the deviation."""
    rng = np.random.default_rng(0)
    values = rng.normal(10000, 0.5, (2, 3, 32, 32)).astype("f4").astype("f8")
    values[:, :, 0, 0] += outlier
    dy = rng.normal(size=values.shape)
    parameters = [np.full(3, value) for value in (1.0, 0.0, 0.0, 1.0)]
    for kind in NORMS:
        x, expected = setting.place(values), normalize(kind, normalization, values, parameters)
        y = normalize(kind, autograd, x, norm_tensors(setting, 3))
        assert_close(to_numpy(y), expected.output.value, 1e-3, kind)
        [dx] = autograd.grad(y, [x], setting.place(dy))
        assert_close(to_numpy(dx), expected.pullback(terms(dy))[0].value, 1e-3, f"dx of {kind}")


def test_constant_channels_normalize_to_zero(setting):
    fills = np.reshape([0.1, 3.3, 1234.567, 99999.9, 999999.9], (1, 5, 1, 1))
    x = setting.place(fills * np.ones((10, 10)))
    for kind in NORMS:
        y = normalize(kind, autograd, x, norm_tensors(setting, 5))
        assert_allclose(to_numpy(y), 0, atol=1e-3, err_msg=kind)


def assert_running_statistics_are_new(tensors):
    assert_array_equal(to_numpy(tensors[2]), 0)
    assert_array_equal(to_numpy(tensors[3]), 1)


def test_batch_norm_of_an_empty_batch(setting):
    x, tensors = setting.place(np.ones((0, 5, 9))), norm_tensors(setting, 5)
    y = autograd.batch_norm(x, *tensors)
    dx, dscale, dbias = gradients_of_sum(setting, y, [x, *tensors[:2]])
    assert y.shape == dx.shape == (0, 5, 9)
    assert_array_equal([dscale, dbias], np.zeros((2, 5)))
    assert_running_statistics_are_new(tensors)


def test_batch_norm_of_one_value_for_each_channel(setting):
    x, tensors = setting.place(np.full((1, 5, 1, 1), 2.0)), norm_tensors(setting, 5)
    with pytest.raises(ValueError, match=r"^batch_norm: .*\(1, 5, 1, 1\)"):
        autograd.batch_norm(x, *tensors)
    assert_running_statistics_are_new(tensors)
    assert_allclose(to_numpy(autograd.batch_norm(x, *tensors, frozen=True)), 2, rtol=1e-4)


@pytest.mark.parametrize("shape", [(35,), (1, 35, 1), (1, 5, 7, 1)], ids=str)
def test_relu_and_clip_keep_nan(shape, setting):
    x = setting.place(np.resize([NAN, -1, 2, INF, -INF], shape))
    assert_array_equal(to_numpy(autograd.relu(x)), np.resize([NAN, 0, 2, INF, 0], shape))
    assert_array_equal(to_numpy(autograd.clip(x, 0, 6)), np.resize([NAN, 0, 2, 6, 0], shape))
    check_random(setting, "relu", shape)


def test_max_pool_keeps_nan_in_any_position(setting):
    values = np.where(np.eye(9), NAN, np.arange(1.0, 10))
    for shape in [(9, 1, 3, 3), (1, 9, 3, 3)]:
        y = autograd.max_pool(setting.place(values.reshape(shape)), 3)
        assert_array_equal(to_numpy(y).ravel(), np.full(9, NAN))
        check_random(setting, "max_pool", shape, kernel=3)


@pytest.mark.parametrize("norm", [None, "batch", "frozen"])
def test_nan_reaches_the_loss(norm, setting):
    values = np.random.default_rng(0).normal(size=(2, 16, 6, 6))
    values[1, 9, 3, 2] = NAN
    x, labels = setting.place(values), setting.place([0, 1])
    for activation in elementwise.ACTIVATIONS:
        first = layer.Conv2d(16, 3, padding=1, **({} if norm else {"activation": activation}))
        norms = [layer.BatchNorm2d(activation=activation, frozen=norm == "frozen")] if norm else []
        rest = layer.MaxPool2d(2), layer.ReLU(), layer.GlobalAvgPool(), layer.Linear(3)
        loss = autograd.softmax_cross_entropy(layer.Sequential(first, *norms, *rest)(x), labels)
        assert np.isnan(loss.item()), activation


def test_max_pool_with_no_winner(setting):
    x = setting.place(np.full((1, 1, 2, 2), -INF))
    y = autograd.max_pool(x, 2)
    assert_array_equal(to_numpy(y), [[[[-INF]]]])
    assert_array_equal(gradients_of_sum(setting, y, [x])[0], [[[[1, 0], [0, 0]]]])
    # Padding must not win either.
    y = autograd.max_pool(x, 2, padding=1)
    assert_array_equal(gradients_of_sum(setting, y, [x])[0], np.ones((1, 1, 2, 2)))
    check_random(setting, "max_pool", x.shape, kernel=2)


@pytest.mark.parametrize(("name", "empty"), [("max_pool", -INF), ("avg_pool", 0)])
def test_windows_that_lie_wholly_in_the_padding(name, empty, setting):
    x = setting.place([[[5.0, 7.0]]])
    y = getattr(autograd, name)(x, 2, padding=3)
    assert_array_equal(to_numpy(y), [[[empty, 5, 7, empty]]])
    assert_array_equal(gradients_of_sum(setting, y, [x])[0], [[[1, 1]]])


MANY_LENGTHS = """
import numpy as np
from kancil import autograd, device, tensor

dev, rng = device.create_cpu_device(), np.random.default_rng(0)
W = tensor.random((200, 24, 3), dev)
for step, length in enumerate(rng.permutation(np.arange(3, 3001))[:2000], start=1):
    autograd.conv(tensor.ones((2, 24, int(length)), dev), W)
    if step % 100 == 0:
        print(open("/proc/self/status").read())
assert 0 < dev.cache_info().entries <= dev.cache_info().capacity < dev.cache_info().misses
"""


def test_memory_levels_off_over_many_lengths():
    resident = [int(kB) for kB in re.findall(r"VmRSS:\s*(\d+) kB", run_python(MANY_LENGTHS))]
    assert len(resident) == 20
    assert max(resident[15:]) < 1.1 * max(resident[:12]), resident
    assert max(resident) * 1024 < 1e9, resident


def test_softmax_and_losses_of_extreme_logits(setting):
    x = setting.place([[1e4, -1e4, 0], [-1e4, -1e4, -1e4]])
    assert_allclose(to_numpy(autograd.softmax(x)), [[1, 0, 0], [1 / 3] * 3], atol=1e-6)
    loss = autograd.softmax_cross_entropy(x, setting.place([1, 2]))
    assert_allclose(loss.item(), (2e4 + np.log(3)) / 2, rtol=1e-6)
    [dx] = gradients_of_sum(setting, loss, [x])
    assert_allclose(2 * dx, [[1, -1, 0], [1 / 3, 1 / 3, -2 / 3]], atol=1e-6)
    loss = autograd.bce_with_logits(x, setting.place(np.ones((2, 3))))
    assert_allclose(loss.item(), (4e4 + np.log(2)) / 6, rtol=1e-6)


def test_a_class_masked_with_minus_infinity_costs_nothing():
    x = place([[0.0, -INF, 0.0]])
    loss = autograd.softmax_cross_entropy(x, place([2]))
    assert_allclose(loss.item(), np.log(2), rtol=1e-6)
    assert_allclose(to_numpy(autograd.grad(loss, [x])[0]), [[0.5, 0, -0.5]], atol=1e-6)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "elu", "softplus", "swish", "mish", "gelu"])
def test_activations_saturate_without_overflow(name):
    values = np.array([-1e18, -1e4, -200, -89, -30, 30, 89, 200, 1e4, 1e18], "f4").astype("f8")
    x, expected = place(values), getattr(elementwise, name)(values)
    y = getattr(autograd, name)(x)
    assert_allclose(to_numpy(y), expected.output.value, rtol=1e-5, atol=1e-6)
    [dx] = autograd.grad(y, [x], place(np.ones(10)))
    assert_allclose(to_numpy(dx), expected.pullback(terms(np.ones(10)))[0].value, atol=1e-5)


def test_arithmetic_outside_its_domain_gives_ieee_results(setting):
    values = np.resize([-1.0, 0.0, INF, NAN, 4.0], (1, 5, 2))
    x = setting.place(values)
    with np.errstate(all="ignore"):
        for name in ("log", "sqrt", "exp", "tanh", "abs"):
            actual = to_numpy(getattr(autograd, name)(x))
            assert_allclose(actual, getattr(np, name)(values), rtol=1e-5, err_msg=name)
        assert_array_equal(to_numpy(1 / x), 1 / values)
        assert_array_equal(to_numpy(x / x), values / values)
