"""Shapes sure to reach Kancil's own convolutions, alone and fused."""

import numpy as np
import pytest

from graph.twins import Net, Run, agree, programs
from kancil import _core, _debug, autograd, device, layer, model, profiler
from kancil._engine.dispatch import describe, plain_layout
from kancil._engine.ir import Spec
from kancil._ops.conv import Conv, ConvBackwardData, ConvBackwardWeights
from kancil._ops.norm import Norm
from ops.calls import Call, Input
from ops.harness import Setting, check
from ops.table import BY_NAME

pytestmark = pytest.mark.sweep
needs_avx2 = pytest.mark.skipif(
    device.get_default_device().isa == "baseline", reason="Winograd needs AVX2"
)


def implementations(steps):
    return [step.implementation for step in steps if step.kernel.startswith("conv")]


def checked(x, W, threads, precision="float32", **options):
    call = Call((Input(x), Input(W), Input(W[:1])), options)
    setting = Setting(threads=threads, precision=precision, consume=True)
    return implementations(check(BY_NAME["conv"], call, setting))


@pytest.mark.skipif(_core.bf16_speed() >= 1 or _core.has_amx(), reason="a Xeon with AMX hidden")
@pytest.mark.parametrize("threads", [1, 2, 5, 64])
@pytest.mark.parametrize(
    ("x", "filters"),
    [
        ((3, 16, 13, 11), 17),
        ((2, 24, 28, 27), 144),
        ((5, 401, 3, 7), 211),
        ((53, 47, 1, 1), 65),
        ((1, 4096, 49), 33),
        ((2, 19, 3, 4, 5), 770),
    ],
    ids=str,
)
def test_widened_products_in_all_directions(x, filters, threads, training):
    ran = checked(x, (filters, x[1], *[1] * (len(x) - 2)), threads, "bfloat16")
    assert ran == ["kancil:pointwise"] * 3


@pytest.mark.skipif(device.get_default_device().isa != "avx512", reason="vectors of 16")
def test_the_general_kernel_is_not_chosen_to_multiply_padding(training):
    forward, *_ = checked((4, 192, 9, 9), (8, 192, 5, 5), 2, padding=4, dilation=2)
    assert forward != "kancil:tiled"


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("x", "W", "options"),
    [
        ((2, 260, 17, 15), (40, 260, 3, 3), {"dilation": 12, "padding": 12}),
        ((3, 40, 9, 9), (136, 40, 3, 3), {"dilation": 36, "padding": 36}),
        ((2, 136, 5, 6), (33, 136, 3, 3), {"dilation": 9, "padding": 9}),
        ((2, 96, 21, 7), (6, 48, 3, 2), {"stride": 2, "padding": ((40, 0), (1, 19)), "group": 2}),
        ((2, 130, 3), (32, 130, 1), {"padding": 120}),
        ((2, 64, 1, 7, 7), (32, 64, 3, 3, 3), {"padding": 1}),
    ],
    ids=str,
)
def test_windows_that_are_mostly_padding(x, W, options, biased, threads, training):
    """The general kernel skips their rows, and must still fill every result."""
    call = Call((Input(x), Input(W), *[Input(W[:1])] * biased), options)
    steps = check(BY_NAME["conv"], call, Setting("onednn", threads=threads, hostile=True))
    assert implementations(steps) == ["kancil:tiled"] * 3


@pytest.mark.parametrize(
    ("channels", "side"), [(64, 112), (64, 56), (128, 28), (512, 14), (2048, 7)]
)
def test_a_norm_of_one_image_has_work_for_64_threads(channels, side):
    dev = device.create_cpu_device(threads=64)
    x, scale = Spec((1, channels, side, side)), Spec((channels,))
    layouts = [_core.Layout(x.shape, False, "preferred", dev._native), *[plain_layout(scale)] * 2]
    _, request = describe(Norm(0, 1e-5), (x, scale, scale))
    assert _core.prepare(dev._native, request, layouts).tasks >= 64


