"""Winograd's convolution: every transform on every kind of window, its plans, and its error."""

import numpy as np
import pytest

from kancil import _core, autograd, device, profiler, tensor
from kancil._engine.dispatch import describe, plain_layout
from kancil._engine.ir import Spec
from kancil._ops.conv import ConvBackwardData, ConvBackwardWeights, convolution
from ops.calls import Call, Input
from ops.harness import Setting, check, get_device, guarded_device
from ops.table import BY_NAME
from oracle.bound import WINOGRAD_TOLERANCE, assert_close

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(device.get_default_device().isa == "baseline", reason="it needs AVX2"),
    pytest.mark.usefixtures("training"),
]

#: No window has more ways to be transformed.
METHODS = 18


def ran(x, W, options, op="conv", precision="float32", **setting):
    bias = Input((W[op != "conv"],))
    call = Call((Input(x, ("normal", 0.2, 1.0)), Input(W), bias), options)
    steps = check(BY_NAME[op], call, Setting(precision=precision, consume=True, **setting))
    return [step.implementation for step in steps if step.kernel.startswith("conv")]


@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((2, 19, 40), (9, 19, 13), {"padding": ((12, 0),)}),
        ((2, 3, 17, 15), (20, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((2, 17, 14, 9), (18, 17, 4, 4), {"padding": 1, "stride": (2, 3)}),
        ((1, 16, 13, 16), (3, 16, 3, 5), {"padding": (4, 1), "dilation": (3, 2)}),
        ((2, 9, 6, 7, 8), (17, 9, 3, 3, 3), {"padding": 1, "stride": 2}),
        ((1, 17, 9, 5, 7), (9, 17, 3, 3, 3), {"padding": 2, "dilation": (2, 1, 1)}),
    ],
    ids=str,
)
def test_every_transform(x, W, options):
    names = set()
    for n in range(1, METHODS + 1):
        layout = ("plain", "channels_last")[n % 2]
        setting = {"threads": (1, 2, 7)[n % 3], "layouts": (layout,), "hostile": True}
        names |= set(ran(x, W, options, winograd=n, **setting))
    squares = {f"{side}x{side}" for side in (2, 4, 5, 6)} if len(x) > 3 else set()
    assert names - {"kancil:phases"} == {f"kancil:winograd_{size}" for size in {"6", *squares}}


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((3, 47, 27, 22), (61, 47, 3, 3), {"padding": ((2, 0), (1, 3))}),
        ((2, 140, 11, 12), (157, 140, 3, 3), {"padding": 1}),
        ((40, 125, 2, 2), (143, 125, 3, 3), {"padding": 1}),
        ((3, 27, 23, 18), (45, 27, 5, 5), {"padding": ((4, 0), (1, 5))}),
        ((1, 31, 37, 12, 11), (45, 31, 3, 3, 3), {"padding": 1}),
        ((2, 47, 3, 12, 12), (61, 47, 1, 3, 3), {"padding": (0, 1, 1)}),
        ((1, 125, 18, 5, 6), (111, 125, 5, 1, 1), {"padding": (2, 0, 0)}),
        ((4, 125, 24, 23), (141, 125, 3, 3), {"padding": 1, "stride": 2}),
        ((2, 61, 24, 24), (61, 61, 3, 3), {"padding": 2, "dilation": 2}),
        ((3, 47, 330), (61, 47, 7), {"padding": 3}),
        ((3, 47, 330), (61, 47, 15), {"padding": 7, "stride": 2}),
    ],
    ids=str,
)
def test_is_chosen_in_all_directions(x, W, options, threads):
    assert [name[:15] for name in ran(x, W, options, threads=threads)] == ["kancil:winograd"] * 3


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(
    ("taps", "options", "name"),
    [
        (3, {"padding": 1, "output_padding": 1}, "kancil:winograd"),
        (4, {"padding": 1}, "kancil:winograd"),
        (2, {}, "kancil:phases"),
        (1, {"output_padding": 1}, "kancil:phases"),
    ],
)
def test_transposed(taps, options, name, threads):
    x, W = (2, 20, 5, 6, 9), (20, 17, taps, taps, taps)
    setting = {"threads": threads, "hostile": True, "winograd": 3}
    used = ran(x, W, {"stride": 2, **options}, "conv_transpose", **setting)
    assert [found[: len(name)] for found in used] == [name] * 3


@pytest.mark.skipif(not _core.has_native_bf16() or _core.has_amx(), reason="bfloat16 without AMX")
@pytest.mark.parametrize("winograd", [1, 3, 7, 9])
def test_reads_and_writes_bfloat16(winograd):
    x, W, options = (2, 21, 5, 13, 12), (37, 21, 3, 3, 3), {"padding": 1, "stride": (1, 1, 2)}
    used = ran(x, W, options, precision="bfloat16", hostile=True, winograd=winograd)
    assert [name[:15] for name in used] == ["kancil:winograd"] * 3


