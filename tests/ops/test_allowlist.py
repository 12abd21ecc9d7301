"""Problems that oneDNN gets wrong on some CPU are right, and reach it on none."""

import numpy as np
import pytest

from kancil import _core, autograd, tensor
from kancil._engine.dispatch import describe, plain_layout
from kancil._engine.ir import Spec
from kancil._ops.conv import ConvBackwardData, ConvBackwardWeights, convolution
from kancil._ops.matmul import Matmul
from ops.calls import KERNELS, Call, Input
from ops.harness import Inference, Setting, check, get_device
from ops.table import BY_NAME
from oracle import assert_close

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("training")]
PRECISIONS = ["float32", "bfloat16"] if _core.has_native_bf16() else ["float32"]


def computed_by(name, shapes, setting, **options):
    """Checks the results, and returns the implementations of the convolutions and products."""
    steps = check(BY_NAME[name], Call(tuple(map(Input, shapes)), options), setting)
    return [step.implementation for step in steps if step.kernel.startswith(("conv", "matmul"))]


def chosen(op, *shapes):
    """The implementation that would run, where oneDNN's is preferred."""
    specs, dev = tuple(map(Spec, shapes)), get_device("onednn", 2)
    layouts = list(map(plain_layout, specs))
    return _core.prepare(dev._native, describe(op, specs)[1], layouts).implementation


@pytest.mark.parametrize("threads", [3, 16])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 2048, 16), (2, 16, 16)),
        ((1, 2, 4096, 8), (1, 2, 8, 200)),
        ((1, 2, 200, 4096), (1, 2, 4096, 8)),
        ((4, 3136, 96), (4, 96, 48)),
    ],
    ids=str,
)
def test_gradient_of_a_batch_of_long_products(a, b, threads):
    """On AVX-512, oneDNN shares the long axis among threads and adds up only the first matrix."""
    ran = computed_by("matmul", (a, b), Setting("onednn", threads=threads, hostile=True))
    assert "kancil:product" in ran


def test_product_whose_rows_pass_32_bit_offsets():
    assert chosen(Matmul(False, True), (1, 2**25 + 64), (17, 2**25 + 64)) == "kancil:product"
    packed = Matmul(False, True, packs=True)
    assert chosen(packed, (1, 2**25 + 64), (2, 2**25 + 64)) == "kancil:product"


@pytest.mark.parametrize(
    "rows", [1, pytest.param(17, marks=pytest.mark.large)], ids=lambda rows: f"{rows} rows"
)
def test_very_long_product(rows):
    """The terms are positive, so rounding errors in a plain running sum would add up."""
    a = np.random.default_rng(0).random((1, 2**25 + 64), np.float32)
    factors = np.arange(1, rows + 1, dtype=np.float32)[:, None]
    with autograd.no_grad():
        x = tensor.from_numpy(a)
        y = autograd.gemm(x, tensor.from_numpy(factors) * x, None, transB=1)
    assert_close(np.asarray(y), np.einsum("ij,ij", a, a, dtype=float) * factors.T, 1e-5)


