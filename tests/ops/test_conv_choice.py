"""The cheapest convolution kernel is chosen, counting the reorders that it would need."""

import pytest

from kancil import _core
from kancil._engine.dispatch import describe
from kancil._engine.ir import Spec
from kancil._ops.conv import convolution
from ops.calls import Call, Input
from ops.harness import Setting, check, get_device
from ops.table import BY_NAME

pytestmark = pytest.mark.sweep


def prepared(x, W, given="preferred", wished="plain", stride=1, padding=0, group=1):
    native, specs = get_device()._native, (Spec(x), Spec(W))
    op = convolution("conv", specs, stride, padding, 1, group)
    request = describe(op, specs)[1].wishing([_core.Layout(op.shape, False, wished, native)])
    return _core.prepare(native, request, [_core.Layout(x, False, given, native), _core.Layout(W)])


@pytest.mark.parametrize(
    ("W", "options"),
    [
        ((48, 1, 7, 7), {"padding": 3, "group": 48}),
        ((48, 1, 3, 3), {"padding": 1, "group": 48}),
        ((48, 48, 3, 3), {"padding": 1}),
        ((32, 48, 1, 1), {}),
        ((96, 48, 2, 2), {"stride": 2}),
    ],
    ids=str,
)
def test_channels_last_neighbours_need_no_reorder(W, options):
    if _core.isa() == "baseline" and 1 not in W:
        pytest.skip("with short vectors, the reorders cost less than our kernels lose")
    kernel = prepared((8, 48, 28, 28), W, "channels_last", "channels_last", **options)
    assert [kernel.inputs[0].name, kernel.outputs[0].name] == ["channels_last"] * 2


def test_a_depthwise_convolution_turns_blocks_into_the_layout_that_is_wished():
    x = (8, 48, 28, 28)
    kernel = prepared(x, (48, 1, 7, 7), wished="channels_last", padding=3, group=48)
    assert kernel.inputs[0] == _core.Layout(x, False, "preferred", get_device()._native)
    assert kernel.outputs[0].name == "channels_last"


@pytest.mark.parametrize("filters", [48, 96])
def test_a_stem_reads_plain_images_and_writes_tokens(filters):
    if _core.isa() == "baseline" and filters < 64:
        pytest.skip(
            "with short vectors, the product of channels-last patches is the cheapest offer"
        )
    kernel = prepared((8, 3, 96, 96), (filters, 3, 4, 4), "plain", "channels_last", stride=4)
    assert [kernel.inputs[0].name, kernel.outputs[0].name] == ["plain", "channels_last"]


def test_squeezed_maps_are_one_product_of_plain_matrices():
    kernel = prepared((16, 240, 1, 1), (10, 240, 1, 1))
    assert kernel.implementation == "kancil:pointwise"
    assert [kernel.inputs[0].name, kernel.outputs[0].name] == ["plain", "plain"]


def test_a_huge_depthwise_window_is_not_listed_tap_by_tap():
    kernel = prepared((1, 8, 64, 64, 64), (8, 1, 31, 31, 31), padding=15, group=8)
    assert kernel.implementation == "kancil:tiled"


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("layout", ["preferred", "channels_last"])
@pytest.mark.parametrize("stride", [1, 2, (3, 2)])
def test_a_small_1x1_convolution_is_our_product(stride, layout, threads, training):
    call = Call((Input((3, 22, 9, 11)), Input((37, 22, 1, 1)), Input((37,))), {"stride": stride})
    setting = Setting(layouts=(layout,), threads=threads, consume=True, hostile=True)
    ran = {step.kernel: step.implementation for step in check(BY_NAME["conv"], call, setting)}
    if setting.precision == "float32":
        assert ran["conv"] == ran["conv_backward_weights"] == "kancil:pointwise"
