"""Results of 8 MiB or more are written past the cache, by code that small cases never reach."""

import numpy as np
import pytest

from kancil import autograd, layer
from ops.harness import place

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("layout", ["plain", "channels_last", "blocked8", "blocked16"])
def test_large_results_are_whole(layout, training):
    values = np.random.default_rng(0).standard_normal((3, 48, 123, 121), np.float32)
    x = place(values, layout=layout)
    joined = autograd.cat([x, x[:, :5]], 1)
    np.testing.assert_array_equal(joined, np.concatenate([values, values[:, :5]], 1))
    np.testing.assert_array_equal(autograd.split(joined, 1, [48, 5])[0], values)

    y = autograd.relu(x)
    np.testing.assert_array_equal(y, np.maximum(values, 0))
    np.testing.assert_array_equal(autograd.grad(y, [x], x)[0], np.maximum(values, 0))

    split = (3, 4, 12, 123, 121)
    shuffled = x.reshape(split).transpose((0, 2, 1, 3, 4))
    np.testing.assert_array_equal(shuffled, values.reshape(split).swapaxes(1, 2))
    doubled = layer.Upsample(2)(x)
    np.testing.assert_array_equal(doubled, values.repeat(2, 2).repeat(2, 3))
