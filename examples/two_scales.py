"""A tied convolution that reads digits of two sizes with one set of filters.

    python examples/two_scales.py

The network sees each picture at full and at half resolution. A large digit at half resolution
looks like a small one at full resolution, so the same filters serve both.
"""

import numpy as np

from kancil import autograd, data, device, layer, model, opt, tensor
from kancil.tensor import Tensor

BATCH, EPOCHS, SIDE = 32, 12, 20


class TwoScales(model.Model):
    def __init__(self) -> None:
        super().__init__()
        self.halve = layer.AvgPool2d(2)
        self.strokes = layer.TiedConv2d(32, 3, padding=1, activation="relu")
        self.shapes = layer.TiedConv2d(64, 5, activation="relu")
        self.head = layer.Sequential(layer.Flatten(), layer.BatchNorm1d(), layer.Linear(10))

    def forward(self, x: Tensor) -> Tensor:
        maps = self.shapes(self.strokes([x, self.halve(x)]))
        fine, coarse = (autograd.max_pool(found, found.shape[2:]) for found in maps)
        return self.head(autograd.cat([fine, coarse], 1))

    def train_one_batch(self, x: Tensor, labels: Tensor) -> Tensor:
        loss = autograd.softmax_cross_entropy(self.forward(x), labels, label_smoothing=0.1)
        self.optimizer(loss)
        return loss


def scattered(digits: np.ndarray, zooms: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Each digit, enlarged by its zoom, somewhere on an empty picture."""
    pictures = np.zeros((len(digits), 1, SIDE, SIDE))
    for picture, digit, zoom in zip(pictures, digits, zooms, strict=True):
        size = 8 * zoom
        top, left = rng.integers(SIDE - size + 1, size=2)
        picture[:, top : top + size, left : left + size] = digit.repeat(zoom, 1).repeat(zoom, 2)
    return tensor.from_numpy(pictures / 16)


def main() -> None:
    train, held_out = data.load_digits()
    rng = np.random.default_rng(0)
    device.get_default_device().SetRandSeed(0)
    net = TwoScales()
    net.set_optimizer(opt.Adam())
    net.graph(True)
    batches = data.Batches(train, BATCH, train=True, drop_last=True)
    for epoch in range(EPOCHS):
        net.optimizer.lr = 3e-3 * (1 - epoch / EPOCHS)
        for digits, labels in batches:
            net(scattered(digits, rng.integers(1, 3, BATCH), rng), tensor.from_numpy(labels))

    net.eval()
    for name, zoom in (("small", 1), ("large", 2)):
        scores = tensor.to_numpy(net(scattered(held_out.images, np.full(len(held_out), zoom), rng)))
        print(f"accuracy on {name} digits: {np.mean(scores.argmax(1) == held_out.labels):.3f}")


if __name__ == "__main__":
    main()
