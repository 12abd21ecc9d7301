"""Optimizers' state, schedules, hand-written loops and subclasses."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from graph.twins import ByHand, Net, Run, agree, arrays, assert_same, everything
from kancil import autograd, opt, tensor

pytestmark = pytest.mark.usefixtures("training")

KINDS = {
    "sgd": lambda: opt.SGD(opt.ExponentialDecay(0.1, 2, 0.5), momentum=0.9),
    "adam": lambda: opt.Adam(0.01),
    "accumulating": lambda: opt.Adam(0.01, accumulate=2),
    "rmsprop": lambda: opt.RMSProp(opt.StepDecay(0.01, [2, 4]), rho=opt.StepDecay(0.9, 3, 0.5)),
    "adagrad": lambda: opt.AdaGrad(0.05, groups={"conv.*": {"lr_scale": 0.1}}),
    "adamw": lambda: opt.AdamW(
        opt.Warmup(opt.CosineDecay(0.01, 3), 2), groups={"*.W": {"weight_decay": 2}}
    ),
}


def parameter(size=1, name="W"):
    return tensor.Tensor((size,), stores_grad=True, name=name)


def push(optimizer, p, *gradients):
    for gradient in gradients:
        optimizer(autograd.reduce_sum(p * gradient))


def frozen_copy(states):
    return {k: frozen_copy(v) if isinstance(v, dict) else np.array(v) for k, v in states.items()}


def test_states_have_singas_keys_and_live_tensors():
    p, sgd = parameter(), opt.SGD(momentum=0.5)
    assert sgd.get_states() == {"step_counter": 0, "moments": {}}
    push(sgd, p, 2)
    moment = sgd.get_states()["moments"]["W"]
    push(sgd, p, 2)
    assert (moment.item(), sgd.step_counter.shape, sgd.get_states()["step_counter"]) == (3, (1,), 2)
    assert set(opt.Adam().get_states()) == {"step_counter", "m", "v"}
    assert set(opt.RMSProp().get_states()) == {"step_counter", "running_average"}
    assert set(opt.AdaGrad().get_states()) == {"step_counter", "history"}


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("saved_at", "fresh"), [(3, True), (3, False), (0, False)])
def test_training_resumes_exactly_from_saved_states(kind, use_graph, saved_at, fresh):
    run = Run(use_graph)
    net = run.compile(optimizer=KINDS[kind]())
    run.train(net, saved_at)
    states, own = frozen_copy(net.get_states()), frozen_copy(net.optimizer.get_states())
    batches = [run.batch() for _ in range(3)]

    def finish(net):
        return arrays([net(*batch) for batch in batches]) | everything(net)

    expected = finish(net)
    net = run.compile(optimizer=KINDS[kind]()) if fresh else net
    net.set_states(states)
    net.optimizer.set_states(own)
    assert_same(finish(net), expected)


def test_parameters_with_one_name_have_separate_state_that_survives_a_restart():
    def train(sgd, a, b):
        sgd(autograd.reduce_sum(a) + autograd.reduce_sum(b * 10))

    a, b, first, second = parameter(2), parameter(3), opt.SGD(1, 0.5), opt.SGD(1, 0.5)
    train(first, a, b)
    second.set_states(first.get_states())
    train(second, a, b)
    assert (a.l1(), b.l1()) == (2.5, 25)


def test_state_of_the_wrong_size_is_refused_whole():
    p, sgd = parameter(), opt.SGD(momentum=0.5)
    push(sgd, p, 2)
    before = arrays(sgd.get_states())
    with pytest.raises(ValueError, match="shape"):
        sgd.set_states({"step_counter": 9, "moments": {"W": np.ones(4)}})
    assert_same(arrays(sgd.get_states()), before)


def test_a_deep_copy_carries_on_from_the_same_state():
    p, sgd = parameter(), opt.SGD(1, 0.5)
    push(sgd, p, 2)
    twin, q = copy.deepcopy((sgd, p))
    push(twin, q, 2)
    assert (p.item(), q.item()) == (-2, -5)


@pytest.mark.parametrize(("staircase", "exponents"), [(False, [0, 0.5, 1]), (True, [0, 0, 1])])
def test_exponential_decay(staircase, exponents):
    p, sgd = parameter(), opt.SGD(opt.ExponentialDecay(2, 2, 0.25, staircase))
    rates = 2 * 0.25 ** np.array(exponents)
    for rate in rates:
        assert sgd.lr_value.item() == pytest.approx(rate)
        push(sgd, p, 1)
    assert p.item() == pytest.approx(-rates.sum())


def test_a_staircase_steps_exactly_on_time():
    for period in range(1, 60):
        schedule = opt.ExponentialDecay(1, period, 0.5, staircase=True)
        steps = tensor.from_numpy([3.0 * period - 1, 3.0 * period])
        assert_allclose(np.array(schedule(steps)), [0.25, 0.125], 1e-6)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (opt.StepDecay(8, 2, 0.5), [8, 8, 4, 4, 2]),
        (opt.StepDecay(100, [3, 1, 3]), [100, 10, 10, 0.1, 0.1]),
        (opt.StepDecay(1, [2], 0), [1, 1, 0]),
        (opt.StepDecay(1, []), [1, 1]),
        (opt.CosineDecay(4, 3), [4, 3, 1, 0, 0]),
        (opt.CosineDecay(5, 3, 1), [5, 4, 2, 1, 1]),
        (opt.Warmup(6, 3), [2, 4, 6, 6, 6]),
        (opt.Warmup(opt.CosineDecay(4, 3), 2), [2, 4, 4, 3, 1, 0]),
        (opt.Warmup(opt.CosineDecay(4, 3), 0), [4, 3, 1, 0]),
    ],
)
def test_schedules(schedule, rates):
    p, sgd = parameter(), opt.SGD(schedule)
    for rate in rates:
        push(sgd, p.set_value(0), 1)
        assert -p.item() == pytest.approx(rate, 1e-5, 0)


def test_a_long_cosine_keeps_its_precision_to_the_end():
    steps = np.array([0, 1, 30_000, 99_000, 99_999.0])
    rates = opt.CosineDecay(0.1, 100_000)(tensor.from_numpy(steps))
    assert_allclose(np.array(rates), 0.05 * (1 + np.cos(np.pi * steps / 100_000)), 1e-5)


def test_a_recorded_step_follows_changes_to_groups_and_to_a_nested_schedule():
    def scenario(run):
        net = run.compile(optimizer=KINDS["adamw"]())
        run.train(net, 2)
        net.optimizer.lr.schedule.decay_steps = 50
        run.train(net, 2)
        net.optimizer.lr.init_value = 0.03
        run.train(net, 2)
        net.optimizer.groups = {"conv.W": {"lr_scale": 0}}
        before = arrays(net.conv.W)
        run.train(net, 2)
        assert_same(arrays(net.conv.W), before)
        net.optimizer.groups = None
        run.train(net, 2)

    agree(scenario)


def test_groups_change_only_by_assignment():
    groups = {"W": {"lr_scale": 2}}
    p, sgd = parameter(), opt.SGD(1, groups=groups)
    groups["W"]["lr_scale"] = 5
    with pytest.raises(TypeError, match="assignment"):
        sgd.groups["W"]["lr_scale"] = 5
    push(copy.deepcopy(sgd), p, 1)
    sgd.groups = {**sgd.groups, "*": {"weight_decay": 0.25}}
    push(sgd, p, 0)
    assert p.item() == -1


def test_a_glob_that_matches_nothing_is_an_error_each_time():
    p, sgd = parameter(), opt.SGD(groups={"W": {}, "*.bais": {"weight_decay": 0}})
    for _ in range(2):
        with pytest.raises(ValueError, match=r"\['\*.bais'\].*\['W'\]"):
            push(sgd, p, 1)
    assert p.item() == 0


def test_a_users_schedule_and_an_assigned_rate():
    class Rising(opt.DecayScheduler):
        def call(self, step):
            step += 1
            return step * self.init_value

    p, sgd = parameter(), opt.SGD(Rising(1))
    push(sgd, p, 1, 1, 1)
    sgd.lr = 100
    push(sgd, p, 1)
    assert (p.item(), sgd.lr_value.item(), sgd.step_counter.item()) == (-106, 100, 4)


def test_accumulation_updates_with_the_mean_and_counts_updates():
    p, sgd = parameter(), opt.SGD(1, accumulate=3)
    push(sgd, p, 1, 2)
    assert p.item() == sgd.step_counter.item() == 0
    push(sgd, p, 6, 100)
    assert (p.item(), sgd.step_counter.item()) == (-3, 1)


@pytest.mark.parametrize("calls", [2, 3])
def test_another_period_starts_a_whole_new_round(calls):
    p, sgd = parameter(), opt.SGD(1, accumulate=2)
    push(sgd, p, *[0, 0, 50][:calls])
    sgd.accumulate = 4
    push(sgd, p, 1, 2, 3)
    assert p.item() == 0
    push(sgd, p, 2)
    assert p.item() == -2


@pytest.mark.parametrize("kind", ["sgd", "adam", "rmsprop", "adagrad", "adamw"])
@pytest.mark.parametrize("use_graph", [False, True])
def test_a_hand_written_loop_equals_a_call(kind, use_graph):
    runs = Run(), Run(use_graph)
    for run, net in zip(runs, (Net(), ByHand()), strict=True):
        run.train(run.compile(net, KINDS[kind]()), 5)
    assert_same(runs[1].log(), runs[0].log(), 1e-5)


def test_apply_alone_keeps_adam_at_its_first_step():
    p, g, adam = parameter(), tensor.ones((1,)), opt.Adam(1, 0.5, 0.75)
    for _ in range(2):
        adam.apply("W", p, g)
    assert p.item() == pytest.approx(-1 - 1.5 / 1.75**0.5)
    assert (g.item(), adam.step_counter.item()) == (1, 0)


class Momentum(opt.Optimizer):
    """An optimizer as SINGA's users write them."""

    def __init__(self, lr):
        super().__init__(lr)
        self.moments = {}

    def apply(self, param_name, param_value, param_grad):
        if param_name not in self.moments:
            self.moments[param_name] = tensor.zeros_like(param_value)
        moment = self.moments[param_name]
        moment *= 0.9
        moment += param_grad
        param_value -= self.lr_value * moment


