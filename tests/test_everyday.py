"""The words that people bring from NumPy and PyTorch, on tensors and layers."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

from kancil import autograd, device, layer, model, models, opt, tensor

X = np.random.default_rng(0).normal(size=(4, 3, 5)).astype(np.float32)
KEYS = [
    (None, ..., None),
    [3, -1, 0],
    (slice(None), np.array([[0], [2]]), np.array([4, 1])),
    ([0, 1], slice(None), [1, 2]),
    X > 0,
    (slice(1, None), X[0] < 0),
    np.array([True, False, False, True]),
]


class Net(model.Model):
    def __init__(self):
        self.body = layer.Sequential(
            layer.Conv1d(3, 4, kernel_size=3, padding=1, padding_mode="reflect"),
            layer.BatchNorm1d(),
            layer.PReLU(),
            autograd.flatten,
        )
        self.head = layer.Linear(2)

    def forward(self, x):
        return self.head(self.body(x))

    def train_one_batch(self, x):
        self.optimizer(loss := (self.forward(x) ** 2).mean())
        return loss


def made(recorded=False, kind=Net, **options):
    net = kind()
    net.set_optimizer(opt.SGD(0.1, momentum=0.9, **options))
    net.compile([tensor.from_numpy(X)], use_graph=recorded)
    return net


def states(net):
    return {name: t.numpy() for name, t in net.get_states().items()}


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "var", "std", "argmax", "argmin"])
@pytest.mark.parametrize("options", [{}, {"axis": -2}, {"axis": 0, "keepdims": True}])
def test_reductions_are_numpys(name, options):
    actual, expected = (getattr(x, name)(**options) for x in (tensor.from_numpy(X), X))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.numpy(), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("key", KEYS)
def test_reading_and_assigning_are_numpys(key):
    x, expected = tensor.from_numpy(X), X.copy()
    np.testing.assert_array_equal(x[key].numpy(), X[key], strict=True)
    expected[key] = -X[key]
    x[key] = -x[key]
    np.testing.assert_array_equal(x.numpy(), expected)
    x[key] = expected[key] = 7
    np.testing.assert_array_equal(x.numpy(), expected)


def test_only_select_and_unbind_drop_an_axis():
    x = tensor.from_numpy(X)
    assert (x[1].shape, x.select(0, 1).shape) == ((1, 3, 5), (3, 5))
    assert [part.tolist() for part in x.unbind(1)] == X.swapaxes(0, 1).tolist()
    assert [part.shape[2] for part in x.chunk(2, 2)] == [3, 2]
    assert x.unsqueeze(-1).squeeze().flatten(1).shape == (4, 15)


def test_masks_numbers_and_ranges():
    x = tensor.from_numpy(X)
    np.testing.assert_array_equal(
        x[((x > 0) & ~(x > 1)) | (x < -1)], X[(X < -1) | (X > 0) & (X <= 1)]
    )
    assert f"{x.sum():.3f}" == f"{X.sum():.3f}"
    assert tensor.arange(1, 7, 2).tolist() == [1, 3, 5]
    assert set(tensor.randint(-2, 3, (500,)).tolist()) == {-2, -1, 0, 1, 2}
    assert autograd.sort(x, 1).indices.tolist() == X.argsort(1).tolist()


def test_assigning_into_a_slice_cannot_be_lost():
    x = tensor.from_numpy(X)
    for part in x[1:], x.select(0, 1), x.unbind(1)[0], x.chunk(2)[1]:
        with pytest.raises(RuntimeError, match="copy"):
            part[0] = 1
        own = pickle.loads(pickle.dumps(part))
        own[0] = 1
        assert (own.numpy()[0] == 1).all()


def test_float_indices_are_not_taken_for_a_mask():
    with pytest.raises(ValueError, match="as_type"):
        tensor.ones((3,))[tensor.from_numpy(np.float32([0, 2, 1]))] = 0


def test_a_multiple_of_the_rate_is_read_at_the_optimizers_step():
    net = made()
    net.optimizer.lr = opt.PolynomialDecay(0.1, 4)
    two_steps(net)
    assert float(net.optimizer.lr * 0.5 / 5) == pytest.approx(0.005)
    assert 0.04 <= net.optimizer.lr <= 0.06
    assert net.optimizer.lr == 0.05 and net.optimizer.lr != 0.1


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda: layer.Conv2D, "Conv2d"),
        (lambda: layer.CrossEntropyLoss, "SoftMaxCrossEntropy"),
        (lambda: autograd.log_sofmax, "log_softmax"),
        (lambda: tensor.ones((2,)).sum(dim=0), "axis"),
        (lambda: tensor.ones((2,)).view(2), "reshape"),
        (lambda: layer.Conv2d(4, 3, groups=2), "group"),
        (lambda: layer.Conv2d(4, 3, in_channels=2), "first input"),
        (lambda: layer.ReLU(True), "no arguments"),
        (lambda: opt.Adam(made().get_params().values(), lr=1), r"read .{,60} as \(lr"),
        (lambda: setattr(layer.BatchNorm2d(), "training", False), "eval"),
        (lambda: made().state_dict(), "get_states"),
        (lambda: models.create("resnet_34"), "resnet34"),
    ],
)
def test_a_wrong_name_gets_the_right_one(mistake, hint):
    with pytest.raises((AttributeError, TypeError, ValueError), match=rf"\b{hint}\b"):
        mistake()


def test_a_model_describes_itself():
    net = made()
    assert "0: Conv1d(" in repr(net) and "3: flatten" in repr(net)
    assert [name for name, _ in net.named_layers()][-2:] == ["body.2", "head"]
    assert net.summary().splitlines()[-3].split() == ["head", "Linear", "(4,", "2)", "42"]


def two_steps(net):
    return [net(tensor.from_numpy(X)).item() for _ in range(2)]


@pytest.mark.parametrize("recorded", [False, True])
def test_copies_train_on_as_the_original(recorded):
    two_steps(net := made(recorded))
    copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        elsewhere = pool.apply(pickle.loads, [pickle.dumps(net)])
    expected = two_steps(net)
    assert [two_steps(other) for other in (*copies, elsewhere)] == [expected] * 3


@pytest.mark.parametrize("recorded", [False, True])
def test_a_hook_sees_every_call_until_it_is_removed(recorded):
    net, seen, x = made(recorded).eval(), [], tensor.from_numpy(X)
    plain = net(x).numpy()
    handle = net.head.register_forward_hook(lambda _, xs, y: seen.append(y.numpy()) or y * 2)
    np.testing.assert_allclose([net(x).numpy() for _ in range(3)], [2 * plain] * 3, 1e-5, 1e-5)
    handle.remove()
    np.testing.assert_allclose([net(x).numpy(), *seen], [plain] * 4, 1e-5, 1e-5)
    assert len(seen) == 3


class Inheriting(Net):
    def forward(self, x):
        return super().forward(x)

    def train_one_batch(self, x):
        return super().train_one_batch(x)


class SelfCalling(Net):
    def train_one_batch(self, x):
        self.optimizer(loss := (self(x) ** 2).mean())
        return loss


class Doubled(Net):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize("kind", [Net, Inheriting, SelfCalling])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_models_own_hook_sees_the_forward_of_each_training_call(recorded, kind):
    net, doubled, seen = made(recorded, kind), made(kind=Doubled), []
    doubled.set_states(net.get_states())
    with net.register_forward_hook(lambda _, xs, y: seen.append((xs[0].shape, y.shape)) or y * 2):
        np.testing.assert_allclose(two_steps(net), two_steps(doubled), 1e-4)
    two_steps(net)
    assert seen == [(X.shape, (4, 2))] * 2


def test_a_step_that_passes_by_a_models_hook_says_so():
    class Bypassing(Net):
        def train_one_batch(self, x):
            return self.body(x)

    net = made(kind=Bypassing)
    net.register_forward_hook(print)
    with pytest.warns(RuntimeWarning, match="did not run forward"):
        net(tensor.from_numpy(X))


class Drawing(layer.Linear):
    def initialize(self, x):
        self.shift = tensor.from_numpy(np.random.rand(5)) + tensor.randn(5)
        super().initialize(x)
        self.first = layer.Linear(5)
        self.second = copy.deepcopy(self.first)

    def forward(self, x):
        return super().forward(self.second(x) * self.first(x) + self.shift)


def unmade():
    return layer.Sequential(layer.Conv1d(3, 1), layer.MultiHeadAttention(1), Drawing(2))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("order", [1, -1])
def test_copies_made_before_the_first_call_get_the_weights_of_an_uncopied_network(duplicate, order):
    def results(*nets):
        x.device.SetRandSeed(5), np.random.seed(5)
        return [net(x).numpy() for net in nets], tensor.randn(1).item(), np.random.rand()

    x, net = tensor.from_numpy(X), unmade()
    (expected,), *next_draws = results(unmade())
    ys, *draws = results(*[net, twin := duplicate(net), duplicate(twin)][::order])
    np.testing.assert_array_equal(ys, [expected] * 3)
    assert draws == next_draws
    np.testing.assert_array_equal(twin[2].first.W, twin[2].second.W)
    twin[0].initialize(x)
    assert not np.array_equal(twin[0].W, net[0].W)


@pytest.mark.parametrize("limit", [None, 1 << 30])
def test_a_target_network_starts_as_its_original_within_a_step(limit):
    class Learner(model.Model):
        def __init__(self):
            self.drop, self.online = layer.Dropout(), unmade()
            self.target = copy.deepcopy(self.online)

        def forward(self, x):
            return x

        def train_one_batch(self, x):
            x = self.drop(x)
            return self.online(x), self.drop(x), self.target(x)

    net, x = Learner(), tensor.from_numpy(X, device.create_cpu_device(threads=1))
    net.compile([x], use_graph=bool(limit), memory_limit=limit)
    online, _, target = net(x)
    np.testing.assert_allclose(online, target, 1e-5)


def test_one_layer_can_stay_in_eval_mode():
    net = made(True)
    assert net.body[1].eval() is net.body[1]
    two_steps(net)
    assert not net.body[1].running_mean.numpy().any()


@pytest.mark.parametrize(("make", "axes"), [(layer.DropPath, (1, 2, 3)), (layer.Dropout2d, (2, 3))])
def test_dropping_takes_whole_samples_or_channels(make, axes):
    x, dropping = tensor.ones((400, 3, 2, 2)), make(0.25)
    y = dropping.train()(x).numpy()
    assert not np.ptp(y, axes).any() and abs((y == 0).mean() - 0.25) < 0.08
    assert y.max() == pytest.approx(4 / 3) and dropping.eval()(x).numpy().min() == 1


def test_multi_head_attention_against_numpy():
    attend = layer.MultiHeadAttention(5)
    y = attend(tensor.from_numpy(X)).numpy()
    q, k, v = (X @ p.W.numpy() + p.b.numpy() for p in (attend.query, attend.key, attend.value))
    weights = np.exp(q[:, :, None] * k[:, None])
    mixed = (weights * v[:, None]).sum(2) / weights.sum(2)
    np.testing.assert_allclose(y, mixed @ attend.out.W.numpy() + attend.out.b.numpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("recorded", [False, True])
def test_the_moving_average_of_the_weights(recorded):
    net = made(recorded)
    average, expected = opt.EMA(net, 0.75), states(net)
    for _ in range(3):
        net(tensor.from_numpy(X))
        average.update()
        expected = {k: 0.75 * expected[k] + 0.25 * v for k, v in states(net).items()}
    own = states(net)
    with average.applied():
        for name, value in states(net).items():
            np.testing.assert_allclose(value, expected[name], 1e-5, 1e-6)
    np.testing.assert_equal(states(net), own)


@pytest.mark.parametrize("recorded", [False, True])
def test_flush_the_rate_and_the_norm(recorded):
    whole, flushed = made(recorded, clip_norm=1e9), made(recorded, accumulate=3)
    flushed.set_states(before := states(whole))
    for net in whole, flushed:
        net.optimizer.lr *= 0.5
        net(tensor.from_numpy(X))
    flushed.optimizer.flush()
    steps = [before[name] - p.numpy() for name, p in whole.get_params().items()]
    assert float(whole.optimizer.lr) == pytest.approx(0.05)
    length = np.sqrt(sum((step**2).sum() for step in steps))
    assert float(whole.optimizer.grad_norm) == pytest.approx(length / 0.05, 1e-3)
    np.testing.assert_allclose(flushed.head.W.numpy(), whole.head.W.numpy(), 1e-5, 1e-6)


@pytest.mark.parametrize("suffix", ["zip", "safetensors"])
def test_a_checkpoint_of_several_optimizers_and_text(tmp_path, suffix):
    path, nets = tmp_path / f"net.{suffix}", [made(), made()]
    named = [{"main": net.optimizer, "average": opt.EMA(net)} for net in nets]
    two_steps(nets[0])
    nets[0].save_states(path, {"note": "=é\n"}, optimizer=named[0])
    assert nets[1].load_states(path, optimizer=named[1]) == {"note": "=é\n"}
    assert two_steps(nets[0]) == two_steps(nets[1])
    np.testing.assert_equal(states(named[0]["average"]), states(named[1]["average"]))


def test_loading_a_part(tmp_path):
    source, net = made(), Net()
    net.head = layer.Linear(7)
    net.compile([tensor.from_numpy(X)])
    source.save_states(tmp_path / "net.zip")
    with pytest.raises(ValueError, match=r"head\.W"):
        net.load_states(tmp_path / "net.zip")
    net.load_states(tmp_path / "net.zip", strict=False)
    np.testing.assert_equal(states(net.body), states(source.body))
    net.body.set_states(states(other := made()), prefix="body.")
    np.testing.assert_equal(states(net.body), states(other.body))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_padding_nothing_gives_the_constant(dtype):
    y = autograd.pad(tensor.from_numpy(np.zeros((0, 2), dtype)), "constant", [1, 0, 1, 0], 7)
    assert y.numpy().dtype == dtype and y.tolist() == [[7, 7], [7, 7]]
