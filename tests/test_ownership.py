"""Whose a layer is: its mode, its names, and the state that is saved with it."""

import copy
import gc
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoints import bits
from graph.twins import Net, Run, arrays, assert_same, everything
from kancil import autograd, layer, model, opt, tensor


@pytest.fixture(params=[False, True], ids=["eager", "recorded"])
def run(request):
    return Run(request.param)


class Student(Net):
    """Its features go through `stage`, which it holds or only calls."""

    def __init__(self, stage, hold=True):
        super().__init__()
        self.stage = stage if hold else lambda x: stage(x)

    def features(self, x):
        return autograd.flatten(self.stage(self.conv(x)))


def statistics(net):
    return arrays([net.bn.running_mean, net.bn.running_var])


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("eval_first", [False, True])
def test_a_stage_of_an_eval_mode_model_keeps_its_statistics_and_passes_gradients(
    run, hold, eval_first
):
    teacher = run.compile()
    for p in teacher.get_params().values():
        p.requires_grad = False
    if eval_first:
        teacher.eval()
    student = run.compile(Student(teacher.bn, hold))
    if not eval_first:
        teacher.eval()
    before, start = arrays(teacher.get_states()), arrays(student.conv.W)
    for _ in range(3):
        student(*run.batch())
    assert_same(arrays(teacher.get_states()), before)
    assert not np.allclose(student.conv.W, start[""])
    teacher.train()
    student(*run.batch())
    assert teacher.bn.running_mean.l1() > 0


def test_a_borrowed_layer_follows_its_new_holder_too(run):
    base = Net()
    base.compile([run.batch()[0]], is_train=False)
    student = run.compile(Student(base.bn))
    for _ in range(2):
        student(*run.batch())
    moved = statistics(base)
    assert base.bn.running_mean.l1() > 0
    student.eval()
    base.train()
    student(run.batch()[0])
    assert_same(statistics(base), moved)
    student.eval()
    base.forward(run.batch()[0])
    assert not np.array_equal(statistics(base)["/0"], moved["/0"])


def test_a_recorded_step_follows_which_holder_was_switched_last():
    run = Run(True)
    base = run.compile()
    student, batch = run.compile(Student(base.bn)), run.batch()
    for switch, moves in [(base.eval, False), (student.train, True), (base.eval, False)]:
        switch()
        before = np.array(base.bn.running_var)
        student(*batch)
        assert np.array_equal(base.bn.running_var, before) != moves


class Embedder(Net):
    def embed(self, x):
        return autograd.dropout(self.features(x), ratio=0.5)

    def fit(self, x, y):
        self.eval()
        fixed = [np.array(self.embed(x)) for _ in range(2)]
        self.train()
        return fixed, self(x, y)


def test_any_method_runs_in_its_models_mode(run):
    net, (x, y) = run.compile(Embedder(0.5)), run.batch()
    net.eval()
    expected, before = arrays(net.embed(x)), statistics(net)
    other = run.compile()
    assert autograd.training
    assert_same(arrays(net.embed(x)), expected)
    net.bn(net.conv(x))
    assert_same(statistics(net), before)
    (first, second), (_, loss) = net.fit(x, y)
    assert np.array_equal(first, second) and loss.shape == (1,)
    other.eval()
    assert (np.array(net.embed(x)) == 0).any()


def test_a_replaced_layer_has_no_owner():
    net = Net(0.5)
    old, net.drop = net.drop, layer.Dropout()
    assert old.name is None
    assert [set(np.array(x(tensor.ones((99,))))) for x in (old, net.drop)] == [{1}, {0, 2}]


