"""The explicit API: SINGA's nine Cpu* functions, on oneDNN's primitives."""

import re
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kancil import autograd, device, handles, tensor
from ops import draws, window_draws
from ops.calls import LAYOUTS, widened
from ops.harness import place, run_python
from oracle import assert_close, convolution, normalization, pooling, terms

pytestmark = pytest.mark.sweep

ANY_LAYOUT = st.sampled_from(LAYOUTS)
BATCH_NORM_SHAPES = [(6, 5), (3, 17, 7), (2, 16, 5, 4), (3, 3, 4, 5), (2, 9, 3, 2, 4)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0.2, 1, shape).astype("f4").astype("f8")


def assert_holds(actual, expected, what="result"):
    assert_close(tensor.to_numpy(actual), expected, what=what)


def assert_assigns_and_accumulates(backward, expected, layout):
    assert_holds(backward(), expected)
    before = normal(*expected.value.shape, seed=1)
    target = place(before, layout=layout)
    assert backward(accumulate_into=target) is target
    assert_holds(target, expected + before, "accumulated gradient")


def check_convolution(handle, reference, values, layouts=("plain",) * 3, **options):
    expected = reference(*values, **options)
    dy = normal(*expected.output.value.shape)
    dx, dW, db = expected.pullback(terms(dy))
    x, W, b = (place(v, layout=layouts[0]) for v in values)
    dy = place(dy, layout=layouts[1])

    assert_holds(handles.CpuConvForward(x, W, b, handle), expected.output)
    for function, arguments, gradient in [
        (handles.CpuConvBackwardb, (dy, b), db),
        (handles.CpuConvBackwardx, (dy, W, x), dx),
        (handles.CpuConvBackwardW, (dy, x, W), dW),
    ]:
        assert_assigns_and_accumulates(partial(function, *arguments, handle), gradient, layouts[2])


@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=60)
@given(data=st.data(), layouts=st.tuples(ANY_LAYOUT, ANY_LAYOUT, ANY_LAYOUT))
def test_convolution(transposed, data, layouts):
    call = data.draw(window_draws.conv_transpose() if transposed else window_draws.conv())
    x, W, b = widened(call.sample(np.random.default_rng(0)))
    extras = dict(call.options)
    stride, padding, group = (extras.pop(name) for name in ("stride", "padding", "group"))
    outputs = W.shape[1] * group if transposed else len(W)
    sizes = (W.shape[2:], stride, padding, x.shape[1], outputs)
    handle = handles.ConvHandle(
        place(x), *sizes, b is not None, group, transposed=transposed, **extras
    )
    reference = convolution.conv_transpose if transposed else convolution.conv
    values = x, W, np.zeros(outputs) if b is None else b
    check_convolution(handle, reference, values, layouts, **call.options)


def test_conv_handle_has_singas_fields():
    handle = handles.ConvHandle(place(normal(5, 4, 9, 9)), [3, 2], [2, 1], [1, 0], 4, 6, True, 2)
    assert (handle.batchsize, handle.channels, handle.num_filters) == (5, 4, 6)
    assert (handle.group, handle.bias_term) == (2, True)
    assert (handle.kernel_h, handle.kernel_w, handle.stride_h, handle.stride_w) == (3, 2, 2, 1)
    assert (handle.pad_h, handle.pad_w) == (1, 0)


@pytest.mark.parametrize("padding", [(1, 0), "same_upper"])
def test_convolution_takes_shapes_from_each_call(padding):
    handle = handles.ConvHandle(place(normal(2, 4, 8, 8)), (3, 3), (2, 2), padding, 4, 6, True, 1)
    for shape in [(2, 4, 8, 8), (5, 4, 8, 8), (1, 4, 11, 5)]:
        values = normal(*shape), normal(6, 4, 3, 3), normal(6)
        check_convolution(handle, convolution.conv, values, stride=2, padding=padding)


def test_results_have_no_autograd_history(training):
    x, W, b = place(normal(2, 4, 5, 5)), place(normal(6, 4, 3, 3)), place(normal(6))
    W.stores_grad = True
    y = handles.CpuConvForward(x, W, b, handles.ConvHandle(x, 3, 1, 0, 4, 6, True, 1))
    own = place(normal(*y.shape))
    own.stores_grad = True
    loss = autograd.reduce_sum(y.data * own)
    assert not y.creator.requires_grad
    assert [param is own for param, _ in autograd.backward(loss)] == [True]


