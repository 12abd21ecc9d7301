"""Imported models as Models, SINGA's interface to them, and what ONNX's own cases leave out."""

import copy
import cProfile
import itertools
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from kancil import autograd, device, layer, model, opt, sonnx, tensor
from kancil.sonnx._steps import Step
from kancil.tensor import from_numpy as T
from sonnx.helpers import (
    Classifier,
    assert_as_runtime,
    assert_close,
    model_of,
    node,
    noise,
    replayed_kernels,
    runtime,
)


def network(batch="n", **norm):
    """It flattens by arithmetic on shapes, as exporters do."""
    nodes = [
        node("Conv", "x,conv.W", "c", name="first", pads=[1, 1, 1, 1]),
        node("BatchNormalization", "c,scale,bias,mean,var", "b", **norm),
        node("Relu", "b", "r"),
        node("Shape", "r", "shape"),
        node("Gather", "shape,first", "n"),
        node("Concat", "n,rest", "flat", axis=0),
        node("Reshape", "r,flat", "f"),
        node("Gemm", "f,fc.W,fc.b", transB=1),
    ]
    weights = {"conv.W": noise(4, 2, 3, 3), "fc.W": noise(3, 100) / 10, "fc.b": noise(3)}
    weights |= {
        name: noise(4, seed=i) ** 2 for i, name in enumerate(["scale", "bias", "mean", "var"])
    }
    return model_of(nodes, [batch, 2, 5, 5], first=[0], rest=[-1], **weights)


X, Y = noise(6, 2, 5, 5), np.arange(6) % 3


def test_a_grouped_convolution_and_a_ceil_mode_pool_import_and_train():
    pool = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    nodes = [node("Conv", "x,W", "c", group=3), node("AveragePool", "c", **pool)]
    net = sonnx.SONNXModel(model_of(nodes, [1, 6, 5, 5], W=np.ones((6, 2, 1, 1), np.float32)))
    (y,) = net.forward(T(np.ones((1, 6, 5, 5))))
    np.testing.assert_array_equal(y, np.full((1, 6, 3, 3), 2, np.float32), strict=True)
    with autograd.enable_grad():
        opt.SGD(0.1)(autograd.reduce_sum(y))
    np.testing.assert_allclose(net.get_params()["W"], 1 - 0.1 * 9, rtol=1e-5)


def test_weights_are_registered_and_constants_are_not():
    net = sonnx.SONNXModel(network())
    assert set(net.get_params()) == {"conv.W", "scale", "bias", "fc.W", "fc.b"}
    assert set(net.get_states()) - set(net.get_params()) == {"mean", "var"}
    assert all(p.name == name and p.stores_grad for name, p in net.get_params().items())

    nodes = [
        node("Sub", "x,mean", "a"),
        node("Mul", "a,half", "b"),
        node("Transpose", "W", "Wt"),
        node("MatMul", "b,Wt", "c"),
        node("Add", "bias,c", "d"),
        node("Add", "d,grid"),
    ]
    weights = {"mean": noise(3), "half": np.float32(0.5), "W": noise(4, 3), "bias": noise(4)}
    net = sonnx.SONNXModel(model_of(nodes, [2, 3], grid=noise(2, 4), **weights))
    assert set(net.get_states()) == {"W", "bias"}


def test_shared_weights_stay_tied_unless_an_exporter_merged_them():
    nodes = [
        node("Gemm", "x,W,zeros", "a"),
        node("BatchNormalization", "a,ones,zeros,zeros,ones", "b"),
        node("Gemm", "b,W"),
    ]
    weights = {"W": noise(3, 3), "zeros": np.zeros(3, "f"), "ones": np.ones(3, "f")}
    proto = model_of(nodes, ["n", 3], **weights)
    net = sonnx.SONNXModel(proto)
    assert set(net.get_params()) == {"W", "zeros", "zeros#2", "ones"}
    assert set(net.get_states()) - set(net.get_params()) == {"zeros#3", "ones#2"}
    assert_as_runtime(proto, noise(2, 3))


def test_every_use_of_a_weight_follows_its_training():
    nodes = [node("Gemm", "x,W"), node("Neg", "W", "z"), node("Shape", "b", "s")]
    nodes += [node("Gemm", "x,W,b", "w")]
    proto = model_of(nodes, [2, 3], outputs="y,z,s,w", W=noise(3, 3), b=np.zeros(3, "f"))
    net = sonnx.SONNXModel(proto)
    assert set(net.get_params()) == {"W", "b"}
    net.get_params()["W"].set_value(2)
    assert (np.array(net.forward(T(noise(2, 3)))[1]) == -2).all()


