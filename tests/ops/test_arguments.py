"""A bad argument raises, and the message names the op and the offending values."""

import re

import numpy as np
import pytest

from kancil import autograd as ag
from kancil import layer
from kancil.tensor import to_numpy
from ops.harness import place

pytestmark = pytest.mark.usefixtures("training")


def ones(*shape):
    return place(np.ones(shape))


def image():
    return ones(2, 6, 8, 9)


def weight():
    return ones(6, 6, 3, 3)


def four(channels):
    return [ones(channels) for _ in range(4)]


def cross_entropy(t, **options):
    return ag.softmax_cross_entropy(ones(2, 5), place(t), **options)


# The op that the message must start with, the call, and what else the message must hold.
VALUE_ERRORS = [
    ("conv", lambda: ag.conv(image(), ones(8, 4, 3, 3)), "6", "(8, 4, 3, 3)"),
    ("conv", lambda: ag.conv(image(), ones(8, 6, 3)), "(8, 6, 3)"),
    ("conv", lambda: ag.conv(ones(2, 6), ones(8, 6)), "(2, 6)"),
    ("conv", lambda: ag.conv(image(), weight(), ones(7)), "(7,)"),
    ("conv", lambda: ag.conv(image(), ones(6, 6, 0, 3)), "0"),
    ("conv", lambda: ag.conv(image(), weight(), stride=(1, 2, 3)), "stride", "(1, 2, 3)"),
    ("conv", lambda: ag.conv(image(), weight(), stride=-2), "stride", "-2"),
    ("conv", lambda: ag.conv(image(), weight(), stride=2**70), "stride", str(2**70)),
    ("conv", lambda: ag.conv(image(), weight(), dilation=0), "dilation", "0"),
    ("conv", lambda: ag.conv(image(), weight(), padding=-1), "padding", "-1"),
    ("conv", lambda: ag.conv(image(), weight(), padding="full"), "padding", "full"),
    ("conv", lambda: ag.conv(image(), weight(), padding=((1, 2, 3), (1, 1))), "(1, 2, 3)"),
    ("conv_transpose", lambda: ag.conv_transpose(image(), ones(4, 6, 3, 3)), "(4, 6, 3, 3)"),
    ("conv_transpose", lambda: ag.conv_transpose(image(), weight(), ones(7)), "(7,)"),
    ("conv_transpose", lambda: ag.conv_transpose(image(), weight(), group=4), "group", "4"),
    ("conv_transpose", lambda: ag.conv_transpose(image(), weight(), stride=0), "stride", "0"),
    ("conv_transpose", lambda: ag.conv_transpose(image(), weight(), padding=11), "padding", "11"),
    ("conv_transpose", lambda: ag.conv_transpose(image(), weight(), output_padding=-1), "-1"),
    ("batch_norm", lambda: ag.batch_norm(image(), *four(5)), "(5,)", "6"),
    ("batch_norm", lambda: ag.batch_norm(image(), *four(6)[:3], ones(7)), "(7,)"),
    ("batch_norm", lambda: ag.batch_norm(ones(6), *four(6)), "(6,)"),
    ("batch_norm", lambda: ag.batch_norm(image(), *four(6), eps=-0.5), "eps", "-0.5"),
    ("batch_norm", lambda: ag.batch_norm(image(), *four(6), momentum=1.5), "momentum", "1.5"),
    ("instance_norm", lambda: ag.instance_norm(image(), ones(5)), "(5,)"),
    ("instance_norm", lambda: ag.instance_norm(ones(2, 6)), "(2, 6)"),
    ("group_norm", lambda: ag.group_norm(image(), 4), "4", "6"),
    ("group_norm", lambda: ag.group_norm(image(), 0), "0"),
    ("group_norm", lambda: ag.group_norm(image(), 2, None, ones(2)), "(2,)"),
    ("layer_norm", lambda: ag.layer_norm(image(), axis=4), "axis", "4"),
    ("layer_norm", lambda: ag.layer_norm(image(), ones(8)), "(8,)", "9"),
    ("max_pool", lambda: ag.max_pool(image(), 11), "11", "8"),
    ("max_pool", lambda: ag.max_pool(image(), 0), "kernel", "0"),
    ("max_pool", lambda: ag.max_pool(image(), 2, stride=0), "stride", "0"),
    ("max_pool", lambda: ag.max_pool(ones(2, 6), 2), "(2, 6)"),
    ("avg_pool", lambda: ag.avg_pool(image(), (2, 2, 2)), "kernel", "(2, 2, 2)"),
    ("avg_pool", lambda: ag.avg_pool(image(), 2, padding=-1), "padding", "-1"),
    ("globalaveragepool", lambda: ag.globalaveragepool(ones(6)), "(6,)"),
    ("im2col", lambda: ag.im2col(image(), 11), "11", "8"),
    ("col2im", lambda: ag.col2im(ones(2, 18, 41), (8, 9), 3), "41", "42"),
    ("col2im", lambda: ag.col2im(ones(2, 17, 42), (8, 9), 3), "17"),
    ("upsample", lambda: layer.Upsample(2, mode="cubic")(image()), "cubic"),
    ("upsample", lambda: layer.Upsample(-2)(image()), "-2"),
    ("upsample", lambda: layer.Upsample(size=(4, 5, 6))(image()), "(4, 5, 6)"),
    ("upsample", lambda: layer.Upsample(2, size=4)(image()), "scale", "size"),
    ("upsample", lambda: layer.Upsample()(image()), "scale", "size"),
    ("cat", lambda: ag.cat([ones(2, 3), ones(4, 5)], 0), "(2, 3)", "(4, 5)"),
    ("cat", lambda: ag.cat([ones(2, 3)], 7), "axis", "7"),
    ("cat", lambda: ag.cat([])),
    ("split", lambda: ag.split(image(), 1, [2, 5]), "2, 5", "6"),
    ("split", lambda: ag.split(image(), 1, [7, -1]), "-1"),
    ("reshape", lambda: ag.reshape(ones(2, 3), (4, 2)), "(2, 3)", "(4, 2)"),
    ("reshape", lambda: ag.reshape(ones(2, 3), (-1, -1)), "(-1, -1)"),
    ("flatten", lambda: ag.flatten(image(), 7), "axis", "7"),
    ("transpose", lambda: ag.transpose(ones(2, 3), (1, 1)), "(1, 1)"),
    ("matmul", lambda: ag.matmul(ones(2, 3), ones(4, 5)), "(2, 3)", "(4, 5)"),
    ("matmul", lambda: ag.matmul(ones(2, 4, 3), ones(5, 3, 4)), "(2, 4, 3)", "(5, 3, 4)"),
    ("gemm", lambda: ag.gemm(ones(2, 3), ones(3, 5), transB=1), "(2, 3)", "(3, 5)"),
    ("gemm", lambda: ag.gemm(ones(2, 3), ones(3, 5), ones(4)), "(4,)"),
    ("add_bias", lambda: ag.add_bias(ones(2, 3), ones(4)), "(2, 3)", "(4,)"),
    ("add", lambda: ones(2, 3) + ones(4), "(2, 3)", "(4,)"),
    ("sub", lambda: ag.sub(ones(2, 3), ones(3, 2)), "(2, 3)", "(3, 2)"),
    ("mul", lambda: ag.mul(image(), ones(6)), "(2, 6, 8, 9)", "(6,)"),
    ("div", lambda: ones(0) / ones(2), "(0,)", "(2,)"),
    ("pow", lambda: ag.pow(ones(5), ones(7)), "(5,)", "(7,)"),
    ("reduce_sum", lambda: ag.reduce_sum(image(), [7]), "7"),
    ("reduce_mean", lambda: ag.reduce_mean(image(), [-5]), "-5"),
    ("clip", lambda: ag.clip(image(), 7, 5), "7", "5"),
    ("softmax", lambda: ag.softmax(image(), 7), "axis", "7"),
    ("softmax_cross_entropy", lambda: cross_entropy([0, 7]), "7", "5"),
    ("softmax_cross_entropy", lambda: cross_entropy([0, -1]), "-1"),
    ("softmax_cross_entropy", lambda: cross_entropy([0, 1.5]), "1.5"),
    ("softmax_cross_entropy", lambda: cross_entropy([0, 1, 2]), "(3,)", "(2, 5)"),
    ("softmax_cross_entropy", lambda: cross_entropy([0, 1], weight=ones(4)), "(4,)"),
    ("softmax_cross_entropy", lambda: cross_entropy([0, 1], label_smoothing=1.5), "1.5"),
    ("bce_with_logits", lambda: ag.bce_with_logits(ones(4, 1), ones(4)), "(4, 1)", "(4,)"),
    ("l1_loss", lambda: ag.l1_loss(ones(4, 1), ones(4)), "(4, 1)", "(4,)"),
    ("mse_loss", lambda: ag.mse_loss(ones(4, 1), ones(4)), "(4, 1)", "(4,)"),
    ("gather", lambda: ag.gather(image(), 1, [0, 6]), "6", "axis 1"),
    ("gather", lambda: ag.gather(image(), 1, [-7]), "-7", "6"),
    ("gather", lambda: ag.gather(image(), 1, [1.5]), "1.5"),
    ("gather", lambda: ag.gather(image(), 1, [np.nan]), "nan"),
    ("gather", lambda: ag.gather(ones(0, 3), 0, [0]), "length 0"),
    ("gather_elements", lambda: ag.gather_elements(ones(2, 3), ones(2, 4)), "(2, 4)", "(2, 3)"),
    ("scatter_elements", lambda: ag.scatter_elements(ones(2, 3), [0], [1]), "(1,)", "(2, 3)"),
    ("scatter_elements", lambda: ag.scatter_elements(ones(3), [0], [1, 2]), "(2,)", "(1,)"),
    ("scatter", lambda: ag.scatter_elements(ones(3), [2**31 - 1], [1]), "2147483647", "3"),
    ("embedding", lambda: ag.embedding(ones(2, 2), ones(5)), "(5,)"),
    ("slice", lambda: ag.slice(image(), [0, 0], [1]), "(0, 0)", "(1,)"),
    ("slice", lambda: ag.slice(image(), [0], [1], [1], [0]), "step", "0"),
    ("slice", lambda: ag.slice(image(), [0, 0], [1, 1], [1, -3]), "twice"),
    ("where", lambda: ag.where(ones(2), ones(2), [1, 0, 1]), "(2,)", "(3,)"),
    ("pad", lambda: ag.pad(ones(2, 3), "mirror", [0] * 4), "mirror"),
    ("pad", lambda: ag.pad(ones(2, 3), "edge", [1, 1]), "(1, 1)", "(2, 3)"),
    ("pad", lambda: ag.pad(ones(3), "constant", [-2, -2]), "(-2, -2)", "(3,)"),
    ("pad", lambda: ag.pad(ones(0), "reflect", [1, 1]), "empty"),
    ("tile", lambda: ag.tile(ones(3), [-1]), "-1"),
    ("repeat", lambda: ones(3).repeat([1, 2], 0), "(3,)", "2"),
    ("squeeze", lambda: ag.squeeze(ones(1, 3), [1]), "(1, 3)"),
    ("unsqueeze", lambda: ag.unsqueeze(ones(3), 2), "2"),
    ("unsqueeze", lambda: ag.unsqueeze(ones(3), [0, -3]), "twice"),
    ("depth_to_space", lambda: ag.depth_to_space(image(), 2), "4", "(2, 6, 8, 9)"),
    ("space_to_depth", lambda: ag.space_to_depth(image(), 2), "2", "(2, 6, 8, 9)"),
    ("argmax", lambda: ag.argmax(ones(2, 0), 1), "(2, 0)"),
    ("reduce_max", lambda: ag.reduce_max(image(), [4]), "4"),
    ("onehot", lambda: ag.onehot(0, ones(2), 3, [0, 1, 2]), "[0, 1, 2]"),
    ("constant_of_shape", lambda: ag.constant_of_shape(ones(2) * -3), "-3"),
    ("max", lambda: ag.max()),
    ("prelu", lambda: ag.prelu(image(), ones(6)), "(2, 6, 8, 9)", "(6,)"),
    ("cossim", lambda: ag.cossim(ones(2, 3), ones(1, 3)), "(2, 3)", "(1, 3)"),
    ("cross_entropy", lambda: ag.cross_entropy(ones(4, 3), ones(4)), "(4, 3)", "(4,)"),
    ("binary_cross_entropy", lambda: ag.binary_cross_entropy(ones(4, 3), ones(3)), "(4, 3)"),
    ("ranking_loss", lambda: ag.ranking_loss(ones(4, 1), ones(4)), "(4, 1)", "(4,)"),
    ("grad", lambda: ag.grad(ag.relu(x := ones(2, 3)), [x], ones(3, 2)), "(2, 3)", "(3, 2)"),
]

