"""An image-to-image network that restores hazy, tinted and noisy pictures.

    python examples/image_to_image.py FOLDER

Instance norm removes each picture's own brightness and contrast, which is what haze changes.
Saves FOLDER/image_to_image.png, whose rows are the input, the output and the truth.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from kancil import autograd, device, layer, model, opt, tensor
from kancil.tensor import Tensor

BATCH, SIDE, STEPS = 8, 32, 800


def block(conv: layer.Layer) -> layer.Layer:
    return layer.Sequential(conv, layer.InstanceNorm2d(), layer.ReLU())


class Restorer(model.Model):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(layer.Conv2d(16, 3, padding=1, bias=False))
        self.coarse = layer.Sequential(
            block(layer.Conv2d(32, 3, stride=2, padding=1, bias=False)),
            block(layer.Conv2d(32, 3, padding=1, bias=False)),
            layer.Upsample(2, mode="linear"),
        )
        self.head = layer.Sequential(
            layer.Conv2d(16, 3, padding=1, activation="relu"),
            layer.Conv2d(3, 1, activation="logistic"),
        )

    def forward(self, x: Tensor) -> Tensor:
        fine = self.stem(x)
        return self.head(autograd.cat([fine, self.coarse(fine)], 1))

    def train_one_batch(self, x: Tensor, truth: Tensor) -> Tensor:
        loss = autograd.l1_loss(self.forward(x), truth)
        self.optimizer(loss)
        return loss


def pictures(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Spoiled and clean pictures of coloured shapes on grey."""
    images = [Image.new("RGB", (SIDE, SIDE), "grey") for _ in range(count)]
    for image in images:
        pen = ImageDraw.Draw(image)
        for shape in (pen.rectangle, pen.ellipse) * 2:
            corner = rng.integers(SIDE - 8, size=2)
            colour = 25 + 205 * rng.integers(2, size=3)
            shape([*corner, *(corner + rng.integers(7, 14, size=2))], tuple(colour))
    clean = np.array(images).transpose(0, 3, 1, 2) / 255
    contrast, haze = rng.uniform(0.15, 0.4, (count, 1, 1, 1)), rng.uniform(0, 0.6, (count, 3, 1, 1))
    return contrast * rng.normal(clean, 0.15) + haze, clean


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn to restore spoiled pictures.")
    parser.add_argument("folder", type=Path, help="where the picture goes")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    rng = np.random.default_rng(0)
    device.get_default_device().SetRandSeed(0)
    net = Restorer()
    net.set_optimizer(opt.Adam(lr=3e-3))
    net.graph(True)
    for _ in range(STEPS):
        net(*map(tensor.from_numpy, pictures(BATCH, rng)))

    net.eval()
    spoiled, clean = pictures(64, rng)
    restored = tensor.to_numpy(net(tensor.from_numpy(spoiled)))
    print(f"error of plain grey: {np.abs(0.5 - clean).mean():.3f}")
    print(f"error of the input: {np.abs(spoiled - clean).mean():.3f}")
    print(f"error of the output: {np.abs(restored - clean).mean():.3f}")
    sheet = np.block([list(row[:8]) for row in (spoiled, restored, clean)]).clip(0, 1)
    pixels = (255 * sheet).astype(np.uint8).transpose(1, 2, 0).repeat(3, 0).repeat(3, 1)
    Image.fromarray(pixels).save(folder / "image_to_image.png")


if __name__ == "__main__":
    main()
