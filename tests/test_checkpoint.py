"""The formats, and what saving and loading keep. checkpoints/test_faults.py has what goes wrong."""

import io
import json
import os
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from checkpoints import Net, bits, everything, trained
from kancil import device, layer, model, models, opt, tensor

TESTS = Path(__file__).parent
each_format = pytest.mark.parametrize("suffix", [".zip", ".safetensors"])


class Tiny(model.Model):
    def __init__(self):
        self.conv, self.bn, self.fc = layer.Conv2d(2, 2), layer.BatchNorm2d(), layer.Linear(3)
        self.compile([tensor.Tensor((2, 3, 2, 2), device.Device())])

    def forward(self, x):
        return self.fc(self.bn(self.conv(x)).reshape(-1, 2))


TINY = {"conv.W": (2, 3, 2, 2), "conv.b": (2,), "fc.W": (2, 3), "fc.b": (3,)}
TINY |= {f"bn.{name}": (2,) for name in ("scale", "bias", "running_mean", "running_var")}


def counting(start, names=TINY):
    """Arrays whose every value tells its name and its row-major position."""
    return {
        name: np.arange(np.prod(shape), dtype="f4").reshape(shape) / 32 + start + i
        for i, (name, shape) in enumerate(TINY.items())
        if name in names
    }


@each_format
def test_a_file_of_version_1_opens(suffix):
    net, adam = Tiny(), opt.Adam(accumulate=3)
    aux = net.load_states(TESTS / f"checkpoints/version1{suffix}", optimizer=adam)
    assert bits(net.get_states()) == bits(counting(0))
    assert bits(aux) == bits({"epoch": np.int32(7), "scores": np.float32([0.5, 0.75])})
    kinds = {"m": 10, "v": 20, "accumulated": 30}
    expected = {kind: counting(start, net.get_params()) for kind, start in kinds.items()}
    assert bits(adam.get_states()) == bits(expected | {"step_counter": 5, "calls": 2})
    twin = device.Device()
    twin.SetRandSeed(2**63 + 9)
    tensor.Tensor((1,), twin).uniform(0, 1)
    ours, theirs = (tensor.Tensor((4,), d).uniform(0, 1) for d in (net.fc.W.device, twin))
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_the_zip_is_singas(tmp_path, with_optimizer):
    net, *_ = trained(2)
    aux = {"epoch": tensor.from_numpy(np.array([3]))}
    net.save_states(tmp_path / "plain", aux, optimizer=net.optimizer if with_optimizer else None)
    assert os.listdir(tmp_path) == ["plain"]
    with zipfile.ZipFile(tmp_path / "plain") as archive:
        members = [net.TENSOR_DICT_FILENAME[1:], net.STATES_ATTR_FILENAME[1:]]
        assert members == ["tensor_dict.npz", "states_attr.json"]
        assert archive.namelist() == members + ["training.npz"] * with_optimizer
        assert {m.compress_type for m in archive.infolist()} == {zipfile.ZIP_DEFLATED}
        assert archive.comment == b"kancil_format=1"
        arrays = dict(np.load(io.BytesIO(archive.read(members[0]))))
        attributes = json.loads(archive.read(members[1]))
    states = net.get_states()
    assert list(arrays) == [*states, "epoch"]
    assert bits(arrays) == bits(states | aux)
    assert attributes == {
        **{k: {"state_type": 0, "shape": list(t.shape), "dtype": 0} for k, t in states.items()},
        "epoch": {"state_type": 1, "shape": [1], "dtype": 2},
    }
    assert (net.MODEL_STATE_TYPE, net.AUX_STATE_TYPE) == (0, 1)


def test_safetensors_has_the_documented_names(tmp_path):
    net, *_ = trained(2, seed=5)
    net.save_states(path := tmp_path / "a.safetensors", {"epoch": 3}, optimizer=net.optimizer)
    arrays = safetensors.numpy.load_file(path)
    crc = zlib.crc32(
        b"".join(
            " ".join([name, a.dtype.name, *map(str, a.shape)]).encode() + b"\n" + a.tobytes()
            for name, a in sorted(arrays.items())
        )
    )
    assert arrays.pop("__random__/0").tolist() == [5, 3 + 2]  # three weights and two masks
    moments = net.optimizer.get_states()["moments"]
    assert bits(arrays) == bits(
        net.get_states()
        | {f"__optimizer__/moments/{name}": t for name, t in moments.items()}
        | {"__optimizer__/step_counter": np.int64(2), "__aux__/epoch": np.int32(3)}
    )
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"kancil_format": "1", "kancil_crc32": f"{crc:08x}"}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [np.float32, np.float16, np.float64, np.asfortranarray, lambda a: a.astype(">f4")],
    ids=["float32", "float16", "float64", "fortran", "big-endian"],
)
def test_a_zip_that_others_wrote_opens(tmp_path, save, stored):
    arrays = {name: stored(a) for name, a in counting(0).items()} | {"step": np.int32([4])}
    save(tmp_path / "tensor_dict.npz", **arrays)
    attributes = {name: {"state_type": int(name == "step")} for name in arrays}
    with zipfile.ZipFile(tmp_path / "net", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "tensor_dict.npz", "tensor_dict.npz")
        archive.writestr("states_attr.json", json.dumps(attributes))
    net = Tiny()
    assert bits(net.load_states(tmp_path / "net")) == bits({"step": arrays["step"]})
    assert bits(net.get_states()) == bits(counting(0))