class Clamping(opt.SGD):
    def apply(self, param_name, param_value, param_grad):
        super().apply(param_name, param_value, param_grad)
        param_value.copy_data(autograd.clip(param_value, -0.1, 0.1))


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_users_optimizer_matches_the_built_in_one(use_graph):
    results = []
    for run, optimizer in [(Run(), opt.SGD(0.05, 0.9)), (Run(use_graph), Momentum(0.05))]:
        net = run.compile(optimizer=optimizer)
        run.train(net, 4)
        optimizer.lr = 0.01
        run.train(net, 2)
        results.append(arrays([run.seen, net.get_states()]))
    assert_same(*results, 1e-5)


def test_a_subclass_sees_the_update_that_it_asked_for():
    def scenario(run):
        net = run.compile(optimizer=Clamping(0.5, 0.9, accumulate=2, clip_norm=1))
        run.train(net, 6)
        assert max(abs(np.array(p)).max() for p in net.get_params().values()) == np.float32(0.1)

    agree(scenario)


def test_a_subclass_that_fails_halfway_updates_nothing():
    class Failing(opt.SGD):
        def apply(self, param_name, param_value, param_grad):
            if param_name == "first":
                raise KeyboardInterrupt
            super().apply(param_name, param_value, param_grad)

    a, b, sgd = parameter(name="first"), parameter(), Failing()
    with pytest.raises(KeyboardInterrupt):
        sgd(a * 2 + b)
    assert a.item() == b.item() == sgd.step_counter.item() == 0


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: opt.SGD("0.1"), TypeError, "lr"),
        (lambda: opt.SGD(momentum=-1), ValueError, "momentum"),
        (lambda: opt.SGD(weight_decay=-1), ValueError, "weight_decay"),
        (lambda: opt.SGD(nesterov=True), ValueError, "nesterov"),
        (lambda: opt.SGD(accumulate=0), ValueError, "accumulate"),
        (lambda: opt.SGD(groups=[{"lr_scale": 1}]), TypeError, "groups must be a dict"),
        (lambda: opt.SGD(groups={"*": 0.1}), TypeError, "groups must be a dict"),
        (lambda: opt.SGD(groups={"*": {"lr": 1}}), ValueError, "lr_scale, weight_decay.*'lr'"),
        (lambda: opt.SGD(groups={"*": {"lr_scale": -1}}), ValueError, "lr_scale.*-1"),
        (lambda: setattr(Momentum(1), "groups", {"*": {}}), TypeError, "built-in update"),
        (lambda: opt.StepDecay(1, [5, 0]), ValueError, "StepDecay: decay_steps.*0"),
        (lambda: opt.CosineDecay(1, 0), ValueError, "CosineDecay: decay_steps.*0"),
        (lambda: opt.Warmup(5, opt.Constant(1)), TypeError, "warmup_steps"),
        (lambda: opt.Adam(beta_1=1), ValueError, "beta_1"),
        (lambda: setattr(opt.SGD(), "lr", float("nan")), ValueError, "lr"),
        (lambda: opt.SGD().apply("W", parameter(2), parameter(3)), ValueError, r"\(2,\).*\(3,\)"),
        (lambda: opt.Optimizer(0.1)(parameter() * 2), NotImplementedError, "apply"),
    ],
)
def test_mistakes_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
