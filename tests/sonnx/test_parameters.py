"""Which of a file's tensors train, and which are tied."""

import copy

import numpy as np
import pytest

from kancil import autograd, layer, model, opt, sonnx
from kancil.tensor import from_numpy as T
from sonnx.helpers import Classifier, assert_close, model_of, node, noise

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from sonnx.test_pytorch import exported  # noqa: E402

WAYS = {
    "tracing": (False, {}),
    "tracing, unfolded": (False, {"do_constant_folding": False}),
    "dynamo": (True, {}),
    "dynamo, unoptimized": (True, {"optimize": False}),
}


def assert_trains_alike(net, twin, shape):
    x, y = noise(*shape), np.arange(shape[0]) % 3
    net.set_optimizer(opt.SGD(0.3))
    net.compile([T(x)], use_graph=True)
    optimizer = torch.optim.SGD(twin.train().parameters(), 0.3)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(out := twin(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()
        assert_close(net(T(x), T(y))[0], out.detach(), 1e-4)
    sizes = sorted(p.size() for p in net.get_params().values())
    assert sizes == sorted(p.numel() for p in twin.parameters())


class Transformer(nn.Module):
    def __init__(self, weight_norm):
        super().__init__()
        self.register_buffer("mean", torch.rand(1, 4, 1, 1))
        self.register_buffer("mask", torch.ones(10, 4).tril())
        angles = torch.arange(10.0)[:, None] * torch.tensor([1, 0.1])
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1))
        self.stem = nn.Conv2d(4, 4, 1)
        self.stem = nn.utils.parametrizations.weight_norm(self.stem) if weight_norm else self.stem
        self.group, self.plain = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)
        self.affine = nn.InstanceNorm2d(4, affine=True)
        self.first = nn.Conv2d(4, 4, 1)
        self.second = copy.deepcopy(self.first)
        self.token = nn.Parameter(torch.zeros(1, 1, 4))
        self.positions = nn.Parameter(torch.rand(1, 12, 4))
        self.gate = nn.Parameter(torch.tensor(2.0))
        self.bare, self.twice = nn.LayerNorm(4, elementwise_affine=False), nn.LayerNorm(4)
        self.dense = nn.Linear(4, 4)
        self.copied, self.head = copy.deepcopy(self.dense), nn.Linear(20, 3)
        for zeroed in (self.second, self.head):
            nn.init.zeros_(zeroed.bias)

    def forward(self, x):
        x = self.plain(self.group(self.stem(x - self.mean)).tanh()).tanh()
        x = self.second(self.first(self.affine(x)).tanh()).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions[:, :10]
        x = self.twice(self.bare(x + self.waves).tanh() * self.gate + 2.0)
        x = self.copied(self.dense(self.twice(x.tanh())).tanh()) * self.mask
        a, b = x.chunk(2, -1)
        return self.head((a * b).flatten(1))


@pytest.mark.parametrize("way", WAYS)
def test_tokens_tables_and_merged_layers_train_as_in_pytorch(tmp_path, way):
    torch.manual_seed(0)
    (dynamo, options), path = WAYS[way], tmp_path / "m.onnx"
    # Folding leaves only the filter of a small weight norm, and only the slice of a table.
    twin = Transformer(weight_norm=way != "dynamo").eval()
    if way in ("tracing", "dynamo"):
        twin.positions = nn.Parameter(twin.positions[:, :10].clone())
    net = Classifier(exported(twin, (2, 4, 3, 3), path, dynamo, **options))
    if options:
        assert set(net.get_params()) == set(dict(twin.named_parameters()))
    assert {"second.weight", "affine.weight", "twice.bias"} <= set(net.get_params())
    assert_trains_alike(net, twin, (5, 4, 3, 3))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.words = nn.Parameter(torch.rand(1, 1, 4)), nn.Embedding(3, 4)
        self.head = nn.Linear(4, 3, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.words(x.argmax(2))], 1)
        return self.head(x.tanh()).mean(1)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_copies_that_the_exporter_transposed_or_spread_over_the_batch_stay_tied(tmp_path, dynamo):
    torch.manual_seed(0)
    twin, path = Tied().eval(), tmp_path / "m.onnx"
    torch.onnx.export(twin, (torch.zeros(4, 2, 3),), path, dynamo=dynamo, verbose=False)
    assert_trains_alike(Classifier(path), twin, (4, 2, 3))