TYPE_ERRORS = [
    ("conv", lambda: ag.conv(np.ones((2, 6, 8, 9)), weight()), "ndarray"),
    ("conv", lambda: ag.conv(place(np.ones((2, 6, 8, 9), int)), weight()), "int32"),
    ("conv", lambda: ag.conv(image(), weight(), stride=1.5), "stride", "1.5"),
    ("conv_transpose", lambda: ag.conv_transpose(image(), None), "None"),
    ("batch_norm", lambda: ag.batch_norm(place(np.ones((2, 6), int)), *four(6)), "int32"),
    ("group_norm", lambda: ag.group_norm(image(), 1.5), "1.5"),
    ("max_pool", lambda: ag.max_pool(image(), 2.5), "kernel", "2.5"),
    ("gather", lambda: ag.gather(ones(2), 0, ["a"]), "dtype"),
    ("scatter_elements", lambda: ag.scatter_elements(ones(2), [0], place([1])), "int32"),
    ("conv2d", lambda: ag.conv2d(None, image(), weight()), "ConvHandle"),
    ("relu", lambda: ag.relu([1.0]), "list"),
    ("softmax_cross_entropy", lambda: ag.softmax_cross_entropy(ones(2, 5), "ab"), "str"),
]


@pytest.mark.parametrize(
    ("kind", "op", "call", "parts"),
    [
        pytest.param(kind, op, call, parts, id=" ".join([op, *parts]))
        for kind, rows in [(ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS)]
        for op, call, *parts in rows
    ],
)
def test_message_names_the_op_and_the_values(kind, op, call, parts):
    with pytest.raises(kind, match=f"(?i)^{op}: ") as refusal:
        call()
    for part in parts:
        assert re.search(rf"(?<!\d){re.escape(part)}(?!\d)", str(refusal.value)), refusal.value