def test_batch_norm_takes_epsilon_and_momentum_from_the_file():
    proto = network(epsilon=0.5, momentum=0.8)
    assert_as_runtime(proto, X)
    net = sonnx.SONNXModel(proto)
    before = net.sg_ir.states["mean"]
    _, c = net.forward(T(X), aux_output=["c"])
    assert_close(net.get_states()["mean"], 0.8 * before + 0.2 * np.mean(c, (0, 2, 3)))


def test_batch_norm_with_computed_statistics_keeps_using_them_in_training():
    nodes = [node("Abs", "v", "var"), node("BatchNormalization", "x,v,v,v,var")]
    proto, x = model_of(nodes, [4, 3], v=noise(3)), noise(4, 3)
    assert_close(sonnx.SONNXModel(proto).forward(T(x))[0], runtime(proto, x)[0])


def test_a_dynamic_batch_is_recorded_fused_and_trained_as_in_eager_mode():
    eager = Classifier(network())
    recorded = copy.deepcopy(eager)
    for net in (eager, recorded):
        net.set_optimizer(opt.SGD(0.002, 0.9))
        net.compile([T(X)], use_graph=net is recorded)
        losses = [net(T(X[:n]), T(Y[:n]))[1].item() for n in (6, 4, 6, 4, 6)]
        assert losses[-1] < losses[0]
        net.eval()
    for name, state in eager.get_states().items():
        assert_close(recorded.get_states()[name], state)
    kernels = {kernel for kernel, *_ in replayed_kernels(recorded, X)}
    assert kernels - {"reorder", "reshape"} == {"conv", "matmul"}
    assert_close(runtime(sonnx.export(recorded, [T(X)]), X[:5])[0], eager(T(X[:5]))[0])


class NewHead(sonnx.SONNXModel):
    def __init__(self):
        super().__init__(network())
        self.fc = layer.Linear(7)

    def forward(self, x):
        return self.fc(super().forward(x, last_layers=-1)[0])


def test_a_new_head_may_take_the_old_ones_name_and_survives_a_checkpoint(tmp_path):
    first, second = NewHead(), NewHead()
    for net in (first, second):
        net.compile([T(X)], is_train=False)
    assert first.get_params()["fc.W"].shape == (100, 7)
    assert first.get_params()["sg_ir.fc.W"].shape == (3, 100)
    first.get_states()["mean"].set_value(0.25)
    first.save_states(tmp_path / "net.zip")
    second.load_states(tmp_path / "net.zip")
    np.testing.assert_array_equal(first(T(X)), second(T(X)))


def test_inside_another_model_it_follows_the_mode_the_names_and_the_device():
    class Outer(model.Model):
        def __init__(self):
            self.backbone = sonnx.SONNXModel(network())

        def forward(self, x):
            return self.backbone(x)[0]

    net, dev = Outer(), device.create_cpu_device(threads=1)
    net.compile([T(X, dev)], is_train=False)
    assert_close(net(T(X, dev)), runtime(network(), X)[0])
    weight = net.get_params()["backbone.conv.W"]
    assert (weight.name, weight.device) == ("backbone.conv.W", dev)


def test_dropout_follows_the_mode_of_a_model_and_the_file_in_a_backend(training):
    proto, x = model_of([node("Dropout", "x", ratio=0.25)], [4000], opset=10), np.ones(4000)
    assert (sonnx.prepare(proto).run([x])[0] == 1).all()
    y = np.array(sonnx.SONNXModel(proto).forward(T(x))[0])
    assert (np.mean(y == 0), y.max()) == pytest.approx((0.25, 4 / 3), abs=0.03)


def test_singas_rep(training):
    rep = sonnx.prepare(network(), device=device.get_default_device(), unknown=1)
    assert isinstance(rep, onnx.backend.base.BackendRep)
    assert issubclass(sonnx.SingaBackend, onnx.backend.base.Backend)
    assert rep.inputs == [("x", TensorProto.FLOAT, ("n", 2, 5, 5))]
    assert (rep.outputs[0].name, rep.layers[0][0].name, rep.is_graph) == ("y", "first", False)
    y, flat = rep.run([X], aux_output=["flat"])
    assert_close(y, runtime(network(), X)[0])
    assert flat.tolist() == [6, -1]
    rep.is_graph = True
    gradients = autograd.backward(autograd.reduce_sum(rep.run([T(X)])[0]))
    assert {p.name for p, _ in gradients} == {"conv.W", "scale", "bias", "fc.W", "fc.b"}


@pytest.mark.parametrize(("last", "expected"), [(0, -2), (1, 2), (2, 0.5), (-1, 2), (-2, -2)])
def test_last_layers_counts_from_either_end(last, expected):
    nodes = [node("Neg", "x", "a"), node("Abs", "a", "b"), node("Reciprocal", "b")]
    assert sonnx.prepare(model_of(nodes, [1])).run([[2.0]], last_layers=last) == [expected]


