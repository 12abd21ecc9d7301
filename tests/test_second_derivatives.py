"""A gradient penalty's gradient, against PyTorch in float64."""

import numpy as np
import pytest

from kancil import autograd as ag
from kancil import layer, model, tensor
from oracle import elementwise

torch = pytest.importorskip("torch")
F = torch.nn.functional


def _normed(x, w, c):
    zeros = tensor.zeros((4,))
    return ag.batch_norm(x, c, c * c, zeros, zeros + 1)


# Each takes x (3, 4, 6, 6), w (4, 4, 3, 3) and c (4,).
PAIRS = {
    "conv": (
        lambda x, w, c: ag.conv(x, w, c, stride=2, padding=1),
        lambda x, w, c: F.conv2d(x, w, c, 2, 1),
    ),
    "depthwise": (
        lambda x, w, c: ag.conv(x, w[:, :1], group=4),
        lambda x, w, c: F.conv2d(x, w[:, :1], groups=4),
    ),
    "transposed": (
        lambda x, w, c: ag.conv_transpose(x, w, c, stride=2),
        lambda x, w, c: F.conv_transpose2d(x, w, c, 2),
    ),
    "product": (lambda x, w, c: x @ w.reshape(6, 24),) * 2,
    "gemm": (
        lambda x, w, c: ag.gemm(x.reshape(12, 36), w.reshape(4, 36), c, transB=1),
        lambda x, w, c: F.linear(x.reshape(12, 36), w.reshape(4, 36), c),
    ),
    "batch_norm": (_normed, lambda x, w, c: F.batch_norm(x, None, None, c, c * c, True)),
    "group_norm": (
        lambda x, w, c: ag.group_norm(x, 2, c, c),
        lambda x, w, c: F.group_norm(x, 2, c, c),
    ),
    "instance_norm": (lambda x, w, c: ag.instance_norm(x), lambda x, w, c: F.instance_norm(x)),
    "layer_norm": (
        lambda x, w, c: ag.layer_norm(x.swapaxes(1, 3), c, c),
        lambda x, w, c: F.layer_norm(x.swapaxes(1, 3), (4,), c, c),
    ),
    "max_pool": (
        lambda x, w, c: ag.max_pool(x, 3, stride=2),
        lambda x, w, c: F.max_pool2d(x, 3, 2),
    ),
    "avg_pool": (lambda x, w, c: ag.avg_pool(x, 2), lambda x, w, c: F.avg_pool2d(x, 2)),
    "upsample": (
        lambda x, w, c: layer.Upsample(2, mode="linear")(x),
        lambda x, w, c: F.interpolate(x, scale_factor=2, mode="bilinear"),
    ),
    "pad": (
        lambda x, w, c: ag.pad(x, "reflect", [0, 0, 1, 1] * 2),
        lambda x, w, c: F.pad(x, [1] * 4, "reflect"),
    ),
    "methods": (lambda x, w, c: x.softmax(1) * x.mean((2, 3))[..., None, None] + x.log_softmax(2),)
    * 2,
    "arithmetic": (lambda x, w, c: x**3 / (x * x + 1).sqrt() - (abs(x) + 1) ** c[:, None, None],)
    * 2,
    "picks": (lambda x, w, c: x[:, [0, 0, 3], 1:] * x[:, :3, :-1],) * 2,
    "leakyrelu": (lambda x, w, c: ag.leakyrelu(x, 0.2), lambda x, w, c: F.leaky_relu(x, 0.2)),
    "swish": (lambda x, w, c: ag.swish(x), lambda x, w, c: F.silu(x)),
    **{
        name: (
            lambda x, w, c, name=name: getattr(ag, name)(x.tanh() * 0.9 + 2 * (name == "acosh")),
            lambda x, w, c, name=name: (getattr(torch, name, None) or getattr(F, name))(
                x.tanh() * 0.9 + 2 * (name == "acosh")
            ),
        )
        for name in (
            *("relu", "elu", "gelu", "mish", "hardswish", "sigmoid", "softplus", "logsigmoid"),
            *("erf", "exp"),
            *(x for x in elementwise.PLAIN if x[:3] in ("sin", "cos", "tan", "asi", "aco", "ata")),
        )
    },
}


class Penalty(model.Model):
    def __init__(self, function):
        self._function = function

    def train_one_batch(self, *xs):
        (slope,) = ag.grad((self._function(*xs) ** 3).sum(), xs[:1], create_graph=True)
        return ag.grad((slope**2).sum(), xs)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_a_penalty_on_a_gradient(name, recorded):
    rng, (ours, theirs) = np.random.default_rng(0), PAIRS[name]
    arrays = [np.float32(rng.normal(size=shape)) for shape in [(3, 4, 6, 6), (4, 4, 3, 3), (4,)]]
    xs = [torch.tensor(x, dtype=float, requires_grad=True) for x in arrays]
    (slope,) = torch.autograd.grad((theirs(*xs) ** 3).sum(), xs[:1], create_graph=True)
    expected = torch.autograd.grad((slope**2).sum(), xs, materialize_grads=True)
    net = Penalty(ours)
    net.graph(recorded)
    for actual, wanted in zip(net(*map(tensor.from_numpy, arrays)), expected, strict=True):
        assert np.linalg.norm(actual.numpy() - wanted.detach().numpy()) <= 1e-4 * wanted.norm()


def test_an_op_without_a_second_derivative_raises():
    with pytest.raises(NotImplementedError, match=r"attention.*second derivative"):
        Penalty(lambda x: ag.attention(x, x, x))(tensor.randn(1, 2, 3, 4))
