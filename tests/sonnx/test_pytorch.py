"""What PyTorch's two exporters write."""

import copy
import pickle
import warnings

import numpy as np
import pytest

from kancil import models, opt, sonnx, tensor
from sonnx.helpers import Classifier, assert_close, noise, replayed_kernels, runtime

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from benchmarks.peers import twins  # noqa: E402

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["tracing", "dynamo"])


def exported(net, shape, path, dynamo, **options):
    if dynamo:
        options |= {"dynamic_shapes": [{0: torch.export.Dim("n")}], "verbose": False}
    else:
        options |= {"dynamic_axes": {"x": {0: "n"}}, "input_names": ["x"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (torch.zeros(shape),), path, dynamo=dynamo, **options)
    return path


def trained_looking(net):
    torch.manual_seed(1)
    with torch.no_grad():
        for name, value in net.state_dict().items():
            if value.ndim == 1:
                value.uniform_(*((0.5, 1) if "var" in name else (0.2, 0.6)))
    return net.eval()


class Everything(nn.Module):
    """The layers of many convolutional networks, side by side."""

    def __init__(self, dynamo):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8, 1, 1))
        self.norm, self.dense = nn.LayerNorm(8), nn.Linear(8, 5)
        self.layers = nn.ModuleList(
            [
                nn.Conv2d(8, 4, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
                nn.Conv2d(8, 4, 3, padding=1, padding_mode="circular"),
                nn.Conv2d(8, 4, 4, padding="same"),
                nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2),
                *(nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)),
                *(nn.ReLU6(), nn.SiLU(), nn.Hardswish(), nn.Hardsigmoid(), nn.Mish(), nn.PReLU(8)),
                *(nn.GELU(), nn.GELU("tanh"), nn.ELU(), nn.SELU(), nn.CELU(2), nn.Softplus()),
                *(nn.LeakyReLU(), nn.GLU(1), nn.LogSoftmax(1), nn.Softmax(1), nn.Dropout2d()),
                *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.LPPool2d(2, 2)),
                *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(4), nn.AdaptiveMaxPool2d(1)),
                *(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ReplicationPad2d(1)),
                *(nn.Upsample(scale_factor=2), nn.Upsample(size=(11, 5), mode="bilinear")),
                nn.Upsample(scale_factor=1.5, mode="bilinear", align_corners=True),
                nn.Upsample(scale_factor=2, mode="bicubic"),
                nn.Sequential(nn.Unfold(3, padding=1), nn.Fold(8, 3, padding=1)),
                *([nn.LocalResponseNorm(3), nn.AdaptiveAvgPool2d(3)] if dynamo else []),
            ]
        )

    def forward(self, x):
        n, c, h, w = x.shape
        first, second = x.chunk(2, 1)
        edited = x.clone()
        edited[:, 1:3] = x[:, 4:6].sigmoid()
        return (
            *(layer(x) for layer in self.layers),
            x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w),
            self.dense(self.norm((x * self.gain).permute(0, 2, 3, 1))),
            torch.cat([second, first[..., ::2, :].repeat(1, 1, 2, 1)], 1).flip(3),
            F.normalize(x.flatten(1)),
            x.mean((2, 3), keepdim=True).squeeze(-1),
            torch.cat([x.amax(1, keepdim=True), x.max(1, keepdim=True)[0], x.std(1, keepdim=True)]),
            torch.where(x > 0, x, torch.ones_like(x)),
            x.argmax(1),
            edited.logsumexp(1),
            torch.nan_to_num(x.log()),
        )


@EXPORTERS
def test_layers_of_convolutional_networks(tmp_path, dynamo):
    twin = trained_looking(Everything(dynamo))
    net = sonnx.SONNXModel(exported(twin, (2, 8, 8, 8), tmp_path / "m.onnx", dynamo))
    net.eval()
    for batch, recorded in ((1, False), (3, True)):
        x = noise(batch, 8, 8, 8)
        net.graph(recorded)
        results = zip(net(tensor.from_numpy(x)), twin(torch.from_numpy(x)), strict=True)
        for actual, expected in results:
            assert_close(actual, expected.detach())


