"""Caffe's files, against OpenCV's importer, and NumPy for what that lacks."""

import copy

import cv2
import numpy as np
import pytest

from kancil import caffe, inference, opt, sonnx, tensor
from kancil._cli import main
from kancil.caffe._schema import net_class
from oracle import convolution
from sonnx.helpers import noise, runtime

X = noise(2, 4, 9, 12)
INPUT = 'input: "x" input_shape { dim: [2, 4, 9, 12] }\n'


def layer(kind, settings="", bottoms="x", tops="y"):
    ends = [f'bottom: "{x}"' for x in bottoms.split()] + [f'top: "{x}"' for x in tops.split()]
    return f'layer {{ name: "{kind}{tops}" type: "{kind}" {" ".join(ends)} {settings} }}\n'


def conv(count, bottom="x", top="y", more="kernel_size: 3 pad: 1", kind="Convolution"):
    return layer(kind, f"convolution_param {{ num_output: {count} {more} }}", bottom, top)


def written(folder, text, start=INPUT):
    (prototxt := folder / "n.prototxt").write_text(start + text)
    net, rng = caffe.load(prototxt), np.random.default_rng(0)
    for name, t in net.get_states().items():
        t.copy_from_numpy(rng.uniform(0.5 if "var" in name else -0.4, 0.6, t.shape))
    caffe.save(net, weights := folder / "n.caffemodel")
    return (prototxt, weights) if net.get_states() else (prototxt,)


def answer(net, x=X, name="y"):
    return net(tensor.from_numpy(x))[name].numpy()


def opencv(files, x=X):
    peer = cv2.dnn.readNetFromCaffe(*map(str, files))
    peer.setInput(x)
    return peer.forward()


