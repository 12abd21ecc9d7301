"""A Wasserstein GAN with a gradient penalty, which takes second derivatives, on 8x8 digits.

python examples/gradient_penalty.py
"""

import numpy as np

from kancil import autograd, data, layer, model, opt, tensor
from kancil.tensor import Tensor


class GAN(model.Model):
    def __init__(self) -> None:
        halving = {"stride": 2, "padding": 1}
        self.generator = layer.Sequential(
            layer.ConvTranspose2d(64, 4, activation="relu"),
            layer.ConvTranspose2d(1, 4, activation="tanh", **halving),
        )
        self.critic = layer.Sequential(
            layer.Conv2d(32, 4, activation="leaky", **halving),
            layer.Conv2d(128, 4, activation="leaky"),
            layer.Conv2d(1, 1),
        )
        self.drawing = opt.Adam(1e-3, beta_1=0.5, beta_2=0.9, params=self.generator)
        self.judging = opt.Adam(2e-3, beta_1=0.5, beta_2=0.9, params=self.critic)

    def forward(self, count: int) -> Tensor:
        return self.generator(tensor.randn(count, 16, 1, 1))

    def train_one_batch(self, real: Tensor) -> Tensor:
        fake = self.forward(len(real))
        between = real + tensor.random((len(real), 1, 1, 1)) * (fake.detach() - real)
        (slope,) = autograd.grad(self.critic(between), [between], create_graph=True)
        length = (slope**2).sum((1, 2, 3)).sqrt()
        gap = self.critic(real).mean() - self.critic(fake.detach()).mean()
        self.judging(10 * ((length - 1) ** 2).mean() - gap)
        self.drawing(-self.critic(fake).mean())
        return length.mean()


train, held_out = data.load_digits()
net, batches = GAN(), data.Batches(train, 64, train=True, mean=8, std=8)
net.graph(True)
for _ in range(80):
    for images, _ in batches:
        length = net(tensor.from_numpy(images))
distances = np.abs(net.eval()(100).numpy()[:, None] - (held_out.images / 8 - 1)).mean((2, 3, 4))
print(f"length of the critic's gradient: {length:.3f}")
print(f"distance to the nearest held-out digit: {distances.min(1).mean():.3f}")
print(f"classes: {len(set(held_out.labels[distances.argmin(1)]))}")
