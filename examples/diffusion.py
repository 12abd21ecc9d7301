"""A denoising diffusion model that draws 8x8 digits.

python examples/diffusion.py
"""

import numpy as np

from kancil import autograd, data, layer, model, opt, tensor
from kancil.tensor import Tensor

LEVELS = 50
BETA = np.linspace(2e-3, 0.25, LEVELS)
KEPT = np.cumprod(1 - BETA)


class Denoiser(model.Model):
    def __init__(self) -> None:
        self.time = layer.Sequential(layer.Linear(32), autograd.sin, layer.Linear(32))
        self.first, self.last = layer.Conv2d(32, 3, padding=1), layer.Conv2d(1, 3, padding=1)
        self.blocks = [
            layer.Sequential(layer.GroupNorm(4), layer.SiLU(), layer.Conv2d(32, 3, padding=1))
            for _ in range(4)
        ]

    def forward(self, x: Tensor, kept: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x + self.time(5 * kept.flatten(1))[..., None, None])
        return self.last(x)

    def train_one_batch(self, clean: Tensor) -> Tensor:
        kept = tensor.from_numpy(KEPT)[tensor.randint(LEVELS, (len(clean), 1, 1, 1))]
        noise = tensor.randn_like(clean)
        noisy = kept.sqrt() * clean + (1 - kept).sqrt() * noise
        self.optimizer(loss := autograd.mse_loss(self.forward(noisy, kept), noise))
        return loss


def draw(net: Denoiser, count: int) -> np.ndarray:
    x = tensor.randn(count, 1, 8, 8)
    for t in reversed(range(LEVELS)):
        x -= net(x, tensor.full((1, 1), KEPT[t])) * (BETA[t] / np.sqrt(1 - KEPT[t]))
        x = x / np.sqrt(1 - BETA[t]) + tensor.randn_like(x) * np.sqrt(BETA[t] * (t > 0))
    return x.clip(-1, 1).numpy()


train, held_out = data.load_digits()
net, batches = Denoiser(), data.Batches(train, 64, train=True, mean=8, std=8)
net.set_optimizer(opt.Adam(opt.PolynomialDecay(4e-3, 80 * len(batches))))
net.graph(True)
for _ in range(80):
    for images, _ in batches:
        net(tensor.from_numpy(images))
distances = np.abs(draw(net.eval(), 100)[:, None] - (held_out.images / 8 - 1)).mean((2, 3, 4))
print(f"distance to the nearest held-out digit: {distances.min(1).mean():.3f}")
print(f"classes: {len(set(held_out.labels[distances.argmin(1)]))}")