def test_safetensors_without_a_version_opens_under_any_name(tmp_path):
    safetensors.numpy.save_file(counting(0), tmp_path / "weights.bak")
    net = Tiny()
    assert net.load_states(str(tmp_path / "weights.bak")) == {}
    assert bits(net.get_states()) == bits(counting(0))


@each_format
def test_aux_states_come_back_as_tensors(tmp_path, suffix):
    net, x, _ = trained(0)
    aux = {
        "file": tensor.from_numpy(np.float32([np.nan, -np.inf, -0.0])),
        "a/b c.é.npy": np.arange(6).reshape(2, 3).T,
        "strided": np.arange(8, dtype="f4")[::-2],
        "empty": np.zeros((0, 2)),
        "loss": 0.25,
    }
    net.save_states(tmp_path / f"é {suffix}", aux)
    loaded = net.load_states(tmp_path / f"é {suffix}")
    assert loaded.keys() == aux.keys()
    for name, value in aux.items():
        expected = tensor.to_numpy(tensor.from_numpy(np.asarray(value)))
        np.testing.assert_array_equal(tensor.to_numpy(loaded[name]), expected, strict=True)
        assert loaded[name].device is x.device


@each_format
@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize(("saved_at", "used_for"), [(0, 2), (3, 0), (3, 4)])
@pytest.mark.parametrize(
    "make",
    [lambda: opt.SGD(0.01, 0.9), lambda: opt.Adam(0.01, accumulate=2, clip_norm=1)],
    ids=["sgd", "adam"],
)
def test_training_goes_on_bit_for_bit(tmp_path, suffix, use_graph, saved_at, used_for, make):
    first, *batch = trained(saved_at, 0, make(), use_graph)
    first.save_states(tmp_path / f"a{suffix}", optimizer=first.optimizer)
    second, *same_batch = trained(used_for, 1, make(), use_graph)
    second.load_states(tmp_path / f"a{suffix}", optimizer=second.optimizer)
    for _ in range(3):
        first(*batch), second(*same_batch)
    assert everything(second) == everything(first)


def test_without_an_optimizer_only_the_model_is_loaded(tmp_path):
    (first, *_), (second, *_) = trained(1), trained(2, seed=1)
    first.save_states(tmp_path / "a", optimizer=first.optimizer)
    expected = everything(second) | {"net": bits(first.get_states())}
    second.load_states(tmp_path / "a")
    assert everything(second) == expected


def test_recorded_inference_sees_what_is_loaded(tmp_path):
    (first, x, _), (second, same_x, _) = trained(2), trained(0, seed=1, use_graph=True)
    first.eval(), second.eval()
    first.save_states(tmp_path / "a")
    assert not np.allclose(second(same_x), first(x), atol=0.01)
    second.load_states(tmp_path / "a")
    np.testing.assert_allclose(second(same_x), first(x), atol=1e-5)


def test_a_model_inside_another_is_saved_under_its_own_names(tmp_path):
    outer = model.Model()
    outer.inner, *_ = trained(1)
    outer.inner.save_states(tmp_path / "a", optimizer=outer.inner.optimizer)
    alone, *_ = trained(0, seed=1)
    alone.load_states(tmp_path / "a", optimizer=alone.optimizer)
    assert everything(alone) == everything(outer.inner)


def test_a_resnet_keeps_its_downsampling_layers_and_their_moments(tmp_path):
    x, y = (
        tensor.from_numpy(np.random.default_rng(0).random((2, 3, 8, 8))),
        tensor.from_numpy([0, 1]),
    )
    first, second = nets = [models.resnet18(2), models.resnet18(2)]
    for net in nets:
        net.set_optimizer(opt.SGD(0.01, 0.9))
        net.compile([x])
    first(x, y)
    first.save_states(tmp_path / "a", optimizer=first.optimizer)
    second.load_states(tmp_path / "a", optimizer=second.optimizer)
    moments = second.optimizer.get_states()["moments"]
    assert {f"layer{i}.0.downsample.0.W" for i in (2, 3, 4)} < moments.keys()
    assert everything(second) == everything(first)


@each_format
@pytest.mark.filterwarnings("ignore:this CPU has no bfloat16")
def test_a_file_passes_through_another_instruction_set_and_precision(tmp_path, suffix):
    net, *_ = trained(2, use_graph=True, threads=2, precision="bfloat16")
    net.save_states(tmp_path / f"a{suffix}", optimizer=net.optimizer)
    code = f"""
from checkpoints import trained
net, x, _ = trained(1, seed=1, threads=1)
assert x.device.isa == "baseline"
net.load_states("a{suffix}", optimizer=net.optimizer)
net.save_states("b{suffix}", optimizer=net.optimizer)
"""
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
    back, *_ = trained(0, seed=2, threads=2)
    back.load_states(tmp_path / f"b{suffix}", optimizer=back.optimizer)
    assert everything(back) == everything(net)