@EXPORTERS
def test_fine_tuning_follows_pytorch_even_where_the_exporter_merged_fresh_weights(tmp_path, dynamo):
    torch.manual_seed(0)
    blocks = [m for _ in range(2) for m in (nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Tanh())]
    twin = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16, 3)).eval()
    options = {"optimize": False} if dynamo else {"do_constant_folding": False}
    net = Classifier(exported(twin, (2, 4, 6, 6), tmp_path / "m.onnx", dynamo, **options))
    assert set(net.get_params()) == set(dict(twin.named_parameters()))
    x, y = noise(5, 4, 6, 6), np.arange(5) % 3
    net.set_optimizer(opt.SGD(0.1))
    net.compile([tensor.from_numpy(x)], use_graph=True)
    optimizer = torch.optim.SGD(twin.train().parameters(), 0.1)
    for _ in range(3):
        net(tensor.from_numpy(x), tensor.from_numpy(y))
        optimizer.zero_grad()
        F.cross_entropy(twin(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()
    assert len(net.get_states()) == len(net.get_params()) + 4
    for name, state in net.get_states().items():
        np.testing.assert_allclose(state, twin.state_dict()[name], atol=1e-5, err_msg=name)


class Token(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.rand(1, 1, 4))

    def forward(self, x):
        x = torch.where(x > 0, x, torch.ones_like(x))
        return torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)


@EXPORTERS
def test_constants_spread_over_the_batch_export_again_with_it_free(tmp_path, dynamo):
    twin, x = Token().eval(), noise(7, 3, 4)
    net = sonnx.SONNXModel(exported(twin, (2, 3, 4), tmp_path / "m.onnx", dynamo))
    assert_close(runtime(sonnx.export(net, [x[:2]]), x)[0], twin(torch.from_numpy(x)).detach())


def test_an_imported_model_is_copied_and_pickled(tmp_path):
    twin, x = trained_looking(Everything(False)), noise(2, 8, 8, 8)
    net = sonnx.SONNXModel(exported(twin, x.shape, tmp_path / "m.onnx", False)).eval()
    net.graph(True)
    net(tensor.from_numpy(x))
    for other in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert len(other.sg_ir.layers) == len(net.sg_ir.layers)
        results = zip(other(tensor.from_numpy(x)), twin(torch.from_numpy(x)), strict=True)
        for actual, expected in results:
            assert_close(actual, expected.detach())


class Unpooling(nn.Module):
    def __init__(self, dynamo):
        super().__init__()
        self.conv, self.group = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)
        self.last = nn.InstanceNorm2d(4, affine=dynamo)
        self.unpools = dynamo  # tracing cannot export it

    def forward(self, x):
        x = self.group(self.conv(x)).clone()
        x[:, :2] = x[:, 1:3].tanh()
        if self.unpools:
            x = F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
        return self.last(x).logsumexp(1).flatten(1)


@EXPORTERS
def test_fine_tuning_goes_through_scatters_and_trains_no_stand_in_for_a_weight(tmp_path, dynamo):
    twin = trained_looking(Unpooling(dynamo))
    net = Classifier(exported(twin, (2, 4, 4, 4), tmp_path / "m.onnx", dynamo))
    assert len(net.get_params()) == len(list(twin.parameters()))
    x, y = noise(5, 4, 4, 4), np.arange(5)
    net.set_optimizer(opt.SGD(0.5))
    net.compile([tensor.from_numpy(x)], use_graph=True)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(out := twin(torch.from_numpy(x)), torch.from_numpy(y)).backward()
        optimizer.step()
        assert_close(net(tensor.from_numpy(x), tensor.from_numpy(y))[0], out.detach(), 1e-4)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.large)])
def test_resnet50_records_to_the_kernels_of_our_own_and_fine_tunes(tmp_path, dynamo):
    twin, own = trained_looking(twins.resnet50(10)), models.resnet50(10)
    x, y = noise(4, 3, 64, 64), np.arange(4)
    own.set_optimizer(opt.SGD(1e-3, 0.9))
    own.compile([tensor.from_numpy(x)], is_train=False, use_graph=True)

    folded = Classifier(exported(twin, x.shape, tmp_path / "folded.onnx", dynamo))
    folded.compile([tensor.from_numpy(x)], is_train=False, use_graph=True)
    assert_close(folded(tensor.from_numpy(x))[0], twin(torch.from_numpy(x)).detach(), 1e-4)
    assert replayed_kernels(folded, x) == replayed_kernels(own, x)

    options = {"optimize": False} if dynamo else {"do_constant_folding": False}
    whole = Classifier(exported(twin, x.shape, tmp_path / "whole.onnx", dynamo, **options))
    assert set(whole.get_params()) == set(dict(twin.named_parameters()))
    for net, rate in ((folded, 1e-5), (whole, 1e-3)):
        net.set_optimizer(opt.SGD(rate, 0.9))
        net.compile([tensor.from_numpy(x)], is_train=True, use_graph=True)
        losses = [net(tensor.from_numpy(x), tensor.from_numpy(y))[1].item() for _ in range(4)]
        assert losses[-1] < losses[0]
    own.train()
    ours, theirs = (replayed_kernels(net, x, y) for net in (own, whole))
    assert ours.total() == theirs.total()
    # Only the heads may differ: their weight is the transpose of ours.
    assert all(shapes in (((10, 2048),), ((4, 10),)) for _, _, shapes in theirs - ours)
