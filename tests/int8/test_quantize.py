"""`inference.quantize`, and its models in files."""

import copy

import numpy as np
import onnx
import pytest

from kancil import autograd, inference, layer, model, sonnx, tensor
from sonnx.helpers import model_of, node, noise, runtime

quantization = pytest.importorskip("onnxruntime.quantization")

X = noise(48, 3, 12, 12)


class Branches(model.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = layer.Conv2d(16, 3, padding=1), layer.BatchNorm2d()
        self.depthwise, self.point = layer.Conv2d(16, 3, padding=1, group=16), layer.Conv2d(16, 1)
        self.pool, self.up = layer.MaxPool2d(2, 2), layer.ConvTranspose2d(8, 2, stride=2)
        self.last, self.head = layer.Conv2d(16, 3, stride=2), layer.Linear(10)

    def forward(self, x):
        x = autograd.relu(self.norm(self.stem(x)))
        y = autograd.relu(x + self.point(autograd.relu(self.depthwise(x))))
        y = autograd.relu(self.last(autograd.cat([self.up(self.pool(y)), x], 1)))
        return self.head(autograd.flatten(autograd.globalaveragepool(y)))


def built(net, x=X):
    net.compile([tensor.from_numpy(x)], is_train=False)
    rng = np.random.default_rng(0)
    for name, t in net.get_states().items():
        if name.endswith(".W"):
            t.copy_from_numpy(rng.standard_normal(t.shape, np.float32) * t.numpy().std())
    return net


def answer(net, x=X):
    return net(tensor.from_numpy(x)).numpy()


def error(y, expected):
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def net():
    return built(Branches())


@pytest.fixture(scope="module")
def small(net):
    return inference.quantize(net, [(X[:16], np.zeros(16)), X[16:32]])


def test_it_stays_near_the_float_model_and_in_int8_throughout(net, small):
    assert error(answer(small), answer(net)) < 0.05
    assert small.explain().count("int8_conv") == 6
    assert small.explain().count("to_codes") == 1
    assert "from_codes" not in small.explain()
    assert "6 of 6 layers are int8" in small.report()
    assert [row.layer for row in small.layers][:2] == ["stem", "depthwise"]


def test_batches_and_sizes_are_free(net, small):
    x = noise(1, 3, 20, 16)
    assert error(answer(small, x), answer(net, x)) < 0.05
    np.testing.assert_array_equal(answer(small, X[:5]), answer(small)[:5])


def test_an_outlier_does_not_stretch_the_ranges(net):
    spoiled = X[:32].copy()
    spoiled[3, 0, 5, 5] = 1e4
    assert error(answer(inference.quantize(net, [spoiled])), answer(net)) < 0.05


def test_a_layer_that_int8_would_damage_stays_in_float():
    x = noise(64, 8) * np.float32([1e4] + [1] * 7)
    net = built(Dense(), x)
    net.first.W.copy_from_numpy(net.first.W.numpy() * np.float32([[1e-4]] + [[1]] * 7))
    small = inference.quantize(net, [x])
    assert [row.int8 for row in small.layers] == [False, True]
    assert error(answer(small, x), answer(net, x)) < 0.05


class Dense(model.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = layer.Linear(32), layer.Linear(12)

    def forward(self, x):
        return self.second(autograd.relu(self.first(x)))


class Gated(Dense):
    def forward(self, x):
        return self.second((self.first(x) > 0).as_type(tensor.float32)) + x[:, 1:2] * 1e-3


@pytest.mark.parametrize(("kind", "gain"), [(Dense, 0), (Gated, 1)])
def test_a_layer_whose_error_is_unknown_stays_in_float(kind, gain):
    x = noise(64, 8) * np.float32([1e4] + [1] * 7)
    net = built(kind(), x)
    net.first.W.copy_from_numpy(net.first.W.numpy() * np.float32([[1e-4]] + [[1]] * 7))
    small = inference.quantize(net, [x * gain])
    assert "first   float32  unknown" in small.report()
    assert error(answer(small, x), answer(net, x)) < 0.05


def test_labels_are_left_out_for_an_onnx_model(net):
    small = inference.quantize(sonnx.SONNXModel(sonnx.export(net, [X])), [(X, np.zeros(48))])
    assert error(small(tensor.from_numpy(X))[0].numpy(), answer(net)) < 0.05


def test_a_model_in_training_is_left_as_it_was():
    net = built(Branches()).train()
    before = {name: t.numpy() for name, t in net.get_states().items()}
    inference.quantize(net, [X[:8]])
    assert net.training and autograd.training
    np.testing.assert_equal({name: t.numpy() for name, t in net.get_states().items()}, before)


def test_onnx_runtime_and_load_agree_on_the_export(small, tmp_path):
    exported = sonnx.export(small, [X[:2]], tmp_path / "m.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert error(runtime(exported, X)[0], answer(small)) < 0.01
    loaded = inference.load(tmp_path / "m.onnx")
    np.testing.assert_array_equal(loaded(X), answer(small))
    assert loaded.net.explain().count("int8_conv") == 6


@pytest.mark.parametrize("name", ["q.zip", "q.safetensors"])
def test_a_checkpoint_needs_no_calibration(small, tmp_path, name):
    small.save_states(tmp_path / name)
    np.testing.assert_array_equal(inference.load(tmp_path / name)(X), answer(small))
    other = inference.quantize(built(Branches()), [5 * X[:4]])
    assert not np.array_equal(answer(other), answer(small))
    other.load_states(tmp_path / name)
    np.testing.assert_array_equal(answer(other), answer(small))
    np.testing.assert_array_equal(answer(copy.deepcopy(small)), answer(small))


@pytest.mark.parametrize("form", quantization.QuantFormat)
@pytest.mark.parametrize("codes", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_onnx_runtimes_quantized_files_run_in_int8(net, tmp_path, form, codes, per_channel):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"input": X}])

        def get_next(self):
            return next(self.batches, None)

    sonnx.export(net, [X], path := tmp_path / "m.onnx")
    how = {"activation_type": quantization.QuantType[codes], "per_channel": per_channel}
    quantization.quantize_static(path, path, Reader(), form, reduce_range=True, **how)
    loaded = inference.load(path)
    assert error(loaded(X), runtime(onnx.load(path), X)[0]) < 0.02
    assert loaded.net.explain().count("int8_conv") >= 5


def test_weights_of_the_full_range_sum_exactly(tmp_path):
    """ONNX Runtime is no oracle for these: without VNNI, its sums of two products saturate."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (2, 8, 5, 5), "u1"), rng.integers(-127, 128, (4, 8, 1, 1), "i1")
    scales, one = np.float32(2.0 ** -np.arange(8, 12)), np.float32(1)
    stored = {"one": one, "xz": np.uint8(100), "w": w, "ws": scales, "wz": np.zeros(4, "i1")}
    nodes = [node("QLinearConv", "x,one,xz,w,ws,wz,one,xz")]
    sonnx.save(model_of(nodes, x.shape, dtype="u1", **stored), tmp_path / "m.onnx")
    sums = np.einsum("nchw,oc->nohw", x.astype(int) - 100, w[..., 0, 0].astype(int))
    loaded, exact = inference.load(tmp_path / "m.onnx"), sums * scales[:, None, None] + 100
    assert np.abs(loaded(x) - exact.clip(0, 255)).max() <= 0.5
    assert "int8_conv" in loaded.net.explain()


def with_nan():
    x = X.copy()
    x[7, 1, 2, 3] = np.nan
    return x


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "at least one"), ([X[:0]], "at least one"), ([X, with_nan()], "batch 1 has NaN")],
)
def test_bad_calibration_is_refused(net, batches, message):
    with pytest.raises(ValueError, match=f"quantize: .*{message}"):
        inference.quantize(net, batches)


def test_nan_is_refused_and_the_model_goes_on(small):
    before = answer(small)
    with pytest.raises(ValueError, match="has NaN"):
        answer(small, with_nan())
    np.testing.assert_array_equal(answer(small), before)


def test_it_cannot_be_trained(small):
    for attempt in small.train, small.train_one_batch:
        with pytest.raises(RuntimeError, match="quantized model cannot be trained"):
            attempt()
    imported = sonnx.SONNXModel(sonnx.export(small, [X])).train()
    x = tensor.from_numpy(X)
    x.requires_grad = True
    with pytest.raises(RuntimeError, match="quantized model cannot be trained"):
        autograd.grad(imported.forward(x)[0].sum(), [x])
