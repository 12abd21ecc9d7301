"""Rearranging elements gives the very same numbers, from any layout and at any size."""

import numpy as np
import pytest

from kancil import _debug, autograd, device, tensor

pytestmark = pytest.mark.sweep
LAYOUTS = ["plain", "channels_last", "blocked8", "blocked16"]


@pytest.fixture
def dev(monkeypatch):
    monkeypatch.setenv("KANCIL_GUARD_PAGES", "1")
    return device.create_cpu_device(threads=3)


def counting(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("batch", "positions"), [(1, 1), (1, 2), (3, 1), (2, 49), (1, 257)])
def test_a_channel_shuffle(dev, layout, batch, positions):
    for groups, each in (2, 58), (3, 80), (80, 3), (8, 16), (17, 19), (2, 2), (4, 12):
        array = counting((batch, groups, each, positions))
        x = _debug.arranged(tensor.from_numpy(array.reshape(batch, -1, positions), dev), layout)
        y = x.reshape(array.shape).transpose((0, 2, 1, 3)).reshape(x.shape)
        assert np.array_equal(y, array.swapaxes(1, 2).reshape(x.shape))
        assert (
            float(autograd.reduce_sum(y * 0 + y * (y < 8), None, False)) == array[array < 8].sum()
        )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape", [(2, 32, 5, 6), (3, 20, 31, 33), (3, 24, 99, 3), (2, 48, 150, 160)]
)
def test_slices_splits_and_concats(dev, layout, shape):
    array = counting(shape)
    x = _debug.arranged(tensor.from_numpy(array, dev), layout)
    for key in np.s_[:, 16:], np.s_[1:, 3:19:2], np.s_[..., 1:-1, ::2], np.s_[:, ::-1, :, ::-3]:
        assert np.array_equal(x[key], array[key])
    for order in (0, 2, 1, 3), (0, 2, 3, 1), (3, 1, 0, 2):
        assert np.array_equal(x.transpose(order), array.transpose(order))
    for axis, cut in (0, 1), (1, 16), (1, 5), (2, 2), (3, 1):
        left, right = autograd.split(x, axis, [cut, shape[axis] - cut])
        assert np.array_equal(autograd.cat([left, right], axis), array)
        assert np.array_equal(autograd.cat([right, left], axis), np.roll(array, -cut, axis))


@pytest.mark.parametrize("shape", [(2, 3, 4), (40, 30, 20)])
def test_integers_keep_all_their_bits(dev, shape):
    array = (2**31 - 1 - np.arange(np.prod(shape))).astype(np.int32).reshape(shape)
    x = tensor.from_numpy(array, dev)
    for order in (0, 2, 1), (2, 0, 1), (1, 0, 2):
        assert np.array_equal(x.transpose(order)[:, ::-2], array.transpose(order)[:, ::-2])
