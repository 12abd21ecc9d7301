"""Reshapes keep a tensor's layout where they can, so transposes meet layouts of many shapes."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kancil import _debug, tensor


@pytest.mark.sweep
@settings(max_examples=300)
@given(st.sampled_from(["plain", "channels_last", "blocked8", "blocked16"]), st.data())
def test_transposing_after_a_reshape(layout, data):
    sizes = [1, 2], [2, 8, 12, 16, 48, 60], [1, 2, 4], [1, 3, 4]
    base = [data.draw(st.sampled_from(choices)) for choices in sizes]
    shape = list(base)
    for _ in range(data.draw(st.integers(0, 3))):
        axis = data.draw(st.integers(1, len(shape) - 1))
        factor = data.draw(st.sampled_from([n for n in range(1, 7) if shape[axis] % n == 0]))
        shape[axis : axis + 1] = factor, shape[axis] // factor
    moved = data.draw(st.sampled_from([slice(1, 3), slice(1, 4), slice(None)]))
    order = list(range(len(shape)))
    order[moved] = data.draw(st.permutations(order[moved]))
    values = np.arange(math.prod(base), dtype=np.float32).reshape(base)
    result = _debug.arranged(tensor.from_numpy(values), layout).reshape(shape).transpose(order)
    wanted = values.reshape(shape).transpose(order)
    np.testing.assert_array_equal(result, wanted)
    np.testing.assert_array_equal(result.reshape(base) + 1, wanted.reshape(base) + 1)
