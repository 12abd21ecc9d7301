"""`inference.sliding_window` and `models.nnunet`."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from benchmarks import public
from kancil import autograd, inference, layer, models, tensor
from kancil.inference import _windows


def scores(x):
    """Three classes, which depend on the place in the window."""
    ramp = x.cumsum(-1).cumsum(2) / x.size
    return np.concatenate([x[:, :1], ramp[:, -1:], -x[:, -1:] * 0.5], 1)


def net(x):
    return tensor.from_numpy(scores(x.numpy()))


def blended(image, patch, overlap):
    pads = [
        (max(p - n, 0) // 2, (max(p - n, 0) + 1) // 2)
        for n, p in zip(image.shape[1:], patch, strict=True)
    ]
    x = np.pad(image, [(0, 0), *pads]).astype(float)
    offsets = np.stack(
        np.meshgrid(*(np.arange(p) / p - (p - 1) / 2 / p for p in patch), indexing="ij")
    )
    weights = np.maximum(np.exp(-32 * (offsets**2).sum(0)), 1e-3)
    sums, total = np.zeros((3, *x.shape[1:])), np.zeros(x.shape[1:])
    starts = [
        {min(i * max(int(p * (1 - overlap)), 1), n - p) for i in range(n)}
        for n, p in zip(x.shape[1:], patch, strict=True)
    ]
    for start in itertools.product(*starts):
        box = tuple(slice(a, a + p) for a, p in zip(start, patch, strict=True))
        sums[:, *box] += scores(x[None, :, *box])[0] * weights
        total[box] += weights
    return (sums / total)[
        :, *(slice(a, a + n) for (a, _), n in zip(pads, image.shape[1:], strict=True))
    ]


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 17), st.integers(2, 7)), min_size=1, max_size=3),
    st.sampled_from([0, 0.25, 0.5]),
    st.sampled_from([1 << 30, 100]),
)
def test_against_a_plain_sum_whatever_the_memory(axes, overlap, budget):
    size, patch = zip(*axes, strict=True)
    image = np.random.default_rng(0).normal(size=(2, *size))
    expected = blended(image, patch, overlap)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(_windows, "_MOST_PENDING_BYTES", budget)
        labels = inference.sliding_window(net, image, patch, overlap=overlap)
    logits = inference.sliding_window(net, image, patch, overlap=overlap, logits=True)
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    np.testing.assert_allclose(
        np.take_along_axis(expected, labels[None], 0)[0], expected.max(0), atol=1e-5
    )


@pytest.mark.skipif(not public.SITE.exists(), reason="needs tools/get_public_models")
def test_against_monai():
    torch, image = (
        pytest.importorskip("torch"),
        np.random.default_rng(0).normal(size=(2, 21, 5, 30)),
    )
    expected = public.library("monai.inferers").sliding_window_inference(
        torch.tensor(image[None]),
        (8, 8, 11),
        1,
        lambda x: torch.tensor(scores(x.numpy())),
        0.5,
        "gaussian",
    )
    actual = inference.sliding_window(net, image, (8, 8, 11), logits=True)
    np.testing.assert_allclose(actual, expected[0], atol=1e-5)


def test_mirroring_makes_the_answer_symmetric():
    image = np.random.default_rng(0).normal(size=(1, 8, 12))
    first, second = (
        inference.sliding_window(net, x, 8, mirror=True, logits=True)
        for x in (image, image[..., ::-1])
    )
    np.testing.assert_allclose(first, second[..., ::-1], atol=1e-5)


def test_it_runs_in_eval_mode_and_leaves_the_modes():
    unet = models.nnunet(2, dims=2, widths=(4, 8))
    unet.head = layer.Sequential(unet.head, layer.Dropout(0.9))
    unet.train().down[0].eval()
    runs = [inference.sliding_window(unet, np.eye(9)[None], 7, logits=True) for _ in range(2)]
    np.testing.assert_array_equal(*runs)
    assert (unet.training, unet.head.training, unet.down[0].training) == (True, True, False)
    assert autograd.training


@pytest.mark.parametrize(
    ("function", "image", "patch", "message"),
    [
        (net, np.full((1, 4, 4), np.nan), 4, "NaN or infinite"),
        (net, np.ones((1, 4, 4)), (4, 4, 4), "patch"),
        (lambda x: x[..., 1:], np.ones((1, 4, 4)), 4, "keep a patch's size"),
        (lambda x: (-x).sqrt(), np.ones((1, 4, 4)), 4, "gives NaN"),
    ],
)
def test_bad_input(function, image, patch, message):
    with pytest.raises(ValueError, match=message):
        inference.sliding_window(function, image, patch)


@pytest.mark.parametrize("size", [(1,), (37, 5), (9, 16, 23)])
def test_nnunet_takes_any_size(size):
    unet = models.nnunet(3, dims=len(size), widths=(4, 8, 8, 8)).eval()
    assert unet(tensor.randn(2, 2, *size)).shape == (2, 3, *size)
