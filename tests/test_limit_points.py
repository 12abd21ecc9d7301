"""Activations and losses at infinities, zeros and ties: values and gradients, against PyTorch."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graph.twins import without
from kancil import _debug, autograd, layer, model, tensor
from kancil.autograd._elementwise import relu6
from kancil.tensor._combine import combine
from kancil.tensor._math import unary

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("training")

INF = math.inf
POINTS = [-INF, -1e30, -200, -3, -2.5, -1, -0.0, 0, 0.1, 0.5, 1, 2.5, 3, 6, 200, 1e30, INF]


def ours(function, *values):
    inputs = [tensor.from_numpy(np.float32(v)) for v in values]
    y = function(*inputs)
    return [np.array(t) for t in (y, *autograd.grad(y, inputs))]


def theirs(function, *values):
    inputs = [torch.tensor(np.float32(v), requires_grad=True) for v in values]
    y = function(*inputs)
    return [t.detach().numpy() for t in (y, *torch.autograd.grad(y.sum(), inputs))]


def agree(function, peer, *values):
    for actual, expected in zip(ours(function, *values), theirs(peer, *values), strict=True):
        assert not np.isnan(expected).any()
        assert_allclose(actual, expected, 2e-5, 1e-6)


ACTIVATIONS = {
    "relu": (autograd.relu, F.relu),
    "relu6": (relu6, F.relu6),
    "leakyrelu": (autograd.leakyrelu, F.leaky_relu),
    "elu": (autograd.elu, F.elu),
    "selu": (autograd.selu, F.selu),
    "sigmoid": (autograd.sigmoid, torch.sigmoid),
    "logsigmoid": (autograd.logsigmoid, F.logsigmoid),
    "tanh": (autograd.tanh, torch.tanh),
    "softplus": (autograd.softplus, F.softplus),
    "hardsigmoid": (lambda x: autograd.hardsigmoid(x, 1 / 6), F.hardsigmoid),
    "erf": (autograd.erf, torch.erf),
    "abs": (autograd.abs, torch.abs),
    "sign": (autograd.sign, torch.sign),
    "atan": (autograd.atan, torch.atan),
    "exp": (autograd.exp, torch.exp),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    agree(*ACTIVATIONS[name], POINTS)


@pytest.mark.parametrize(
    ("name", "peer"),
    [("swish", F.silu), ("hardswish", F.hardswish), ("mish", F.mish), ("gelu", F.gelu)],
)
def test_gated_activations_take_their_limits(name, peer):
    agree(getattr(autograd, name), peer, POINTS[1:-1])
    assert_array_equal(ours(getattr(autograd, name), [-INF, INF]), [[0, INF], [0, 1]])
    assert np.isnan(ours(getattr(autograd, name), [math.nan])).all()


@pytest.mark.parametrize(
    "bounds", [(0, 1), (0, 6), (0, None), (None, 0), (-1, 0.1), (0.5, 0.5), (-INF, 1e30)]
)
def test_clip_passes_the_gradient_at_its_bounds(bounds):
    near = np.nextafter(np.float32([-1, 0.1, 1]), np.float32([-2, 2, 2]))
    x = np.float32([*POINTS, *near, -1e-37, 1e-37])
    _, dx = ours(lambda x: autograd.clip(x, *bounds), x)
    low, high = (
        np.float32(b if b is not None else end) for b, end in zip(bounds, (-INF, INF), strict=True)
    )
    assert_array_equal(dx, (low <= x) & (x <= high))


def test_the_bounds_of_clip_may_be_trained():
    agree(autograd.clip, torch.clamp, [-2, -1.5, 0.5, 3], [-1], [2])


class Clipped(model.Model):
    def __init__(self, finish):
        super().__init__()
        self.norm, self.finish = layer.BatchNorm2d(frozen=True, eps=0), finish

    def forward(self, x):
        return self.finish(self.norm(x), x)

    def train_one_batch(self, x):
        y = self.forward(x)
        return y, *autograd.grad(y, [x, self.norm.bias])


CLIPS = {
    "clip": lambda h, x: autograd.clip(h, 0, 2),
    "relu6": lambda h, x: relu6(h),
    "relu": lambda h, x: autograd.relu(h),
    "sum": lambda h, x: autograd.clip(h + x, -2, 4),
    "pool": lambda h, x: autograd.max_pool(autograd.clip(h, 0, 2), 2),
    "two clips": lambda h, x: autograd.clip(autograd.relu(h), 0, 2),
    "clip, then pool": lambda h, x: autograd.max_pool(autograd.clip(x, 0, 2), 2) + h[:, :, :2, :2],
    "shared input": lambda h, x: autograd.clip(h, 0, 2) + h,
}


@pytest.mark.parametrize("name", CLIPS)
def test_a_recorded_clip_breaks_ties_as_an_eager_one(name):
    values = np.random.default_rng(0).integers(-2, 8, (2, 8, 4, 4)).astype(np.float32)
    values[0, 0, 0, 0] = INF
    x, results = tensor.from_numpy(values), []
    for use_graph, off in (False, None), (True, "expressions"), (True, None):
        net = Clipped(CLIPS[name])
        net.compile([x], use_graph=use_graph)
        with without(off):
            net(x)
        with _debug.trace() as steps:
            results.append(net(x))
        for eager, recorded in zip(results[0], results[-1], strict=True):
            assert_array_equal(np.array(recorded), np.array(eager))
    kernels = [step.kernel for step in steps]
    assert kernels.count("norm") == 1
    assert "unary_backward" not in kernels


def test_bce_with_logits_at_infinity():
    loss, dx, _ = ours(autograd.bce_with_logits, [-INF, INF], [0, 1])
    assert (loss, *dx) == (0, 0, 0)
    for x, t in [(-INF, 1), (INF, 0), (INF, 0.5), (-INF, 0.5)]:
        loss, dx, _ = ours(autograd.bce_with_logits, [x], [t])
        assert (loss, dx) == (INF, (x > 0) - t)
    assert np.isnan(ours(autograd.bce_with_logits, [math.nan], [0])[0])
    assert_allclose(ours(autograd.bce_with_logits, [30, -30], [1, 0])[0], math.exp(-30), 1e-5)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_the_cosine_does_not_depend_on_size(scale):
    a, b = np.float32([[3, 4], [1, 0]]), np.float32([[4, 3], [-2, 0]])
    assert_allclose(ours(autograd.cossim, a * scale, b)[0], [0.96, -1], 1e-6)


def test_the_cosine_of_zeros():
    agree(autograd.cossim, F.cosine_similarity, [[0, 0], [0, 0], [3, 4]], [[1, 2], [0, 0], [1, 1]])


def soft_cross_entropy(x, t, **options):
    return F.cross_entropy(x, t / t.sum(1, keepdim=True), **options)


WEIGHTED = {"weight": torch.tensor([1, 0, 2.5]), "label_smoothing": 0.2}
LOSSES = {
    "mse": (autograd.mse_loss, F.mse_loss),
    "l1": (autograd.l1_loss, F.l1_loss),
    "logits": (autograd.bce_with_logits, F.binary_cross_entropy_with_logits),
    "softmax": (autograd.softmax_cross_entropy, soft_cross_entropy),
    "weighted": (
        lambda x, t: autograd.softmax_cross_entropy(x, t, **WEIGHTED),
        lambda x, t: soft_cross_entropy(x, t, **WEIGHTED),
    ),
    "probabilities": (autograd.cross_entropy, lambda x, t: -torch.xlogy(t, x).sum() / len(x)),
    "binary": (
        autograd.binary_cross_entropy,
        lambda x, t: -(t * (x + 1e-4).log() + (1 - t) * (1.0001 - x).log()).sum() / len(x),
    ),
}


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 5)])
@pytest.mark.parametrize("name", LOSSES)
def test_a_target_gets_its_gradient(name, shape):
    x, t = np.random.default_rng(0).uniform(0.1, 0.9, (2, *shape))
    t[0, 0], t[1, 1] = 0, x[1, 1]
    agree(*LOSSES[name], x, t)


def test_cross_entropy_with_classes_ruled_out():
    t = tensor.from_numpy([[0.0, 0.25, 0.75]])
    logits = [[-INF, 1, 2]]
    loss, dx = ours(lambda x: autograd.softmax_cross_entropy(x, t), logits)
    _, expected = theirs(lambda x: F.cross_entropy(x, torch.tensor([[0.25, 0.75]])), [[1, 2]])
    assert_allclose([*loss, *dx[0]], [math.log(1 + math.e) - 0.75, 0, *expected[0]], 1e-4)
    assert_array_equal(ours(autograd.cross_entropy, [[0, 1]], [[0, 1]])[1], [[0, -1]])


def test_powers_of_zero():
    agree(autograd.pow, torch.pow, [0, 0, 0, 0, 2], [0, 1, 2, 0.5, 0])


def test_a_ranking_exactly_at_its_margin_still_trains():
    agree(
        lambda pos, neg: autograd.ranking_loss(pos, neg, 0.5),
        lambda pos, neg: F.margin_ranking_loss(pos, neg, torch.ones(3), margin=0.5),
        [INF, 0.5, 0],
        [0, 0, -INF],
    )


def test_a_root_has_no_gradient_at_zero():
    rows = [[0, 0], [3, 4]]
    agree(lambda x: unary("root", tensor.sum(x * x, 1)), lambda x: x.norm(dim=1), rows)


def test_rounding_to_float16():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    x = np.float32([*halves, *ties, *np.nextafter(ties, INF), 65519, 65520, 1e38, INF, math.nan])
    with np.errstate(over="ignore"):
        for signed in (x, -x):
            assert_array_equal(ours(lambda x: unary("half", x), signed)[0], np.float16(signed))


@pytest.mark.parametrize(("name", "peer"), [("mod", torch.remainder), ("fmod", torch.fmod)])
def test_remainders(name, peer):
    agree(lambda a, b: combine(name, a, b), peer, [[7.5], [-7.5], [6], [0]], [2, -2, 0.75])
