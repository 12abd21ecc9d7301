"""Whole networks, and the benchmark's single layers, against their PyTorch twins."""

import copy
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.layers import LAYERS
from benchmarks.networks import NETWORKS
from benchmarks.ours import networks, steps
from kancil import _debug, device, layer, opt, tensor

# Small, but with enough values in the last batch norm's statistics.
SMALL = {
    "lenet": (8, 1, 28, 28),
    "resnet18": (4, 3, 16, 16),
    "resnet50": (4, 3, 64, 64),
    "mobilenet_v2": (4, 3, 64, 64),
    "unet": (2, 3, 16, 24),
    "vgg": (8, 3, 32, 32),
    "image_to_image": (2, 3, 16, 24),
    "densenet": (4, 3, 32, 32),
    "efficientnet": (4, 3, 64, 64),
    "convnext": (2, 3, 32, 32),
    "vit": (2, 3, 32, 48),
    "unet3d": (1, 1, 16, 16, 24),
    "resnet3d": (2, 1, 9, 13, 11),
    "resnet1d": (4, 12, 75),
}
SHIPPED = ["lenet", "resnet18", "resnet50", "mobilenet_v2", "unet"]
KERNELS = ["auto", "onednn"]
MODES = ["eager", "recorded"]


def prepared(name, shape, kernels, mode="eager", lr=1e-3):
    dev = device.create_cpu_device(threads=2, kernels=kernels)
    x, y = (tensor.from_numpy(a, dev) for a in replace(NETWORKS[name], shape=shape).batch())
    net = networks.build(name)
    net.set_optimizer(opt.SGD(lr=lr, momentum=0.9))
    net.compile([x], is_train=True, use_graph=mode == "recorded")
    return net, x, y


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def outcome(out, loss, before, after):
    """What a step did. At a learning rate of 1, a parameter falls by its gradient."""
    keys = sorted(before)
    gradients = [before[k].astype(np.float64) - after[k] for k in keys if "running" not in k]
    result = {"out": out, "loss": loss, "gradients": np.concatenate(gradients, axis=None)}
    if running := [after[k] for k in keys if "running" in k]:
        result["running statistics"] = np.concatenate(running, axis=None)
    return result


def twin_of(name):
    """The network in PyTorch, and its first states."""
    torch = pytest.importorskip("torch")
    from benchmarks.peers import twins

    twin = twins.build(name)
    for parameter in twin.parameters():
        if parameter.ndim == 1:  # Scales of 1 and biases of 0 would hide a mix-up.
            parameter.data += 0.1 * torch.randn_like(parameter)
    return twin, twins.kancil_states(twin)


def twin_step(name, twin, before):
    import torch

    from benchmarks.peers import twins

    dtype = next(twin.parameters()).dtype
    x, y = map(torch.from_numpy, replace(NETWORKS[name], shape=SMALL[name]).batch())
    out = twin(x.to(dtype))
    loss = twins.loss(out, y.to(dtype) if y.is_floating_point() else y)
    loss.backward()
    torch.optim.SGD(twin.parameters(), lr=1, momentum=0.9).step()
    return outcome(out.detach().numpy(), loss.item(), before, twins.kancil_states(twin))


def our_step(name, kernels, mode, before):
    net, x, y = prepared(name, SMALL[name], kernels, mode, lr=1)
    shapes = {key: value.shape for key, value in net.get_states().items()}
    assert shapes == {key: value.shape for key, value in before.items()}
    net.set_states(before)
    out, loss = net(x, y)
    after = {key: tensor.to_numpy(value) for key, value in net.get_states().items()}
    return outcome(tensor.to_numpy(out), tensor.to_numpy(loss)[0], before, after)


@lru_cache(maxsize=1)
def pytorch_step(name):
    """The first states, a step's outcome in float64, and PyTorch's own float32 errors."""
    twin, before = twin_of(name)
    exact = twin_step(name, copy.deepcopy(twin).double(), before)
    single = twin_step(name, twin, before)
    return before, exact, {key: relative_error(single[key], exact[key]) for key in exact}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", NETWORKS, scope="module")
def test_one_step_matches_pytorch(name, kernels, mode):
    before, expected, pytorch_errors = pytorch_step(name)
    actual = our_step(name, kernels, mode, before)
    bounds = {"out": 1e-4, "loss": 1e-5, "gradients": 1e-2, "running statistics": 1e-4}
    for key in expected.keys() - ({"gradients"} if name == "vgg" else set()):  # the next test's
        bound = max(bounds[key], 5 * pytorch_errors[key])
        assert relative_error(actual[key], expected[key]) <= bound, key