def test_an_unknown_activation_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"(?s)(?=.*'rleu')(?=.*hardswish)"):
        layer.Conv2d(4, 3, activation="rleu")(image())


@pytest.mark.parametrize("key", [2, -3, (0, 0, 0)])
def test_an_index_out_of_range_names_the_shape(key):
    with pytest.raises((IndexError, ValueError), match=r"\(2, 3\)"):
        ones(2, 3)[key]


@pytest.mark.parametrize(
    "call",
    [
        lambda: ag.conv(image(), weight(), padding=10**6),
        lambda: ag.conv_transpose(image(), weight(), stride=10**6),
        lambda: layer.Upsample(10**6)(image()),
        lambda: ag.col2im(ones(1, 1, 1), (10**7, 10**7), 1, stride=10**7),
        lambda: ones(10**6, 1) @ ones(1, 10**6),
        lambda: ones(10**6, 1, 1, 1) + ones(10**6, 1, 1) + ones(10**6, 1),
        lambda: ag.pad(image(), "reflect", [10**12] * 8),
        lambda: ag.pad(image(), "constant", [10**12] * 8),
        lambda: ag.tile(image(), [10**12]),
        lambda: ones(2).repeat([10**12, 1], 0),
        lambda: ag.onehot(0, ones(10**6), 10**9, [0, 1]),
    ],
    ids=[
        "conv",
        "conv_transpose",
        "upsample",
        "col2im",
        "matmul",
        "add",
        "reflect",
        "pad",
        "tile",
        "repeat",
        "onehot",
    ],
)
def test_an_output_of_terabytes_is_refused(call):
    with pytest.raises((MemoryError, ValueError), match=r"\d"):
        call()
    assert to_numpy(ag.conv(image(), weight())).min() == 54


def test_a_refused_batch_norm_updates_nothing():
    mean = ones(6)
    with pytest.raises(ValueError, match="batch_norm"):
        ag.batch_norm(image() * 3, ones(6), ones(6), mean, ones(7))
    assert (to_numpy(mean) == 1).all()