def test_saving_again_replaces_the_file_and_keeps_its_mode_and_its_link(tmp_path):
    (first, *_), (second, *_) = trained(0), trained(1)
    first.save_states(real := tmp_path / "real")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to("real")
    second.save_states(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    first.load_states(real)
    assert bits(first.get_states()) == bits(second.get_states())


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda net: Net().save_states("a"), ValueError, r"no parameters yet.*compile"),
        (lambda net: Net().load_states("a"), ValueError, r"no parameters yet.*compile"),
        (lambda net: net.save_states("a", {"fc.W": 1}), ValueError, "fc.W names both"),
        (lambda net: net.save_states("a", {"__aux__/x": 1}), ValueError, "reserved"),
        (lambda net: net.save_states("a", {"x\0y": 1}), ValueError, "not printable"),
        (lambda net: net.save_states("a", {1: 1}), TypeError, "must be strings, not 1"),
        (lambda net: net.save_states("a", {"x": ["text"]}), TypeError, "x: needs real"),
        (lambda net: net.save_states("a", {"x": 2**40}), ValueError, "x: .*int32"),
        (lambda net: net.save_states("a", net.optimizer), TypeError, "must be a dict, not SGD"),
        (lambda net: net.save_states("a", optimizer=True), TypeError, "net.optimizer, not True"),
        (lambda net: net.save_states("no/a"), FileNotFoundError, "'no/a'"),
        (lambda net: net.save_states("."), IsADirectoryError, "Not a regular file"),
        (lambda net: net.save_states("pipe"), OSError, "Not a regular file"),
        (lambda net: net.load_states("a"), FileNotFoundError, "'a'"),
        (lambda net: net.load_states("pipe"), ValueError, "not a file"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, monkeypatch, action, error, message):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    with pytest.raises(error, match=message):
        action(trained(0)[0])
    assert os.listdir() == ["pipe"]


def test_only_safetensors_needs_the_extra(tmp_path, monkeypatch):
    for name in ("safetensors", "safetensors.numpy"):
        monkeypatch.setitem(sys.modules, name, None)
    net = Tiny()
    net.save_states(tmp_path / "a.zip")
    net.load_states(tmp_path / "a.zip")
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[pretrained\]"):
        net.save_states(tmp_path / "a.safetensors")
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[pretrained\]"):
        net.load_states(TESTS / "checkpoints/version1.safetensors")
    assert os.listdir(tmp_path) == ["a.zip"]


class Scaling(layer.Layer):
    def __init__(self, size):
        self.W = tensor.Tensor(data=np.ones((size, 1)), stores_grad=True, name="W")

    def forward(self, x):
        return x * tensor.sum(self.W)


class Chain(model.Model):
    def __init__(self, optimizer, *sizes):
        self.links, self.optimizer = layer.Sequential(*map(Scaling, sizes)), optimizer

    def train_one_batch(self, x):
        self.optimizer(self.links(x) ** 2)


def test_parameters_of_one_name_each_get_their_own_state_back(tmp_path):
    x, (first, second) = tensor.ones((1,)), (Chain(opt.Adam(), 1, 1) for _ in range(2))
    first.get_params()["links.0.W"].set_value(2)
    first(x)
    for net in (first, second):
        # So the other is the first that the new optimizer meets.
        net.get_params()["links.1.W"].stores_grad = False
    first.save_states(tmp_path / "a", optimizer=first.optimizer)
    second.load_states(tmp_path / "a", optimizer=second.optimizer)
    first(x), second(x)
    assert bits(first.get_states()) == bits(second.get_states())


def test_models_with_the_same_names_may_share_an_optimizer(tmp_path):
    x = tensor.ones((1,))
    before, after = ([Chain(shared, 2), Chain(shared, 3)] for shared in (opt.Adam(), opt.Adam()))
    for net in before:
        net(x)
    for old, new in zip(before, after, strict=True):
        old.save_states(tmp_path / "a", optimizer=old.optimizer)
        new.load_states(tmp_path / "a", optimizer=new.optimizer)
    for net in before + after:
        net(x)
    assert [bits(net.get_states()) for net in before] == [bits(net.get_states()) for net in after]


def test_a_layer_that_compile_never_reached_is_named(tmp_path):
    used, fresh = Tiny(), Tiny()
    used.extra, fresh.extra = layer.Linear(2), layer.Linear(2)
    used.extra(tensor.ones((1, 3)))
    used.save_states(tmp_path / "a")
    with pytest.raises(ValueError, match=r"not in the model: extra\.W.*first called: extra$"):
        fresh.load_states(tmp_path / "a")


@pytest.mark.parametrize("count", [-1, np.nan, np.inf])
def test_a_step_counter_that_is_no_count_changes_nothing(count):
    net = trained(1)[0]
    before = everything(net)
    with pytest.raises(ValueError, match="step_counter"):
        net.optimizer.set_states({"step_counter": count, "moments": {}})
    assert everything(net) == before
