"""Which kernels run: none that is slow, and none whose result nobody wants."""

from collections import Counter

import numpy as np
import pytest

from kancil import _debug, autograd, layer
from kancil.tensor import to_numpy
from ops.calls import KERNELS, LAYOUTS, Call, Input
from ops.harness import Setting, check, get_device, place
from ops.table import BY_NAME
from oracle import assert_close, convolution, terms

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("training")]

# Convolutions for which oneDNN, asked directly, picks scalar code, a GEMM or one lane a group.
CLIFFS = {
    "first layer": ((2, 3, 32, 32), (32, 3, 7, 7), {"stride": 2, "padding": 3}),
    "few channels": ((2, 6, 16, 16), (16, 6, 3, 3), {"padding": 1}),
    "patch embedding": ((2, 3, 32, 32), (32, 3, 16, 16), {"stride": 16}),
    "wide kernel": ((2, 16, 64), (16, 16, 15), {"padding": 7}),
    "padding above half the kernel": ((2, 16, 9, 9), (16, 16, 3, 3), {"padding": 2}),
    "kernel taller than the input": ((2, 16, 2, 2), (16, 16, 3, 3), {"padding": 1}),
    "dilation": ((2, 16, 14, 14), (16, 16, 3, 3), {"dilation": 2, "padding": 2}),
    "stride with dilation": ((2, 16, 14, 14), (16, 16, 3, 3), {"stride": 2, "dilation": 2}),
    "depth padding": ((2, 16, 5, 6, 6), (16, 16, 3, 3, 3), {"padding": 1}),
    "depth dilation": ((2, 16, 7, 7, 7), (16, 16, 3, 3, 3), {"dilation": 2}),
    "narrow groups": ((2, 32, 8, 8), (32, 4, 3, 3), {"group": 8, "padding": 1}),
    "depthwise 5x5": ((2, 32, 14, 14), (32, 1, 5, 5), {"group": 32, "padding": 2}),
    "depthwise 7x7": ((2, 32, 14, 14), (32, 1, 7, 7), {"group": 32, "padding": 3}),
    "depthwise 1-D": ((2, 32, 50), (32, 1, 9), {"group": 32, "padding": 4}),
    "depthwise 3-D": ((2, 32, 5, 6, 6), (32, 1, 3, 3, 3), {"group": 32, "padding": 1}),
    "depthwise dilated": ((2, 32, 14, 14), (32, 1, 3, 3), {"group": 32, "dilation": 2}),
    "depthwise long stride": ((2, 32, 14, 14), (32, 1, 2, 2), {"group": 32, "stride": 3}),
    "depthwise multiplier": ((2, 16, 14, 14), (32, 1, 3, 3), {"group": 16, "padding": 1}),
    "transposed": ((2, 32, 8, 8), (32, 16, 4, 4), {"stride": 2, "padding": 1}),
    "transposed to an image": ((2, 32, 8, 8), (32, 3, 4, 4), {"stride": 2, "padding": 1}),
    "transposed dilated": ((2, 16, 8, 8), (16, 16, 3, 3), {"stride": 2, "dilation": 2}),
    "transposed depthwise": ((2, 32, 8, 8), (32, 1, 4, 4), {"stride": 2, "group": 32}),
}


