"""Programs as SINGA's users write them, with only the imports and the device line changed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kancil import autograd, device, initializer, layer, model, opt, tensor

BATCH = 16
both_modes = pytest.mark.parametrize("use_graph", [False, "True"])


@pytest.fixture
def dev():
    dev = device.create_cpu_device(threads=1)
    dev.SetRandSeed(1)
    return dev


def stripes(rng):
    """Noisy 8x8 images of class 0, whose rows alternate, or of class 1, whose columns do."""
    labels = rng.integers(2, size=BATCH).astype(np.int32)
    rows = np.tile([[1.0], [-1.0]], (4, 8))
    images = np.array([rows, rows.T])[labels, None] + rng.normal(0, 0.3, (BATCH, 1, 8, 8))
    return images.astype(np.float32), labels


class Residual(layer.Layer):
    def __init__(self, planes, downsample=None):
        super().__init__()
        self.conv = layer.Conv2d(planes, planes, 3, padding=1, bias=False)
        self.bn = layer.BatchNorm2d(planes)
        self.relu = layer.ReLU()
        self.downsample = downsample

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class Classifier(model.Model):
    def __init__(self):
        self.num_classes = 2
        super().__init__()
        self.stem = layer.Conv2d(1, 4, 3, padding=1, activation="RELU")
        self.pool = layer.MaxPool2d(2, 2, padding=0)
        shortcut = layer.Conv2d(4, 4, 1)
        blocks = [Residual(4, lambda x: shortcut(x)), Residual(4)]
        self.register_layers(*blocks)
        self.body = lambda x: blocks[1](blocks[0](x))
        self.flatten = layer.Flatten()
        self.fc = layer.Linear(64, self.num_classes)
        self.softmax_cross_entropy = layer.SoftMaxCrossEntropy()

    def forward(self, x):
        return self.fc(self.flatten(self.body(self.pool(self.stem(x)))))

    def train_one_batch(self, x, y, dist_option, spars):
        out = self.forward(x)
        loss = self.softmax_cross_entropy(out, y)
        if dist_option == "plain":
            self.optimizer(loss)
        return out, loss

    def set_optimizer(self, optimizer):
        self.optimizer = optimizer


@both_modes
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: opt.SGD(lr=0.02, momentum=0.9, weight_decay=1e-5, dtype=tensor.float32),
        lambda: opt.RMSProp(lr=opt.ExponentialDecay(0.005, 10, 0.5, True)),
        lambda: opt.AdaGrad(lr=0.02),
        lambda: opt.Adam(lr=0.01),
    ],
    ids=["SGD", "RMSProp", "AdaGrad", "Adam"],
)
def test_a_model_trained_on_refilled_placeholders(dev, make_optimizer, use_graph):
    rng, net = np.random.default_rng(0), Classifier()
    tx = tensor.Tensor((BATCH, 1, 8, 8), dev, tensor.float32)
    ty = tensor.Tensor((BATCH,), dev, tensor.int32)
    net.set_optimizer(make_optimizer())
    net.compile([tx], is_train=True, use_graph=use_graph, sequential=False)
    losses = []
    for _ in range(20):
        x, y = stripes(rng)
        tx.copy_from_numpy(x)
        ty.copy_from_numpy(y)
        _, loss = net(tx, ty, "plain", None)
        losses.append(tensor.to_numpy(loss)[0])
    net.eval()
    x, y = stripes(rng)
    tx.copy_from_numpy(x)
    assert np.mean(losses[-3:]) < losses[0] / 3
    assert np.mean(np.argmax(tensor.to_numpy(net(tx)), axis=1) == y) > 0.9
    assert "Residual_1.bn.running_mean" in net.get_states()


def test_bare_tensors_and_a_hand_written_update(dev):
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (40, 2))
    onehot = np.eye(2, dtype=np.int32)[(points.sum(1) > 0).astype(int)]
    inputs, target = tensor.Tensor(data=points, device=dev), tensor.Tensor(data=onehot, device=dev)
    w = tensor.Tensor(shape=(2, 2), device=dev, requires_grad=True, stores_grad=True)
    b = tensor.Tensor(shape=(2,), device=dev, requires_grad=True, stores_grad=True)
    initializer.xavier(w)
    b.set_value(0.0)
    W, B = tensor.to_numpy(w).astype(float), np.zeros(2)

    autograd.training = True
    sgd = opt.SGD(0.5)
    for _ in range(10):
        scores = autograd.softmax(autograd.add_bias(autograd.matmul(inputs, w), b))
        for p, gp in autograd.backward(autograd.cross_entropy(scores, target)):
            sgd.update(p, gp)
        sgd.step()
        e = np.exp(points @ W + B)
        d = (e / e.sum(1, keepdims=True) - onehot) / len(points)
        W, B = W - 0.5 * points.T @ d, B - 0.5 * d.sum(0)
    assert_allclose(np.vstack([w, b]), np.vstack([W, B]), atol=1e-5)


def test_layers_without_a_model_and_float_one_hot_rows_in_an_int_tensor(dev):
    rng = np.random.default_rng(0)
    conv1, conv2 = layer.Conv2d(1, 4, 3), layer.Conv2d(4, 3, 3)
    pool, linear = layer.AvgPool2d(3, 1, padding=0), layer.Linear(12, 2)
    tx, ty = tensor.Tensor((BATCH, 1, 8, 8), dev), tensor.Tensor((BATCH, 2), dev, tensor.int32)
    sgd, losses = opt.SGD(lr=0.05, momentum=0.9), []
    autograd.training = True
    for _ in range(30):
        x, y = stripes(rng)
        tx.copy_from_numpy(x)
        ty.copy_from_numpy(np.eye(2, dtype=np.float32)[y])
        hidden = pool(autograd.relu(conv2(autograd.relu(conv1(tx)))))
        loss = autograd.softmax_cross_entropy(linear(autograd.flatten(hidden)), ty)
        sgd.backward_and_update(loss)
        losses.append(tensor.to_numpy(loss)[0])
    assert np.mean(losses[-3:]) < losses[0] / 3


class Adversaries(model.Model):
    def __init__(self):
        super().__init__()
        self.gen_fc, self.dis_fc = layer.Linear(2), layer.Linear(1)
        self.sigmoid, self.cat = layer.Sigmoid(), layer.Cat(0)
        self.loss = layer.BinaryCrossEntropy()

    def forward(self, noise):
        return self.judge(self.gen_fc(noise))

    def judge(self, x):
        return self.sigmoid(self.dis_fc(x))

    def descend(self, loss, part):
        for p, g in autograd.backward(loss):
            if part in p.name:
                self.optimizer.apply(p.name, p, g)
        self.optimizer.step()
        return loss

    def train_one_batch(self, noise, real):
        return self.descend(self.loss(self.forward(noise), real), "gen_")

    def train_judge(self, noise, data, truth):
        scores = self.judge(self.cat([data, self.gen_fc(noise)]))
        return self.descend(self.loss(scores, truth), "dis_")


@both_modes
def test_two_networks_in_one_model_told_apart_by_name(dev, use_graph):
    net, noise = Adversaries(), tensor.Tensor((BATCH, 3), dev)
    net.set_optimizer(opt.Adam(lr=0.02))
    net.compile([noise], is_train=True, use_graph=use_graph)
    noise.uniform(-1, 1)
    data = tensor.Tensor((BATCH, 2), dev).gaussian(3, 0.1)
    real = tensor.ones((BATCH, 1), dev)
    truth = tensor.concatenate([real, tensor.zeros_like(real)], 0)
    for step, trained, still in [
        (lambda: net.train_judge(noise, data, truth), net.dis_fc, net.gen_fc),
        (lambda: net(noise, real), net.gen_fc, net.dis_fc),
    ] * 2:
        moving, fixed = tensor.to_numpy(trained.W), tensor.to_numpy(still.W)
        losses = [tensor.to_numpy(step())[0] for _ in range(4)]
        assert losses[-1] < losses[0]
        assert (tensor.to_numpy(trained.W) != moving).all()
        assert_array_equal(still.W, fixed)


class Scale(layer.Layer):
    def initialize(self, x):
        self.gain = tensor.Tensor(shape=(x.shape[1],), requires_grad=True, stores_grad=True)
        self.gain.set_value(1.0)

    def forward(self, x):
        self.device_check(x, self.gain)
        self.dtype_check(x, self.gain)
        return autograd.mul(x, self.gain)

    def get_params(self):
        return {self.gain.name: self.gain}

    def set_params(self, parameters):
        self.gain.copy_from(parameters[self.gain.name])


class Tagger(model.Model):
    def __init__(self):
        super().__init__()
        self.embed, self.reshape = layer.Embedding(5, 4), layer.Reshape()
        self.scale, self.drop = Scale(), layer.Dropout(0.1)
        self.out, self.softmax = layer.Gemm(2), layer.SoftMax()
        self.loss = layer.CrossEntropy()

    def forward(self, words):
        x = self.reshape(self.embed(words), (words.shape[0], -1))
        return self.softmax(self.out(self.drop(self.scale(x))))

    def train_one_batch(self, words, tags):
        loss = self.loss(self.forward(words), tags)
        self.optimizer(loss)
        return loss


@both_modes
def test_a_custom_layer_over_an_embedding_that_is_frozen_and_then_thawed(dev, use_graph):
    rng, net = np.random.default_rng(0), Tagger()
    vectors, words = rng.normal(size=(5, 4)).astype(np.float32), rng.integers(5, size=(BATCH, 3))
    tx, ty = tensor.from_numpy(words, dev), tensor.from_numpy(np.eye(2)[words[:, 0] % 2], dev)
    net.set_optimizer(opt.Adam(0.05))
    net.compile([tx], is_train=True, use_graph=use_graph)
    net.embed.from_pretrained(vectors)
    losses = [tensor.to_numpy(net(tx, ty))[0] for _ in range(20)]
    assert np.mean(losses[-3:]) < losses[0] / 2
    assert set(net.get_params()) == {"embed.W", "scale.gain", "out.W", "out.b"}
    assert (tensor.to_numpy(net.scale.gain) != 1).all()
    assert_array_equal(net.embed.W, vectors)
    net.embed.from_pretrained(vectors, freeze=False)
    net(tx, ty)
    assert (tensor.to_numpy(net.embed.W) != vectors).any()


def test_weights_set_by_name_with_sizes_read_from_methods(dev):
    net, tx = Classifier(), tensor.PlaceHolder((BATCH, 1, 8, 8), dev)
    net.compile([tx], is_train=False)
    for name, p in net.get_params().items():
        if name.endswith(".W"):
            initializer.he_uniform(p) if p.ndim() == 4 else initializer.orthogonal(p)
    saved = {name: t.clone() for name, t in net.get_states().items()}
    assert_allclose(net.fc.W.l2() * net.fc.W.size(), 2**0.5, 1e-5)
    net.fc.W.copy().set_value(0.5)
    assert (net.fc.W[0].shape, net.fc.W.l1()) == ((1, 2), 0.5)
    net.set_states(saved)
    assert_array_equal(net.fc.W, saved["fc.W"])
