"""Ways of using a model, in which a careless replay would silently differ from eager mode."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from graph.twins import CLASSES, Net, Run, agree, programs
from kancil import autograd, device, layer, model, opt, tensor


def test_a_model_that_was_never_compiled_draws_the_same_weights():
    def scenario(run):
        net = Net(0.5)
        net.set_optimizer(opt.SGD())
        net.graph(run.use_graph)
        run.models.append(net)
        run.train(net)

    agree(scenario)


class Indirect(Net):
    """It uses layers without calling them, and through nested lists."""

    def __init__(self):
        super().__init__()
        self.holder, self.stages, self.extra = layer.Layer(), ([layer.Sigmoid()],), []
        self.holder.gain = 1.0

    def features(self, x):
        for stage in [*self.stages[0], *self.extra]:
            x = stage(x)
        return super().features(x * getattr(self.holder, "gain", 3.0))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net.holder, "gain", 2.0),
        lambda net: delattr(net.holder, "gain"),
        lambda net: net.stages[0].pop(),
        lambda net: net.extra.append(layer.Sigmoid()),
    ],
    ids=["assigned", "deleted", "nested list", "empty list"],
)
def test_changes_to_layers_used_indirectly_are_seen(change):
    def scenario(run):
        net = run.compile(Indirect())
        run.train(net)
        change(net)
        run.train(net)

    agree(scenario)


def test_changes_to_a_layer_passed_as_an_argument_are_seen():
    class Scaled(Net):
        def train_one_batch(self, x, y, settings):
            return super().train_one_batch(x * settings.gain, y)

    def scenario(run):
        net, settings = run.compile(Scaled()), layer.Layer()
        for settings.gain in (1, 2):
            run.train(net, 2, settings)

    agree(scenario)


class Shifting(Net):
    def initialize(self, x):
        self.offset = tensor.ones((3,), x.device)

    def train_one_batch(self, a, b):
        a += self.offset
        self.offset *= 2
        return a * b


@pytest.mark.parametrize(
    "choose",
    [
        lambda net, a, b: (a, b),
        lambda net, a, b: (a, a),
        lambda net, a, b: (a, a.data),
        lambda net, a, b: (a, net.offset),
        lambda net, a, b: (net.offset, b),
    ],
    ids=["apart", "twice", "aliased", "state read", "state written"],
)
def test_arguments_changed_in_place(choose):
    def scenario(run):
        net, a, b = run.compile(Shifting()), run.normal(3), run.normal(3)
        for arguments in [choose(net, a, b), (a, b)] * 2:
            run.see([net(*arguments), a, b, net.offset])

    agree(scenario)


@pytest.mark.parametrize("wrap", [np.array, lambda v: SimpleNamespace(item=lambda: v[0])])
def test_an_argument_that_can_change_unseen_is_never_replayed(wrap):
    class Scaled(Net):
        def train_one_batch(self, x, y, gain):
            return super().train_one_batch(x * gain.item(), y)

    def scenario(run):
        net = run.compile(Scaled())
        for value in (1.0, 2.0):
            run.train(net, 1, wrap([value]))

    agree(scenario, replays=False)


def test_the_rate_may_be_set_from_an_argument():
    class Tuned(Net):
        def train_one_batch(self, x, y, lr):
            self.optimizer.lr = lr
            return super().train_one_batch(x, y)

    def scenario(run):
        net = run.compile(Tuned())
        for lr in (0.1, 0.01, 0.1, 0.01):
            run.train(net, 1, lr)

    agree(scenario)


def test_a_kept_tensor_is_right_after_each_call():
    class Keeping(Net):
        def train_one_batch(self, x, y):
            self.last = super().train_one_batch(x, y)[1]

    def scenario(run):
        net = run.compile(Keeping())
        for _ in range(6):
            run.see([net(*run.batch()), net.last])

    assert len(programs(agree(scenario).models[0])) == 1


def test_copies_of_a_parameter_keep_their_values():
    def scenario(run):
        net = run.compile()
        run.train(net)
        kept = [net.conv.W.deepcopy(), net.fc.W.clone(), net.fc.b.reshape(1, -1), net.fc.W.data]
        run.train(net)
        run.see(kept)

    agree(scenario)


def test_two_models_may_share_layers():
    def scenario(run):
        first, second = run.compile(), Net()
        second.conv, second.bn = first.conv, first.bn
        run.compile(second)
        first.optimizer.params, second.optimizer.params = first, second
        for _ in range(3):
            run.train(first, 1)
            run.predict(second, 1)
            run.see(second(run.batch(1)[0]))
            run.train(second, 1)

    agree(scenario)


def test_a_deep_copy_goes_its_own_way():
    def scenario(run):
        net = run.compile()
        run.train(net)
        run.models.append(copy.deepcopy(net))
        for twin in run.models:
            run.train(twin)

    agree(scenario)


def test_eager_and_recorded_calls_may_alternate():
    def scenario(run):
        net = run.compile()
        for _ in range(3):
            run.train(net, 1)
            run.see(net.train_one_batch(*run.batch()))
            run.dev.clear_cache()

    agree(scenario)


def test_a_step_may_span_devices():
    def scenario(run):
        net = run.compile(Net(0.3))
        net.conv.W.to_device(device.create_cpu_device(threads=2))
        run.train(net)
        net.fc.W.to_host()
        run.train(net)

    agree(scenario)


def test_an_empty_batch():
    def scenario(run):
        net = run.compile()
        for size in (4, 0, 0, 4):
            run.see(net(*run.batch(size)))

    agree(scenario)


def test_a_nan_reaches_the_loss_through_fused_kernels():
    run = Run(True)
    net = run.compile()
    net.bn.activation = "relu"
    x, y = run.batch()
    assert np.isfinite(net(x, y)[1].item())
    assert np.isnan(net(x * float("nan"), y)[1].item())


def test_gradients_flow_through_an_eval_model_on_request():
    def scenario(run):
        net, x = run.compile(), run.batch()[0]
        run.predict(net)
        with autograd.enable_grad():
            run.see(autograd.grad(net(x), [x]))

    agree(scenario)


@pytest.mark.parametrize("use_graph", [False, True])
def test_an_eval_model_never_cuts_a_gradient_silently(use_graph):
    run = Run(use_graph)
    critic, x = run.compile(), run.batch()[0]
    critic.eval()
    autograd.training = True
    fake = layer.Conv2d(2, 1)(x)
    loss = autograd.reduce_sum(critic(fake)) + autograd.reduce_sum(fake, keepdims=0)
    with pytest.raises(RuntimeError, match="eval mode"):
        opt.SGD()(loss)


def test_a_loss_returned_by_a_replay_is_not_taken_for_a_constant():
    class NoUpdate(Net):
        def train_one_batch(self, x, y):
            return autograd.softmax_cross_entropy(self.forward(x), y)

    run = Run(True)
    net = run.compile(NoUpdate())
    for _ in range(2):
        x, y = run.batch()
        loss = net(x, y) + autograd.reduce_sum(net.fc.b)
        with pytest.raises(RuntimeError, match="recorded step"):
            net.optimizer(loss)
        with pytest.raises(RuntimeError, match="recorded step"):
            autograd.grad(loss, [x])


def test_a_parameter_passed_as_an_argument_is_trained():
    class Dreaming(model.Model):
        def forward(self, image):
            with autograd.enable_grad():
                self.optimizer(autograd.reduce_sum(image * image))

    def scenario(run):
        net, image = Dreaming(), run.normal(3)
        net.set_optimizer(opt.SGD())
        net.graph(run.use_graph)
        net.eval()
        image.stores_grad = True
        for _ in range(2):
            run.see([net(image), image])

    agree(scenario, replays=False)


def test_a_step_may_not_reshape_what_outlives_it():
    class Growing(Net):
        def train_one_batch(self, x):
            self.fc.b.reset_like(x)

    run = Run(True)
    net = run.compile(Growing())
    with pytest.raises(RuntimeError, match="cannot change the shape"):
        net(run.normal(7))
    assert net.fc.b.shape == (CLASSES,) and not programs(net)


def test_a_shallow_copy_is_not_served_by_the_originals_recording():
    def scenario(run):
        net = run.compile(Indirect())
        run.predict(net)
        twin = copy.copy(net)
        twin.extra = [layer.Sigmoid()]
        run.predict(twin)
        run.predict(net)

    agree(scenario)


def test_an_attribute_assigned_in_training_reaches_the_eval_recording():
    class Annealed(Net):
        temperature = 1.0

        def features(self, x):
            return super().features(x) / self.temperature

        def train_one_batch(self, x, y, temperature):
            self.temperature = temperature
            return super().train_one_batch(x, y)

    def scenario(run):
        net = run.compile(Annealed())
        for temperature in (4.0, 2.0):
            run.train(net, 2, temperature)
            run.predict(net)

    agree(scenario)


def test_named_tuples_with_other_fields_are_other_arguments():
    class Shifted(Net):
        def train_one_batch(self, x, y, by):
            return super().train_one_batch(x * by.gain + by.offset, y)

    def scenario(run):
        net = run.compile(Shifted())
        for fields in ("gain offset", "offset gain"):
            run.train(net, 1, namedtuple("By", fields)(1.0, 2.0))

    agree(scenario)
