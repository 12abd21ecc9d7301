"""Public models with `strict`, against themselves in float64. `-m large` has the most of them."""

import copy
import gzip
from pathlib import Path

import numpy as np
import pytest

from benchmarks.public import PUBLIC, SITE, library
from pytorch.harness import compiled, error, pull, tensors_in, torch, widened

pytestmark = pytest.mark.skipif(not SITE.exists(), reason="tools/get_public_models has not run")

FASHION = Path("/usr/share/datasets/fashion-mnist")
SMALL = (
    "timm.resnet18",
    "torchvision.squeezenet",
    "monai.unet",
    "smp.linknet",
    "transformers.beit",
)
NAMES = [pytest.param(name, marks=[] if name in SMALL else pytest.mark.large) for name in PUBLIC]


def steady(name):
    """With no random draws, and no branch that its zero weights would hide."""
    torch.manual_seed(0)
    net = PUBLIC[name].build().train()
    for module in net.modules():
        for chance in ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout"):
            if isinstance(getattr(module, chance, None), float):
                setattr(module, chance, 0.0)
    with torch.no_grad():
        for p in net.parameters():
            if p.abs().max() < 1e-4:
                p.normal_(0, 0.1)
    return net


def step(call, net, x):
    x = x.clone().requires_grad_()
    pull(result := call(x))
    gradients = [t.grad for t in (x, *net.parameters())]
    buffers = [b.clone() for b in net.buffers()]
    with torch.no_grad():
        net.eval()
        served = call(x.detach())
    parts = tensors_in(result), tensors_in(gradients), [*buffers, x], tensors_in(served)
    return parts, [g is None for g in gradients]


def excess(name, seed):
    """Our errors over their bounds: for the results, gradients, buffers and served results."""
    net = steady(name)
    torch.manual_seed(seed)
    x, plain, wide = torch.randn(PUBLIC[name].small), copy.deepcopy(net), widened(net)
    (ours, missing), (theirs, _) = step(compiled(net), net, x), step(plain, plain, x)
    exact, unreached = step(wide, wide, x.double())
    assert missing == unreached
    for a, b, reference, bound in zip(ours, theirs, exact, (1e-5, 1e-2, 1e-5, 1e-5), strict=True):
        assert error(b, reference) < 0.05, "the model is not repeatable"
        yield error(a, reference) / max(bound, 5 * error(b, reference))


@pytest.mark.parametrize("name", NAMES)
def test_outputs_gradients_and_buffers(name):
    """Rounding can flip a ReLU whose input is all but 0, and one flip can move the gradients by a
    few percent. That is an accident of one input, so a near miss is tried on another."""
    for seed in range(3):
        results, gradients, buffers, served = excess(name, seed)
        assert results <= 1 and buffers <= 1 and served <= 1 and gradients <= 10
        if gradients <= 1:
            break
    assert gradients <= 1


@pytest.mark.large
@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_resnet18_fine_tunes_as_in_eager_mode():
    def split(name):
        images, labels = (
            np.frombuffer(gzip.decompress((FASHION / f"{name}-{part}-ubyte.gz").read_bytes()), "u1")
            for part in ("images-idx3", "labels-idx1")
        )
        x = torch.tensor(images[16:].reshape(-1, 1, 28, 28) / 128 - 0.5, dtype=torch.float32)
        return list(zip(x.split(125), torch.tensor(labels[8:]).long().split(125), strict=True))

    def accuracy(wrap):
        torch.manual_seed(0)
        net = library("timm").create_model("resnet18.a1_in1k", True, in_chans=1, num_classes=10)
        call, optimizer = wrap(net), torch.optim.AdamW(net.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=len(train))
        for x, y in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(call(x), y).backward()
            optimizer.step(), schedule.step()
        net.eval()
        with torch.no_grad():
            return sum((call(x).argmax(1) == y).sum().item() for x, y in test) / 100

    train, test = split("train"), split("t10k")
    ours, eager = accuracy(compiled), accuracy(lambda net: net)
    print(f"Kancil {ours}%, eager {eager}%")
    assert ours > 88 and abs(ours - eager) <= 0.5
