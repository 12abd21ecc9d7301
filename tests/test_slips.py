"""An argument in the wrong place, or under the wrong name, raises and says how it was read."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kancil import autograd, handles, layer, tensor
from kancil.tensor import ones

IMAGES, ROWS = (2, 5, 8, 8), (2, 5)

SLIPS = [
    (
        lambda: layer.Conv2d(64, 3, 2)(ones(IMAGES)),
        r"in_channels=64, out_channels=3, kernel_size=2.*has 5.*stride=2",
    ),
    (lambda: layer.Conv1d(64, 3, 2)(ones((2, 5, 8))), "in_channels=64"),
    (lambda: layer.ConvTranspose2d(64, 3, 2)(ones(IMAGES)), r"ConvTranspose2d\(64, 3, 2\)"),
    (lambda: layer.SeparableConv2d(64, 3, 2)(ones(IMAGES)), "in_channels=64"),
    (lambda: layer.TiedConv2d(64, 3, 2)([ones(IMAGES)]), "in_channels=64"),
    (lambda: layer.Conv2d(64, (3, 3), 2), r"is read as .*out_channels=\(3, 3\)"),
    (lambda: layer.Conv2d(5, 8, 3, 1, stride=2), "stride=1, but stride= is given too"),
    (lambda: layer.Conv2d(5, 8, 3, 1, True), "padding=True"),
    (
        lambda: layer.Conv2d(8, 3, groups=2),
        r"Conv2d: has no keyword groups=; did you mean group=\?",
    ),
    (lambda: layer.ConvTranspose2d(8, 3, strides=2), "ConvTranspose2d: .*mean stride="),
    (lambda: layer.ConvTranspose2d(8, 3, output_pad=1), "mean output_padding="),
    (lambda: layer.InstanceNorm2d(64), "InstanceNorm2d: .*only keywords"),
    (lambda: layer.Conv2d(8, 3, bias="False"), "bias must be True or False"),
    (
        lambda: layer.Linear(3, use_bias=False),
        "Linear: has no keyword use_bias=; did you mean bias=",
    ),
    (lambda: layer.Linear(3, activation="relu"), "Linear: takes no activation; follow"),
    (lambda: layer.Linear(3, True), "in_features=3, out_features=True"),
    (lambda: layer.Linear(5, 3, "relu"), "bias='relu'"),
    (lambda: layer.Linear(5, 3, True, bias=False), "bias= is given too"),
    (lambda: layer.Linear(3, 5)(ones(ROWS)), "in_features=3, out_features=5, but .* has 5"),
    (lambda: layer.Linear(3, in_features=4)(ones(ROWS)), "in_features=4, but .* has 5"),
    (lambda: layer.BatchNorm1d(64, 1e-5), "channels=64, momentum=1e-05.*eps="),
    (lambda: layer.BatchNorm2d(64, 1e-3), "momentum=0.001.*eps="),
    (lambda: layer.BatchNorm2d(64, 0.2, momentum=0.1), "momentum= is given too"),
    (lambda: layer.BatchNorm2d(0.1), "channels=0.1"),
    (lambda: layer.BatchNorm2d(64)(ones(IMAGES)), "channels=64, but .* has 5"),
    (lambda: layer.BatchNorm2d(epsilon=1e-3), "mean eps="),
    (lambda: layer.GroupNorm(2, 64), r"GroupNorm: .*read \(2, 64\) as \(groups\)"),
    (lambda: layer.Dropout(p=0.1), "mean ratio="),
    (lambda: layer.Dropout(True), "ratio must be a number"),
    (lambda: layer.Pooling2d(2, 2, 0, "avg"), "is_max must be True or False"),
    (lambda: layer.MaxPool2d(2, 2, True), "padding"),
    (lambda: autograd.dropout(ones(ROWS), 42), r"reads \(42,\) as \(ratio\)"),
    (lambda: autograd.dropout(ones(ROWS), 0.1, True), r"as \(seed, ratio\)"),
    (lambda: autograd.dropout(ones(ROWS), 0.1, ratio=0.2), "seed must be an integer"),
    (lambda: autograd.leakyrelu(ones(ROWS), True), "a must be a number"),
    (lambda: autograd.reduce_sum(ones(IMAGES), 2, 3), "keepdims must be True or False, not 3"),
    (lambda: autograd.reduce_max(ones(IMAGES), 2, 3), "keepdims"),
    (lambda: autograd.globalaveragepool(ones(IMAGES), "NCHW"), "channels_first"),
    (lambda: autograd.split(ones(ROWS), 1, [2, 3], 3), "2 outputs, not 3"),
    (lambda: tensor.mult(ones((2, 2)), ones((2, 2)), alpha=2), "only when C"),
    (lambda: ones(IMAGES).copy_from_numpy(np.ones((2, 8, 8, 5))), "another order"),
    (lambda: handles.PoolingHandle(ones(IMAGES), 2, 2, 0, "avg"), "is_max"),
]


@pytest.mark.parametrize(("slip", "message"), SLIPS)
def test_a_slip_is_named(slip, message):
    with pytest.raises((TypeError, ValueError), match=message):
        slip()


def test_sizes_that_fit_and_settings_by_name_are_taken():
    assert layer.Conv2d(5, 3, 2, 2, 1)(ones(IMAGES)).shape == (2, 3, 5, 5)
    assert layer.Linear(in_features=5, out_features=3)(ones(ROWS)).shape == (2, 3)
    assert layer.BatchNorm2d(5, 0.1).momentum == 0.1
    assert layer.BatchNorm2d(5, momentum=1e-5).momentum == 1e-5


@pytest.mark.parametrize(
    ("args", "keywords", "values"),
    [
        ((0,), {}, {1}),
        ((np.int64(0),), {}, {1}),
        ((1,), {}, {0}),
        ((0, 0.75), {}, {0, 4}),
        ((7,), {"ratio": 0.75}, {0, 4}),
        ((), {"seed": 0}, {0, 2}),
    ],
)
def test_a_lone_number_after_dropouts_input_is_the_ratio(training, args, keywords, values):
    x = ones((1000,))
    for y in (autograd.dropout(x, *args, **keywords), *autograd.Dropout(*args, **keywords)(x)):
        assert set(np.array(y)) == values


def test_dropout_of_integers_is_refused_by_name(training):
    with pytest.raises(TypeError, match="dropout: needs float32"):
        autograd.dropout(ones(ROWS).as_type("int"))


def test_dlpack_refuses_to_promise_shared_memory():
    x = ones(ROWS)
    with pytest.raises(BufferError, match="copy=False"):
        x.__dlpack__(copy=False)
    assert_array_equal(np.from_dlpack(x), np.ones(ROWS))


@pytest.mark.parametrize(
    ("name", "instead"),
    [("singa_wrap", "handles"), ("image_tool", "data"), ("snapshot", "save_states")],
)
def test_a_module_that_only_singa_has_says_what_to_use(name, instead):
    with pytest.raises(ImportError, match=f"use .*{instead}"):
        importlib.import_module(f"kancil.{name}")
    with pytest.raises(ImportError, match=f"use .*{instead}"):
        exec(f"from kancil import {name}")
