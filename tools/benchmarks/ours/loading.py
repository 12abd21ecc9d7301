"""What the workers of `tools/bench loading` run."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.networks import LEARNING_RATE, MOMENTUM
from benchmarks.worker import Step
from kancil import data, device, models, opt, tensor

_SIDE, _BATCH, _CLASSES = 224, 32, 4


def write_jpegs(folder: str, count: int) -> None:
    """Smooth colours with grain, which take about as many bytes as photos do."""
    rng = np.random.default_rng(0)
    for i in range(count):
        coarse = Image.fromarray(rng.integers(0, 232, (14, 14, 3), np.uint8))
        pixels = np.asarray(coarse.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
        path = Path(folder, str(i % _CLASSES), f"{i}.jpg")
        path.parent.mkdir(exist_ok=True)
        grain = rng.integers(0, 24, (_SIDE, _SIDE, 1), np.uint8)
        Image.fromarray(pixels + grain).save(path, quality=90)


def epoch(folder: str, threads: int, in_memory: bool) -> Step:
    """With crops and flips, as `kancil train` has them, or on batches that are ready."""
    dev = device.create_cpu_device(threads=threads)
    images, _ = data.load(folder)
    batches = data.Batches(images, _BATCH, train=True, mean=128, std=64, crop=0.3, flip=True)
    source = list(batches) if in_memory else batches
    net = models.resnet18(_CLASSES)
    net.set_optimizer(opt.SGD(LEARNING_RATE, MOMENTUM))
    net.compile([tensor.Tensor((_BATCH, *images.image_shape), dev)], use_graph=True)

    def step() -> None:
        for x, y in source:
            net(tensor.from_numpy(x, dev), tensor.from_numpy(y, dev))

    return step
