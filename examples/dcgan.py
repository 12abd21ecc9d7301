"""A DCGAN that draws handwritten digits with transposed convolutions.

    python examples/dcgan.py FOLDER

Saves FOLDER/dcgan.png: two rows of real digits, then six of drawn ones.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from kancil import autograd, data, device, layer, model, opt, tensor
from kancil.tensor import Tensor

BATCH, NOISE, STEPS = 32, 32, 3000


class GAN(model.Model):
    def __init__(self) -> None:
        super().__init__()
        halving = {"stride": 2, "padding": 1}
        self.generator = layer.Sequential(
            layer.ConvTranspose2d(64, 4, bias=False),
            layer.BatchNorm2d(momentum=0.1, activation="relu"),
            layer.ConvTranspose2d(32, 4, bias=False, **halving),
            layer.BatchNorm2d(momentum=0.1, activation="relu"),
            layer.ConvTranspose2d(1, 4, activation="tanh", **halving),
        )
        self.critic = layer.Sequential(
            layer.Conv2d(32, 4, activation="leaky", **halving),
            layer.Conv2d(64, 4, bias=False, **halving),
            layer.BatchNorm2d(activation="leaky"),
            layer.Conv2d(1, 4),
        )
        self.generator_optimizer = opt.Adam(beta_1=0.5, params=self.generator)
        self.critic_optimizer = opt.Adam(beta_1=0.5, params=self.critic)

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)

    def train_one_batch(self, noise: Tensor, real: Tensor) -> Tensor:
        fake = self.generator(noise)
        self.critic_optimizer(self.surprise(real, 0.9) + self.surprise(fake.data, 0))
        loss = self.surprise(fake, 1)
        self.generator_optimizer(loss)
        return loss

    def surprise(self, pictures: Tensor, realness: float) -> Tensor:
        logits = self.critic(pictures)
        return autograd.bce_with_logits(logits, tensor.zeros_like(logits) + realness)


def enlarged(digits: np.ndarray) -> np.ndarray:
    """From 8x8 in [0, 16] to 16x16 in [-1, 1]."""
    pictures = [Image.fromarray(digit[0] / np.float32(8) - 1) for digit in digits]
    return np.array([[np.asarray(picture.resize((16, 16)))] for picture in pictures]).clip(-1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a DCGAN on handwritten digits.")
    parser.add_argument("folder", type=Path, help="where the picture goes")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    device.get_default_device().SetRandSeed(0)
    rng = np.random.default_rng(0)
    train, held_out = data.load_digits()
    real, unseen = enlarged(train.images), enlarged(held_out.images)
    net = GAN()

    def noise(count: int) -> Tensor:
        return tensor.from_numpy(rng.standard_normal((count, NOISE, 1, 1)))

    def draw(when: str) -> np.ndarray:
        """Draw digits, and compare each with the held-out digit nearest to it."""
        net.eval()
        drawn = tensor.to_numpy(net(noise(200)))
        distances = np.array([np.abs(picture - unseen).mean((1, 2, 3)) for picture in drawn])
        print(f"distance {when}: {distances.min(1).mean():.3f}")
        print(f"classes {when}: {len(set(held_out.labels[distances.argmin(1)]))}")
        return drawn

    draw("before")
    net.train()
    net.graph(True)
    for step in range(STEPS):
        net.generator_optimizer.lr = net.critic_optimizer.lr = 2e-3 * (1 - step / STEPS)
        net(noise(BATCH), tensor.from_numpy(rng.choice(real, BATCH)))
    sheet = np.concatenate([real[:32], draw("after")[:96]]).reshape(8, 16, 16, 16)
    sheet = np.pad(sheet, [(0, 0), (0, 0), (2, 2), (0, 0)], constant_values=-1)
    pixels = np.block([list(row) for row in sheet]).repeat(3, 0).repeat(3, 1)
    Image.fromarray((127.5 * (1 - pixels)).astype(np.uint8)).save(folder / "dcgan.png")


if __name__ == "__main__":
    main()