@pytest.mark.parametrize(
    ("x", "W", "winograd", "name"),
    [
        ((8, 5000, 4, 4), (32, 5000, 5, 5), 5, "4x4"),
        ((2, 1100, 3, 12, 12), (32, 1100, 3, 3, 3), 7, "6x6"),
        ((4, 5000, 36), (32, 5000, 7), 4, "6"),
    ],
    ids=str,
)
def test_keeps_its_bound_over_many_channels(x, W, winograd, name):
    forward, *_ = ran(x, W, {"padding": W[-1] // 2}, threads=1, hostile=True, winograd=winograd)
    assert forward == f"kancil:winograd_{name}"


@pytest.mark.parametrize(("size", "taps"), [((256, 256), 5), ((65536,), 7), ((28, 48, 48), 3)])
def test_keeps_its_bound_over_many_tiles(size, taps):
    dev, rng = device.create_cpu_device(threads=1), np.random.default_rng(0)
    x, dy = (rng.random((50, 16, *np.add(size, more)), np.float32) - 0.5 for more in (taps - 1, 0))
    W = tensor.zeros((16, 16, *[taps] * len(size)), dev)
    W.stores_grad = True
    with profiler.profile() as profile:
        y = autograd.conv(tensor.from_numpy(x, dev), W)
        (dW,) = autograd.grad(y, [W], tensor.from_numpy(dy, dev))
    assert all("winograd" in s.implementation for s in profile.steps if "conv" in s.kernel)
    first, gradient = x[:, 0].astype(float), dy[:, 0].astype(float)
    expected = [
        np.vdot(first[:, *map(slice, tap, np.add(tap, size))], gradient)
        for tap in np.ndindex(W.shape[2:])
    ]
    assert_close(np.asarray(dW)[0, 0].ravel(), np.array(expected), WINOGRAD_TOLERANCE / 2)


@pytest.mark.parametrize(
    ("x", "W", "stride", "dilation", "threads"),
    [
        ((2, 16, 128, 128), (256, 16, 31, 31), 1, 36, 56),
        ((8, 1024, 2000), (64, 1024, 1023), 1, 1, 128),
        ((2, 256, 33, 33), (16, 256, 63, 63), 1, 2, 56),
        ((8, 1024, 64, 64), (1024, 1024, 7, 7), 2, 12, 128),  # im2col's copies of the gradient
    ],
    ids=str,
)
def test_scratch_memory_is_in_proportion(x, W, stride, dilation, threads):
    x, W, dev = Spec(x), Spec(W), get_device(threads=threads)
    forward = convolution("conv", (x, W), stride, W.shape[-1] // 2 * dilation, dilation, 1)
    y = Spec(forward.shape)
    for op, xs in [
        (forward, (x, W)),
        (forward.turned(ConvBackwardData, x.shape), (y, W)),
        (forward.turned(ConvBackwardWeights, W.shape), (x, y)),
    ]:
        kernel = _core.prepare(dev._native, describe(op, xs)[1], list(map(plain_layout, xs)))
        assert kernel.scratch <= 8 * 4 * (x.size + W.size + y.size) + threads * 10e6


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (9, 2, 1), (3, 1, 2)])
def test_a_nan_reaches_its_windows_and_stays_near_them(taps, stride, dilation):
    x = np.ones((13, 4, 72, 72))
    for n in range(12):
        x[n, 0, 30 + n, 30 + n] = np.nan
    for winograd in range(1, METHODS + 1):
        dev = guarded_device(winograd=winograd)
        W = tensor.ones((4, 4, taps, taps), dev)
        y = autograd.conv(tensor.from_numpy(x, dev), W, stride=stride, dilation=dilation)
        *spoiled, clean = np.isnan(np.asarray(y))
        assert not clean.any()
        for n, sample in enumerate(spoiled):
            starts = 30 + n - dilation * np.arange(taps)
            windows = starts[starts % stride == 0] // stride
            assert sample[:, windows[:, None], windows].all()
            rows = np.flatnonzero(sample.any((0, 2)))
            assert windows.min() - 12 * dilation < rows.min()
            assert rows.max() < windows.max() + 12 * dilation


def test_a_nan_that_no_window_reads_is_harmless():
    x = np.ones((1, 4, 8, 8))
    x[:, :, 7] = x[:, :, :, 7] = np.nan
    for winograd in range(1, METHODS + 1):
        dev = guarded_device(winograd=winograd)
        y = autograd.conv(tensor.from_numpy(x, dev), tensor.ones((4, 4, 3, 3), dev), stride=2)
        np.testing.assert_allclose(np.asarray(y), 36, rtol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("padding", [5, 6, 7])
def test_windows_that_all_lie_in_the_padding_read_nothing(axis, padding):
    x, W = [2, 3, 12, 12], [4, 3, 3, 3]
    x[2 + axis], W[2 + axis] = 1, 5
    pads, strides = [(1, 1), (1, 1)], [1, 1]
    pads[axis], strides[axis] = (padding, 0), 4
    options = {"padding": tuple(pads), "stride": tuple(strides)}
    names = [
        name
        for winograd in range(1, METHODS + 1)
        for name in ran(tuple(x), tuple(W), options, hostile=True, winograd=winograd)
    ]
    assert any("winograd" in name for name in names)
