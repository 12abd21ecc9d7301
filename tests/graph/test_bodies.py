"""Bodies that users write, on which a careless replay would silently differ from eager mode."""

import numpy as np
import pytest

from graph.twins import CLASSES, Net, Run, agree, bodies, without
from kancil import autograd, layer, opt, tensor


def loss_of(net, x, y):
    return autograd.softmax_cross_entropy(net.forward(x), y)


class Gan(Net):
    def __init__(self):
        super().__init__(0.2)
        self.generator = layer.ConvTranspose2d(2, 3, padding=1, activation="tanh")
        self.second = opt.Adam(0.01)

    def forward(self, x):
        return super().forward(self.generator(x))

    def judge(self, x, label):
        scores = super().forward(x)
        return autograd.bce_with_logits(scores, tensor.zeros_like(scores) + label)

    def train_one_batch(self, x, y):
        fake = self.generator(tensor.zeros_like(x).gaussian(0, 1))
        critic = self.judge(x, 1) + self.judge(fake.data, 0)
        self.optimizer(critic)
        frozen = [p for name, p in self.get_params().items() if "generator" not in name]
        for p in frozen:
            p.stores_grad = False
        fooled = self.judge(fake, 1)
        self.second(fooled)
        for p in frozen:
            p.stores_grad = True
        return critic, fooled, fake


class TwoSteps(Net):
    def train_one_batch(self, x, y):
        before = self.fc.W.clone()
        first = super().train_one_batch(x, y)
        between = self.fc.W.reshape(-1)
        return before, first, between, super().train_one_batch(x, y), self.fc.W


class HandWritten(Net):
    def train_one_batch(self, x, y):
        gradients = {}
        for p, g in autograd.backward(loss_of(self, x, y)):
            self.optimizer.apply(p.name, p, g)
            p.copy_data(autograd.clip(p, -0.3, 0.3))
            gradients[p.name] = g
        self.optimizer.step()
        return gradients


class Reporting(Net):
    def train_one_batch(self, x, y):
        before = self.optimizer.lr_value * self.optimizer.step_counter
        loss = super().train_one_batch(x, y)[1]
        return before, self.optimizer.step_counter, loss, loss, x, tensor.from_numpy([2]), None


class Stateful(Net):
    def initialize(self, x):
        self.total, self.a = tensor.zeros((1,), x.device), tensor.random((3,), x.device)
        self.b, self.count = tensor.random((3,), x.device), tensor.from_numpy([0], x.device)
        self.previous = tensor.zeros_like(x)

    def train_one_batch(self, x, y):
        loss = super().train_one_batch(x + self.previous, y)[1]
        self.previous.copy_data(x)
        self.total += loss.data
        self.count += 1
        spare = self.a.clone()
        self.a.copy_data(self.b)
        self.b.copy_data(spare)
        return self.total, self.count, self.a, self.b, spare


class Adversarial(Net):
    def train_one_batch(self, x, y):
        (slope,) = autograd.grad(loss_of(self, x, y), [x])
        return super().train_one_batch((x + 0.1 * autograd.tanh(slope)).data, y)


class Distilling(Net):
    def __init__(self):
        super().__init__()
        self.teacher = Net(0.5)

    def forward(self, x):
        with autograd.no_grad():
            target = self.teacher(x)
        return super().forward(x) + target

    def train_one_batch(self, x, y):
        self.teacher.eval()
        result = super().train_one_batch(x, y)
        for name, p in self.teacher.get_params().items():
            p += 0.1 * (self.get_params()[name] - p)
        return result


class LazyConstant(Net):
    table = None

    def train_one_batch(self, x, y):
        if self.table is None:
            self.table, self.total = tensor.from_numpy([0.5]), tensor.zeros((1,))
        self.total += self.table
        return super().train_one_batch(x * self.total, y)


class LateHead(Net):
    def __init__(self):
        super().__init__(0.5)
        self.head = layer.Linear(CLASSES)

    def train_one_batch(self, x, y):
        self.optimizer(autograd.softmax_cross_entropy(self.head(self.forward(x)), y))


class LateParameter(Net):
    gain = None

    def train_one_batch(self, x, y):
        if self.gain is None:
            self.gain = tensor.Tensor((1,), x.device, stores_grad=True).set_value(1)
        return super().train_one_batch(x * self.gain, y)


class MovesItsWeight(Net):
    def initialize(self, x):
        self.gain = tensor.Tensor((1,), stores_grad=True).set_value(2)

    def features(self, x):
        self.device_check(x, self.gain)
        return super().features(x * self.gain)


class Squared(autograd.Operator):
    """A loss as SINGA writes them: the target goes to the constructor."""

    def __init__(self, target, weight):
        super().__init__()
        self.target, self.weight = target, weight

    def forward(self, x):
        self.error = x - self.target
        return autograd.reduce_mean(self.error**2).reshape(1)

    def backward(self, dy):
        return dy * self.weight * self.error


class OperatorLoss(Net):
    def train_one_batch(self, x, y):
        target = y.as_type("float").reshape(-1, 1)
        (loss,) = Squared(target, (target + 1) / 20)(self.forward(x))
        self.optimizer(loss)
        return loss


class Noise(autograd.Operator):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        self.factor = self.draw(x)
        return x * self.factor

    def backward(self, dy):
        return dy * self.factor


class HostNoise(Net):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(1)

    def draw(self, x):
        return tensor.from_numpy(self.rng.random(x.shape), x.device)

    def features(self, x):
        return Noise(self.draw)(super().features(x))[0]


class DeviceNoise(HostNoise):
    def draw(self, x):
        return tensor.random(x.shape, x.device)


class Remembering(autograd.Operator):
    """It counts on being new at each call."""

    square = None

    def __init__(self):
        super().__init__()
        self.saved, self.calls = [], 0

    def forward(self, x):
        self.saved.append(x)
        self.calls += 1
        if self.square is None:
            self.square = x * x
        return self.square * self.calls

    def backward(self, dy):
        return 2 * dy * self.saved[0]


class NewOperator(Net):
    def features(self, x):
        return Remembering()(super().features(x))[0]


class TwoNoisySteps(TwoSteps, HostNoise):
    pass


BODIES = [
    Gan,
    TwoSteps,
    HandWritten,
    Reporting,
    Stateful,
    Adversarial,
    Distilling,
    LazyConstant,
    LateHead,
    LateParameter,
    MovesItsWeight,
    OperatorLoss,
    HostNoise,
    DeviceNoise,
    TwoNoisySteps,
    NewOperator,
]


@pytest.mark.parametrize("off", [(), ("in_place", "shared_reorders")], ids=["all", "few"])
@pytest.mark.parametrize("make", BODIES)
def test_replay_computes_what_eager_mode_does(make, off):
    def scenario(run):
        net = run.compile(make())
        for _ in range(2):
            run.train(net, 4)
            run.predict(net)

    with without(*off):
        run = agree(scenario)
    (net,) = run.models
    run.train(net)
    runs = bodies(net)
    net(*run.batch())
    assert bodies(net) == runs


def test_an_operator_may_not_change_what_the_step_itself_uses():
    run = Run(True)
    net = run.compile(DeviceNoise())
    net.drop.ratio = 0.5
    with pytest.raises(RuntimeError, match=r"Operator.*random state"):
        net(*run.batch())


def test_an_operator_may_not_read_behind_the_step():
    class Peeking(Net):
        def features(self, x):
            return Noise(lambda _: self.bn.running_var[0])(super().features(x))[0]

    run = Run(True)
    net = run.compile(Peeking())
    with pytest.raises(RuntimeError, match=r"Operator.*as an input"):
        net(*run.batch())