def test_packed_weights_do_not_make_a_long_sum_drift():
    a, b = np.full((4, 2**17), 0.1, np.float32), np.ones((2**17, 16), np.float32)
    W = tensor.from_numpy(b)
    y = Inference(lambda x: x @ W)(tensor.from_numpy(a))
    assert_close(np.asarray(y), a.astype(float) @ b, 1e-5)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((2, 64, 14, 14), (64, 64, 31, 5), {"padding": (15, 2)}),
        ((2, 16, 10, 10), (16, 16, 19, 1), {"padding": (9, 0)}),
        ((3, 16, 10, 8), (16, 16, 19, 1), {"padding": (9, 0)}),
        ((2, 16, 20, 8), (16, 16, 19, 1), {"padding": (9, 0), "stride": (2, 1)}),
        ((2, 16, 11, 8), (16, 16, 11, 3), {"padding": ((10, 0), (1, 1))}),
        ((1, 32, 67, 4), (48, 32, 1, 1), {"padding": ((0, 0), (0, 1)), "stride": (3, 1)}),
    ],
    ids=str,
)
def test_filter_or_padding_as_tall_as_the_result(x, W, options, kernels):
    """On AVX-512, oneDNN's weight gradient is wrong, writes out of bounds or hangs."""
    ran = computed_by("conv", (x, W), Setting(kernels, threads=2, hostile=True), **options)
    assert len(ran) == 3 and all(name.startswith("kancil:") for name in ran)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("x", "W", "stride", "padding"),
    [
        ((2, 2, 33), (2544, 2, 28), 5, "same_upper"),
        ((1, 3, 30), (2048, 3, 26), 4, 0),
        ((1, 16, 3, 11), (2048, 16, 1, 11), (1, 2), 0),
    ],
    ids=str,
)
def test_strided_input_gradient_of_a_ragged_width(x, W, stride, padding, threads):
    """oneDNN 3.13 writes past its copy of dy, into another thread's or out of its scratch."""
    setting = Setting("onednn", threads=threads, hostile=True)
    ran = computed_by("conv", (x, W), setting, stride=stride, padding=padding)
    assert len(ran) == 3 and not any("brgconv_strided" in name for name in ran)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((1, 2, 7, 31), (4, 1, 2, 2), {"padding": (3, 15), "dilation": (6, 30), "group": 2}),
        ((1, 2, 4, 31), (2, 1, 2, 2), {"dilation": 2, "group": 2}),
        ((2, 48, 9, 65), (48, 12, 3, 3), {"padding": 2, "dilation": 2, "group": 4}),
    ],
    ids=str,
)
def test_dilated_weight_gradient_of_ragged_channels(x, W, options, kernels, precision):
    """In bfloat16, oneDNN reads the wrong rows of x, and past the last."""
    setting = Setting(kernels, precision=precision, hostile=True)
    steps = check(BY_NAME["conv"], Call((Input(x), Input(W)), options), setting)
    (ran,) = [step.implementation for step in steps if step.kernel == "conv_backward_weights"]
    assert "jit_bf16" not in ran


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("taps", "stride"), [(4, 2), (6, 2), (6, 3), (8, 4), (6, 4), (2, 2)])
@pytest.mark.parametrize("channels", [48, 80])
def test_strided_window_over_channels_that_fill_no_whole_block(channels, taps, stride, precision):
    """On AMX, oneDNN folds columns into the channels, and then misreads the weights."""
    shapes = (2, channels, 12, 24), (16, channels, taps, taps)
    setting = Setting("onednn", precision=precision, hostile=True)
    forward, *_ = computed_by("conv", shapes, setting, stride=stride)
    if taps != stride or (precision == "bfloat16" and _core.has_amx()):
        assert forward == "kancil:tiled"


@pytest.mark.skipif(_core.isa() == "baseline", reason="oneDNN has few kernels for SSE4.1")
@pytest.mark.parametrize(
    ("x", "W", "stride", "padding", "group"),
    [
        ((16, 3, 224, 224), (64, 3, 7, 7), 2, 3, 1),
        ((16, 256, 56, 56), (512, 256, 1, 1), 2, 0, 1),
        ((64, 256, 4, 4), (512, 256, 3, 3), 2, 1, 1),
        ((16, 144, 56, 56), (144, 1, 3, 3), 2, 1, 144),
        ((16, 80, 28, 28), (160, 80, 2, 2), 2, 0, 1),
        ((8, 64, 64, 64), (128, 64, 4, 4), 2, 1, 1),
    ],
    ids=str,
)
def test_ordinary_convolutions_reach_onednn(x, W, stride, padding, group):
    op = convolution("conv", (Spec(x), Spec(W)), stride, padding, 1, group)
    ran = [chosen(op, x, W), chosen(op.turned(ConvBackwardWeights, W), x, op.shape)]
    if x[1] > 3:
        ran.append(chosen(op.turned(ConvBackwardData, x), op.shape, W))
    assert all(name.startswith("onednn:convolution") for name in ran), ran


@pytest.mark.skipif(_core.isa() != "avx512", reason="before AVX-512, oneDNN 3.2 has only its GEMM")
@pytest.mark.parametrize(
    ("op", "a", "b"),
    [
        (Matmul(), (3152, 192), (192, 768)),
        (Matmul(True), (50176, 40), (50176, 160)),
        (Matmul(), (16, 3, 196, 64), (16, 3, 64, 196)),
    ],
    ids=str,
)
def test_ordinary_products_reach_onednn(op, a, b):
    assert chosen(op, a, b).startswith("onednn:matmul:brg")
