"""Darknet's files, against OpenCV's importer, and NumPy for what that lacks."""

import contextlib
import struct

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kancil import autograd, darknet, inference, model, opt, sonnx, tensor
from sonnx.helpers import noise, runtime

NET = "[net] width=24 height=16 channels=3 "
ANCHORS = "anchors=3,4,6,5,9,12,20,14 num=4 classes=2 "


def conv(filters, size=3, stride=1, activation="leaky", more="batch_normalize=1"):
    options = f"filters={filters} size={size} stride={stride} pad=1 activation={activation}"
    return f"[convolutional] {options} {more} "


def head(filters=14, activation="linear"):
    return conv(filters, 1, 1, activation, "")


V3 = (
    f"{conv(8)} [maxpool] size=2 stride=2 {conv(8, 3, 2)} {conv(8, 1)} [shortcut] from=-2 "
    f"activation=linear [maxpool] size=2 stride=1 {head()} [yolo] mask=2,3 {ANCHORS} "
    f"[route] layers=-3 [upsample] stride=2 [route] layers=-1,1 {head()} [yolo] mask=0,1 {ANCHORS}"
)
NETWORKS = {
    "v2": f"{conv(8)} [reorg] stride=2 {head(28)} [region] softmax=1 coords=4 {ANCHORS}",
    "v3": V3,
    "v4": f"{conv(8, 3, 2, 'mish')} [route] layers=-1 groups=2 group_id=1 "
    f"[maxpool] size=5 stride=1 {head()} [yolo] mask=0,1 scale_x_y=1.2 {ANCHORS}",
    "v7": f"{conv(8, 3, 2, 'swish')} {head(14, 'logistic')} [yolo] mask=1,2 scale_x_y=2 "
    f"new_coords=1 {ANCHORS}",
    "gated": f"{conv(8)} {conv(8, more='groups=8')} [avgpool] {head(8, 'logistic')} "
    f"[scale_channels] from=-3 {head(8, 'logistic')} [sam] from=-2 [maxpool] size=3 stride=2",
    "classifier": f"{conv(4, 3, 2, 'relu')} [dropout] probability=.5 [connected] output=7 "
    "activation=linear [softmax] groups=1",
}


def written(folder, layers):
    """A .cfg, and weights with some variances so small that the epsilon shows."""
    (cfg := folder / "n.cfg").write_text("\n".join((NET + layers).split()))
    net, rng = darknet.load(cfg), np.random.default_rng(0)
    for name, t in net.get_states().items():
        t.copy_from_numpy(rng.normal(0, 0.2, t.shape))
        if name.endswith(("running_var", "scale")):
            t.copy_from_numpy(np.resize([1, 0.5, 2e-5 if "var" in name else 3e-3], t.shape))
    darknet.save(net, weights := folder / "n.weights")
    return cfg, weights


def answer(net, x):
    y = net(tensor.from_numpy(x))
    return np.concatenate([t.numpy() for t in y], 1) if isinstance(y, list) else y.numpy()


X = np.abs(noise(2, 3, 16, 24))


@pytest.mark.parametrize("name", NETWORKS)
def test_it_matches_opencv_and_exports(tmp_path, name):
    cfg, weights = written(tmp_path, NETWORKS[name])
    peer, net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights)), darknet.load(cfg, weights)
    peer.setInput(X[:1])
    expected, y = np.concatenate(peer.forward(peer.getUnconnectedOutLayersNames())), answer(net, X)
    exported = np.concatenate(runtime(sonnx.export(net, [X[:1]]), X), 1)
    np.testing.assert_allclose(exported, y, 1e-4, 1e-5)
    if name[0] == "v":  # OpenCV multiplies by the objectness, and drops low scores
        y[0, :, 5:] *= y[0, :, 4:5] * (expected[:, 5:] > 0)
    np.testing.assert_allclose(y[0].ravel(), expected.ravel(), 1e-4, 1e-5)