class Norms(nn.Module):
    def forward(self, x):
        distance = F.pairwise_distance(x, 2 * x, eps=0)
        columns = [distance, x.norm(dim=1), x.norm(3, 1), x.std(1), F.cosine_similarity(x, x * x)]
        return torch.cat([F.normalize(x, eps=0.01), torch.stack(columns, 1)], 1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_norms_of_a_row_of_zeros_have_pytorchs_gradient(tmp_path, dynamo, training):
    x, dy = noise(3, 4) * np.float32([[1], [0], [1]]), noise(3, 9, seed=1)
    (y,) = sonnx.SONNXModel(exported(Norms(), x.shape, tmp_path / "m.onnx", dynamo)).forward(
        t := T(x)
    )
    twin = torch.tensor(x, requires_grad=True)
    Norms()(twin).backward(torch.from_numpy(dy))
    (gradient,) = autograd.grad(autograd.reduce_sum(y * T(dy)), [t])
    for actual, expected in zip(np.array(gradient), twin.grad, strict=True):
        assert_close(actual, expected, 1e-4)


def unknown_make():
    """A token, a table, a norm's gain behind CastLike and a weight-normed filter."""
    nodes = [
        node("Mul", "v,v", "squares"),
        node("ReduceSum", "squares,axes", "total"),
        node("Add", "total,eps", "safe"),
        node("Sqrt", "safe", "length"),
        node("Div", "g,length", "factor"),
        node("Mul", "v,factor", "filter"),
        node("Conv", "x,filter", "c"),
        node("Unsqueeze", "gain,one", "column"),
        node("CastLike", "column,c", "cast"),
        node("Mul", "c,cast", "scaled"),
        node("Concat", "token,scaled", "joined", axis=2),
        node("Add", "joined,table", "placed"),
        node("Add", "placed,mask", "masked"),
        node("Div", "masked,deviation"),
    ]
    shapes = {"v": (3, 2, 1), "g": (3, 1, 1), "gain": (3,), "token": (1, 3, 1), "table": (3, 5)}
    stored = {name: noise(*shape, seed=len(name)) for name, shape in shapes.items()}
    stored |= {"eps": np.float32(1e-6), "deviation": noise(3, 1), "axes": [1, 2], "one": [1]}
    return model_of(nodes, [1, 2, 4], mask=np.triu(np.full((3, 5), -1e4, "f"), 1), **stored)


def test_where_the_file_tells_nothing_what_reaches_a_layer_trains(training):
    net = sonnx.SONNXModel(unknown_make())
    loss = autograd.reduce_sum(net.forward(T(noise(1, 2, 4)))[0])
    trained = {p.name for p, gradient in autograd.backward(loss) if np.any(gradient)}
    assert trained == set(net.get_states()) == {"v", "g", "gain", "token", "table"}


def test_the_user_says_what_trains():
    net = sonnx.SONNXModel(unknown_make(), trainable={"t*": False, "token": True, "dev*": True})
    assert set(net.get_states()) == {"v", "g", "gain", "token", "deviation"}
    for keyword in ("trainable", "tied"):
        with pytest.raises(ValueError, match=f"{keyword} names 'tokn', which matches none"):
            sonnx.SONNXModel(unknown_make(), **{keyword: {"tokn": True}})
        for wrong in (["token"], {"token": "no"}):
            with pytest.raises(TypeError, match=f"{keyword} must map"):
                sonnx.SONNXModel(unknown_make(), **{keyword: wrong})


@pytest.mark.parametrize(
    ("tied", "names"),
    [
        ({}, {"W", "again", "b", "b#2"}),
        ({"W": False, "b": True}, {"W", "W#2", "again", "b"}),
        ({"W": True}, {"W", "b", "b#2"}),
    ],
)
def test_the_user_says_what_is_tied(tied, names):
    nodes = [node("Identity", "W", "again"), node("Gemm", "x,W,b", "p"), node("Gemm", "p,W,b", "q")]
    w, x = noise(3, 3), noise(2, 3)
    proto = model_of([*nodes, node("Gemm", "q,again")], [2, 3], W=w, b=np.zeros(3, "f"))
    net = sonnx.SONNXModel(proto, tied=tied)
    assert set(net.get_params()) == names
    net.get_params()["W"].copy_from_numpy(2 * w)
    readers = 3 - len(names & {"W#2", "again"})
    assert_close(net.forward(T(x))[0], x @ w @ w @ w * 2**readers)


def test_our_own_files_tell_parameters_from_constants():
    class Own(model.Model):
        def __init__(self):
            self.norm, self.shift = layer.BatchNorm1d(), T(noise(3))
            self.shift.stores_grad = True

        def forward(self, x):
            return self.norm(self.norm(x - self.shift) * T(noise(3)))

    net = Own()
    net.compile([T(noise(2, 3))])
    again = sonnx.SONNXModel(sonnx.export(net, [noise(2, 3)]))
    assert set(again.get_params()) == set(net.get_params())
    assert set(again.get_states()) == set(net.get_states())


class Standardized(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(3))
        self.register_buffer("std", torch.rand(3) + 1)
        self.log_std, self.dense = nn.Parameter(torch.rand(3)), nn.Linear(3, 3)

    def forward(self, x):
        return self.dense((x - self.mean) / self.std) * self.log_std.exp() * self.std + self.mean


def test_the_statistics_of_the_data_do_not_train_in_a_traced_file(tmp_path):
    torch.manual_seed(0)
    twin, path = Standardized(), tmp_path / "m.onnx"
    assert_trains_alike(Classifier(exported(twin, (4, 3), path, False)), twin, (4, 3))
