"""Exported models give in ONNX Runtime, and when imported again, what they gave before."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from kancil import autograd as ag
from kancil import layer, model, models, opt, sonnx, tensor
from kancil.autograd._pool import resize
from kancil.tensor import from_numpy as T
from kancil.tensor._combine import combine, exactly
from kancil.tensor._math import unary
from sonnx.helpers import assert_close, model_of, node, noise, runtime

SHAPE = (4, 7, 6)


class Function(model.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def check(net, proto, *arrays, tolerance=1e-5):
    net.eval()
    ys = net(*map(T, arrays))
    ys = ys if isinstance(ys, list | tuple) else [ys]
    for results in (runtime(proto, *arrays), sonnx.prepare(proto).run(arrays)):
        for actual, expected in zip(results, ys, strict=True):
            assert actual.dtype == np.asarray(expected).dtype
            assert_close(actual, expected, tolerance)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("lenet", {}, (1, 28, 28)),
        ("resnet18", {"small_input": True}, (3, 16, 16)),
        ("resnet50", {}, (3, 40, 40)),
        ("mobilenet_v2", {}, (3, 40, 40)),
        ("unet", {}, (3, 16, 24)),
    ],
)
def test_the_models_match_in_onnx_runtime(tmp_path, name, options, shape):
    net, x = getattr(models, name)(5, **options), T(noise(4, *shape))
    net.set_optimizer(opt.SGD(1e-3))
    net.compile([x])
    net(x, T(np.ones((4, *shape[1:]) if name == "unet" else 4, int)))
    before = {key: np.array(t) for key, t in net.get_states().items()}
    proto = sonnx.export(net, [x], tmp_path / "net.onnx")
    assert net.training
    assert onnx.load(tmp_path / "net.onnx") == proto
    onnx.checker.check_model(proto, full_check=True)
    states = sonnx.SONNXModel(proto).get_states()
    assert set(states) == set(before)
    assert all(np.array_equal(states[key], before[key]) for key in before)
    assert proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    check(net, proto, noise(5, *shape, seed=1), tolerance=1e-4)


W, V = T(noise(4, 2, 3, 2, seed=1)), T(noise(4, seed=2))
UNARY = (
    "relu sigmoid tanh softplus softsign identity abs exp sign negative reciprocal erf ceil floor "
    "round rounde sin cos atan sinh cosh asinh leakyrelu elu selu hardsigmoid swish hardswish "
    "mish gelu"
)
BOUNDED = "log sqrt asin acos atanh tan"


def ints(x):
    return (x * 5).as_type("int")


FUNCTIONS = {
    "unary": lambda x: [getattr(ag, name)(x) for name in UNARY.split()],
    "bounded": lambda x: [getattr(ag, name)(ag.sigmoid(x)) for name in BOUNDED.split()],
    "halves": lambda x: [f(ag.floor(x * 4) / 2) for f in (ag.round, ag.rounde)],
    "clip": lambda x: [ag.clip(x, -0.5, 0.7), ag.clip(x, None, 0.1), ag.acosh(x * x + 1.5)],
    "arithmetic": lambda x: [2 - x / 3, x**2, 2**x, x // 0.3, ag.max(x, -x), ag.min(x, x * x)],
    "compare": lambda x: [
        x < 0,
        x >= 0.2,
        ints(x) == ints(-x),
        ints(x) != x,
        ag._xor(x > 0, x < 1),
    ],
    "integers": lambda x: [
        ints(x) // ints(x * x + 1),
        ints(x).transpose((0, 2, 1, 3)),
        ints(x)[..., 1],
    ],
    "exact integers": lambda x: [
        ag.reduce_sum(ints(x) * ints(x * 0 + 2**20) + ints(x), [1, 2]),
        ints(x) @ ints(x).transpose((0, 1, 3, 2)),
        (ints(x) + ints(x * 0 - 2**28)) // -7,
        *(exactly(name, ints(x), ints(-x * x - 1)) for name in ("trunc_div", "mod", "fmod")),
        exactly("pow", ints(x), ints(x * 0 + 1)),
    ],
    "remainders": lambda x: [combine(name, x, b) for name in ("mod", "fmod") for b in (0.3, -0.3)],
    "halved": lambda x: [unary("half", x), unary("root", x * x)],
    "infinite logits": lambda x: ag.bce_with_logits(ag.where(x * np.inf, x, x * x > 1), x > 0),
    "repeated outputs": lambda x: (h := ag.relu(x), h, x, -x, x),
    "where": lambda x: ag.where(ag.log(x), x, x > 0),
    "prelu": lambda x: ag.prelu(x, V.reshape(4, 1, 1)),
    "sums": lambda x: [
        ag.reduce_sum(x, [1, 3], 0),
        ag.reduce_mean(x, [2]),
        ag.globalaveragepool(x),
    ],
    "batch sums": lambda x: [ag.reduce_mean(x, [0]), ag.reduce_sum(x, [0]), ag.mse_loss(x, -x)],
    "losses": lambda x: [ag.l1_loss(x, x * x), ag.bce_with_logits(x, x > 0)],
    "extremes": lambda x: [ag.reduce_max(x, [1, 2]), ag.argmin(x, 3)],
    "softmax": lambda x: [ag.softmax(x, 1), ag.softmax(x, 1, flatten=False), ag.softmax(x, 0)],
    "matmul": lambda x: [x @ x.transpose((0, 1, 3, 2)), ag.gemm(*[ag.flatten(x)] * 2, transA=1)],
    "conv": lambda x: [
        ag.conv(x, W, V, stride=2, padding=[(0, 2), (3, 1)], dilation=(2, 1), group=2),
        ag.conv(x, W, stride=(3, 4), padding="same_lower", group=2),
        ag.conv(x, T(noise(8, 1, 3, 3)), group=4),
        ag.conv(x.reshape(len(x), 2, -1), W.reshape(4, 2, 6), stride=5),
    ],
    "conv_transpose": lambda x: [
        ag.conv_transpose(x, W, V, stride=3, padding=[(1, 0), (0, 2)], output_padding=2, group=2),
        ag.conv_transpose(x, W, stride=4, padding="same_upper"),
    ],
    "pools": lambda x: [
        pool(x, kernel, stride=2, padding=padding, ceil_mode=ceil, **options)
        for kernel, padding in [(2, 0), (3, 1), (2, [(0, 1), (1, 0)]), (3, 2)]
        for ceil in (False, True)
        for pool, options in [
            (ag.max_pool, {}),
            (ag.avg_pool, {}),
            (ag.avg_pool, {"count_include_pad": True}),
        ]
    ],
    "wide padding": lambda x: [
        ag.avg_pool(x, 2, padding=3),
        ag.relu(ag.max_pool(x, 2, padding=3)),
        ag.max_pool(x, 2, stride=1, padding=2, dilation=3),
    ],
    "columns": lambda x: [
        cols := ag.im2col(x, (3, 2), stride=2, padding=[(1, 2), 0], dilation=(1, 2)),
        ag.col2im(cols, (7, 6), (3, 2), stride=2, padding=[(1, 2), 0], dilation=(1, 2)),
    ],
    "resize": lambda x: [
        resize(x, scale, size, mode, corners)
        for scale, size in [(2, None), (1.7, None), (0.5, None), (None, (10, 5))]
        for mode, corners in [("nearest", False), ("linear", False), ("linear", True)]
    ],
    "norms": lambda x: [
        ag.batch_norm(x, V, V, V, V * V, eps=0.1),
        ag.instance_norm(x, V),
        ag.group_norm(x, 2, V, -V, eps=0.1),
        ag.layer_norm(x, axis=2),
    ],
    "slices": lambda x: [x[0], x[-1], x[1:], x[:, 1:3, ::2, ::-1], x[..., 4:0:-3]],
    "pieces": lambda x: [*ag.split(x, 1, [1, 3]), *ag.split(ag.cat([x, -x]), 0, None, 2)],
    "reshapes": lambda x: [x.reshape(-1, 3), ag.tile(x, (2, 1, 2)), ag.depth_to_space(x, 2)],
    "pads": lambda x: [
        ag.pad(x, m, [0, 0, 1, 2, 0, 1, 3, 0], 2.0) for m in ("constant", "reflect")
    ],
    "indices": lambda x: [
        ag.gather(x, 2, [[0, -1], [3, 3]]),
        ag.scatter_elements(x, ag.argmax(x, 1), x[:, 0] * 2, 1),
        ag.onehot(1, ag.argmax(x, 1, 0), 4, [0.0, 2.0]),
    ],
    "reductions": lambda x: [
        x.var((2, 3)),
        x.std(1, ddof=1),
        x.max(2),
        x.argmin(1),
        x.log_softmax(1),
        ag.logsumexp(x, (1, 3)),
        ag.normalize(x),
        ag.cumsum(x, 2),
        ag.adaptive_avg_pool(x, (3, 4)),
    ],
    "orders": lambda x: [*ag.sort(x, 2), *ag.topk(x, 2, 1), ag.roll(x, 2, 3), ag.stack([x, -x], 1)],
    "picks": lambda x: [x[:, None, [2, 0]], x[:, [0, 1], [3, 3]], *x.unbind(1), *x.chunk(2, 3)],
    "powers": lambda x: [x**3, x % 0.75, (x > 0) & ~(x > 1), ag.einsum("nchw,c->nwh", x, V)],
    "sampling": lambda x: [
        ag.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), mode, padding)
        for mode, padding in [("linear", "zeros"), ("cubic", "reflection"), ("nearest", "border")]
    ],
    "more losses": lambda x: [
        ag.softmax_cross_entropy(x, x.argmin(1), reduction="none"),
        ag.focal_loss(x, x.argmin(1), reduction="none"),
        ag.dice_loss(x, x.argmin(1), reduction="sum"),
        ag.huber_loss(x, -x, reduction="none"),
        ag.bce_with_logits(x, x > 1, pos_weight=2.0, reduction="none"),
    ],
    "fills": lambda x: [x + tensor.ones(x.shape), ag.expand(V, (len(x), 4)), ag.dropout(x), x],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_op_keeps_a_dynamic_batch(name):
    net = Function(FUNCTIONS[name])
    proto = sonnx.export(net, [T(noise(1, *SHAPE))])
    onnx.checker.check_model(proto, full_check=True)
    for batch in (1, 5):
        check(net, proto, noise(batch, *SHAPE, seed=batch))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x / len(x), "a constant that Div reads"),
        (lambda x: x + T(np.arange(len(x)).reshape(-1, 1)), "a constant that"),
        (lambda x: x if len(x) > 1 else -x, "different ops for different sizes"),
        (lambda x: x if len(x) < 100 else -x, "different ops"),
        (lambda x: x[:4], "not linear"),
        (lambda x: x.reshape(4, 3), "fails for a batch of"),
        (lambda x: ag.cat(list(x)), "different ops"),
    ],
)
def test_a_batch_that_is_built_in_is_refused_unless_it_is_fixed(tmp_path, function, cause):
    net, x, path = Function(function), noise(4, 3), tmp_path / "m.onnx"
    path.write_text("older")
    with pytest.raises(ValueError, match=f"{cause}.*dynamic_batch=False"):
        sonnx.export(net, [T(x)], path)
    assert path.read_text() == "older"
    proto = sonnx.export(net, [T(x)], path, dynamic_batch=False)
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 4
    check(net, proto, x)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsampling_has_the_same_size_in_the_file_where_float32_would_round_another_way(mode):
    scales = [0.7, 0.3, 1.1, 2.3, 1 / 3, 1.005, 4.1]
    net = Function(lambda x: [resize(x, scale, None, mode, False) for scale in scales])
    for shape in [(90,), (90, 30), (10, 9, 10)]:
        x = noise(2, 1, *shape)
        check(net, sonnx.export(net, [x]), x)


def test_nothing_that_goes_in_or_comes_out_is_left_out_of_the_file():
    x = T(noise(2, 3))
    with pytest.raises(TypeError, match="input of type SimpleNamespace"):
        sonnx.export(Function(lambda a, b: a + b.mask), [x, SimpleNamespace(mask=x)])
    net = Function(lambda a, b: a * net.kept)
    net.kept = T(noise(2, 3))
    with pytest.raises(ValueError, match="reads input 1 from elsewhere"):
        sonnx.export(net, [x, net.kept])
    for result in (lambda a: (a, SimpleNamespace(loss=-a)), lambda a: (len(a), a)):
        with pytest.raises(ValueError, match="which the file would lack"):
            sonnx.export(Function(result), [x])


def test_several_inputs_of_which_some_follow_the_batch():
    net = Function(lambda a, b, table, index: (a * b + ag.gather(table, 0, index), b))
    a = T(noise(2, 3))
    proto = sonnx.export(net, [a, a, noise(5, 3), np.array([0, 1])])
    assert [v.name for v in proto.graph.output] == ["output0", "output1"]
    check(net, proto, noise(3, 3), noise(3, 3, seed=1), noise(5, 3), np.array([4, 0, 2], np.int32))


def test_random_numbers_are_drawn_by_the_runtime():
    net = Function(lambda x: x + tensor.Tensor(x.shape).gaussian(3, 2))
    (y,) = runtime(sonnx.export(net, [noise(1, 1000)]), np.zeros((20, 1000), np.float32))
    assert (y.mean(), y.std()) == pytest.approx((3, 2), abs=0.1)


def test_metadata_stays_text(tmp_path):
    metadata = {"classes": json.dumps(["007", "kucing 猫", "a,b"], ensure_ascii=False), "empty": ""}
    sonnx.export(layer.ReLU(), [noise(1, 2)], tmp_path / "m.onnx", metadata=metadata)
    assert sonnx.prepare(tmp_path / "m.onnx").metadata == metadata
    with pytest.raises(TypeError, match="str to str"):
        sonnx.export(layer.ReLU(), [noise(1, 2)], metadata={"classes": ["a"]})


class Doubling(ag.Operator):
    def forward(self, x):
        return x * 2


def test_dynamic_axes_leave_a_length_free():
    net = layer.Sequential(
        layer.Conv1d(4, 3, stride=2, padding=1, padding_mode="reflect"),
        lambda x: x.swapaxes(1, 2),
        layer.MultiHeadAttention(2),
        lambda x: x.flatten(1),
    ).eval()
    net(x := T(noise(2, 3, 10)))
    proto = sonnx.export(net, [x], dynamic_axes={"input": {2: "length"}})
    assert proto.graph.input[0].type.tensor_type.shape.dim[2].dim_param == "length"
    for shape in (1, 3, 10), (3, 3, 37), (2, 3, 4):
        check(net, proto, noise(*shape))


def test_a_length_that_is_built_in_is_refused():
    with pytest.raises(ValueError, match=r"'length' cannot be left free.*dynamic_axes"):
        net, free = Function(lambda x: x / x.shape[1]), {"input": {1: "length"}}
        sonnx.export(net, [T(noise(2, 8))], dynamic_axes=free)


COUNT = T(np.zeros(1))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: Doubling()(x)[0], "Operator"),
        (lambda x: x * x.l1(), "values on the host"),
        (lambda x: (COUNT.copy_data(COUNT + 1), x), "changes a tensor"),
        (lambda x: ag.softmax_cross_entropy(x, x), "cross-entropy with soft targets"),
    ],
)
def test_what_onnx_cannot_express_is_named(function, cause):
    with pytest.raises(NotImplementedError, match=cause):
        sonnx.export(Function(function), [noise(2, 3)])
    assert COUNT.item() == 0


def test_to_onnx_keeps_its_list_takes_the_name_and_spells_equal(training):
    a, b = np.array([1, 2, 3], np.float32), np.array([1, 0, 3], np.float32)
    x, y = T(a), T(b)
    inputs = [x, y, T(a), "surplus"]
    proto = sonnx.to_onnx(inputs, [ag.equal(x, y) + x * 3], model_name="mine")
    assert (len(inputs), proto.graph.name) == (4, "mine")
    assert "Equal" in {node.op_type for node in proto.graph.node}
    assert runtime(proto, b, b)[0].tolist() == [4, 1, 10]


def test_to_onnx_writes_pads_in_onnx_order_even_after_backward(training):
    conv, x = layer.Conv2d(3, 2, padding=(0, 1, 2, 3)), T(noise(2, *SHAPE))
    y = ag.relu(conv(x))
    assert len(list(ag.backward(ag.reduce_sum(y)))) == 2
    proto = sonnx.to_onnx([x], [y])
    assert [a.ints for a in proto.graph.node[0].attribute if a.name == "pads"] == [[0, 2, 1, 3]]
    other = noise(2, *SHAPE, seed=1)
    assert_close(runtime(proto, other)[0], ag.relu(conv(T(other))))


def test_to_onnx_needs_the_tape_and_says_what_it_cannot_see():
    net = Function(layer.Sequential(layer.Conv2d(4, 3), layer.BatchNorm2d(activation="relu")))
    x = T(noise(2, 3, 8, 8))
    net.eval()
    with pytest.raises(ValueError, match=r"enable_grad\(\), or use sonnx.export"):
        sonnx.to_onnx([x], [net(x)])
    with ag.enable_grad():
        check(net, sonnx.to_onnx([x], [net(x)]), noise(2, 3, 8, 8, seed=1))
        with pytest.raises(ValueError, match="neither among the inputs nor a parameter"):
            sonnx.to_onnx([x], [x + T(noise(8))])
        with pytest.raises(ValueError, match="would hold it as a constant"):
            sonnx.to_onnx([x], [x * x.as_type("int").as_type("float")])
    net.train()
    y = net.forward(x)
    with pytest.raises(ValueError, match="batch norm ran in training mode"):
        sonnx.to_onnx([x], [y])


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: 1 - x, lambda x: (x > 0.5) * x])
def test_to_onnx_takes_numbers(training, function):
    x, other = T(noise(2, 3)), noise(2, 3, seed=1)
    assert_close(runtime(sonnx.to_onnx([x], [function(x)]), other)[0], function(other))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * ag.reduce_sum(x, keepdims=0).data,
        lambda x: x * T(noise(2, 3)),
        lambda x: x + tensor.Tensor(data=noise(2, 3), requires_grad=False),
        lambda x: x + tensor.Tensor(data=2.0, requires_grad=False),
        lambda x: ag.gather(x, 1, ag.argmax(x, 1, 0)),
        lambda x: ag.where(x, -x, x > 0),
        ag.dropout,
    ],
)
def test_to_onnx_builds_in_nothing_that_may_change(training, function):
    x = T(noise(2, 3))
    with pytest.raises(ValueError, match="would hold it as a constant"):
        sonnx.to_onnx([x], [function(x)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ag.pad(x, "constant", [0, 1, 0, 2], 3.0),
        lambda x: ag.pad(x, "reflect", [0, 1, 0, 2]),
        lambda x: ag.gather(x, 1, [2, 0]),
        lambda x: ag.scatter_elements(x, [[1], [0]], [[5.0], [6.0]], 1),
        lambda x: ag.where(x, -x, [True, False, True]),
        lambda x: ag.tile(x, [2, 2]),
        ag.layer_norm,
    ],
)
def test_to_onnx_stores_the_constants_that_an_op_is_given_as_lists(training, function):
    x, other = T(noise(2, 3)), noise(2, 3, seed=1)
    assert_close(runtime(sonnx.to_onnx([x], [function(x)]), other)[0], function(T(other)))


def test_to_onnx_stores_frozen_parameters_and_buffers(training):
    dense, x, other = layer.Linear(4), T(noise(2, 3)), noise(2, 3, seed=1)
    dense(x)
    dense.W.requires_grad = dense.b.stores_grad = False
    dense.register_buffer("shift", T(noise(4)))
    proto = sonnx.to_onnx([x], [dense(x) + dense.shift])
    assert_close(runtime(proto, other)[0], dense(T(other)) + dense.shift)


def test_to_onnx_stores_the_constants_of_an_imported_model(training):
    nodes = [
        node("Sub", "x,mean", "a"),
        node("Shape", "x", "s"),
        node("Expand", "mean,s", "spread"),
        node("Div", "a,spread", "b"),
        node("Where", "mask,a,b", "c"),
        node("Gather", "c,order", axis=1),
    ]
    proto = model_of(nodes, [2, 3], mean=noise(3, seed=2), mask=[True, False, True], order=[2, 1])
    x, other = T(noise(2, 3)), noise(2, 3, seed=1)
    again = sonnx.to_onnx([x], sonnx.SONNXModel(proto).forward(x))
    assert_close(runtime(again, other)[0], runtime(proto, other)[0])


def test_momentum_is_written_as_onnx_counts_it_and_no_parameter_is_gained():
    net = layer.Sequential(layer.BatchNorm2d(momentum=0.25), layer.GroupNorm(2))
    x = T(noise(2, *SHAPE))
    for _ in range(2):
        proto = sonnx.export(net, [x])
        assert [a.f for a in proto.graph.node[0].attribute if a.name == "momentum"] == [0.75]
        net = sonnx.SONNXModel(proto)
        assert set(net.get_params()) == {"0.scale", "0.bias", "1.scale", "1.bias"}