def batch_norm_values(shape, parameter_shape=None):
    """x, scale, bias, running mean and running variance."""
    each = parameter_shape or shape[1:2]
    return [normal(*shape), *(normal(*each, seed=i) for i in (1, 2, 3)), normal(*each) ** 2 + 0.5]


def batch_statistics(x, shape):
    return [s.reshape(shape) for s in normalization.statistics(x, normalization.batch_axes(x))]


def check_batch_norm(handle, values, layouts=("plain",) * 2, **options):
    tensors = [place(v, layout=layouts[0]) for v in values]
    x, scale, bias, running_mean, running_var = tensors
    dy_values = normal(*x.shape, seed=4)
    dy = place(dy_values, layout=layouts[1])

    def check_backward(expected, y, mean, var, frozen):
        invstd = place(1 / np.sqrt(tensor.to_numpy(var) + options.get("eps", 1e-5)))
        for saved in ({"var": var}, {"invstd": invstd}):
            gradients = handles.CpuBatchNormBackwardx(
                handle, y, dy, x, scale, bias, mean, frozen=frozen, **saved
            )
            for pair in zip(gradients, expected.pullback(terms(dy_values)), strict=True):
                assert_holds(*pair, f"a gradient from {list(saved)}, frozen={frozen}")

    expected = normalization.batch_norm(*values, frozen=True, **options)
    y = handles.CpuBatchNormForwardInference(handle, *tensors)
    assert_holds(y, expected.output)
    check_backward(expected, y, running_mean, running_var, frozen=True)

    expected = normalization.batch_norm(*values, **options)
    y, mean, var = handles.CpuBatchNormForwardTraining(handle, *tensors)
    assert_holds(y, expected.output)
    for pair in zip((mean, var), batch_statistics(values[0], running_mean.shape), strict=True):
        assert_holds(*pair, "a batch statistic")
    check_backward(expected, y, mean, var, frozen=False)
    for position, updated in expected.updates.items():
        assert_holds(tensors[position], updated, "a running statistic")