@pytest.mark.parametrize("kernels", KERNELS)
def test_vgg_gradients_match_pytorch_when_ties_fall_the_same_way(kernels, monkeypatch):
    """One flipped tie moves VGG's gradients by about 1%, so PyTorch gets our ReLUs' inputs."""
    twin, before = twin_of("vgg")
    inputs, relu = [], layer.ReLU.forward

    def watched(self, x):
        inputs.append(tensor.to_numpy(x))
        return relu(self, x)

    net, x, y = prepared("vgg", SMALL["vgg"], kernels)
    net.set_states(before)
    with monkeypatch.context() as patch:
        patch.setattr(layer.ReLU, "forward", watched)
        net(x, y)

    def follow(module, arguments):
        (theirs,), ours = arguments, inputs.pop(0)
        assert relative_error(ours, theirs.detach().numpy()) <= 1e-4
        return theirs.new_tensor(ours) + (theirs - theirs.detach())

    for module in twin.double().modules():
        if type(module).__name__ == "ReLU":
            module.register_forward_pre_hook(follow)
    expected = twin_step("vgg", twin, before)["gradients"]
    assert not inputs
    for mode in MODES:
        assert relative_error(our_step("vgg", kernels, mode, before)["gradients"], expected) <= 1e-4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", SHIPPED)
def test_cache_misses_stop_after_the_first_step(name, kernels, mode):
    net, x, y = prepared(name, SMALL[name], kernels, mode)
    net(x, y)
    misses = x.device.cache_info().misses
    net(x, y)
    net(x, y)
    assert x.device.cache_info().misses == misses > 0


@lru_cache
def traced_step(name, kernels):
    """The kernels of a step on full-size images, since their choice depends on the size."""
    net, x, y = prepared(name, (2, *NETWORKS[name].shape[1:]), kernels)
    with _debug.trace() as records:
        net(x, y)
    return records


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", SHIPPED)
def test_no_convolution_runs_on_the_reference_kernel(name, kernels):
    convolutions = [r for r in traced_step(name, kernels) if r.kernel.startswith("conv")]
    directions = {"conv", "conv_backward_data", "conv_backward_weights"}
    assert directions <= {r.kernel for r in convolutions}
    assert [r for r in convolutions if "ref" in r.implementation] == []


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", [name for name in SHIPPED if name != "lenet"])
def test_no_reorder_between_a_convolution_and_its_batch_norm(name, kernels):
    records = traced_step(name, kernels)
    marks = [i for i, r in enumerate(records) if r.kernel.startswith(("conv", "norm"))]
    pairs = {"norm": 0, "norm_backward": 0}
    for start, end in pairwise(marks):
        first, second = records[start], records[end]
        if (first.kernel, second.kernel) == ("conv", "norm"):
            norm = second
        elif first.kernel == "norm_backward" and second.kernel.startswith("conv_backward"):
            norm = first
        else:
            continue
        pairs[norm.kernel] += 1
        reordered = [r.shapes[0] for r in records[start:end] if r.kernel == "reorder"]
        assert norm.shapes[0] not in reordered, records[start : end + 1]
    batch_norms = {"resnet18": 20, "resnet50": 53, "mobilenet_v2": 52, "unet": 14}[name]
    assert pairs == {"norm": batch_norms, "norm_backward": batch_norms}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LAYERS)
def test_both_sides_of_a_benchmarked_layer_compute_the_same(name, mode):
    pytest.importorskip("torch")
    from benchmarks.peers import steps as peer_steps

    def second_call(step):
        step()  # So that sums and optimizer state are in play.
        return step()

    ours = second_call(steps.single_layer(name, 2, mode, "auto", "float32", small=True))
    # A kink after a computed value flips on rounding alone.
    kinked = name in ("conv_bias_leaky", "transposed_norm_relu", "batch_norm_add_relu")
    for layout in ("channels_last", "contiguous"):
        theirs = second_call(peer_steps.single_layer(name, layout, small=True))
        for index, (mine, peer) in enumerate(zip(ours, theirs, strict=True)):
            actual, expected = tensor.to_numpy(mine).squeeze(), peer.detach().numpy().squeeze()
            assert actual.shape == expected.shape
            bound = 1e-2 if kinked and index > 0 else 1e-4
            assert relative_error(actual, expected) <= bound, (layout, index)