SCALE = layer("Scale", "scale_param { bias_term: true }", "y")
CASES = [
    conv(6, more="kernel_h: 1 kernel_w: 3 stride: 2 pad_h: 0 pad_w: 2 dilation: 2 group: 2"),
    conv(3, more="kernel_size: 4 stride: 2 pad: 1", kind="Deconvolution"),
    conv(5) + layer("BatchNorm", "", "y") + SCALE + layer("PReLU", "", "y"),
    layer("BatchNorm", "batch_norm_param { eps: 0.1 }"),
    layer("Scale", "scale_param { bias_term: true }"),
    layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }"),
    layer("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 pad: 1 }"),
    layer("Pooling", "pooling_param { pool: MAX global_pooling: true }"),
    layer("InnerProduct", "inner_product_param { num_output: 5 }") + layer("Softmax", "", "y"),
    layer("LRN", "lrn_param { local_size: 3 alpha: 0.7 }"),
    layer("LRN", "lrn_param { local_size: 3 alpha: 2 norm_region: WITHIN_CHANNEL }"),
    layer("MVN", "mvn_param { across_channels: true }"),
    layer("MVN"),
    layer("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    layer("Power", "power_param { power: 2 scale: 3 shift: 1 }"),
    layer("Exp", "exp_param { base: 2 scale: 0.5 }"),
    layer("ReLU", "relu_param { negative_slope: 0.2 }"),
    *map(layer, ["AbsVal", "BNLL", "ELU", "Sigmoid", "TanH", "Dropout", "Flatten", "Softmax"]),
    layer("Slice", "slice_param { slice_point: 1 }", "x", "a b") + layer("Concat", "", "b a"),
    conv(4, top="a") + layer("Eltwise", "eltwise_param { coeff: 2 coeff: -1 }", "a x"),
    conv(4, top="a") + layer("Eltwise", "eltwise_param { operation: MAX }", "a x"),
    conv(2, "x", "a", "kernel_size: 4") + layer("Crop", "crop_param { offset: 2 }", "x a"),
    layer("Permute", "permute_param { order: [0, 2, 3, 1] }", "x", "a")
    + layer("Reshape", "reshape_param { shape { dim: [0, -1, 2] } }", "a"),
    layer("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    layer("Interp", "interp_param { height: 13 width: 20 }"),
]


@pytest.mark.parametrize("text", CASES, ids=lambda text: text.split('"')[1])
def test_it_matches_opencv_and_exports(tmp_path, text):
    start = 'input: "x" input_dim: 2 input_dim: 4 input_dim: 9 input_dim: 12\n'
    net = caffe.load(*(files := written(tmp_path, text, start)))
    np.testing.assert_allclose(y := answer(net), opencv(files), 1e-4, 1e-5)
    np.testing.assert_allclose(runtime(sonnx.export(net, [X]), X)[0], y, 1e-4, 1e-5)


def test_ssd(tmp_path):
    def flat(name, count):
        turned = layer("Permute", "permute_param { order: [0, 2, 3, 1] }", f"{name}0", f"{name}1")
        return conv(count, "x", f"{name}0") + turned + layer("Flatten", "", f"{name}1", name)

    priors = "clip: false min_size: 3 max_size: 5 aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2]"
    found = "num_classes: 3 code_type: CENTER_SIZE keep_top_k: 20 confidence_threshold: 0.3 "
    found += (
        "share_location: true background_label_id: 0 nms_param { nms_threshold: 0.4 top_k: 50 }"
    )
    text = flat("moves", 16) + flat("scores", 12)
    text += layer("PriorBox", f"prior_box_param {{ {priors} }}", "scores0 x", "priors")
    text += layer("DetectionOutput", f"detection_output_param {{ {found} }}", "moves scores priors")
    files = written(tmp_path, text)
    ours, theirs = answer(caffe.load(*files))[0, 0], opencv(files)[0, 0]
    assert len(ours) == 40
    named = caffe.load(*files)(tensor.from_numpy(X), outputs=["moves0", "y"])
    assert [*named] == ["moves0", "y"] and np.allclose(named["y"].numpy(), ours, atol=1e-5)
    np.testing.assert_allclose(
        ours[np.argsort(ours[:, 2])], theirs[np.argsort(theirs[:, 2])], 0, 1e-4
    )


def test_three_axes_and_shared_weights(tmp_path):
    shared = 'kernel_size: [1, 3, 3] pad: [0, 1, 1] bias_term: false } param { name: "w"'
    text = conv(2, "x", "a", shared) + conv(2, "a", "y", shared)
    start = layer("Input", "input_param { shape { dim: [1, 2, 3, 4, 5] } }", "", "x")
    net = caffe.load(*written(tmp_path, text, start))
    (w,), y = (t.numpy() for t in net.get_params().values()), (x := noise(2, 2, 3, 4, 5))
    for _ in range(2):
        y = convolution.conv(y, w, padding=(0, 1, 1)).output.value
    np.testing.assert_allclose(answer(net, x), y, atol=1e-5)


def test_the_old_format_and_a_batch_norms_weight(tmp_path):
    old = 'layers { name: "fc" type: INNER_PRODUCT bottom: "x" top: "y" blobs_lr: 1 blobs_lr: 0 '
    prototxt, weights = written(tmp_path, old + "inner_product_param { num_output: 2 } }")
    message, w = net_class()(), noise(2, X[0].size)
    stored = message.layers.add(name="fc")
    stored.blobs.add(num=1, channels=1, height=2, width=X[0].size, data=w.ravel())
    stored.blobs.add(num=1, channels=1, height=1, width=2, data=[1, 2])
    weights.write_bytes(message.SerializeToString())
    net = caffe.load(prototxt, weights)
    np.testing.assert_allclose(answer(net), X.reshape(2, -1) @ w.T + [1, 2], 1e-4)
    assert [t.requires_grad for t in net.get_params().values()] == [True, False]

    files = written(tmp_path, layer("BatchNorm"))
    before, message = answer(caffe.load(*files)), net_class().FromString(weights.read_bytes())
    for blob in message.layer[0].blobs:
        blob.data[:] = [999 * x for x in blob.data]
    weights.write_bytes(message.SerializeToString())
    np.testing.assert_allclose(answer(caffe.load(*files)), before, 1e-5, 1e-6)


CLASSIFIER = CASES[2] + layer("InnerProduct", "inner_product_param { num_output: 3 }", "y", "z")
CLASSIFIER += layer("Softmax", "", "z", "p")


def test_it_trains_quantizes_and_converts(tmp_path):
    net = caffe.load(*(files := written(tmp_path, CLASSIFIER)))
    x, y = tensor.from_numpy(X), tensor.from_numpy([2, 0])
    assert main(["convert", str(files[0]), str(tmp_path / "m.onnx")]) == 0
    (p,) = (
        pytest.importorskip("onnxruntime")
        .InferenceSession(tmp_path / "m.onnx")
        .run(["p"], {"x": X})
    )
    np.testing.assert_allclose(answer(copy.deepcopy(net), name="p"), p, atol=1e-5)
    np.testing.assert_allclose(answer(inference.quantize(net, [X]), name="p"), p, atol=0.05)
    net.set_optimizer(opt.Adam(0.01))
    net.compile([x], use_graph=True)
    losses = [net(x, y)[1].item() for _ in range(60)]
    assert losses[-1] < 0.05 < losses[0]
    caffe.save(net.eval(), files[1])
    np.testing.assert_allclose(answer(net, name="p"), opencv(files), atol=1e-5)


def test_a_file_as_editors_save_it(tmp_path):
    files = written(tmp_path, CLASSIFIER)
    before = answer(caffe.load(*files), name="p")
    files[0].write_bytes(files[0].read_text().replace("\n", " # layer é\r\n\t").encode("utf-8-sig"))
    np.testing.assert_array_equal(answer(caffe.load(*files), name="p"), before)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("LSTM"), "line 2: .*LSTM.* not supported"),
        (layer("TanH") + layer("Data", "data_param { }"), "line 3: .*Data is not supported"),
        (conv(2, more="kernel_size: 1 hole: 2"), "line 2: .*hole"),
        (layer("TanH", "", "w"), "line 2: .*reads \\['w'\\]"),
        (layer("TanH", "", "x x"), "line 2: .*2 bottoms"),
        (conv(10**9), "line 2: .*limit"),
        (layer("Pooling", "pooling_param { kernel_size: 1 stride: 2 }"), "line 2: .*outside"),
        (layer("Interp", "interp_param { height: 3 }"), "line 2: .*3 and None"),
        (layer("BatchNorm", "phase: TRAIN"), "line 2: .*phase: TRAIN"),
    ],
)
def test_what_cannot_run_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"n.prototxt.*{message}"):
        written(tmp_path, text)


