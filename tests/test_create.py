"""`models.create` against timm's networks, on random weights."""

import json

import numpy as np
import pytest
from PIL import Image

from benchmarks import public
from kancil import autograd, models, sonnx, tensor

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not public.SITE.exists(), reason="needs tools/get_public_models")

FAMILIES = [
    *("resnet18", "resnet26d", "seresnext50_32x4d", "mobilenetv2_050", "mobilenetv3_small_100"),
    *("tf_efficientnet_b0", "convnext_atto", "convnextv2_atto", "vit_tiny_patch16_224"),
]
OTHERS = [
    pytest.param(name, marks=pytest.mark.large) for name in models.names() if name not in FAMILIES
]


def theirs(name, folder, **options):
    """With no weight left at 0 or 1, and running statistics that fit."""
    from safetensors.torch import save_file

    torch.manual_seed(0)
    free = {"dynamic_img_size": True} if "patch" in name else {}
    net = public.library("timm").create_model(name, **free, **options)
    with torch.no_grad():
        for p in net.parameters():
            p += 0.1 * torch.randn_like(p) * (p.ndim < 2 or not p.any())
        for norm in net.modules():
            norm.momentum = 1.0
        net(torch.randn(16, 3, 64, 96))
        # Otherwise the deepest amplify rounding, until PyTorch's own float32 misses the bound.
        for key, variance in net.named_buffers():
            if key.endswith("running_var") and "efficientnetv2" in name:
                variance *= 1.2
    folder.mkdir()
    save_file(net.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "pretrained_cfg": net.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return net.eval().double()


def assert_near(actual, expected):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    assert np.linalg.norm(np.asarray(actual) - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", FAMILIES + OTHERS)
def test_logits_and_features_are_timms(name, tmp_path):
    expected = theirs(name, tmp_path / "w", num_classes=7)
    net, x = models.create(name, pretrained=tmp_path / "w").eval(), torch.randn(2, 3, 64, 96)
    net.graph(True)
    assert_near(net(tensor.from_numpy(x)), expected(x.double()))
    assert_near(net.forward_features(tensor.from_numpy(x)), expected.forward_features(x.double()))
    maps = expected.forward_intermediates(x.double(), intermediates_only=True)
    backbone = models.create(name, pretrained=tmp_path / "w", features_only=True).eval()
    for pair in zip(backbone(tensor.from_numpy(x))[::-1], maps[::-1], strict=False):
        assert_near(*pair)


@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "vit_tiny_patch16_224"])
def test_other_channels_and_heads(name, tmp_path):
    expected, x = theirs(name, tmp_path / "w"), torch.randn(2, 1, 64, 64)
    features = expected.forward_features(x.double().expand(-1, 3, -1, -1))
    net = models.create(name, pretrained=tmp_path / "w", in_channels=1, num_classes=0).eval()
    assert_near(net(tensor.from_numpy(x)), expected.forward_head(features, pre_logits=True))
    net = models.create(name, pretrained=tmp_path / "w", in_channels=1, num_classes=3).train()
    loss = autograd.softmax_cross_entropy(net.forward(tensor.from_numpy(x)), tensor.arange(2))
    assert len(list(autograd.backward(loss))) == len(list(expected.parameters()))


def test_preprocessing_is_timms(tmp_path):
    expected, timm = theirs("resnet18", tmp_path / "w"), public.library("timm")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(301, 413, 3), dtype="u1"))
    image.save(tmp_path / "a.png")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(expected))
    net = models.create("resnet18", pretrained=tmp_path / "w")
    assert_near(net.preprocess(tmp_path / "a.png")[0], transform(image))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.large)])
@pytest.mark.parametrize("name", FAMILIES[3:])
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_exports_import(name, dynamo, tmp_path):
    expected, x = theirs(name, tmp_path / "w"), torch.randn(1, 3, 224, 224)
    wanted = expected(x.double())
    torch.onnx.export(expected.float(), (x,), tmp_path / "m.onnx", dynamo=dynamo, verbose=False)
    assert_near(sonnx.prepare(tmp_path / "m.onnx").run([x.numpy()])[0], wanted)
