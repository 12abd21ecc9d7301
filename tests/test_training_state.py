"""Which parameters an optimizer updates, with what state, and how that is resumed."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from checkpoints import bits
from graph.twins import ByHand, Net, Run, assert_same, everything
from kancil import autograd, layer, model, opt, tensor

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture(params=[False, True], ids=["eager", "recorded"])
def run(request):
    return Run(request.param)


class Slopes(model.Model):
    """Each parameter that a call names gets the gradient 1."""

    def __init__(self, run, optimizer):
        self.p = {k: tensor.Tensor(data=np.float32([1]), stores_grad=True) for k in "ab"}
        self.optimizer = optimizer
        self.graph(run.use_graph)

    def train_one_batch(self, names="ab"):
        self.optimizer(sum(self.p[k] * 1 for k in names))

    def move(self, names="ab"):
        before = [t.item() for t in self.p.values()]
        self(names)
        return np.subtract(before, [t.item() for t in self.p.values()])


def test_requires_grad_freezes_and_thaws(run):
    net = Slopes(run, opt.SGD(0.5, weight_decay=0))
    for wanted in (True, False, False, True):
        net.p["a"].requires_grad = wanted
        assert net.move().tolist() == [0.5 * wanted, 0.5]
        assert list(net.get_params()) == ["p.a", "p.b"]


class Gan(model.Model):
    def __init__(self, run, chosen="gd", form=lambda part: part):
        self.g, self.d = layer.Linear(2), layer.Linear(1)
        self.x = run.normal(4, 3)
        self.compile([self.x], use_graph=run.use_graph)
        self.opt_g, self.opt_d = (
            opt.Adam(0.1, params=form(getattr(self, k)) if k in chosen else None) for k in "gd"
        )

    def forward(self, x):
        return self.d(self.g(x))

    def train_one_batch(self, x, turns="dg"):
        for turn in turns:
            fake = self.g(x)
            score = autograd.reduce_sum(self.d(fake.data if turn == "d" else fake) ** 2)
            getattr(self, f"opt_{turn}")(score)


@pytest.mark.parametrize(
    "form", [lambda x: x, layer.Layer.get_params, lambda x: x.get_params().values(), lambda x: [x]]
)
def test_params_keeps_an_optimizer_to_its_own(run, form):
    net = Gan(run, "g", form)
    for turn in "gdgd":
        before = bits(net.get_states())
        net(net.x, turn)
        assert {k[0] for k, v in bits(net.get_states()).items() if v != before[k]} == {turn}
    assert set(net.opt_g.get_states()["m"]) == {"g.W", "g.b"}


def test_params_follows_a_layer_and_binds_apply(run):
    net = Net()
    run.compile(net, opt.SGD(0.1, params=net))
    run.train(net, 2)
    net.fc = layer.Linear(3)
    run.train(net, 2)
    assert net.fc.b.l1() > 0
    stranger = tensor.Tensor((1,), stores_grad=True)
    net.optimizer.apply("W", stranger, tensor.ones((1,)))
    assert stranger.item() == 0


@pytest.mark.parametrize("chosen", ["", "d"])
def test_two_optimizers_may_not_reach_one_parameter_unasked(run, chosen):
    net = Gan(run, chosen)
    net(net.x, "d")
    before = bits(net.get_states())
    for _ in range(2):
        with pytest.raises(ValueError, match=r"reaches d\.\w, which another optimizer.*params="):
            net(net.x, "g")
    assert bits(net.get_states()) == before


def test_a_later_optimizer_takes_over_but_they_may_not_take_turns(run):
    first, second = opt.SGD(1), opt.SGD(2)
    net = Slopes(run, first)
    net(), net.set_optimizer(second)
    assert net.move().tolist() == net.move().tolist() == [2, 2]
    third = opt.SGD(3)
    third(net.p["a"] * 1)
    with pytest.raises(ValueError, match="another optimizer"):
        net()


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({}, ValueError, "empty.*give the layer"),
        ("head", TypeError, "not str"),
        ([np.ones(1)], TypeError, "ndarray"),
        ([tensor.ones((1,))], ValueError, "stores_grad"),
    ],
)
def test_bad_params_are_named(params, error, message):
    with pytest.raises(error, match=message):
        opt.SGD(params=params)


@pytest.mark.parametrize("chosen", ["g", "gd"])
def test_swapped_files_are_refused(run, tmp_path, chosen):
    net, twin = Gan(run, chosen), Gan(run, chosen)
    net(net.x)
    for name in ("opt_g", "opt_d"):
        net.save_states(tmp_path / name, optimizer=getattr(net, name))
    for name, wrong in [("opt_g", twin.opt_d), ("opt_d", twin.opt_g)]:
        with pytest.raises(ValueError, match=f"another optimizer: of {name}"):
            twin.load_states(tmp_path / name, optimizer=wrong)
    with pytest.raises(ValueError, match="not for its params"):
        twin.opt_g.set_states(net.opt_d.get_states())
    with pytest.raises(ValueError, match="not for its params"):
        twin.load_states(tmp_path / "opt_d", optimizer=opt.Adam(params=twin.g))
    with pytest.raises(ValueError, match=r"is for \['d\."):
        net.opt_g.set_states(net.opt_d.get_states())
    with pytest.raises(ValueError, match="of Adam, and this one is AdamW"):
        twin.load_states(tmp_path / "opt_d", optimizer=opt.AdamW())
    with pytest.raises(ValueError, match=r"no state \['m', 'v'\]"):
        opt.SGD().set_states(net.opt_d.get_states())


@pytest.mark.parametrize("from_file", [False, True])
def test_a_swap_that_loading_cannot_see_stops_the_first_update(run, tmp_path, from_file):
    net, twin = Gan(run), Gan(run)
    net(net.x)
    loose = opt.Adam(), opt.Adam()
    for saved, wrong in zip((net.opt_g, net.opt_d), loose, strict=True):
        net.save_states(tmp_path / "a", optimizer=saved)
        if from_file:
            twin.load_states(tmp_path / "a", optimizer=wrong)
        else:
            wrong.set_states(saved.get_states())
    with pytest.raises(ValueError, match=r"loaded is for \['g\..*updates \['d\."):
        loose[0](autograd.reduce_sum(twin.d(run.normal(4, 2))))


class Plain(opt.Optimizer):
    def apply(self, name, p, g):
        p -= self.lr_value * g


@pytest.mark.parametrize("kind", [opt.Adam, Plain])
@pytest.mark.parametrize(
    "options", [{"clip_norm": 0.1}, {"accumulate": 3}, {"accumulate": 2, "clip_norm": 0.1}], ids=str
)
def test_apply_and_step_accumulate_and_clip_as_a_call_does(run, kind, options):
    reference = Run()
    for each, net in [(reference, Net()), (run, ByHand())]:
        each.train(each.compile(net, kind(0.05, **options)), 7)
    assert_same(run.log(), reference.log(), 1e-5)


def test_a_clipped_apply_that_no_step_follows_is_named():
    p, sgd = tensor.zeros((1,)), opt.SGD(clip_norm=1)
    sgd.apply("W", p, p + 1)
    with pytest.raises(RuntimeError, match=r"no step\(\) between"):
        sgd.apply("W", p, p + 1)


@pytest.mark.parametrize("kind", [Net, ByHand])
def test_a_misspelt_group_trains_nothing(run, kind):
    net = run.compile(kind(), opt.SGD(groups={"cnov.*": {"lr_scale": 0}}))
    before = bits(net.get_states())
    with pytest.raises(ValueError, match=r"cnov"):
        run.train(net, 1)
    assert bits(net.get_states()) == before


def test_a_group_may_be_frozen_or_yet_to_be_made(run):
    net = run.compile(optimizer=opt.SGD(groups={"conv.W": {}, "later.*": {"lr_scale": 2}}))
    net.conv.W.stores_grad, net.later = False, layer.Linear(2)
    run.train(net, 2)
    assert net.fc.b.l1() > 0


@pytest.mark.parametrize("start", [2**24 - 2, 2**24 + 1, 2**33 + 1])
def test_the_count_and_the_schedules_go_on_past_float32(run, start):
    rate = opt.Warmup(opt.StepDecay(1, [2, 3], 0.5), min(start, 2**31 - 1))
    net = Slopes(run, opt.SGD(rate if start < 2**31 else opt.CosineDecay(1, start + 4, 0.25)))
    net.optimizer.set_states({"step_counter": start})
    moves = [net.move()[0] for _ in range(5)]
    assert moves == ([1, 1, 0.5, 0.25, 0.25] if start < 2**31 else [0.25] * 5)
    assert net.optimizer.get_states()["step_counter"] == start + 5


def test_adam_counts_each_parameters_own_updates(run, tmp_path):
    net, twin = (Slopes(run, opt.AdamW(0.01, weight_decay=0)) for _ in range(2))
    net.p["b"].stores_grad = False
    for _ in range(200):
        net()
    net.p["b"].stores_grad = True
    assert_allclose([net.move() for _ in range(20)], 0.01, 1e-3)
    assert net.optimizer.get_states()["updates"] == {"p.b": 20}
    net.save_states(tmp_path / "a", optimizer=net.optimizer)
    twin.load_states(tmp_path / "a", optimizer=twin.optimizer)
    net(), twin()
    assert bits(everything(twin)) == bits(everything(net))


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("kind", [lambda: opt.SGD(0.05, 0.9), lambda: opt.Adam(0.01, accumulate=2)])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_replaced_head_resumes_bit_for_bit(run, tmp_path, width, kind, in_memory):
    net, twin = run.compile(optimizer=kind()), Net()
    run.train(net, 5)
    _old, net.fc, twin.fc = net.fc, layer.Linear(width), layer.Linear(width)
    run.train(net, 3)
    run.compile(twin, kind())
    if in_memory:
        twin.set_states(net.get_states())
        twin.optimizer.set_states(net.optimizer.get_states())
    else:
        net.save_states(tmp_path / "a", optimizer=net.optimizer)
        twin.load_states(tmp_path / "a", optimizer=twin.optimizer)
    for batch in [run.batch() for _ in range(4)]:
        net(*batch), twin(*batch)
    assert bits(everything(twin)) == bits(everything(net))


def test_models_that_share_an_optimizer_load_in_any_order(run, tmp_path):
    before, after = ([Slopes(run, shared) for _ in range(3)] for shared in (opt.Adam(), opt.Adam()))
    for i, net in enumerate(before):
        for _ in range(i + 1):
            net()
    for i in (2, 1, 0):
        before[i].save_states(tmp_path / "a", optimizer=before[i].optimizer)
        after[i].load_states(tmp_path / "a", optimizer=after[i].optimizer)
    for old, new in zip(before, after, strict=True):
        assert old.move().tolist() == new.move().tolist()
    states = [bits(x[0].optimizer.get_states()["m"]).values() for x in (before, after)]
    assert sorted(states[0]) == sorted(states[1])


def test_what_no_loss_of_a_window_reaches_stays(run, tmp_path):
    net, twin = (Slopes(run, opt.SGD(0.1, 0.9, weight_decay=0.1, accumulate=2)) for _ in range(2))
    for first, second in [("ab", "ab"), ("a", "a"), ("b", "a"), ("a", "a"), ("b", "b")] * 2:
        net(first)
        net.save_states(tmp_path / "a", optimizer=net.optimizer)
        twin.load_states(tmp_path / "a", optimizer=twin.optimizer)
        moved = net.move(second)
        assert (moved != 0).tolist() == [k in first + second for k in "ab"]
        assert twin.move(second).tolist() == moved.tolist()


class Falling(opt.DecayScheduler):
    def call(self, step):
        return self.init_value - step


@pytest.mark.parametrize(
    ("name", "schedule", "steps"),
    [
        ("lr", Falling(1.5), 2),
        ("beta_1", opt.Warmup(1, 4), 3),
        ("beta_2", opt.ExponentialDecay(0.5, 1, 1.5), 2),
        ("epsilon", opt.ExponentialDecay(1, 1, 1e30), 2),
    ],
)
def test_a_schedule_may_not_leave_its_settings_range(run, name, schedule, steps):
    net = Slopes(run, opt.Adam(**{name: schedule}))
    for _ in range(steps):
        net()
    before = bits(everything(net))
    with pytest.raises(ValueError, match=f"Adam: {name} must be finite and within.*schedule"):
        net()
    assert bits(everything(net)) == before


def test_a_constant_may_not_either(run):
    with pytest.raises(ValueError, match="beta_1"):
        opt.Adam(beta_1=opt.Constant(1))
    net = Slopes(run, opt.Adam())
    net()
    net.optimizer.beta_2.init_value = 1
    with pytest.raises(ValueError, match="beta_2"):
        net()


def test_numbers_change_without_a_new_recording():
    runs, recordings = (Run(), Run(True)), set()
    for run in runs:
        net = run.compile()
        for i in (1, 1, 2, 3, 4):
            sgd = net.optimizer
            sgd.momentum, sgd.dampening, sgd.weight_decay = 0.9 / i, 0.1 * i, 0.01 * (i - 1)
            sgd.clip_norm, sgd.groups = 0.1 * i, {"fc.*": {"lr_scale": i, "weight_decay": 0.1 * i}}
            run.train(net, 1)
            recordings.update(net._replayer.recorded if run.use_graph else ())
    assert len(recordings) == 1
    assert_same(runs[1].log(), runs[0].log(), 1e-5)


def test_a_body_may_assign_a_setting_after_using_it(run):
    class Halving(Slopes):
        def train_one_batch(self, names):
            super().train_one_batch(names)
            self.optimizer.lr = self.optimizer.lr.init_value / 2

    net = Halving(run, opt.SGD(8))
    assert [net.move()[0] for _ in range(4)] == [8, 4, 2, 1]


def test_an_optimizer_with_state_that_it_does_not_list_cannot_be_saved(tmp_path):
    net = Slopes(Run(), Plain(0.1))
    net.optimizer.moments = {"p.a": tensor.ones((1,))}
    with pytest.raises(ValueError, match=r"moments.*get_states"):
        net.save_states(tmp_path / "a", optimizer=net.optimizer)


def test_the_first_step_after_resuming_names_each_parameter_a_few_times():
    class Deep(model.Model):
        def __init__(self, depth):
            self.body = layer.Sequential(*(layer.Linear(1) for _ in range(depth)))
            self.optimizer = opt.Adam()

        def train_one_batch(self, x):
            self.optimizer(self.body(x))

    def lookups(depth):
        net, twin, x = Deep(depth), Deep(depth), tensor.ones((1, 1))
        net(x), twin.body(x)
        twin.optimizer.set_states(net.optimizer.get_states())
        real = layer.Layer._prefix
        with mock.patch.object(layer.Layer, "_prefix", autospec=True, side_effect=real) as spy:
            twin(x)
        return spy.call_count

    assert 0 < lookups(40) <= 4 * lookups(10)


def test_groups_may_use_the_keys_of_params_even_of_an_idle_one():
    a, b = (tensor.Tensor((1,), stores_grad=True) for _ in range(2))
    groups = {"a": {"lr_scale": 2}, "b": {"lr_scale": 3}}
    sgd = opt.SGD(1, groups=groups, params={"a": a, "b": b})
    sgd(a * 1), sgd(b * 1)
    assert (a.item(), b.item()) == (-2, -3)


def test_a_head_replaced_within_a_window_does_not_stop_a_save(run, tmp_path):
    net = run.compile(optimizer=opt.SGD(0.1, 0.9, accumulate=2))
    run.train(net, 1)
    net.fc = layer.Linear(3)
    run.train(net, 1)
    net.save_states(tmp_path / "a", optimizer=net.optimizer)
    assert net.optimizer.get_states()["moments"].keys() == net.get_params().keys()


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_a_window_in_which_a_head_was_replaced_resumes_or_is_refused(run, tmp_path, clip_norm):
    net, twin = (
        run.compile(optimizer=opt.Adam(accumulate=3, clip_norm=clip_norm)) for _ in range(2)
    )
    run.train(net, 4)
    net.fc = layer.Linear(3)
    run.train(net, 1)
    if clip_norm:
        with pytest.raises(ValueError, match=r"replaced fc\..*after the next update"):
            net.save_states(tmp_path / "a", optimizer=net.optimizer)
        run.train(net, 1)
    net.save_states(tmp_path / "a", optimizer=net.optimizer)
    twin.load_states(tmp_path / "a", optimizer=twin.optimizer)
    for batch in [run.batch() for _ in range(4)]:
        net(*batch), twin(*batch)
    assert bits(everything(twin)) == bits(everything(net))


def test_plain_private_names_are_free_for_an_optimizer_of_ones_own():
    class Own(opt.Optimizer):
        def __init__(self):
            super().__init__(0.5)
            self._params, self._values, self._numbers = {}, [], 1

        def apply(self, name, p, g):
            p -= g * self.lr_value

    p = tensor.Tensor(data=np.float32([1]), stores_grad=True)
    Own()(p * 4)
    assert p.item() == -1


@pytest.mark.parametrize("part", [None, "fc"])
def test_assigning_the_same_params_needs_no_new_recording(part, capsys):
    class Talking(Net):
        def train_one_batch(self, x, y):
            print(end=".")
            return super().train_one_batch(x, y)

    run = Run(True)
    net = run.compile(Talking())
    for _ in range(5):
        net.optimizer.params = part and getattr(net, part)
        run.train(net, 1)
    assert capsys.readouterr().out == "."
    net.optimizer.params, before = net.conv, np.array(net.fc.W)
    run.train(net, 1)
    assert np.array_equal(net.fc.W, before)