def test_weights_that_do_not_fit(tmp_path):
    prototxt, weights = written(tmp_path, conv(2))
    kept = caffe.load(prototxt, weights).layers["Convolutiony"].W.numpy()
    prototxt.write_text(INPUT + conv(3))
    with pytest.raises(ValueError, match=r"\(3, 4, 3, 3\), but is given \(2, 4, 3, 3\)"):
        caffe.load(prototxt, weights)
    prototxt.write_text(INPUT + conv(2) + conv(2, "y", "z"))
    with pytest.raises(ValueError, match=r"Convolutionz.*strict=False"):
        caffe.load(prototxt, weights)
    net = caffe.load(prototxt, weights, strict=False)
    np.testing.assert_array_equal(net.layers["Convolutiony"].W.numpy(), kept)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut short"):
        caffe.load(prototxt, weights)


def test_a_reshape_to_one_keeps_only_a_batch(tmp_path):
    def reshape(dims, bottom="x", top="y"):
        return layer("Reshape", f"reshape_param {{ shape {{ dim: {dims} }} }}", bottom, top)

    single = INPUT.replace("[2,", "[1,")
    for text, start, x, shape in [
        (reshape([1, 4, -1]), single, X, (2, 4, 108)),
        (reshape([1, 4, -1]), INPUT, X, (1, 4, 216)),
        (reshape([4, -1], top="a") + reshape([1, 4, -1], "a"), single, X[:1], (1, 4, 108)),
    ]:
        y = answer(caffe.load(*written(tmp_path, text, start)), x)
        np.testing.assert_array_equal(y, x.reshape(shape))


def test_a_blob_inside_a_batch_norm_is_not_its_stale_input(tmp_path):
    text = conv(2) + layer("BatchNorm", "", "y") + layer("Scale", "", "y", "z")
    with pytest.raises(ValueError, match="inside a batch norm"):
        caffe.load(*written(tmp_path, text))(tensor.from_numpy(X), outputs=["y"])


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_the_loss_follows_the_softmaxs_axis(tmp_path, axis):
    net = caffe.load(*written(tmp_path, layer("Softmax", f"softmax_param {{ axis: {axis} }}")))
    out, p = net(tensor.from_numpy(X)), np.exp(X) / np.exp(X).sum(axis, keepdims=True)
    for y in X.argmax(axis).astype("i4"), np.float32(X.max(axis, keepdims=True) == X):
        loss = net.loss(out, tensor.from_numpy(y)).item()
        assert loss == pytest.approx(-np.log(p.max(axis)).mean(), 1e-4)


def test_a_globally_pooled_classifier_takes_a_label_for_each_image(tmp_path):
    text = layer("Pooling", "pooling_param { global_pooling: true }") + layer("Softmax", "", "y")
    net, e = caffe.load(*written(tmp_path, text)), np.exp(X.max((2, 3)))
    loss = net.loss(net(tensor.from_numpy(X)), tensor.from_numpy([3, 1])).item()
    assert loss == pytest.approx(-np.log(e[[0, 1], [3, 1]] / e.sum(1)).mean(), 1e-4)


def test_too_many_weights_are_refused_before_any_is_made(tmp_path, monkeypatch):
    monkeypatch.delattr("kancil.caffe._step.parameter")
    with pytest.raises(ValueError, match=r"line 3: .*limit"):
        written(tmp_path, conv(10**4) + conv(10**4, "y", "z"))
