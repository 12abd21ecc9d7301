"""On many threads, a recorded step's small updates run side by side."""

import numpy as np
import pytest

from kancil import autograd, device, layer, model, opt, profiler, tensor


class Repeating(opt.SGD):
    """It updates each parameter three times over, so that updates depend on each other."""

    def call(self, loss):
        super().call(loss)  # an optimizer with its own `call` defers no update

    def _update(self, due, scale):
        super()._update(due * 3, scale)


class Stack(model.Model):
    def __init__(self, widths):
        super().__init__()
        self.layers = [layer.Linear(width) for width in widths]

    def forward(self, x):
        for each in self.layers:
            x = autograd.tanh(each(x))
        return x

    def train_one_batch(self, x):
        loss = autograd.mse_loss(self.forward(x), x)
        self.optimizer(loss)
        return loss


@pytest.mark.parametrize(("rule", "times"), [(opt.SGD, 1), (Repeating, 3)])
@pytest.mark.parametrize("threads", [4, 16])
def test_they_compute_what_eager_updates_do(rule, times, threads):
    def trained(recorded):
        dev = device.create_cpu_device(threads=threads)
        dev.SetRandSeed(0)
        x = tensor.from_numpy(np.random.default_rng(0).standard_normal((8, 150), np.float32), dev)
        net = Stack([150] * 10 + [3000, 150])
        net.set_optimizer(rule(0.1, momentum=0.9, weight_decay=0.1))
        net.compile([x], is_train=True, use_graph=recorded)
        for _ in range(3):
            with profiler.profile() as profile:
                net(x)
        starts = [step.start for step in profile.steps if step.kernel == "sgd"]
        assert len(starts) == 24 * times and starts == sorted(starts)
        return [tensor.to_numpy(param) for param in net.get_params().values()]

    for ours, wanted in zip(trained(True), trained(False), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-4, atol=1e-6)
