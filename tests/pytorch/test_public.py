"""Public models with `strict`, against themselves in float64. `-m large` has the most of them."""

import copy

import pytest

from benchmarks.public import PUBLIC, SITE
from pytorch.harness import compiled, error, pull, tensors_in, torch, widened

pytestmark = pytest.mark.skipif(not SITE.exists(), reason="tools/get_public_models has not run")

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


@pytest.mark.parametrize("name", NAMES)
def test_outputs_gradients_and_buffers(name):
    net = steady(name)
    x, plain, wide = torch.randn(PUBLIC[name].small), copy.deepcopy(net), widened(net)
    (ours, missing), (theirs, _) = step(compiled(net), net, x), step(plain, plain, x)
    exact, unreached = step(wide, wide, x.double())
    assert missing == unreached
    for a, b, reference, bound in zip(ours, theirs, exact, (1e-5, 1e-2, 1e-5, 1e-5), strict=True):
        assert error(b, reference) < 0.05, "the model is not repeatable"
        assert error(a, reference) <= max(bound, 5 * error(b, reference))