@needs_avx2
@pytest.mark.parametrize(("channels", "side"), [(64, 56), (128, 28), (256, 14), (512, 7)])
def test_one_image_of_resnet50_has_work_for_most_of_64_threads(channels, side):
    dev = device.create_cpu_device(threads=64)
    x, W = Spec((1, channels, side, side)), Spec((channels, channels, 3, 3))
    directions = (Conv, (x, W), x), (ConvBackwardData, (x, W), x), (ConvBackwardWeights, (x, x), W)
    for kind, inputs, result in directions:
        _, request = describe(kind(result.shape, (1, 1), (1, 1), (1, 1), 1), inputs)
        kernel = _core.prepare(dev._native, request, list(map(plain_layout, inputs)))
        assert kernel.tasks >= 48 or kernel.implementation.startswith("onednn")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("x", "kernel", "options"),
    [
        ((2, 21, 45, 37), (7, 7), {"padding": 3}),
        ((2, 9, 33, 30), (5, 5), {"padding": 4, "dilation": 2, "stride": (2, 3)}),
        ((1, 19, 2100), (15,), {"padding": ((14, 0),)}),
        ((2, 19, 90, 1), (13, 1), {"padding": (6, 0), "stride": 2}),
        ((2, 17, 700), (31,), {"padding": 40, "stride": 2}),
        ((2, 16, 9, 61), (2, 11), {"padding": (0, 13), "dilation": 3, "stride": 2}),
        ((2, 16, 9, 61), (4, 4), {"padding": 5, "dilation": 2, "stride": 4}),
        ((3, 24, 13, 12), (3, 5), {"padding": (6, 12), "dilation": 6}),
        ((1, 11, 5, 6, 23), (2, 3, 7), {"padding": (1, 1, 3), "stride": 2}),
    ],
    ids=str,
)
def test_depthwise_in_all_directions(x, kernel, options, threads, training):
    ran = checked(x, (x[1], 1, *kernel), threads, group=x[1], **options)
    assert ran == ["kancil:depthwise"] * 3


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((21, 45, 37), 5, {"padding": 2}),
        ((9, 33, 30), 4, {"padding": 4, "dilation": 2, "stride": (2, 5)}),
        ((24, 210, 209), 3, {"padding": 1, "stride": 2}),
    ],
)
@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_a_recorded_step_takes_both_depthwise_gradients_at_once(
    shape, kernel, options, threads, layout
):
    class Gradients(model.Model):
        def train_one_batch(self, x, W):
            h = autograd.tanh(x)
            y = autograd.conv(h * 2, W, group=shape[0], **options)
            return autograd.grad(y, [x, W], autograd.tanh(y))

    def scenario(run):
        net = Gradients()
        net.graph(run.use_graph)
        run.models.append(net)
        x = _debug.arranged(run.normal(4, *shape), layout)
        run.see(net(x, run.normal(shape[0], 1, kernel, kernel)))

    (program,) = programs(agree(scenario, threads=threads).models[0])
    assert [s.name for s in program.main.steps if "conv_" in s.name] == ["conv_backward"]


@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
@pytest.mark.parametrize("stride", [2, (1, 3)])
def test_strided_gradients_of_wide_maps(kernel, stride, training):
    checked((2, 20, 9, 47), (24, 20, kernel, kernel), 2, stride=stride, padding=kernel // 3)


SHAPE = (45, 15, 14)


class Residual(Net):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = layer.Conv2d(SHAPE[0], 3, padding=1), layer.BatchNorm2d()

    def features(self, x):
        return autograd.flatten(autograd.relu(self.bn(self.conv(x)) + x))


@needs_avx2
def test_winograd_inference_takes_in_the_norm_the_sum_and_the_clip():
    def scenario(run):
        net = run.compile(Residual(), shape=SHAPE)
        net.eval()
        for _ in range(2):
            for state in net.bn.get_states().values():
                state.copy_from_numpy(run.rng.uniform(0.5, 2, state.shape))
            run.see(net(run.batch(4, SHAPE)[0]))

    run = agree(scenario, threads=2)
    x = run.batch(4, SHAPE)[0]
    with profiler.profile() as profile:
        run.models[0](x)
    assert [name[:15] for name in implementations(profile.steps)] == ["kancil:winograd"]
    assert not {"norm", "unary", "binary"} & {step.kernel for step in profile.steps}


@needs_avx2
@pytest.mark.parametrize("use_graph", [False, True])
def test_a_nan_passes_through_winograd_to_the_loss(use_graph):
    run = Run(use_graph)
    net, (x, y) = run.compile(Residual(), shape=SHAPE), run.batch(4, SHAPE)
    values = np.array(x)
    values[-1, -1, -1, -1] = np.nan
    x.copy_from_numpy(values)
    with profiler.profile() as profile:
        loss = net(x, y)[1]
    assert implementations(profile.steps)[0].startswith("kancil:winograd")
    assert np.isnan(loss.item()) and np.isnan(np.array(net.bn.running_mean)).all()


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize(
    ("x", "W", "layout"),
    [
        ((3, 40, 14, 18), (75, 40, 2, 2), "channels_last"),
        ((2, 176, 6, 58), (21, 176, 3, 2), "channels_last"),
        ((5, 16, 120), (70, 16, 3), "channels_last"),
        ((2, 3, 48, 80), (67, 3, 16, 16), "plain"),
    ],
    ids=str,
)
def test_patches_in_all_directions(x, W, layout, threads, training):
    call = Call((Input(x), Input(W), Input(W[:1])), {"stride": W[2:]})
    layouts = (layout, layout, "plain")
    setting = Setting(layouts=layouts, threads=threads, precision="float32", consume=True)
    ran = implementations(check(BY_NAME["conv"], call, setting))
    if _core.isa() == "avx2":
        assert ran == ["kancil:patches"] * 3