@settings(max_examples=60)
@given(draws.batch_norm(), st.tuples(ANY_LAYOUT, ANY_LAYOUT))
def test_batch_norm(call, layouts):
    values = widened(call.sample(np.random.default_rng(0)))
    options = {"momentum": 0.9, **call.options}
    eps = {"eps": options["eps"]} if "eps" in options else {}
    handle = handles.BatchNormHandle(options["momentum"], place(values[0]), **eps)
    check_batch_norm(handle, values, layouts, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_norm_takes_parameters_with_four_axes(layout):
    values = batch_norm_values((3, 5, 4, 4), (1, 5, 1, 1))
    handle = handles.BatchNormHandle(0.3, place(values[0]))
    check_batch_norm(handle, values, (layout, layout), momentum=0.3)


def test_batch_norm_takes_shapes_from_each_call():
    handle = handles.BatchNormHandle(0.25, place(normal(4, 5)))
    assert (handle.batchsize, handle.factor) == (4, 0.25)
    for shape in [(4, 5), (7, 5), (2, 5, 3, 3), (3, 5, 2, 2, 2)]:
        check_batch_norm(handle, batch_norm_values(shape), momentum=0.25)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("added", [(0,), (1, 2), (0, 1, 2)], ids=["dx", "parameters", "all"])
def test_batch_norm_backward_adds_some_gradients_and_assigns_others(added, layout):
    values = batch_norm_values((3, 10, 4, 5))
    dy = normal(3, 10, 4, 5, seed=4)
    expected = normalization.batch_norm(*values).pullback(terms(dy))
    before = [normal(*g.value.shape, seed=5 + i) for i, g in enumerate(expected)]
    targets = tuple(place(before[i], layout=layout) if i in added else None for i in range(3))
    x, scale, bias, *running = map(place, values)
    handle = handles.BatchNormHandle(0.9, x)
    y, mean, var = handles.CpuBatchNormForwardTraining(handle, x, scale, bias, *running)

    gradients = handles.CpuBatchNormBackwardx(
        handle, y, place(dy), x, scale, bias, mean, var, accumulate_into=targets
    )

    for i, gradient in enumerate(gradients):
        assert (gradient is targets[i]) == (i in added)
        assert_holds(gradient, expected[i] + (before[i] if i in added else 0))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", BATCH_NORM_SHAPES, ids=str)
def test_batch_norm_backward_by_finite_differences(shape, frozen):
    """Differences of Kancil's own forward pass, so that no gradient formula is trusted."""
    values, dy, step = batch_norm_values(shape), normal(*shape, seed=4), 2.0**-7
    handle = handles.BatchNormHandle(0.9, place(values[0]), eps=1e-3)

    def forward(values):
        tensors = list(map(place, values))
        if frozen:
            return handles.CpuBatchNormForwardInference(handle, *tensors), *tensors[3:]
        return handles.CpuBatchNormForwardTraining(handle, *tensors)

    def loss(position, element, change):
        moved = [v.copy() for v in values]
        moved[position][element] += change
        return np.sum(tensor.to_numpy(forward(moved)[0]) * dy)

    y, mean, var = forward(values)
    inputs = map(place, [dy, *values[:3]])
    gradients = handles.CpuBatchNormBackwardx(handle, y, *inputs, mean, var, frozen=frozen)

    for position, gradient in enumerate(gradients):
        slopes = [
            (loss(position, element, step) - loss(position, element, -step)) / (2 * step)
            for element in np.ndindex(values[position].shape)
        ]
        assert_close(tensor.to_numpy(gradient).ravel(), np.array(slopes), 1e-3)


@pytest.mark.parametrize("forms", [(), ("var", "invstd")], ids=["neither", "both"])
def test_batch_norm_backward_wants_the_statistics_in_one_form(forms):
    x, scale, bias, mean, var = map(place, batch_norm_values((4, 3)))
    handle, saved = handles.BatchNormHandle(0.9, x), dict.fromkeys(forms, var)
    with pytest.raises((TypeError, ValueError), match=r"var.*invstd"):
        handles.CpuBatchNormBackwardx(handle, x, x, x, scale, bias, mean, **saved)


def test_a_wrong_target_leaves_the_other_targets_alone():
    x, scale, bias, mean, var = map(place, batch_norm_values((4, 3)))
    targets = place(np.ones((4, 3))), None, place(np.ones(7))
    with pytest.raises(ValueError, match=r"\(7,\)"):
        handles.CpuBatchNormBackwardx(
            handles.BatchNormHandle(0.9, x),
            x,
            x,
            x,
            scale,
            bias,
            mean,
            var,
            accumulate_into=targets,
        )
    assert (tensor.to_numpy(targets[0]) == 1).all()


@pytest.mark.parametrize("name", ["CpuConvBackwardx", "CpuConvBackwardW", "CpuPoolingBackward"])
def test_a_gradient_of_the_wrong_shape_is_refused(name):
    x, W, dy = place(normal(2, 4, 8, 8)), place(normal(4, 4, 3, 3)), place(normal(2, 4, 5, 6))
    conv, pool = handles.ConvHandle(x, 3, 1, 0, 4, 4, False, 1), handles.PoolingHandle(x, 3, 1, 0)
    arguments = {
        "CpuConvBackwardx": (dy, W, x, conv),
        "CpuConvBackwardW": (dy, x, W, conv),
        "CpuPoolingBackward": (pool, dy, x, handles.CpuPoolingForward(pool, x)),
    }
    with pytest.raises(ValueError, match=re.escape("(2, 4, 5, 6)")):
        getattr(handles, name)(*arguments[name])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_max", [True, False])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [((2, 2), (2, 2), (0, 0)), ((3, 2), (2, 1), (1, 0)), ((3, 3), (1, 1), (2, 2))],
)
def test_pooling_keeps_nothing_between_calls(kernel, stride, padding, is_max, layout):
    inputs = [normal(2, 10, 7, 6), normal(2, 10, 7, 6, seed=1), normal(3, 10, 4, 9)]
    tensors = [place(x, layout=layout) for x in inputs]
    handle = handles.PoolingHandle(tensors[0], kernel, stride, padding, is_max)
    outputs = [handles.CpuPoolingForward(handle, x) for x in tensors]
    reference = pooling.max_pool if is_max else pooling.avg_pool
    for values, x, y in zip(inputs, tensors, outputs, strict=True):
        expected, dy = reference(values, kernel, stride=stride, padding=padding), normal(*y.shape)
        assert_holds(y, expected.output)
        backward = partial(handles.CpuPoolingBackward, handle, place(dy), x, y)
        assert_assigns_and_accumulates(backward, *expected.pullback(terms(dy)), layout)