@pytest.mark.parametrize("held", ["model", "part"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("loose", [False, True])
def test_being_held_changes_nothing(run, tmp_path, held, steps, loose):
    def life(run, hold):
        net = Net()
        sgd = opt.SGD(0.05, 0.9, groups={"conv.*": {"lr_scale": 0}})
        run.compile(net, (lambda loss: sgd(loss)) if loose else sgd)
        run.train(net, steps)
        net.save_states(tmp_path / "a", optimizer=sgd)
        net.load_states(tmp_path / "a", optimizer=sgd)
        start, outer = arrays(net.conv.W), model.Model()
        if hold:
            outer.other = net if held == "model" else net.conv
            assert "other.W" in outer.get_states() or "other.conv.W" in outer.get_states()
        run.train(net, 2)
        assert_same(arrays(net.conv.W), start)
        assert net.conv.W.name == "conv.W" or (loose and not steps)
        net.save_states(tmp_path / f"{hold}", optimizer=sgd)
        return (tmp_path / f"{hold}").read_bytes()

    assert life(run, True) == life(Run(run.use_graph), False)


def test_an_outer_optimizer_names_a_trained_model_from_outside(run):
    class Outer(Net):
        def features(self, x):
            return self.base(x)

    base, net = run.compile(), Outer()
    run.train(base, 1)
    net.base = base
    run.compile(net, opt.SGD(0.1, 0.9, groups={"base.*": {"lr_scale": 0}}))
    before = arrays(base.get_params())
    run.train(net, 2)
    assert_same(arrays(base.get_params()), before)
    assert net.optimizer.get_states()["moments"].keys() == net.get_params().keys()


def test_a_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        run, net = Run(), Net()
        run.train(run.compile(net, opt.Adam(accumulate=2, params=net, groups={"fc.*": {}})))
        references = [weakref.ref(x) for x in (net, net.optimizer, net.fc, net.fc.W)]
        del net, run
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_a_deep_copy_trains_its_own_parameters(run):
    net = Net()
    run.train(run.compile(net, opt.Adam(0.01, params=net)), 2)
    twin, batch = copy.deepcopy(net), run.batch()
    net(*batch), twin(*batch)
    assert_same(everything(twin), everything(net), 1e-6)


class Centre(layer.Layer):
    """Keeps a running mean, in one of the ways that users do."""

    def __init__(self, way):
        self.way = way

    def initialize(self, x):
        mean = tensor.Tensor(x.shape[1:], x.device, requires_grad=False)
        if self.way == "buffer":
            self.register_buffer("mean", mean)
        elif self.way == "dict":
            self.stats = {"mean": mean}
        else:
            self.mean = mean
        self.constant = tensor.ones((1,), x.device)

    def forward(self, x):
        old = self.stats["mean"] if self.way == "dict" else self.mean
        if autograd.training:
            with autograd.no_grad():
                new = 0.5 * old + 0.5 * tensor.average(x, 0)
            if self.way == "dict":
                self.stats["mean"] = new
            elif self.way == "assigned":
                self.mean = new
            else:
                self.mean.copy_data(new)
            old = new
        return x - old * self.constant


@pytest.mark.filterwarnings("ignore:this model keeps a tensor")
@pytest.mark.parametrize("way", ["buffer", "in place", "assigned", "dict"])
def test_running_statistics_are_saved_however_they_are_kept(run, tmp_path, way):
    net, twin, third = (run.compile(Student(Centre(way))) for _ in range(3))
    assert ("stage.mean" in net.get_states()) == (way == "buffer")
    run.train(net)
    assert len(net.get_states()) == len(net.get_params()) + 1
    net.save_states(tmp_path / "a")
    twin.load_states(tmp_path / "a")
    third.set_states(net.get_states())
    x = run.batch()[0]
    for other in (net, twin, third, copy.deepcopy(net)):
        other.eval()
        assert_same(arrays(other(x)), arrays(net(x)), 1e-6)
        assert bits(other.get_states()) == bits(net.get_states())


@dataclass
class Parts:
    stage: object


@pytest.mark.parametrize("container", [SimpleNamespace, Parts])
def test_layers_in_a_namespace_are_members(run, container):
    parts = container(stage=layer.BatchNorm2d())
    parts.loop = parts
    net = Student(lambda x: parts.stage(x))
    net.parts = parts
    assert "parts.stage.running_mean" in run.compile(net).get_states()


@pytest.mark.parametrize("kind", ["layer", "tensor"])
def test_a_checkpoint_that_would_lack_what_the_step_changes_is_refused(run, tmp_path, kind):
    hidden, total = layer.Conv2d(4, 1), tensor.zeros((1,), run.dev)
    stage = hidden if kind == "layer" else lambda x: x + 0 * total.set_value(1)
    net = run.compile(Student(stage, hold=False))
    run.train(net)
    with pytest.raises(ValueError, match=r"does not hold.*register_buffer"):
        net.save_states(tmp_path / "a")
    assert not list(tmp_path.iterdir())
    net.kept = hidden, total
    net.save_states(tmp_path / "a")


def test_arguments_and_other_models_are_not_the_checkpoints_to_keep(run, tmp_path):
    class Scaling(Student):
        def train_one_batch(self, x, y):
            x *= 2
            return super().train_one_batch(x, y)

    other = run.compile(shape=(4, 5, 5))
    net, batch = run.compile(Scaling(other, hold=False)), run.batch()
    net(*batch), net(*batch)
    net.save_states(tmp_path / "a")
    assert net.load_states(tmp_path / "a") == {}


class Counter(layer.Layer):
    """State of its own, as SINGA's users keep it."""

    def __init__(self, key):
        self.key, self.count, self.fc = key, 0, layer.Conv2d(4, 1)

    def forward(self, x):
        return self.fc(x)

    def label(self):
        return self.key or f"{self.name}.count"

    def get_states(self):
        return super().get_states() | {self.label(): tensor.from_numpy([self.count])}

    def set_states(self, states):
        self.count = states.pop(self.label()).item()
        super().set_states(states)


@pytest.mark.parametrize("key", [None, "count"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_sublayers_own_set_states_is_called(tmp_path, key, nested):
    def make():
        pair = layer.Sequential(Counter(key), Counter(key))
        inner = Student(pair)
        return Run().compile(Student(inner) if nested else inner), pair

    (net, pair), (twin, twins) = make(), make()
    pair[0].count, pair[1].count = 3, 4
    pair[1].fc.W.set_value(7)
    net.save_states(tmp_path / "a")
    twin.load_states(tmp_path / "a")
    assert [x.count for x in twins] == [3, 4]
    assert bits(twin.get_states()) == bits(net.get_states())


def test_a_sublayers_own_set_params_is_called():
    class Clamped(layer.Conv2d):
        def set_params(self, parameters):
            super().set_params({k: autograd.clip(t, 0, 1) for k, t in parameters.items()})

    net = Run().compile(Student(Clamped(4, 1)))
    for setter in (net.set_params, net.set_states):
        setter({k: t * 0 + 5 for k, t in net.get_params().items()})
        assert (net.stage.W.l1(), net.fc.W.l1()) == (1, 5)


@pytest.mark.parametrize("method", ["set_states", "set_params"])
@pytest.mark.parametrize("keep", [False, True])
def test_a_misspelt_layer_loads_nothing(method, keep):
    net = Run().compile()
    before = bits(net.get_states())
    states = {k.replace("fc.", "fx."): t + 1 for k, t in net.get_states().items()}
    with pytest.raises(KeyError, match=r"fx\.W"):
        getattr(net, method)(states | (net.fc.get_states() if keep else {}))
    assert bits(net.get_states()) == before


def test_a_layer_takes_its_own_from_its_owners_states_but_no_strangers():
    net = Run().compile()
    net.fc.set_states({k: t * 0 + 1 for k, t in net.get_states().items()})
    assert net.fc.W.l1() == 1 != net.conv.W.l1()
    with pytest.raises(KeyError, match=r"conv\.b"):
        net.conv.set_states({"conv.W": net.conv.W, "conv.b": np.ones(4)})


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("a.b", tensor.ones((1,)), ValueError, "dot"),
        ("forward", tensor.ones((1,)), ValueError, "Layer's"),
        ("mean", np.ones(1), TypeError, "from_numpy"),
        ("mean", tensor.Tensor((1,), stores_grad=True), ValueError, "is a parameter"),
    ],
)
def test_a_bad_buffer_is_refused(name, value, error, message):
    with pytest.raises(error, match=message):
        layer.Layer().register_buffer(name, value)


def test_compile_leaves_a_frozen_eval_mode_model_as_it_is(run):
    teacher = run.compile(shape=(4, 5, 5))
    for p in teacher.get_params().values():
        p.stores_grad = False
    teacher.eval()
    student = run.compile(Student(teacher))
    before, start = statistics(teacher), np.array(student.conv.W)
    student(*run.batch()), student(*run.batch())
    assert_same(statistics(teacher), before)
    assert not np.allclose(student.conv.W, start)
    student.train()
    assert teacher.training


class Memory(layer.Layer):
    """Adds the last call's mean, or only keeps it for others to see."""

    def __init__(self, reads, registered=False):
        self.reads, self.last = reads, None
        if registered:
            self.register_buffer("last", None)

    def forward(self, x):
        old = self.last
        if autograd.training:
            self.last = tensor.average(x, 0).data
        return x + old if self.reads and old is not None else x


@pytest.mark.parametrize("reads", [False, True])
def test_state_that_a_new_model_would_lack_must_be_a_buffer(run, tmp_path, reads):
    plain, net, twin = (run.compile(Student(Memory(reads, x))) for x in (False, True, True))
    run.train(plain), run.train(net)
    with pytest.raises(ValueError, match=r"carries stage\.last") if reads else nullcontext():
        plain.save_states(tmp_path / "a")
    net.save_states(tmp_path / "a")
    twin.load_states(tmp_path / "a")
    assert np.array_equal(twin.stage.last, net.stage.last)


def test_a_loop_of_ones_own_loses_nothing_either(tmp_path):
    run, hidden = Run(), layer.Conv2d(4, 1)
    net = run.compile(Student(hidden, hold=False))
    net.centre, (x, y) = Centre("in place"), run.batch()
    net.save_states(tmp_path / "a")
    net.optimizer(autograd.softmax_cross_entropy(net.forward(net.centre(x)), y))
    assert "centre.mean" in net.get_states()
    with pytest.raises(ValueError, match="2 tensors that it does not hold"):
        net.save_states(tmp_path / "a")
    net.save_states(tmp_path / "a", hidden.get_params())


def test_a_loop_of_ones_own_tells_a_trained_inner_models_names_from_the_outer_ones():
    run = Run()
    base = run.compile(shape=(4, 5, 5))
    run.see(base(*run.batch(shape=(4, 5, 5))))
    net, (x, y) = run.compile(Student(base)), run.batch()
    sgd, before = opt.SGD(groups={"fc.*": {"lr_scale": 0}}), np.array(base.fc.W)
    sgd(autograd.softmax_cross_entropy(net.forward(x), y))
    assert net.fc.b.l1() == 0
    assert not np.array_equal(base.fc.W, before)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("start", [{}, {0: None}, [None]], ids=str)
def test_state_that_starts_as_none_in_a_container_is_not_lost(run, tmp_path, reads, start):
    class Boxed(layer.Layer):
        def forward(self, x):
            old = self.box[0] if self.box else None
            if autograd.training:
                self.box[0] = tensor.average(x, 0).data
            return x + old if reads and old is not None else x

    stage = Boxed()
    stage.box = copy.copy(start)
    net = run.compile(Student(stage))
    run.train(net, 2)
    with pytest.raises(ValueError, match=r"carries stage\.box\.0") if reads else nullcontext():
        net.save_states(tmp_path / "a")


@pytest.mark.parametrize(
    "name", ["_root", "_models", "_members", "_keys", "_tensors", "_changes", "_walk"]
)
def test_plain_private_names_are_the_users(run, tmp_path, name):
    net, part = Net(), layer.Linear(2)
    part(tensor.ones((1, 3)))
    setattr(net, name, [part])
    run.train(run.compile(net))
    net.save_states(tmp_path / "a", optimizer=net.optimizer)
    net.load_states(tmp_path / "a", optimizer=net.optimizer)
    assert net.get_params()[f"{name}.0.W"] is part.W


def test_a_function_in_a_layers_class_can_be_called_through_the_class():
    class Helpers(layer.Layer):
        def double(x=4):
            return 2 * x

    assert (Helpers.double(), Helpers.double(1), Helpers.double(x=3)) == (8, 2, 6)