def test_layers_that_opencv_lacks(tmp_path):
    local = "[local] size=3 stride=2 pad=1 filters=2 activation=ramp"
    net = darknet.load(*written(tmp_path, f"[crop] crop_height=4 crop_width=4 {local}"))
    x = np.pad(2 * X[:, :, 6:10, 10:14] - 1, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.stack(
        [x[:, :, i : i + 3, j : j + 3].reshape(2, -1) for i in (0, 2) for j in (0, 2)]
    )
    values = np.fromfile(tmp_path / "n.weights", "f4", offset=20)
    y = np.einsum("pfk,pnk->nfp", values[8:].reshape(4, 2, 27), windows).reshape(2, 8) + values[:8]
    np.testing.assert_allclose(answer(net, X).reshape(2, 8), y * (0.1 + (y > 0)), atol=1e-5)

    layers = f"[dropout] {conv(5, 3, 2)}"
    y = answer(darknet.load(*written(tmp_path, layers)), X)
    y[:, :3] += X[..., ::2, ::2]
    net = darknet.load(*written(tmp_path, layers + "[shortcut] from=0"))
    np.testing.assert_allclose(answer(net, X), y, atol=1e-5)


def test_a_tree_multiplies_down_its_branches(tmp_path):
    (tmp_path / "t.tree").write_text("a -1\nb -1\nc 0\nd 0\ne 3\nf 3\n")
    layers = "[connected] output=6 activation=linear "
    e = np.exp(answer(darknet.load(*written(tmp_path, layers)), X)).reshape(2, 3, 2)
    p = e / e.sum(2, keepdims=True)
    p[:, 1] *= p[:, 0, :1]
    p[:, 2] *= p[:, 1, 1:]
    net = darknet.load(*written(tmp_path, layers + "[softmax] tree=t.tree"))
    np.testing.assert_allclose(answer(net, X), p.reshape(2, 6), 1e-4)
    loss = net.loss(net(tensor.from_numpy(X)), tensor.from_numpy([4, 1])).item()
    assert loss == pytest.approx(-np.log(p[0, 2, 0] * p[1, 0, 1]) / 2, 1e-4)


def test_yolov1s_boxes(tmp_path):
    layers = "[connected] output=52 activation=linear "
    raw = answer(darknet.load(*written(tmp_path, layers)), X)[1]
    net = darknet.load(*written(tmp_path, layers + "[detection] classes=3 side=2 num=2 sqrt=1"))
    x, y, w, h = raw[20 + 4 * 5 :][:4]  # the second box of the third cell
    expected = [x / 2, (y + 1) / 2, w * w, h * h, raw[12 + 5], *raw[6:9]]
    np.testing.assert_allclose(answer(net, X)[1, 5], expected, 1e-5)


@pytest.mark.parametrize(
    "header", [("<4i", 0, 1, 0, 9), ("<3iq", 0, 2, 0, 2**40), ("<3iq", 1, 0, 3, 7)]
)
def test_every_header_loads_and_is_saved_unchanged(tmp_path, header):
    cfg, weights = written(tmp_path, NETWORKS["classifier"])
    expected = answer(darknet.load(cfg, weights), X)
    weights.write_bytes(content := struct.pack(*header) + weights.read_bytes()[20:])
    darknet.save(net := darknet.load(cfg, weights), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == content
    np.testing.assert_array_equal(answer(net, X), expected)


def test_the_oldest_files_have_connected_weights_turned(tmp_path):
    cfg, weights = written(tmp_path, "[connected] output=2 activation=linear")
    w = noise(X[0].size, 2)
    weights.write_bytes(content := struct.pack("<4i2f", 10**9, 10**9, 0, 0, 1, 2) + w.tobytes())
    darknet.save(net := darknet.load(cfg, weights), weights)
    assert weights.read_bytes() == content
    np.testing.assert_allclose(answer(net, X), X.reshape(2, -1) @ w + [1, 2], 1e-4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    cfg, _ = written(tmp_path, V3)
    clean = darknet.load(cfg).cfg
    text = "# 猫\n" + cfg.read_text().replace("=", " = ").replace("\n", "\t# x\r\n ; y\r\n\r\n")
    cfg.write_bytes(text.encode(encoding))
    assert darknet.load(cfg).cfg == clean


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[gru] output=3", r"line 5: \[gru\] is recurrent"),
        ("[what]", r"line 5: \[what\] is not supported"),
        ("[convolutional] xnor=1", r"line 6: .*xnor=1 is not supported"),
        ("[convolutional] activation=odd", r"line 6: .*activation=odd"),
        ("[convolutional] filters=9999999 size=999 pad=1", r"line 5: .*2\^29"),
        ("[route] layers=-1", "line 6: .*layers before it"),
        (f"{head(9)} [yolo] mask=0 {ANCHORS}", "needs filters=7 before it, not 9"),
    ],
)
def test_what_cannot_run_is_named_with_its_line(tmp_path, layers, message):
    with pytest.raises(ValueError, match=f"n.cfg.*{message}"):
        written(tmp_path, layers)


def test_weights_of_another_size(tmp_path):
    cfg, weights = written(tmp_path, V3)
    whole, first = weights.read_bytes(), 20 + 4 * 8 * (4 + 27)
    for content in whole + bytes(4), whole[:-4], whole[:first], b"":
        weights.write_bytes(content)
        with pytest.raises(ValueError, match=f"has {len(content):,} bytes, .* {len(whole):,}"):
            darknet.load(cfg, weights)
    weights.write_bytes(whole[:first])
    darknet.save(darknet.load(cfg, weights, backbone=True), weights)
    assert weights.read_bytes()[:first] == whole[:first]


def test_new_classes_keep_all_but_the_heads(tmp_path):
    files = written(tmp_path, V3)
    old, new = darknet.load(*files), darknet.load(*files, classes=5, size=32)
    assert answer(new, noise(1, *new.shape)).shape == (1, 2 * (8 * 8 + 16 * 16), 10)
    before = old.get_states()
    same = {k for k, t in new.get_states().items() if np.array_equal(t.numpy(), before[k].numpy())}
    assert before.keys() - same == {f"layers.{i}.{name}" for i in (6, 11) for name in "Wb"}


@pytest.mark.parametrize("name", ["v2", "v3", "v4", "v7"])
def test_each_kind_of_head_learns_its_boxes(tmp_path, name):
    net = darknet.load(written(tmp_path, NETWORKS[name])[0])
    image = np.zeros((16, 24, 3), np.uint8)
    image[4:10, 14:20] = 255, 0, 90
    x = tensor.from_numpy(image.transpose(2, 0, 1)[None] / 255)
    y = tensor.from_numpy(np.float32([[[1, 17 / 24, 7 / 16, 6 / 24, 6 / 16], [0] * 5]]))
    net.set_optimizer(opt.Adam(opt.CosineDecay(0.03, 400)))
    net.compile([x], use_graph=True)
    for _ in range(400):
        net(x, y)
    found = inference.detect(net, image, threshold=0.1)
    assert net.training and found.classes[0] == 1
    assert min(np.abs(found.boxes - [14, 4, 20, 10]).max(1)) < 1.5


@pytest.mark.parametrize(
    ("column", "value"), [(0, 2), (0, -1), (0, 0.5), (1, 12), (2, np.nan), (3, -0.2), (4, 6)]
)
def test_a_bad_box_is_refused_by_a_recorded_step(tmp_path, column, value):
    net = darknet.load(*written(tmp_path, NETWORKS["v7"]))
    x, boxes = tensor.from_numpy(X), np.float32([[[1, 0.5, 0.5, 1, 0.2]]] * 2)
    net.set_optimizer(opt.SGD(0.01))
    net.compile([x], use_graph=True)
    for _ in range(3):
        net(x, tensor.from_numpy(boxes))
    boxes[1, 0, column] = value
    with pytest.raises(ValueError, match=r"from 0 to 1, .* box 0 of image 1"):
        net(x, tensor.from_numpy(boxes))


class Around(model.Model):
    def train_one_batch(self, x, y):
        return self.detector.train_one_batch(x, y)


@pytest.mark.parametrize("inside", [False, True])
def test_a_bad_box_is_refused_by_train_one_batch_itself(tmp_path, inside):
    net = darknet.load(*written(tmp_path, NETWORKS["v7"]))
    x, boxes = tensor.from_numpy(X), np.float32([[[1, 0.5, 0.5, 1, 0.2]]] * 2)
    net.set_optimizer(opt.SGD(0.01))
    step = net.train().train_one_batch
    if inside:
        step = Around()
        step.detector, step.graph_mode = net, True
    for _ in range(3):
        step(x, tensor.from_numpy(boxes))
    before = {name: t.numpy() for name, t in net.get_states().items()}
    boxes[1, 0, 1] = 12
    with pytest.raises(ValueError, match="box 0 of image 1"):
        step(x, tensor.from_numpy(boxes))
    np.testing.assert_equal({name: t.numpy() for name, t in net.get_states().items()}, before)


def test_nms():
    boxes = np.float32([[0, 0, 10, 10], [1, 0, 11, 10], [6, 0, 16, 10], [1, 0, 11, 10]])
    given = [tensor.from_numpy(x) for x in (boxes, np.float32([0.5, 0.9, 0.7, 0.6]))]
    assert autograd.nms(*given).tolist() == [1, 2]
    assert autograd.nms(*given, 0.3).tolist() == [1]
    assert autograd.nms(*given, classes=tensor.from_numpy([0, 0, 0, 1])).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="nms: needs boxes"):
        autograd.nms(*given[::-1])