def test_pooling_handle_has_singas_fields():
    handle = handles.PoolingHandle(place(normal(5, 4, 9, 8)), [3, 2], [2, 1], [1, 0])
    assert (handle.batchsize, handle.pooled_height, handle.pooled_width) == (5, 5, 7)
    assert (handle.kernel_h, handle.kernel_w, handle.stride_h, handle.stride_w) == (3, 2, 2, 1)
    assert (handle.pad_h, handle.pad_w, handle.is_max_pooling) == (1, 0, True)


BY_HAND = """
from kancil import handles, tensor
x, W = tensor.random((4, 32, 14, 14)), tensor.random((32, 32, 3, 3))
scale, bias, running_mean, running_var = (tensor.ones((32,)) for _ in range(4))
conv = handles.ConvHandle(x, (3, 3), (1, 1), (1, 1), 32, 32, True, 1)
h = handles.CpuConvForward(x, W, bias, conv)
norm = handles.BatchNormHandle(0.1, h)
y, mean, var = handles.CpuBatchNormForwardTraining(norm, h, scale, bias, running_mean, running_var)
dh, _, _ = handles.CpuBatchNormBackwardx(norm, y, y, h, scale, bias, mean, var)
handles.CpuConvBackwardx(dh, W, x, conv)
handles.CpuConvBackwardW(dh, x, W, conv)
"""

BY_A_MODEL = """
import numpy as np
from kancil import device, models, opt, tensor
dev = device.create_cpu_device(kernels="onednn")
x, y = tensor.random((2, 3, 32, 32), dev), tensor.from_numpy(np.arange(2), dev)
net = models.resnet18(10, small_input=True)
net.set_optimizer(opt.SGD(lr=0.01))
net.compile([x], is_train=True, use_graph={})
net(x, y)
"""


# Below AVX2, oneDNN has only its GEMM for a convolution's gradients, and is never given that.
HAS_GRADIENTS = device.get_default_device().isa != "baseline"


def executed_primitives(script):
    """How often oneDNN itself reports each kind of primitive and direction."""
    log = run_python(script, ONEDNN_VERBOSE="1")
    return Counter(re.findall(r"^onednn_verbose,.*?exec,cpu,(\w+),[^,]*,(\w+),", log, re.MULTILINE))


def test_handles_execute_onednn_primitives():
    counts = executed_primitives(BY_HAND)
    for kind in ("convolution", "batch_normalization"):
        assert counts[kind, "forward_training"] + counts[kind, "forward_inference"] == 1, counts
    assert counts["convolution", "backward_data"] == HAS_GRADIENTS, counts
    assert counts["convolution", "backward_weights"] == HAS_GRADIENTS, counts
    assert counts["batch_normalization", "backward"] == 1, counts


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_model_on_onednn_kernels_executes_onednn_primitives(use_graph):
    """ResNet-18 has 20 convolutions, each with a batch norm; the first needs no input gradient."""
    counts = executed_primitives(BY_A_MODEL.format(use_graph))
    assert counts["convolution", "forward_training"] >= 20, counts
    assert counts["convolution", "backward_data"] == 19 * HAS_GRADIENTS, counts
    assert counts["convolution", "backward_weights"] == 20 * HAS_GRADIENTS, counts
    assert counts["batch_normalization", "backward"] == 20, counts


def test_two_gradients_cannot_share_a_target():
    x, scale, bias, mean, var = map(place, batch_norm_values((4, 3)))
    handle, target = handles.BatchNormHandle(0.9, x), place(np.ones(3))
    with pytest.raises(ValueError, match="of its own"):
        handles.CpuBatchNormBackwardx(
            handle, x, x, x, scale, bias, mean, var, accumulate_into=(None, target, target.data)
        )


def test_no_output_padding_is_still_a_transposed_convolution():
    x = place(np.ones((1, 1, 2)))
    handle = handles.ConvHandle(x, 2, 1, 0, 1, 1, False, transposed=True, output_padding=None)
    assert tensor.to_numpy(handles.CpuConvForward(x, x, None, handle)).tolist() == [[[1, 2, 1]]]