def implementations(name, call, layout):
    """Checks the call's results, and returns what computed them."""
    steps = check(BY_NAME[name], call, Setting("auto", (layout,)))
    names = [step.implementation for step in steps if step.kernel != "reorder"]
    assert names
    return names


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CLIFFS)
def test_no_convolution_falls_off_a_cliff(name, layout):
    x, W, options = CLIFFS[name]
    transposed = name.startswith("transposed")
    b = (W[1] * options.get("group", 1),) if transposed else W[:1]
    call = Call((Input(x), Input(W), Input(b)), options)
    for used in implementations("conv_transpose" if transposed else "conv", call, layout):
        assert ":ref" not in used
        if "convolution" in used:
            assert "gemm:" not in used.replace("brgemm:", "")
            assert "dw" in used or "depthwise" not in name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "rest", "options"),
    [
        ("group_norm", (4, Input((32,)), Input((32,))), {}),
        ("instance_norm", (Input((32,)), Input((32,))), {}),
        ("max_pool", (), {"kernel": 3, "dilation": 2}),
        ("avg_pool", (), {"kernel": 3, "padding": 2}),
        ("globalaveragepool", (), {}),
        ("reduce_sum", (), {"axes": [0, 2, 3]}),
        ("add", (Input((32, 1, 1)),), {}),
        ("mul", (Input((2, 1, 1, 1)),), {}),
        ("softmax", (), {"flatten": False}),
        ("upsample", (), {"scale": 2, "mode": "linear"}),
    ],
)
def test_no_other_op_runs_onednns_scalar_code(name, rest, options, layout):
    call = Call((Input((2, 32, 9, 9)), *rest), options)
    assert [used for used in implementations(name, call, layout) if ":ref" in used] == []


def backward_kernels(loss):
    with _debug.trace() as steps:
        params = [param for param, _ in autograd.backward(loss)]
    return params, Counter(step.kernel for step in steps)


@pytest.mark.parametrize("kernels", KERNELS)
def test_backward_computes_only_what_leads_to_a_parameter(kernels):
    convs = [layer.Conv2d(8, 3, bias=False) for _ in range(3)]
    net, x = layer.Sequential(*convs), place(np.ones((2, 3, 9, 9)), get_device(kernels))
    net(x)
    for trained, data_passes in [((0, 1, 2), 2), ((1, 2), 1), ((2,), 0), ((0,), 2)]:
        for i, conv in enumerate(convs):
            conv.W.stores_grad = i in trained
        params, ran = backward_kernels(autograd.reduce_sum(net(x)))
        assert {id(p) for p in params} == {id(convs[i].W) for i in trained}
        assert ran["conv_backward_weights"] == len(trained)
        assert ran["conv_backward_data"] == data_passes


@pytest.mark.parametrize("kernels", KERNELS)
def test_grad_of_the_input_computes_no_weight_gradient(kernels):
    x = place(np.ones((2, 3, 9, 9)), get_device(kernels))
    loss = autograd.reduce_sum(layer.Conv2d(8, 3)(x))
    with _debug.trace() as steps:
        autograd.grad(loss, [x])
    assert [step.kernel for step in steps if "conv" in step.kernel] == ["conv_backward_data"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernels", KERNELS)
def test_tied_convolution_sums_the_gradients_of_its_inputs(kernels, layout):
    rng, dev = np.random.default_rng(0), get_device(kernels)
    values = [rng.normal(size=shape) for shape in [(2, 18, 9, 9), (3, 18, 4, 7), (2, 18, 9, 9)]]
    xs, tied = [place(v, dev, layout) for v in values], layer.TiedConv2d(20, 3, padding=1)
    tied.initialize(xs)
    tied.b.copy_from_numpy(rng.normal(size=20))
    W, b = (to_numpy(t).astype(np.float64) for t in (tied.W, tied.b))
    expected = [convolution.conv(v, W, b, padding=1) for v in values]
    dys = [rng.normal(size=e.output.value.shape) for e in expected]
    dxs, dWs, dbs = zip(
        *(e.pullback(terms(dy)) for e, dy in zip(expected, dys, strict=True)), strict=True
    )

    ys = tied(xs)
    first, *others = (
        autograd.reduce_sum(y * place(dy, dev)) for y, dy in zip(ys, dys, strict=True)
    )
    gradients = autograd.grad(sum(others, first), [*xs, tied.W, tied.b])

    assert isinstance(ys, list)
    references = [*(e.output for e in expected), *dxs, sum(dWs), sum(dbs)]
    for actual, reference in zip([*ys, *gradients], references, strict=True):
        assert_close(to_numpy(actual), reference)