WORDS = ["0", "-1", "1", "3", "99999", "1e99", "nan", "", "2,", "-2,0", "x", "0.5", "[", "\0"]
SHARED = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@SHARED
@given(st.sampled_from([*NETWORKS]), st.integers(0, 999), st.sampled_from(WORDS), st.booleans())
def test_a_damaged_cfg_loads_or_is_refused(tmp_path, name, place, word, drops):
    lines = (NET + NETWORKS[name]).split()
    lines[place % len(lines)] = "" if drops else f"{lines[place % len(lines)].split('=')[0]}={word}"
    (cfg := tmp_path / "n.cfg").write_text("\n".join(lines))
    try:
        net = darknet.load(cfg)
    except ValueError as error:
        assert "n.cfg" in str(error)
    else:
        assert len(net.layers) == "".join(lines).count("[") - 1


@settings(SHARED, max_examples=30)
@given(st.integers(0, 40), st.binary(max_size=8), st.integers(0, 8))
def test_damaged_weights_are_refused_or_saved_as_they_were(tmp_path, at, patch, cut):
    cfg, weights = written(tmp_path, conv(2))
    content = weights.read_bytes()
    weights.write_bytes(content := content[:at] + patch + content[at + cut :])
    with contextlib.suppress(ValueError):
        darknet.save(darknet.load(cfg, weights), weights)
    assert weights.read_bytes() == content
