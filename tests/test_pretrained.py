import json
import re
import sys

import huggingface_hub
import numpy as np
import pytest

from checkpoints import bits
from kancil import device, layer, models, tensor

torch = pytest.importorskip("torch")

from safetensors.torch import load_file, save_file  # noqa: E402

from benchmarks.peers import twins  # noqa: E402


def compiled(net, shape=(1, 1, 28, 28), use_graph=False):
    net.compile([tensor.Tensor(shape, device.Device())], is_train=False, use_graph=use_graph)
    return net


def logits(net, twin, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with torch.no_grad():
        return tensor.to_numpy(net(tensor.from_numpy(x))), twin.eval()(torch.tensor(x)).numpy()


@pytest.fixture(scope="module")
def lenet():
    return twins.lenet(10)


@pytest.fixture
def weights(lenet, tmp_path):
    save_file(lenet.state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_from_the_hub_give_pytorchs_logits(name):
    source, shape = f"timm/{name}.a1_in1k", (2, 3, 224, 224)
    net, twin = compiled(getattr(models, name)(), (1, 3, 32, 32)), getattr(twins, name)(1000)
    models.load_pretrained(net, source)
    # The twin of ResNet-18 is the form for small inputs.
    twin.conv1 = torch.nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    twin.maxpool = torch.nn.MaxPool2d(3, 2, 1)
    twin.load_state_dict(load_file(huggingface_hub.hf_hub_download(source, "model.safetensors")))
    for recorded in (False, True):
        net.graph(recorded)
        ours, theirs = logits(net, twin, shape)
        assert np.ptp(theirs) > 1
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def timm_mobilenet_paths():
    """In the order in which the network uses them."""
    yield from ("conv_stem", "bn1")
    yield from (f"blocks.0.0.{name}" for name in ("conv_dw", "bn1", "conv_pw", "bn2"))
    for stage, depth in enumerate((2, 3, 4, 3, 3, 1), 1):
        for i in range(depth):
            for name in ("conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3"):
                yield f"blocks.{stage}.{i}.{name}"
    yield from ("conv_head", "bn2", "classifier")


@pytest.mark.parametrize("names", ["torchvision", "timm"])
@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.module.", "inside"])
def test_mobilenet_by_each_set_of_names(tmp_path, names, wrapper):
    twin = twins.mobilenet_v2(5)
    states = twin.state_dict()
    for value in states.values():
        if value.is_floating_point():
            value.uniform_()
    paths = list(dict.fromkeys(name.rpartition(".")[0] for name in states))
    others = timm_mobilenet_paths() if names == "timm" else paths
    others = (
        x.replace(".", "._orig_mod.", 1) if wrapper == "inside" else wrapper + x for x in others
    )
    renamed = dict(zip(paths, others, strict=True))
    states = {
        re.sub(r".*(?=\.)", lambda m: renamed[m[0]], k, count=1): v for k, v in states.items()
    }
    save_file(states, tmp_path / "a.safetensors")
    net = compiled(models.mobilenet_v2(5), (1, 3, 32, 32))
    models.load_pretrained(net, tmp_path / "a.safetensors")
    assert bits(net.get_states()) == bits(twins.kancil_states(twin))


def test_a_network_of_ones_own_with_square_and_transposed_weights(tmp_path):
    nn = torch.nn
    twin = nn.Sequential(nn.ConvTranspose2d(2, 2, 2), nn.GroupNorm(1, 2), nn.Flatten())
    twin.extend([nn.Linear(8, 8), nn.Linear(8, 8, bias=False)])
    save_file(twin.state_dict(), tmp_path / "a.safetensors")
    net = layer.Sequential(
        layer.ConvTranspose2d(2, 2),
        layer.GroupNorm(1),
        layer.Flatten(),
        layer.Linear(8),
        layer.Linear(8, bias=False),
    )
    net(tensor.Tensor((1, 2, 1, 1)))
    models.load_pretrained(net, tmp_path)
    np.testing.assert_allclose(*logits(net, twin, (3, 2, 1, 1)), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_load_by_value(tmp_path, dtype):
    twin = twins.lenet(10).to(dtype)
    save_file(twin.state_dict(), tmp_path / "a.safetensors")
    models.load_pretrained(net := compiled(models.lenet()), str(tmp_path / "a.safetensors"))
    assert bits(net.get_states()) == bits(twins.kancil_states(twin.float()))


def test_other_classes_get_a_fresh_head_and_a_warning(lenet, weights):
    net = compiled(models.lenet(3))
    head = bits(net.fc2.get_states())
    with pytest.warns(UserWarning, match="10 classes and the model 3, so fc2 is a fresh") as caught:
        models.load_pretrained(net, weights)
    assert [warning.filename for warning in caught] == [__file__]
    assert bits(net.get_states()) == bits(twins.kancil_states(lenet)) | head


@pytest.mark.filterwarnings("error")
def test_any_other_mismatch_lists_the_keys_and_changes_nothing(lenet, tmp_path):
    states = lenet.state_dict() | {"extra.bias": torch.ones(1)}
    del states["conv2.bias"]
    save_file(states, tmp_path / "a.safetensors")
    net = compiled(models.lenet(3), (1, 3, 28, 28))
    before = bits(net.get_states())
    with pytest.raises(ValueError) as raised:
        models.load_pretrained(net, tmp_path)
    assert str(raised.value) == (
        f"load_pretrained: {tmp_path}: does not match the model; not in the file: conv2.bias; "
        "not in the model: extra.bias; "
        "of another shape: conv1.weight (20, 1, 5, 5) for the model's (20, 3, 5, 5)"
    )
    assert bits(net.get_states()) == before


def test_a_head_on_other_features_is_a_mismatch(lenet, tmp_path):
    save_file(lenet.state_dict() | {"fc2.weight": torch.ones(3, 9)}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"another shape: fc2\.weight"):
        models.load_pretrained(compiled(models.lenet()), tmp_path)


def test_which_file_of_a_folder_is_read(lenet, weights, tmp_path):
    def load():
        models.load_pretrained(net := compiled(models.lenet()), tmp_path)
        assert bits(net.get_states()) == bits(twins.kancil_states(lenet))

    (other := tmp_path / "other.safetensors").touch()
    (tmp_path / "._other.safetensors").touch()
    load()
    weights = weights.rename(tmp_path / "Net.SAFETENSORS")
    with pytest.raises(ValueError, match=r"several .*Net.SAFETENSORS, other.safetensors\)"):
        load()
    other.unlink()
    load()
    weights.unlink()
    with pytest.raises(FileNotFoundError, match=r"No \.safetensors file"):
        load()
    torch.save(lenet.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin .* never unpickles"):
        load()


def test_shards_load_as_one_file(lenet, tmp_path, monkeypatch):
    def load(source):
        models.load_pretrained(net := compiled(models.lenet()), source)
        assert bits(net.get_states()) == bits(twins.kancil_states(lenet))

    def download(source, name):
        if not (tmp_path / name).exists():
            raise huggingface_hub.utils.EntryNotFoundError(name)
        return tmp_path / name

    states, names = lenet.state_dict(), [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    places = {key: names[key.startswith("fc")] for key in states}
    for name in names:
        save_file({k: v for k, v in states.items() if places[k] == name}, tmp_path / name)
    load(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for source in (tmp_path, index, tmp_path / names[1], "owner/name"):
        load(source)
    index.write_text(json.dumps({"weight_map": {"conv1.weight": "../other.safetensors"}}))
    with pytest.raises(ValueError, match="files of its own folder"):
        load(tmp_path)
    index.unlink(), (tmp_path / names[0]).unlink()
    with pytest.raises(ValueError, match="has 1 of its 2 shards"):
        load(tmp_path)


def test_mistakes_are_named(weights, monkeypatch):
    asked = []

    def offline(source, filename):
        asked.append(source)
        raise RuntimeError("no\nnetwork")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.chdir(weights.parent)
    net = compiled(models.lenet())
    with pytest.raises(ValueError, match=r"no parameters yet.*compile"):
        models.load_pretrained(models.lenet(), weights)
    with pytest.raises(TypeError, match="a model, then a source"):
        models.load_pretrained(weights, net)
    for source in ("resnet18", "runs/a.safetensors", "./runs/a", weights.parent / "a"):
        with pytest.raises(FileNotFoundError):
            models.load_pretrained(net, source)
    with pytest.raises(OSError, match=r"owner/name is no file or folder.*Hub: no network$"):
        models.load_pretrained(net, "owner/name")
    assert asked == ["owner/name"]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[pretrained\]"):
        models.load_pretrained(net, "owner/name")
