"""Cross-entropy over maps whose size is a power of two, which the kernel copies piece by piece."""

import numpy as np
import pytest

from kancil import autograd, device, tensor


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(3, 21, 32, 32), (2, 5, 256)])
def test_the_loss_and_its_gradient_agree_with_float64(shape, training):
    rng, dev = np.random.default_rng(0), device.create_cpu_device(threads=3)
    logits, labels = rng.standard_normal(shape), rng.integers(5, size=(shape[0], *shape[2:]))
    x = tensor.from_numpy(logits, dev)
    x.requires_grad = True
    loss = autograd.softmax_cross_entropy(x, tensor.from_numpy(labels, dev), label_smoothing=0.1)
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    q = 0.9 * np.moveaxis(np.eye(shape[1])[labels], -1, 1) + 0.1 / shape[1]
    assert float(loss) == pytest.approx(-(q * np.log(p)).sum() / labels.size, rel=1e-5)
    assert np.allclose(np.array(autograd.grad(loss, [x])[0]) * labels.size, p - q, atol=1e-5)
