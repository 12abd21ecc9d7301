"""Kancil's steps for segmentation."""

import itertools
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.worker import Step
from kancil import device, inference, models, opt, tensor
from kancil._cli import settings, train
from kancil._cli.segment.training import Segmentation
from kancil._cli.task import Setup
from kancil._ranks import World


def windows(
    shape: Sequence[int], patch: Sequence[int], classes: int, widths: Sequence[int], threads: int
) -> Step:
    net, dev = (
        models.nnunet(classes, dims=len(patch), widths=widths),
        device.create_cpu_device(threads=threads),
    )
    net.compile([tensor.zeros((1, 1, *patch), dev)], is_train=False, use_graph=True)
    image = np.random.default_rng(0).random((1, *shape), np.float32)
    return lambda: inference.sliding_window(net, image, patch)


def training(shape: Sequence[int], from_files: bool, threads: int) -> Step:
    """Some steps of the command line's recipe, on TIFF files or on one batch of them."""
    import tifffile

    folder, rng = TemporaryDirectory(), np.random.default_rng(0)
    for kind, levels in ("images", 4096), ("masks", 3):
        Path(folder.name, kind).mkdir()
        for i in range(5):
            tifffile.imwrite(
                Path(folder.name, kind, f"{i}.tif"), rng.integers(levels, size=shape, dtype="u2")
            )
    train.add_arguments(parser := ArgumentParser())
    settings.complete(args := parser.parse_args(["--data", folder.name]))
    task = Segmentation(Setup(args, device.create_cpu_device(threads=threads), World(), None, None))
    task.prepare(None)
    net = task.net.train()
    net.set_optimizer(opt.AdamW())
    net.graph(True)
    epochs = itertools.chain.from_iterable(itertools.repeat(task.batches))
    batches = epochs if from_files else itertools.repeat(next(iter(task.batches)))

    def step() -> None:
        for x, y in itertools.islice(batches, 5 if len(shape) == 2 else 1):
            out, _ = net(tensor.from_numpy(x, task.dev), tensor.from_numpy(y, task.dev))
            if from_files:
                task.tally(out, y)

    return step
