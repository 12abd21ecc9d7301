"""Each translation, with its gradients, against PyTorch in float64."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch.harness import agrees, assert_close, compiled, noise, pull, torch, widened

F, nn = torch.nn.functional, torch.nn
INDEX = torch.tensor([[2, 0, 1], [1, 1, 3]])
FUNCTIONS = """acos asin asinh atan atanh ceil cos cosh erf exp floor reciprocal sigmoid sign sin
sinh tan tanh abs round neg square""".split()  # noqa: SIM905
ACTIVATIONS = """relu relu6 hardswish hardsigmoid mish silu logsigmoid gelu leaky_relu elu celu selu
softplus softsign hardtanh glu normalize tanhshrink""".split()  # noqa: SIM905


def ties(x):
    return (x * 2).round().detach() + (x - x.detach())


def written(x, key, values):
    x = x.clone()
    x[key] = values
    return x


# Each takes two tensors of shape (2, 4, 6, 8).
CASES = {
    "functions": lambda x, y: [getattr(torch, name)(x.tanh() * 0.9) for name in FUNCTIONS],
    "logarithms": lambda x, y: [
        f(x.abs() + 1.1)
        for f in (torch.log, torch.log2, torch.log10, torch.sqrt, torch.rsqrt, torch.acosh)
    ],
    "activations": lambda x, y: [getattr(F, name)(x * 3) for name in ACTIVATIONS],
    "their options": lambda x, y: [
        F.gelu(x, approximate="tanh"),
        F.softplus(x, 2, 1),
        F.celu(x, 0.5),
        F.prelu(x, y[0, :, 0, 0]),
        F.threshold(x, 0.1, 2),
    ],
    "arithmetic": lambda x, y: [
        torch.add(x, y, alpha=2),
        1 - x,
        x / (y.abs() + 1),
        2**x,
        x**3,
        x.abs() ** -0.5,
        x.abs() ** y,
        x % 0.7,
        x.lerp(y, 0.3),
        x.addcmul(x, y, value=2),
    ],
    "kinks": lambda x, y: [
        torch.maximum(ties(x), ties(y)),
        ties(x).clamp(-0.5, 1),
        F.hardtanh(ties(x)),
        ties(x).amax((1, 3)),
        ties(x).min(),
        x.clamp(min=y),
    ],
    "masks": lambda x, y: [
        torch.where((x > 0) & ~(y <= 0.5), x, 2.0),
        x.masked_fill(y[0] < 0, -math.inf),
        (x > y).any(1),
        (x != 0).all(),
        (x > 0).sum(),
        x.tril(1),
        x.triu(),
        x.detach().log().nan_to_num(3),
    ],
    "reductions": lambda x, y: [
        x.sum(),
        x.mean((2, 3)),
        x.sum(1, True),
        x.var(1),
        x.std((0, 2), correction=0),
        *torch.var_mean(x, 3),
        x.norm(dim=1),
        x.norm(1),
        *x.max(2),
        x.argmin(),
        x.logsumexp(1),
    ],
    "zero lengths": lambda x, y: [(x * 0).norm(dim=1), F.normalize(x * 0)],
    "edges": lambda x, y: [
        (x - x.detach() + y[..., :1].detach())[..., 1:].std(3),
        (x + torch.where(y > 0, math.inf, 0)).amax(3),
        (x + torch.where(y > 0, math.inf, 0)).max(),
        x.detach().log().sign(),
        (x > 0).masked_fill(y > 0, x[0, 0, 0, 0].detach()).sum(),
        F.one_hot(x.argmax(1), 5),
    ],
    "softmax": lambda x, y: [x.softmax(1), (x * 100).log_softmax(-1)],
    "views": lambda x, y: [
        x.flatten(1).t() * 2,
        x.movedim(1, -1).reshape(-1, 8) * 2,
        x[1, :, 1::2, None, -3:] * 2,
        x[:, :1].expand_as(y) * y,
        x.unflatten(3, (2, 4)).squeeze().mT * 2,
    ],
    "joining": lambda x, y: [
        torch.cat([x, y[:, 1:]], 1),
        torch.stack(x.unbind(2)[::-1], -1),
        torch.cat(x.split(3, 3)[::-1], 3),
        x.repeat(2, 1, 1, 2),
        x.repeat_interleave(2, 1),
    ],
    "moving": lambda x, y: [
        x.roll((1, -3), (2, 3)),
        x.roll(5),
        x.flip(1, 3),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        F.channel_shuffle(x, 2),
        x.unfold(2, 3, 2) * 2,
    ],
    "padding": lambda x, y: [
        F.pad(x, (1, -2, 0, 3), value=2),
        *(F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "indices": lambda x, y: [
        x[:, INDEX],
        x[:, INDEX, -INDEX],
        x[INDEX % 2, :, INDEX[0]],
        x.index_select(2, INDEX[0]),
        x[0, 0].gather(1, INDEX),
        F.embedding(INDEX, x[0, 0], 1),
        x[0, 0].scatter(0, INDEX, 2.0),
        x[0, 0].scatter_add(0, INDEX, y[0, 0, :2, :3]),
    ],
    "writing at indices": lambda x, y: [
        x[0, 0].scatter(1, INDEX, y[0, 0, :2, :3]),
        x[0].index_put((INDEX, -INDEX), y[0, 0, 0], accumulate=True),
        written(x, (slice(None), INDEX[0], slice(None), INDEX[1]), y[0, 0, :, 0]),
        written(x, (slice(None), y[0, :, :, 0] > 0), 2.0),
        written(x, y[:, 0, 0, 0] > 0, y[0, 0, 0, 0]),
        F.max_unpool2d(*F.max_pool2d(x, 3, 1, return_indices=True), 3, 1),
        F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2),
    ],
    "running sums": lambda x, y: [
        x.cumsum(2),
        x[:1].cumsum(0),
        ties(x).detach().masked_fill(y > 1, math.nan).histc(6, -1, 2),
        (x > 0).cumsum(-1),
        x.masked_fill(y > 1, math.inf).cumsum(-1),
    ],
    "sorting": lambda x, y: [
        *ties(x).sort(stable=True),
        *ties(x).masked_fill(y > 0.5, math.nan).sort(dim=2, descending=True, stable=True),
        x.masked_fill(y > 0.5, math.nan).argsort(dim=1, stable=True).argsort(1),
    ],
    "grids": lambda x, y: [
        F.grid_sample(image, grid, padding_mode=padding, align_corners=aligned)
        for padding, aligned in (("zeros", False), ("zeros", True), ("border", True))
        for image, grid in (
            (x, y[..., :2]),
            (x[:, None], y[:, None, ..., :3]),
            (x[..., :3, :5], ties(y[..., :2])),
            (x, F.affine_grid(y[:, 0, :2, :3], (2, 4, 3, 5), aligned)),
        )
    ],
    "products": lambda x, y: [
        x @ y.mT,
        x @ y[0, 0, 0],
        F.linear(x, y[0, 0], y[1, 0, :, 0]),
        torch.einsum("abcd,abed->ace", x, y),
        torch.baddbmm(x[0, :, :, :6], x[1], y[0].mT, beta=2, alpha=0.5),
    ],
    "convolutions": lambda x, y: [
        F.conv2d(x, y[:, :, :2, :3], padding="same"),
        F.conv2d(x[0], y.view(12, 2, 4, 4), y[0, :2, :, 0].flatten(), 2, 1, groups=2),
        F.conv1d(x[0], y[0, :, :, :2], dilation=2),
        F.conv_transpose2d(x, y.view(4, 6, 4, 4), None, 2, 1, 1),
        F.conv3d(x[None], y[None, :, :2, :2, :2]),
    ],
    "norms": lambda x, y: [
        F.group_norm(x, 2, y[0, :, 0, 0]),
        F.layer_norm(x, (6, 8), y[0, 0], y[1, 0]),
        F.instance_norm(x),
        F.rms_norm(x, (8,), y[0, 0, 0]),
        F.batch_norm(x, None, None, training=True),
        torch._weight_norm(x, y[:, :1, :1, :1]),
        torch._weight_norm(x, y[:1, :1, :, :1], -2),
        torch._weight_norm(x, y[0, 0, 0, 0], -1),
    ],
    "pools": lambda x, y: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool1d(x[0], 2),
        *F.max_pool2d(x, 3, 2, 1, return_indices=True),
        *(
            f(x, size)
            for f in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)
            for size in (1, (3, 2), (4, 11))
        ),
    ],
    "resizing": lambda x, y: (
        [
            F.interpolate(x, mode=mode, **size)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
            for size in ({"scale_factor": 2}, {"scale_factor": 1.2}, {"size": (5, 13)})
        ]
        + [
            F.interpolate(x, 3, mode="bilinear", antialias=True),
            F.interpolate(x[None], 5, mode="trilinear", align_corners=True),
        ]
    ),
    "windows": lambda x, y: [
        F.fold(F.unfold(x, 3, padding=1, stride=2), (6, 8), 3, padding=1, stride=2)
    ],
    "attention": lambda x, y: [
        F.scaled_dot_product_attention(x, y, y, is_causal=True),
        F.scaled_dot_product_attention(x[0], y[0], x[1], y[0, 0, :, :6] > 0.8),
        F.scaled_dot_product_attention(
            x, y[:, :2], y[:, 2:], x[..., :6], scale=0.1, enable_gqa=True
        ),
        F.scaled_dot_product_attention(torch.stack([x, y]), y, x, x[:, :1, :, 2:]),
    ],
    "losses": lambda x, y: [
        F.cross_entropy(
            x[..., :3, 0], INDEX, y[0, :, 0, 0].detach().abs(), ignore_index=1, label_smoothing=0.1
        ),
        F.cross_entropy(x, y.softmax(1)),
        F.mse_loss(x, y),
        F.l1_loss(x, y),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="sum"),
    ],
    "integers": lambda x, y: [
        (n := (x * 9).long()) // 4,
        n % 3,
        n * n - 1,
        n / 2,
        n.sum(1),
        n > 0.5,
        n.clamp(0, 3),
        n.bool(),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_against_float64(name):
    torch.manual_seed(0)
    agrees(CASES[name], noise(2, 4, 6, 8), noise(2, 4, 6, 8))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.InstanceNorm1d(5, affine=True, track_running_stats=True),
        lambda: nn.BatchNorm1d(5, momentum=0.3, affine=False),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)),
    ],
)
def test_modules(make):
    torch.manual_seed(0)
    agrees(make(), noise(3, 5, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: n > -1,
        lambda x, n: n == (x.sum() * 0 + 256).long(),
        lambda x, n: n.scatter(0, INDEX[0], -1).float(),
        lambda x, n: torch.addmm(x, x.detach().log(), x.detach(), alpha=0),
        pytest.param(
            lambda x, n: x.index_put((n.bool().byte(),), x[0]),
            marks=pytest.mark.filterwarnings("ignore:indexing with dtype"),
        ),
    ],
)
def test_what_would_differ_stays_in_pytorch(function):
    torch.manual_seed(0)
    agrees(function, noise(4, 4), torch.tensor([0, 1, 200, 255], dtype=torch.uint8), strict=False)


@pytest.mark.parametrize("label", [-1, 3])
def test_one_hot_checks_its_labels(label):
    with pytest.raises(RuntimeError, match="Class values"):
        compiled(lambda x: F.one_hot(x, 3))(torch.tensor([0, label]))


def test_random_draws_have_their_distributions():
    def draws(x):
        return (
            torch.rand_like(x),
            torch.randn_like(x),
            x.clone().uniform_(2, 4),
            F.dropout2d(x, 0.2),
        )

    torch.manual_seed(0)
    call = torch.compile(draws, backend="kancil", options={"strict": True})
    found = torch.stack(call(torch.ones(200, 100, 1, 2))).flatten(1)
    assert found.mean(1).tolist() == pytest.approx([0.5, 0, 3, 1], abs=0.02)
    assert found.var(1).tolist() == pytest.approx([1 / 12, 1, 1 / 3, 0.25], rel=0.05)


VIEWS = [
    lambda t, n: t.transpose(n % t.dim(), -1),
    lambda t, n: t[..., n % t.shape[-1] :: 1 + n % 3],
    lambda t, n: t[n % len(t)][None],
    lambda t, n: t.reshape(-1),
    lambda t, n: t.reshape(math.gcd(t.numel(), 2 + n), -1),
    lambda t, n: t.contiguous(),
    lambda t, n: t * 0.5,
    lambda t, n: t.add_(n),
    lambda t, n: t.mul_(-0.7),
    lambda t, n: t.copy_(t.flip(-1)),
    lambda t, n: t.fill_(n),
    lambda t, n: t.masked_fill_(t > 0.123, 0.5),
]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(VIEWS), st.integers(0, 99), st.integers(0, 5)),
        min_size=2,
        max_size=9,
    )
)
def test_random_views_and_writes(program):
    def function(x):
        made = [x, x * 2]
        for view, source, n in program:
            made.append(view(made[~(source % len(made))], n))
        return made[-1], torch.cat([t.flatten() for t in made])

    graph = torch.fx.Graph()
    graph.output(graph.call_function(function, (graph.placeholder("x"),)))
    call = torch._dynamo.lookup_backend("kancil")(
        torch.fx.GraphModule({}, graph), [], options={"strict": True}
    )
    torch.manual_seed(0)
    leaf, seen = noise(4, 3, 6), []
    for f, t in ((call, leaf), (function, widened(leaf))):
        pull(ys := f(x := t.permute(1, 2, 0) * 1))
        seen.append([*ys, x, t.grad])
    for pair in zip(*seen, strict=True):
        assert_close(*pair)