def test_one_node_alone(training):
    (y,) = sonnx.run_node(node("Greater", "a,b"), [np.array([1, 5]), np.array([2, 2])])
    np.testing.assert_array_equal(y, np.array([False, True]), strict=True)
    x = noise(2, 3, 4)
    for options, axes in (({}, (1, 2)), ({"opset_version": 13}, 2)):
        assert_close(
            sonnx.run_node(node("Softmax", "x"), [x], **options)[0],
            np.exp(x) / np.exp(x).sum(axes, keepdims=True),
        )
    t = T(x)
    (y,) = sonnx.get_op(node("Mul", "a,a"))(t, t)
    assert_close(autograd.grad(y, [t])[0], 2 * x)


def test_an_output_never_shares_storage_with_an_input():
    net, x = sonnx.SONNXModel(model_of([node("Identity", "x")], [2])), T([1.0, 2.0])
    net.forward(x)[0].set_value(0)
    assert tensor.to_numpy(x).tolist() == [1, 2]


def test_dtypes_are_restored_and_integers_divide_toward_zero():
    kinds = ["BOOL", "UINT8", "INT8", "INT64", "DOUBLE"]
    nodes = [
        node("Cast", "x", kind, to=getattr(TensorProto, kind)) for kind in kinds[::3] + kinds[4:]
    ]
    nodes += [node("Cast", "INT64", kind, to=getattr(TensorProto, kind)) for kind in kinds[1:3]]
    nodes += [node("Div", "INT64,d", "quotient"), node("Mod", "INT64,d", "rest")]
    nodes += [node("Abs", "odd", "size"), node("Add", "INT64,one", "odd")][::-1]
    proto = model_of(
        nodes, [5], outputs=",".join([*kinds, "quotient", "rest", "size"]), d=-2, one=1
    )
    x = np.array([-7.9, 0, 0.5, 301, -(2**30)], np.float32)
    for actual, expected in zip(sonnx.prepare(proto).run([x]), runtime(proto, x), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([X, X], {}, "takes 1 inputs"),
        ({"image": X}, {}, r"takes the inputs \['x'\]"),
        ([X[..., :4]], {}, r"'x' has shape \('n', 2, 5, 5\), not \(6, 2, 5, 4\)"),
        ([X], {"aux_output": ["nope"]}, "nope"),
        ([X], {"last_layers": -8}, "last_layers must be from -7 to 7"),
    ],
)
def test_bad_calls(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        sonnx.prepare(network()).run(inputs, **options)


WINDOWS = {"pads": [0, 1, 2, 1], "strides": [2, 1]}
OLD_AND_ODD = [
    (9, node("Conv", "x,W", dilations=[1, 2], **WINDOWS)),
    (19, node("ConvTranspose", "x,W", **WINDOWS)),
    (10, node("MaxPool", "x", kernel_shape=[3, 2], ceil_mode=1, dilations=[1, 2], **WINDOWS)),
    (19, node("AveragePool", "x", kernel_shape=[3, 2], count_include_pad=1, **WINDOWS)),
    (
        19,
        node(
            "AveragePool",
            "x",
            kernel_shape=[3, 2],
            count_include_pad=1,
            dilations=[2, 2],
            **WINDOWS,
        ),
    ),
    (9, node("Pad", "x", pads=[0, 0, 1, 2, 0, 0, 3, -1], value=2.0)),
    (9, node("Slice", "x", starts=[1, -3], ends=[2**62, -1], axes=[2, 3])),
    (9, node("Clip", "x", min=-0.5)),
    (9, node("Upsample", "x,scales", mode="linear")),
    (7, node("Upsample", "x", scales=[1.0, 1.0, 2.0, 3.0])),
    (10, node("Resize", "x,scales")),
    (11, node("Softmax", "x")),
    (11, node("LogSoftmax", "x", axis=2)),
    (11, node("ReduceSum", "x", axes=[-1, 1], keepdims=0)),
    (11, node("Unsqueeze", "x", axes=[-1, 1])),
    (11, node("Split", "x", "y,z", axis=2, split=[2, 5])),
    (11, node("Unsqueeze", "x", axes=[2, 1])),
    (13, node("LRN", "x", size=3, alpha=0.5)),
]


@pytest.mark.parametrize(("opset", "only"), OLD_AND_ODD, ids=lambda v: getattr(v, "op_type", v))
def test_older_opsets_and_uneven_pads(opset, only):
    stored = {"W": noise(3, 3, 3, 2), "scales": np.array([1, 1, 2, 1.5], "f")}
    stored = {name: value for name, value in stored.items() if name in only.input}
    assert_as_runtime(model_of([only], [2, 3, 7, 6], opset=opset, **stored), noise(2, 3, 7, 6))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_scales_and_sizes(mode):
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    targets = [("x,,t", np.array([1, 1, 2, 0.7], "f")), ("x,,,t", [2, 3, 1, 13])]
    for transform, (inputs, target) in itertools.product(transforms, targets):
        only = node("Resize", inputs, mode=mode, coordinate_transformation_mode=transform)
        assert_as_runtime(model_of([only], [2, 3, 7, 10], t=target), noise(2, 3, 7, 10))


def test_local_functions_are_inlined():
    proto = model_of([node("Neg", "x")], [3])
    proto.graph.node[0].CopyFrom(node("Twice", "x", domain="mine"))
    proto.opset_import.append(helper.make_opsetid("mine", 1))
    body = [node("Add", "a,a", "b")]
    proto.functions.append(
        helper.make_function("mine", "Twice", ["a"], ["b"], body, proto.opset_import[:1])
    )
    assert sonnx.prepare(proto).run([[1.0, 2, 3]])[0].tolist() == [2, 4, 6]


@pytest.mark.parametrize(("opset", "length"), [(18, 2), (20, 2), (21, 6)])
def test_group_normalization_has_weights_for_groups_and_later_for_channels(opset, length):
    only = node("GroupNormalization", "x,scale,bias", num_groups=2)
    stored = {"scale": noise(length), "bias": noise(length, seed=1)}
    assert_as_runtime(model_of([only], [2, 6, 3, 3], opset=opset, **stored), noise(2, 6, 3, 3))


@pytest.mark.parametrize("source", ["x", "c"], ids=["computed", "constant"])
@pytest.mark.parametrize(
    ("parts", "options"),
    [(3, {}), ([1, 4, 2], {}), (None, {}), (None, {"keepdims": 0}), (1, {"axis": -1})],
)
def test_sequences(source, parts, options):
    nodes = [
        node("SplitToSequence", source + ",parts" * bool(parts), "s", **{"axis": 1, **options}),
        node("SequenceAt", "s,last", "end"),
        node("SequenceLength", "s", "count"),
        node("SequenceErase", "s,one", "fewer"),
        node("SequenceInsert", "fewer,end,last", "more"),
        node("Identity", "more", "same"),
        node("ConcatFromSequence", "same", "joined", axis=1),
        node("SequenceEmpty", "", "none"),
        node("SequenceInsert", "none,end", "single"),
        node("SequenceAt", "single,last", "again"),
        node("SequenceConstruct", "end,again", "pair"),
        node("ConcatFromSequence", "pair", "stacked", axis=-1, new_axis=1),
    ]
    stored = {"c": noise(2, 7, 3, seed=1), "parts": parts or 0, "one": 1, "last": -1}
    proto = model_of(nodes, [2, 7, 3], outputs="end,count,joined,stacked", **stored)
    assert_as_runtime(proto, noise(2, 7, 3))
    with pytest.raises(NotImplementedError, match="sequences"):
        sonnx.prepare(proto).run([noise(2, 7, 3)], aux_output=["s"])


def test_a_position_outside_a_sequence_is_named():
    nodes = [node("SplitToSequence", "x", "s"), node("SequenceAt", "s,at")]
    with pytest.raises(ValueError, match="position must be from -2 to 1"):
        sonnx.prepare(model_of(nodes, [2], at=2)).run([noise(2)])


def python_lines(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("op", ["Add", "Sub", "MatMul"])
@pytest.mark.parametrize("value", [np.ones(2, "f"), noise(2)], ids=["merged", "tied"])
def test_work_is_linear_in_the_readers_of_an_initializer(monkeypatch, op, value):
    # Searching a list of steps is work that no line of Python shows.
    monkeypatch.setattr(Step, "__eq__", lambda a, b: a is b, raising=False)

    def work(count):
        names = ["x", *(f"v{i}" for i in range(count - 1)), "y"]
        nodes = [node(op, f"{a},w", b) for a, b in itertools.pairwise(names)]
        proto = model_of(nodes, [1, 2], w=np.stack([value, value]) if op == "MatMul" else value)
        return python_lines(lambda: sonnx.SONNXModel(proto).forward(T(noise(1, 2))))

    work(2)
    assert work(240) < 4.1 * work(60)


@pytest.mark.parametrize("batch", ["n", 1])
def test_a_step_is_recorded_once_for_each_batch(batch):
    net = Classifier(network(batch))
    net.set_optimizer(opt.SGD(0.01))
    net.compile([T(X[:1])], use_graph=True)
    for count in (6, 4):
        net(T(X[:count]), T(Y[:count]))
    with cProfile.Profile() as profile:
        for count in (6, 4, 6):
            net(T(X[:count]), T(Y[:count]))
    called = {getattr(entry.code, "co_qualname", "") for entry in profile.getstats()}
    assert "Model.__call__" in called
    assert "SingaRep.run" not in called
